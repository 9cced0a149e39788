// Unnormalized softmaxes, in base 2, of some queries over some of their keys.
#pragma once

#include "kernels/attention_tile.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

// The peak of a query that has seen no key. It is finite, so that its weight is 0 and not NaN.
constexpr float kNoPeak = -__FLT_MAX__;

// What a vector of scores costs in the softmax, in multiply-adds.
constexpr int kSoftmaxWork = 12;

// Turns the scores of Q queries in some blocks into weights, and gives their peaks, which ignore
// NaN, and their totals, which are added as in `sum_of`.
template <int Q>
__attribute__((noinline)) void weigh_tile(QueryRows scores, int first, Span blocks, float* peaks,
                                          float* totals, KvPrefetcher& prefetcher) {
  constexpr int kParts = kSumLanes / kLanes;
  const int64_t step = scores.rows * kBlockSide;
  float* const begin = scores.block(first, blocks.begin);
  const float* const end = scores.block(first, blocks.end);
  Vec best[Q];
  UNROLLED for (int q = 0; q < Q; ++q) best[q] = splat(kNoPeak);
  for (const float* block = begin; block < end; block += step) {
    UNROLLED for (int i = 0; i < kBlockSide; i += kLanes) {
      UNROLLED for (int q = 0; q < Q; ++q) best[q] = max(best[q], load(block + q * kBlockSide + i));
    }
  }
  UNROLLED for (int q = 0; q < Q; ++q) best[q] = splat(peaks[q] = largest_lane(best[q]));
  Vec parts[Q][kParts];
  int steps = 0;
  KvPrefetcher::Loop<kSoftmaxWork * Q> fetching(prefetcher,
                                                (blocks.end - blocks.begin) * kSideVectors);
  for (int part = 0; part < kParts; ++part) {
    Vec sums[Q] = {};
    for (float* block = begin + part * kLanes; block < end; block += step) {
      _Pragma("GCC unroll 1") for (float* at = block; at < block + kBlockSide; at += kSumLanes) {
        fetching.step_if_due(steps++);
        Vec weights[Q];
        UNROLLED for (int q = 0; q < Q; ++q) {
          __builtin_prefetch(at + (Q + q) * kBlockSide);  // The next tile's.
          weights[q] = load(at + q * kBlockSide) - best[q];
        }
        exp2_each(weights);
        UNROLLED for (int q = 0; q < Q; ++q) {
          store(at + q * kBlockSide, weights[q]);
          sums[q] += weights[q];
        }
      }
    }
    UNROLLED for (int q = 0; q < Q; ++q) parts[q][part] = sums[q];
  }
  UNROLLED for (int q = 0; q < Q; ++q) totals[q] = sum_lanes(parts[q]);
}

struct Partials {
  float* peaks;
  float* totals;
  QueryRows values;

  static constexpr int padded(int queries) { return ceil_div(queries, 16) * 16; }
  static constexpr int floats(int queries, int size) {
    return 2 * padded(queries) + QueryRows::floats(queries, size);
  }

  Partials(float* room, int queries)
      : peaks(room), totals(room + padded(queries)), values{totals + padded(queries), queries} {}

  // Turns the scores of a tile's queries into weights, and keeps their peaks and totals.
  void weigh(QueryRows scores, Span queries, Span blocks, KvPrefetcher& prefetcher) const {
    const int first = queries.begin;
    with_constant<kTileQueries>(queries.end - first, [&](auto count) {
      weigh_tile<count.value>(scores, first, blocks, peaks + first, totals + first, prefetcher);
    });
  }

  // Merges in the keys that come next.
  __attribute__((noinline)) void absorb(const Partials& next, int size) const {
    for (int first = 0; first < values.rows; first += kLanes) {
      const Vec peak = load(peaks + first), next_peak = load(next.peaks + first);
      const Vec joint_peak = max(peak, next_peak);
      const Vec own = exp2(peak - joint_peak), other = exp2(next_peak - joint_peak);
      store(peaks + first, joint_peak);
      store(totals + first, fma(load(next.totals + first), other, load(totals + first) * own));
      for (int block = 0; block * kBlockSide < size; ++block) {
        float* to = values.block(first, block);
        const float* from = next.values.block(first, block);
        for (int q = 0, count = min(values.rows - first, kLanes); q < count; ++q) {
          const Vec a = splat(own[q]), b = splat(other[q]);
          UNROLLED for (int v = 0; v < kSideVectors; ++v, to += kLanes, from += kLanes)
              store(to, fma(load(from), b, load(to) * a));
        }
      }
    }
  }

  // Writes a query's output. A sink is the score of a key without a value.
  void normalize(int query, const float* sink, float* out, int head_dim) const {
    float total = totals[query], own = 1;
    if (sink) {
      const float score = *sink * kLog2E, joint_peak = max(peaks[query], score);
      own = exp2(splat(peaks[query] - joint_peak))[0];
      total = total * own + exp2(splat(score - joint_peak))[0];
    }
    const float factor = own / total;
    // Adding 0 clears the sign of a zero, which a term of no weight may or may not have done.
    for (int i = 0; i < head_dim; i += kLanes)
      store_up_to(out + i, load(values.at(query, i)) * factor + 0.f, head_dim - i);
  }
};

}  // namespace
}  // namespace truedraft
