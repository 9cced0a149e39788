// Cutting a pass's attention into jobs.
#pragma once

#include "kernels/attention_plan.h"

namespace truedraft {
namespace {

// Some queries of one sequence that share a KV head, numbered by row and then head.
struct AttentionJob {
  int first_row;
  int kv_head;
  Span heads;
  Span queries;
  Span keys;  // The positions that any of them sees.

  int size() const { return queries.end - queries.begin; }
  int row_of(int query) const { return first_row + query / (heads.end - heads.begin); }
  Span segments() const { return {keys.begin / kSegmentKeys, ceil_div(keys.end, kSegmentKeys)}; }
};

class AttentionJobs {
 public:
  // Large jobs read the cache least often, but every thread should get several.
  AttentionJobs(const Attention& op, int threads) : op_(op) {
    survey(kJobQueries);
    if (threads > 1 && count_ < 4 * threads) survey(kJobQueries / 2);
  }

  int count() const { return count_; }
  int most_queries() const { return most_queries_; }
  int most_segments() const { return most_segments_; }

  // `index` must not be less than the last call's. A sequence's last rows come first, since they
  // see the most keys. A job may be empty.
  AttentionJob at(int index) {
    while (index >= jobs_.end) {
      rows_ = sequence_at(rows_.end);
      jobs_ = {jobs_.end, jobs_.end + parts_of(rows_) * op_.cache.heads};
    }
    const int kv_head = (index - jobs_.begin) % op_.cache.heads;
    const int parts = parts_of(rows_), part = parts - 1 - (index - jobs_.begin) / op_.cache.heads;
    const int head = kv_head * op_.group - op_.group_offset;
    const Span heads{max(head, 0), min(head + op_.group, op_.q.columns / op_.cache.head_dim)};
    const int64_t queries = (rows_.end - rows_.begin) * max(heads.end - heads.begin, 0);
    auto edge = [&](int part) { return static_cast<int>(queries * part / parts); };
    AttentionJob job{rows_.begin, kv_head, heads, {edge(part), edge(part + 1)}, {0, 0}};
    if (job.size() == 0) return job;
    const Span rows{job.row_of(job.queries.begin), job.row_of(job.queries.end - 1) + 1};
    job.keys = keys_of(rows, job.first_row);
    return job;
  }

  void describe(const AttentionJob& job, Query* queries) const {
    int row = job.row_of(job.queries.begin);
    int head = job.heads.begin + job.queries.begin % (job.heads.end - job.heads.begin);
    for (int q = 0; q < job.size(); ++q) {
      const Span keys = keys_of({row, row + 1}, job.first_row);
      queries[q] = {row, head, keys.begin, min(op_.layout.visible[row], keys.end), keys.end};
      if (++head == job.heads.end) head = job.heads.begin, ++row;
    }
  }

 private:
  Span sequence_at(int first) const {
    int end = first + 1;
    while (end < *op_.q.count && op_.layout.table[end] == op_.layout.table[first]) ++end;
    return {first, end};
  }

  int parts_of(Span rows) const { return ceil_div((rows.end - rows.begin) * op_.group, limit_); }

  // The positions that any of the rows sees.
  Span keys_of(Span rows, int first_row) const {
    const Window& window = op_.window;
    Span keys{Window::kUnlimited, 0};
    for (int row = rows.begin; row < rows.end; ++row) {
      const int position = op_.layout.position[row];
      const int last = min(max(op_.layout.visible[row] - 1, position), position + window.ahead);
      const int origin = op_.layout.position[window.anchored ? first_row : row];
      const int first = max(origin - window.behind, op_.cache.first_slot);
      keys = {min(keys.begin, first), max(keys.end, last + 1)};
    }
    return keys;
  }

  void survey(int limit) {
    limit_ = limit, count_ = most_queries_ = most_segments_ = 0;
    for (Span rows{0, 0}; rows.end < *op_.q.count;) {
      rows = sequence_at(rows.end);
      const Span keys = keys_of(rows, rows.begin);
      const int segments = ceil_div(keys.end, kSegmentKeys) - keys.begin / kSegmentKeys;
      const int parts = parts_of(rows);
      count_ += parts * op_.cache.heads;
      most_queries_ = max(most_queries_, ceil_div((rows.end - rows.begin) * op_.group, parts));
      most_segments_ = max(most_segments_, segments);
    }
  }

  const Attention& op_;
  int limit_, count_, most_queries_, most_segments_;
  Span rows_{0, 0}, jobs_{0, 0};  // Of the sequence that `at` has reached.
};

}  // namespace
}  // namespace truedraft
