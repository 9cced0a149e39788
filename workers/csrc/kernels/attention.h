// Paged attention. Segments of 256 positions are computed apart and merged in order, whether one
// thread takes them all or each goes to another.
#pragma once

#include "kernels/attention_segment.h"

namespace truedraft {
namespace {

template <class Elements>
class Attending {
 public:
  Attending(const Attention& op, const Worker& worker)
      : op_(op),
        worker_(worker),
        size_(padded_head_dim(op.cache)),
        partial_floats_(Partial::floats(size_)) {}

  void run() const {
    int jobs = 0, segments = 0;
    for_jobs([&](const Job& job) {
      ++jobs;
      segments = max(segments, job.segments().end - job.segments().begin);
    });
    const int64_t queries = int64_t{*op_.q.count} * (op_.q.columns / op_.cache.head_dim);
    const bool uneven = jobs % worker_.count != 0 && jobs < 8 * worker_.count;
    if (uneven && segments > 1 && queries * segments * partial_floats_ <= op_.partials_size) {
      return divide_segments(segments);
    }
    divide_jobs();
  }

 private:
  static constexpr int kJobQueries = 96;
  static_assert(2 * kJobQueries * (sizeof(Partial) + kMaxHeadDim * sizeof(float)) <= kScratchBytes);

  // Some queries of one sequence that share a KV head, numbered by row and then head.
  struct Job {
    int first_row;
    int kv_head;
    Span heads;
    Span queries;
    Span keys;  // The positions that any of them sees.

    int size() const { return queries.end - queries.begin; }
    int row_of(int query) const { return first_row + query / (heads.end - heads.begin); }
    Span segments() const { return {keys.begin / kSegmentKeys, ceil_div(keys.end, kSegmentKeys)}; }
  };

  Span keys_of(int row, int first_row) const {
    const Window& window = op_.window;
    const int position = op_.layout.position[row];
    const int last = min(max(op_.layout.visible[row] - 1, position), position + window.ahead);
    const int origin = op_.layout.position[window.anchored ? first_row : row];
    return {max(origin - window.behind, op_.cache.first_slot), last + 1};
  }

  Job make_job(int first_row, int kv_head, Span heads, Span queries) const {
    Job job{first_row, kv_head, heads, queries, {Window::kUnlimited, 0}};
    for (int row = job.row_of(queries.begin), last = job.row_of(queries.end - 1); row <= last;
         ++row) {
      const Span keys = keys_of(row, first_row);
      job.keys = {min(job.keys.begin, keys.begin), max(job.keys.end, keys.end)};
    }
    return job;
  }

  template <class Visit>
  void for_jobs(Visit visit) const {
    const int rows = *op_.q.count, q_heads = op_.q.columns / op_.cache.head_dim;
    for (int first = 0, end = 0; first < rows; first = end) {
      while (end < rows && op_.layout.table[end] == op_.layout.table[first]) ++end;
      for (int begin = 0; begin < (end - first) * op_.group; begin += kJobQueries) {
        for (int kv_head = 0; kv_head < op_.cache.heads; ++kv_head) {
          const int head = kv_head * op_.group - op_.group_offset;
          const Span heads{max(head, 0), min(head + op_.group, q_heads)};
          const int queries = (end - first) * (heads.end - heads.begin);
          if (begin < queries)
            visit(make_job(first, kv_head, heads, {begin, min(begin + kJobQueries, queries)}));
        }
      }
    }
  }

  void describe(const Job& job, Query* queries) const {
    const int heads = job.heads.end - job.heads.begin;
    for (int q = 0; q < job.size(); ++q) {
      const int row = job.row_of(job.queries.begin + q);
      const Span keys = keys_of(row, job.first_row);
      const int head = job.heads.begin + (job.queries.begin + q) % heads;
      const int column = head * op_.cache.head_dim;
      queries[q] = {row_of(op_.q, row) + column,
                    row_of(op_.out, row) + column,
                    row,
                    head,
                    keys.begin,
                    min(op_.layout.visible[row], keys.end),
                    keys.end};
    }
  }

  Partial& partial(float* partials, int64_t index) const {
    return *reinterpret_cast<Partial*>(partials + index * partial_floats_);
  }

  // This thread takes every `stride`-th segment of the job.
  void attend(const Job& job, const Query* queries, int index, int stride, float* partials) const {
    const HeadPages<Elements> pages(op_.cache, op_.layout, job.first_row, job.kv_head);
    Segment<Elements> segment(op_, pages, index, job.keys.begin);
    segment.fetch_later(index + stride, queries[0].in_place);
    const int tiles = ceil_div(job.size(), kTileQueries);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = tile * job.size() / tiles, count = (tile + 1) * job.size() / tiles - first;
      Partial* results[kTileQueries];
      for (int q = 0; q < count; ++q) results[q] = &partial(partials, first + q);
      with_constant<kTileQueries>(
          count, [&](auto size) { segment.template attend<size.value>(queries + first, results); });
    }
  }

  void merge(const Job& job, const Query* queries, int index, float* partials,
             float* merged) const {
    for (int q = 0; q < job.size(); ++q) {
      // A query's first segment is taken as it is, as it would be if the query were alone.
      const int first = queries[q].hidden / kSegmentKeys;
      if (index == first) {
        __builtin_memcpy(&partial(merged, q), &partial(partials, q),
                         partial_floats_ * sizeof(float));
      } else if (index > first && queries[q].keys > index * kSegmentKeys) {
        partial(merged, q).absorb(partial(partials, q), size_);
      }
    }
  }

  void finish(const Job& job, const Query* queries, float* merged) const {
    const int head_dim = op_.cache.head_dim;
    for (int q = 0; q < job.size(); ++q) {
      Partial& result = partial(merged, q);
      if (op_.sinks) result.total += exp(splat(op_.sinks[queries[q].head] - result.peak))[0];
      for (int i = 0; i < head_dim; i += kLanes) {
        store_up_to(queries[q].out + i, load(result.values() + i) / result.total, head_dim - i);
      }
    }
  }

  void divide_jobs() const {
    float* merged = reinterpret_cast<float*>(worker_.scratch);
    float* latest = merged + kJobQueries * partial_floats_;
    int turn = 0;
    for_jobs([&](const Job& job) {
      if (turn++ % worker_.count != worker_.index) return;
      Query queries[kJobQueries] = {};
      describe(job, queries);
      const Span segments = job.segments();
      attend(job, queries, segments.begin, 1, merged);
      for (int index = segments.begin + 1; index < segments.end; ++index) {
        attend(job, queries, index, 1, latest);
        merge(job, queries, index, latest, merged);
      }
      finish(job, queries, merged);
    });
  }

  void divide_segments(int most_segments) const {
    auto for_jobs_with_room = [&](auto visit) {
      float* partials = op_.partials;
      for_jobs([&](const Job& job) {
        Query queries[kJobQueries] = {};
        const int64_t segment_floats = job.size() * partial_floats_;
        describe(job, queries);
        visit(job, queries, job.segments(), partials, segment_floats);
        partials += most_segments * segment_floats;
      });
    };
    int turn = 0;
    for_jobs_with_room(
        [&](const Job& job, Query* queries, Span segments, float* room, int64_t step) {
          for (int index = segments.begin; index < segments.end; ++index, room += step) {
            if (turn++ % worker_.count == worker_.index)
              attend(job, queries, index, worker_.count, room);
          }
        });
    worker_.sync();
    for_jobs_with_room(
        [&](const Job& job, Query* queries, Span segments, float* room, int64_t step) {
          if (turn++ % worker_.count != worker_.index) return;
          for (int index = segments.begin + 1; index < segments.end; ++index)
            merge(job, queries, index, room + (index - segments.begin) * step, room);
          finish(job, queries, room);
        });
  }

  const Attention& op_;
  const Worker& worker_;
  const int size_, partial_floats_;
};

void attention(const Attention& op, const Worker& worker) {
  with_cache_reader(op.cache,
                    [&]<class Elements>(Elements) { Attending<Elements>(op, worker).run(); });
}

}  // namespace
}  // namespace truedraft
