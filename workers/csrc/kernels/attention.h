// Paged attention. Segments of 256 positions are computed apart and merged in order, whether one
// thread takes them all or each goes to another.
#pragma once

#include "kernels/attention_jobs.h"
#include "kernels/attention_segment.h"

namespace truedraft {
namespace {

template <class Elements, class Segment = SegmentAttention<Elements>>
class Attending {
 public:
  Attending(const Attention& op, const Worker& worker)
      : op_(op),
        worker_(worker),
        size_(padded_head_dim(op.cache)),
        jobs_(op, worker.count),
        room_floats_(Partials::floats(jobs_.most_queries(), size_)),
        pieces_(divides_segments() ? jobs_.most_segments() : 1),
        scratch_(reinterpret_cast<float*>(worker.scratch)),
        vectors_(scratch_ + Segment::kScratchFloats),
        merged_(vectors_ + room_floats_),
        latest_(merged_ + room_floats_) {}

  void run() {
    const AttentionJobs from_start = jobs_;
    for (Task task = next_task(); task.exists();) task = perform(task);
    if (pieces_ == 1) return;
    worker_.sync();
    merge_pieces(from_start);
  }

 private:
  static constexpr int kRowsAhead = 8;
  static_assert(Segment::kScratchFloats +
                    3 * Partials::floats(kJobQueries, Segment::kLargestHead) <=
                kScratchBytes / sizeof(float));

  // A whole job, or one of its segments.
  struct Task {
    int index;
    AttentionJob job;
    Span segments;

    bool exists() const { return segments.begin < segments.end; }
  };

  // Whether there are too few jobs to keep the threads equally busy.
  bool divides_segments() const {
    const int jobs = jobs_.count(), threads = worker_.count;
    const bool uneven = jobs % threads != 0 && jobs < 8 * threads;
    return uneven && int64_t{jobs} * jobs_.most_segments() * room_floats_ <= op_.partials_size;
  }

  // Each thread starts with the task of its own number, and the others go to whichever is free.
  Task next_task() {
    const int tasks = jobs_.count() * pieces_;
    while (claimed_ < tasks) {
      if (claimed_ < 0)
        claimed_ = worker_.index;
      else
        claimed_ = tasks > worker_.count ? worker_.count + worker_.claim() : tasks;
      if (claimed_ >= tasks) break;
      const AttentionJob job = jobs_.at(claimed_ / pieces_);
      const Span all = job.segments();
      const int first = all.begin + claimed_ % pieces_;
      if (first < all.end) return {claimed_, job, {first, pieces_ > 1 ? first + 1 : all.end}};
    }
    return {};
  }

  SegmentPages<Elements> pages_of(const AttentionJob& job, int segment) const {
    return {{op_.cache, op_.layout, job.first_row, job.kv_head}, segment, job.keys};
  }

  Partials room_of(int task, const AttentionJob& job) const {
    return {op_.partials + int64_t{task} * room_floats_, job.size()};
  }

  // A job's rows are too far apart for the hardware's prefetcher.
  INLINED void prefetch_row(const Rows& rows, int q, const AttentionJob& job) const {
    if (q >= job.size()) return;
    const float* head = row_of(rows, queries_[q].row) + queries_[q].head * op_.cache.head_dim;
    for (int i = 0; i < op_.cache.head_dim; i += 16)
      prefetch(reinterpret_cast<const std::byte*>(head + i));
  }

  __attribute__((noinline)) void load_queries(const AttentionJob& job) {
    jobs_.describe(job, queries_);
    const QueryRows vectors{vectors_, job.size()};
    const int head_dim = op_.cache.head_dim;
    const float scale = op_.scale * kLog2E;
    for (int q = 0; q < job.size(); ++q) {
      prefetch_row(op_.q, q + kRowsAhead, job);
      const float* from = row_of(op_.q, queries_[q].row) + queries_[q].head * head_dim;
      for (int i = 0; i < size_; i += kLanes)
        store(vectors.at(q, i), load_up_to(from + i, head_dim - i) * scale);
    }
  }

  // Returns the next task, which it claims one segment early, to prefetch its keys.
  Task perform(const Task& task) {
    const AttentionJob& job = task.job;
    if (loaded_ != task.index / pieces_) load_queries(job);
    loaded_ = task.index / pieces_;
    const Partials merged = pieces_ > 1 ? room_of(task.index, job) : Partials(merged_, job.size());
    const Partials latest(latest_, job.size());
    Segment attention(op_, pages_of(job, 0).head, queries_, {vectors_, job.size()}, scratch_);
    Task next = task;
    for (int index = task.segments.begin; index < task.segments.end; ++index) {
      if (++next.segments.begin == next.segments.end) next = next_task();
      const auto upcoming = pages_of(next.job, next.segments.begin);
      const bool first = index == task.segments.begin;
      attention.attend(pages_of(job, index), next.exists() ? &upcoming : nullptr,
                       first ? merged : latest);
      if (!first) merged.absorb(latest, size_);
    }
    if (pieces_ == 1) finish(job, merged);
    return next;
  }

  __attribute__((noinline)) void finish(const AttentionJob& job, const Partials& merged) const {
    const int head_dim = op_.cache.head_dim;
    for (int q = 0; q < job.size(); ++q) {
      prefetch_row(op_.out, q + kRowsAhead, job);
      const int head = queries_[q].head;
      float* out = row_of(op_.out, queries_[q].row) + head * head_dim;
      merged.normalize(q, op_.sinks ? op_.sinks + head : nullptr, out, head_dim);
    }
  }

  void merge_pieces(AttentionJobs jobs) {
    for (int index = worker_.index; index < jobs.count(); index += worker_.count) {
      const AttentionJob job = jobs.at(index);
      if (job.size() == 0) continue;
      jobs.describe(job, queries_);
      const Partials merged = room_of(index * pieces_, job);
      for (int piece = 1; piece < job.segments().end - job.segments().begin; ++piece)
        merged.absorb(room_of(index * pieces_ + piece, job), size_);
      finish(job, merged);
    }
  }

  const Attention& op_;
  const Worker& worker_;
  const int size_;
  AttentionJobs jobs_;
  const int room_floats_;
  const int pieces_;  // Tasks for each job.
  float *const scratch_, *const vectors_, *const merged_, *const latest_;
  int claimed_ = -1;  // The last task that this thread took.
  int loaded_ = -1;   // The job that `queries_` and `vectors_` hold.
  Query queries_[kJobQueries];
};

inline void attention(const Attention& op, const Worker& worker) {
  with_cache_reader(op.cache,
                    [&]<class Elements>(Elements) { Attending<Elements>(op, worker).run(); });
}

}  // namespace
}  // namespace truedraft
