// Sparse attention within a segment. A key that was not chosen gets a weight of exactly zero, so
// skipping those that no query of a tile has chosen changes no sum.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

template <int Queries, int Keys>
class ChosenKeys {
 public:
  // Whether some query of the tile leaves keys out.
  bool sparse() const { return sparse_; }

  // The segment starts at position `first`.
  template <class Query>
  __attribute__((noinline)) void mark(const Attention& op, const Query* queries, int count,
                                      int first) {
    const int size = op.selection.size, tokens = op.group_tokens;
    sparse_ = false;
    for (int q = 0; q < count; ++q) sparse_ |= queries[q].keys / tokens > size;
    if (!sparse_) return;
    __builtin_memset(by_any_, 0, Keys);
    for (int q = 0; q < count; ++q) {
      const int groups = queries[q].keys / tokens;
      auto choose = [&](int begin, int end) {
        for (int key = max(begin - first, 0); key < min(end - first, Keys); ++key)
          by_query_[q][key] = by_any_[key] = true;
      };
      __builtin_memset(by_query_[q], 0, Keys);
      choose(groups > size ? groups * tokens : 0, queries[q].keys);
      if (groups <= size) continue;
      const int32_t* indices = op.selection.indices + int64_t{queries[q].row} * size;
      int i = first_at_least(indices, size, first / tokens);
      for (; i < size && indices[i] * tokens < first + Keys; ++i)
        choose(indices[i] * tokens, (indices[i] + 1) * tokens);
    }
  }

  // The score is finite, so that a segment without a chosen key has no weight, and is not NaN.
  __attribute__((noinline)) void mask(int query, float* scores) const {
    for (int key = 0; key < Keys; ++key) scores[key] = by_query_[query][key] ? scores[key] : -1e30f;
  }

  // The first stretch of the span in which each aligned `unit` of keys has a chosen one.
  INLINED Span first_run(Span span, int unit) const {
    return sparse_ ? find_run(span, unit) : span;
  }

 private:
  static int first_at_least(const int32_t* rising, int size, int value) {
    int low = 0;
    for (int high = size; low < high;) {
      const int middle = (low + high) / 2;
      if (rising[middle] < value)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  __attribute__((noinline)) Span find_run(Span span, int unit) const {
    int begin = span.begin;
    while (begin < span.end && !by_any_[begin]) ++begin;
    int end = begin;
    for (int key = begin; key < span.end && key < end + unit; ++key) {
      if (by_any_[key]) end = (key / unit + 1) * unit;
    }
    return {begin, min(end, span.end)};
  }

  bool sparse_ = false;
  bool by_any_[Keys];
  bool by_query_[Queries][Keys];
};

}  // namespace
}  // namespace truedraft
