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
    int jobs = 0, longest = 0;
    for_jobs([&](const Job&) { ++jobs; });
    for (int row = 0; row < *op_.q.count; ++row) longest = max(longest, keys_of(row));
    const int segments = ceil_div(longest, kSegmentKeys);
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

    int size() const { return queries.end - queries.begin; }
  };

  int keys_of(int row) const { return max(op_.layout.visible[row], op_.layout.position[row] + 1); }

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
            visit(Job{first, kv_head, heads, {begin, min(begin + kJobQueries, queries)}});
        }
      }
    }
  }

  // Fills `queries`, and returns how many segments the job needs.
  int describe(const Job& job, Query* queries) const {
    const int heads = job.heads.end - job.heads.begin;
    int longest = 0;
    for (int q = 0; q < job.size(); ++q) {
      const int row = job.first_row + (job.queries.begin + q) / heads;
      const int column = (job.heads.begin + (job.queries.begin + q) % heads) * op_.cache.head_dim;
      queries[q] = {row_of(op_.q, row) + column, row_of(op_.out, row) + column, row,
                    op_.layout.visible[row], keys_of(row)};
      longest = max(longest, queries[q].keys);
    }
    return ceil_div(longest, kSegmentKeys);
  }

  Partial& partial(float* partials, int64_t index) const {
    return *reinterpret_cast<Partial*>(partials + index * partial_floats_);
  }

  // This thread takes every `stride`-th segment of the job.
  void attend(const Job& job, const Query* queries, int index, int stride, float* partials) const {
    const HeadPages<Elements> pages(op_.cache, op_.layout, job.first_row, job.kv_head);
    Segment<Elements> segment(op_, pages, index);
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
      if (queries[q].keys > index * kSegmentKeys)
        partial(merged, q).absorb(partial(partials, q), size_);
    }
  }

  void finish(const Job& job, const Query* queries, float* merged) const {
    const int head_dim = op_.cache.head_dim;
    for (int q = 0; q < job.size(); ++q) {
      Partial& result = partial(merged, q);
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
      const int segments = describe(job, queries);
      attend(job, queries, 0, 1, merged);
      for (int index = 1; index < segments; ++index) {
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
        visit(job, queries, describe(job, queries), partials, segment_floats);
        partials += most_segments * segment_floats;
      });
    };
    int turn = 0;
    for_jobs_with_room(
        [&](const Job& job, Query* queries, int segments, float* room, int64_t step) {
          for (int index = 0; index < segments; ++index) {
            if (turn++ % worker_.count == worker_.index)
              attend(job, queries, index, worker_.count, room + index * step);
          }
        });
    worker_.sync();
    for_jobs_with_room(
        [&](const Job& job, Query* queries, int segments, float* room, int64_t step) {
          if (turn++ % worker_.count != worker_.index) return;
          for (int index = 1; index < segments; ++index)
            merge(job, queries, index, room + index * step, room);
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
