// Attention of a few queries over one segment of positions.
//
// A score is one chain over the head's elements, and an output element one chain over the keys in
// position order. Lanes and tiles divide scores and output elements, never a chain.
#pragma once

#include "kernels/chosen_keys.h"
#include "kernels/kv_pages.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

constexpr int kSegmentKeys = 256;
constexpr int kTileQueries = kAccumulators / 4;
constexpr int kMaxTileVectors = 4;

// An unnormalized softmax. `size` weighted values follow it in memory.
struct alignas(64) Partial {
  float peak;
  float total;

  float* values() { return reinterpret_cast<float*>(this + 1); }
  static int floats(int size) { return sizeof(Partial) / sizeof(float) + size; }

  void absorb(Partial& next, int size) {
    const float joint_peak = max(peak, next.peak);
    const Vec own = exp(splat(peak - joint_peak)), other = exp(splat(next.peak - joint_peak));
    peak = joint_peak;
    total = total * own[0] + next.total * other[0];
    for (int i = 0; i < size; i += kLanes) {
      store(values() + i, load(values() + i) * own + load(next.values() + i) * other);
    }
  }
};

struct Query {
  const float* vector;
  float* out;
  int row;
  int head;
  int hidden;    // Leading keys that are outside its window.
  int in_place;  // Keys whose slot is their position.
  int keys;      // Those, and the displaced ancestors that follow them.
};

__attribute__((noinline)) inline void cap_scores(float* scores, Span keys, float cap) {
  for (int i = keys.begin / kLanes * kLanes; i < keys.end; i += kLanes)
    store(scores + i, tanh(load(scores + i) / cap) * cap);
}

template <class Elements>
class Segment {
 public:
  // None of the queries to come sees the sequence's first `hidden` keys.
  Segment(const Attention& op, const HeadPages<Elements>& pages, int index, int hidden)
      : op_(op),
        pages_(pages),
        first_(index * kSegmentKeys),
        size_(padded_head_dim(op.cache)),
        located_(within(hidden)) {}

  // Has the next tile fetch the keys of a later segment while it mixes values, which would
  // otherwise leave the memory bus idle. The sequence holds at least `keys` keys.
  void fetch_later(int index, int keys) {
    fetching_ = index * kSegmentKeys < keys;
    for (int i = 0; fetching_ && i < kSegmentPages; ++i) {
      later_pages_[i] = pages_.page(min(index * kSegmentKeys + i * kPageTokens, keys - 1));
    }
  }

  // Gives each query its partial result. One that sees no key here gets one of no weight.
  template <int Q>
  void attend(const Query* queries, Partial* const* results) {
    // The keys in place that all of the queries see, and that any does.
    Span all{0, kSegmentKeys}, any{kSegmentKeys, 0};
    const float* vectors[Q];
    for (int q = 0; q < Q; ++q) {
      const int begin = within(queries[q].hidden), end = within(queries[q].in_place);
      all = {max(all.begin, begin), min(all.end, end)};
      any = {min(any.begin, begin), max(any.end, end)};
      vectors[q] = queries[q].vector;
      __builtin_memset(results[q]->values(), 0, size_ * sizeof(float));
    }
    all.end = max(all.begin, all.end);
    if (op_.selection.indices) chosen_.mark(op_, queries, Q, first_);
    fetching_ &= !chosen_.sparse();
    for (Span run = any; (run = chosen_.first_run(run, kScoredKeys)).begin < run.end;
         run = {run.end, any.end})
      score_in_place<Q>(vectors, run);
    for (int q = 0; q < Q; ++q) {
      score_displaced(queries[q], weights_[q]);
      const Span seen{within(queries[q].hidden), within(queries[q].keys)};
      if (op_.cap != 0) cap_scores(weights_[q], seen, op_.cap);
      if (chosen_.sparse()) chosen_.mask(q, weights_[q]);
      softmax(weights_[q], seen.begin, seen.end, *results[q]);
      if constexpr (kScaled) scale_for_values(queries[q], weights_[q]);
      mix_own(queries[q], weights_[q], {seen.begin, all.begin}, results + q);
    }
    if (all.begin < all.end) {
      for (; located_ < all.end; ++located_) values_[located_] = pages_.value(first_ + located_);
      for (Span run = all; (run = chosen_.first_run(run, 1)).begin < run.end;
           run = {run.end, all.end})
        mix<Q>(weights_[0] + run.begin, values_ + run.begin, run.end - run.begin, results);
    }
    fetching_ = false;
    for (int q = 0; q < Q; ++q)
      mix_own(queries[q], weights_[q], {all.end, kSegmentKeys}, results + q);
  }

 private:
  static constexpr bool kScaled = HeadPages<Elements>::kScaled;
  static constexpr int kSegmentPages = kSegmentKeys / kPageTokens;
  static constexpr int kScoredKeys = kMaxTileVectors * kLanes;
  static constexpr int kPairBytes = 2 * kPageTokens * Elements::kElementBytes;

  int within(int keys) const { return min(max(keys - first_, 0), kSegmentKeys); }

  // Calls `visit(key in segment, slot)` for the query's displaced ancestors and itself.
  template <class Visit>
  void for_displaced(const Query& query, Visit visit) const {
    int row = query.row;
    const int lowest = max(max(query.hidden, query.in_place), first_);
    for (int position = query.keys - 1; position >= lowest; --position) {
      if (position < first_ + kSegmentKeys) visit(position - first_, op_.layout.slot[row]);
      row = op_.layout.parent[row];
    }
  }

  template <int Q, int V>
  INLINED void score(const float* const* vectors, const std::byte* const* keys, Vec (&sums)[Q][V],
                     const std::byte* const* upcoming) const {
    for (int i = 0, offset = 0; i < op_.cache.head_dim; i += 2, offset += kPairBytes) {
      UNROLLED for (int v = 0; v < V; v += kPageTokens / kLanes) {
        if (upcoming) prefetch(upcoming[v] + offset), prefetch(keys[v] + values_offset() + offset);
      }
      UNROLLED for (int odd = 1; odd >= 0; --odd) {
        Vec elements[V];
        UNROLLED for (int v = 0; v < V; ++v) {
          elements[v] = Elements::template at_depth<kPageTokens>(keys[v] + offset, odd);
        }
        UNROLLED for (int q = 0; q < Q; ++q) {
          const Vec x = splat(vectors[q][i + odd]);
          UNROLLED for (int v = 0; v < V; ++v) sums[q][v] = fma(x, elements[v], sums[q][v]);
        }
      }
    }
  }

  int values_offset() const { return pages_.bytes_in_page() / 2; }

  // Lanes outside a query's keys hold garbage, which the softmax never reads.
  template <int Q>
  void score_in_place(const float* const* vectors, Span span) {
    constexpr int V = kMaxTileVectors;
    const int first = span.begin / kLanes * kLanes, last = (span.end - 1) / kLanes * kLanes;
    auto key_at = [&](int key) { return pages_.key(first_ + min(max(key, first), last)); };
    for (int key = first - first % (V * kLanes); key < span.end; key += V * kLanes) {
      const std::byte *keys[V], *upcoming[V];
      UNROLLED for (int v = 0; v < V; ++v) {
        keys[v] = key_at(key + v * kLanes);
        upcoming[v] = key_at(key + (V + v) * kLanes);
      }
      Vec sums[Q][V] = {};
      if (key < located_)
        score(vectors, keys, sums, nullptr);
      else
        score(vectors, keys, sums, upcoming);
      UNROLLED for (int v = 0; v < V; ++v) {
        const Vec scales = scales_at(first_ + min(max(key + v * kLanes, first), last));
        UNROLLED for (int q = 0; q < Q; ++q) {
          store(weights_[q] + key + v * kLanes, sums[q][v] * scales);
        }
      }
    }
  }

  void score_displaced(const Query& query, float* scores) const {
    for_displaced(query, [&](int key, int slot) {
      const std::byte* neighbours = pages_.key(slot - slot % kLanes);
      Vec sums[1][1] = {};
      score(&query.vector, &neighbours, sums, nullptr);
      scores[key] = (sums[0][0] * scales_at(slot - slot % kLanes))[slot % kLanes];
    });
  }

  // The scales for the scores of a vector of neighbouring keys.
  INLINED Vec scales_at(int slot) const {
    if constexpr (kScaled)
      return load(pages_.key_scale(slot)) * op_.scale;
    else
      return splat(op_.scale);
  }

  // A value's scale goes into its weight, so that its codes can be mixed as they are.
  void scale_for_values(const Query& query, float* weights) const {
    const int begin = within(query.hidden), end = within(query.in_place);
    for (int key = begin / kLanes * kLanes; begin < end && key < end; key += kLanes) {
      const Vec weight = load(weights + key), scales = load(pages_.value_scale(first_ + key));
      store(weights + key, lane_numbers() + key < end ? weight * scales : weight);
    }
    for_displaced(query, [&](int key, int slot) { weights[key] *= *pages_.value_scale(slot); });
  }

  static void softmax(float* scores, int hidden, int count, Partial& result) {
    for (int i = 0; i < hidden; ++i) scores[i] = -kInfinity;
    const int padded = ceil_div(count, kSumLanes) * kSumLanes;
    for (int i = count / kLanes * kLanes; i < padded; i += kLanes) {
      store(scores + i, lane_numbers() + i < count ? load(scores + i) : splat(-kInfinity));
    }
    const float peak = largest_of(scores, padded);
    result.peak = peak;
    result.total = sum_of(padded, [&](int i) {
      const Vec weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      return weights;
    });
  }

  // The share of the later keys that goes with part of one value. Pages are read side by side.
  INLINED void fetch(unsigned key, int element, int elements) const {
    constexpr unsigned kRuns = kLanes == 16 ? 8 : 4, kStretch = kRuns * kPageTokens;
    const std::byte* page = later_pages_[key / kStretch * kRuns + key % kRuns];
    const std::byte* from =
        page + (key % kStretch / kRuns * size_ + element) * Elements::kElementBytes;
    for (int i = 0; i < elements * Elements::kElementBytes; i += kLineBytes) prefetch(from + i);
  }

  // Continues each query's chains over `count` values. Rows of `weights` are a segment apart.
  template <int Q, int V = kMaxTileVectors>
  void mix(const float* weights, const std::byte* const* values, int count, Partial* const* results,
           int element = 0) const {
    for (; element + V * kLanes <= size_; element += V * kLanes) {
      Vec sums[Q][V];
      UNROLLED for (int q = 0; q < Q; ++q) {
        UNROLLED for (int v = 0; v < V; ++v) sums[q][v] =
            load(results[q]->values() + element + v * kLanes);
      }
      for (int key = 0; key < count; ++key) {
        if (fetching_) fetch(key, element, V * kLanes);
        Vec value[V];
        UNROLLED for (int v = 0; v < V; ++v) {
          value[v] =
              Elements::in_order(values[key] + (element + v * kLanes) * Elements::kElementBytes);
        }
        UNROLLED for (int q = 0; q < Q; ++q) {
          const Vec weight = splat(weights[q * kSegmentKeys + key]);
          UNROLLED for (int v = 0; v < V; ++v) sums[q][v] = fma(weight, value[v], sums[q][v]);
        }
      }
      UNROLLED for (int q = 0; q < Q; ++q) {
        UNROLLED for (int v = 0; v < V; ++v)
            store(results[q]->values() + element + v * kLanes, sums[q][v]);
      }
    }
    if constexpr (V > 1) mix<Q, V / 2>(weights, values, count, results, element);
  }

  // The query's keys in a span that not every query of the tile sees.
  void mix_own(const Query& query, const float* weights, Span span, Partial* const* result) const {
    const int begin = span.begin, end = min(span.end, within(query.keys));
    if (begin >= end) return;
    const std::byte* values[kSegmentKeys];
    for (int key = begin; key < min(end, within(query.in_place)); ++key) {
      values[key] = pages_.value(first_ + key);
    }
    for_displaced(query, [&](int key, int slot) { values[key] = pages_.value(slot); });
    mix<1>(weights + begin, values + begin, end - begin, result);
  }

  const Attention& op_;
  const HeadPages<Elements>& pages_;
  const int first_, size_;
  int located_;  // Keys that an earlier tile has read, with their values in `values_`.
  const std::byte* values_[kSegmentKeys];
  bool fetching_ = false;
  const std::byte* later_pages_[kSegmentPages];
  alignas(64) float weights_[kTileQueries][kSegmentKeys];
  ChosenKeys<kTileQueries, kSegmentKeys> chosen_;
};

}  // namespace
}  // namespace truedraft
