// Products of cached vectors with many heads. A lane is a head, so each sum is one chain in index
// order, and a vector that is read once serves them all.
#pragma once

#include "kernels/row_pages.h"

namespace truedraft {
namespace {

constexpr int kJobHeads = 2 * kLanes;
constexpr int kChunkKeys = 64;

// A few heads side by side.
struct HeadLanes {
  Vec halves[2];
};

// Up to kChunkKeys cached vectors in fp32.
class Chunk {
 public:
  // A stride that is a power of two would put every vector in the same sets of the cache.
  static constexpr int stride_for(int padded_width) { return padded_width + 16; }

  Chunk(const RowPages& cache, std::byte* room)
      : cache_(cache),
        stride_(stride_for(padded_width(cache))),
        keys_(reinterpret_cast<float*>(room)) {}

  std::byte* end() const { return reinterpret_cast<std::byte*>(keys_ + kChunkKeys * stride_); }

  // Reads `locate(i)` for each i in the span.
  template <class Locate>
  void read(Span keys, Locate locate) {
    size_ = keys.end - keys.begin;
    const std::byte* places[kChunkKeys];
    for (int key = 0; key < size_; ++key) places[key] = locate(keys.begin + key);
    for (int key = 0; key < size_; ++key) {
      const std::byte* later = places[min(key + 2, size_ - 1)];
      for (int i = 0, bytes = entry_bytes(cache_); i < bytes; i += kLineBytes) prefetch(later + i);
      read_entry(cache_, places[key], keys_ + key * stride_);
    }
  }

  // scores[key] = sum over i of keys[key][i] * q[i]
  void score(const HeadLanes* q, HeadLanes* scores) const {
    __builtin_memset(scores, 0, size_ * sizeof(HeadLanes));
    accumulate(stride_, 1, q, cache_.width, scores, size_);
  }

  // sums[i] += sum over keys of keys[key][i] * weights[key]
  void mix(const HeadLanes* weights, HeadLanes* sums, int columns) const {
    accumulate(1, stride_, weights, size_, sums, columns);
  }

 private:
  static constexpr int kTileRows = kAccumulators / 2;

  void accumulate(int row_step, int depth_step, const HeadLanes* factors, int depth,
                  HeadLanes* sums, int rows) const {
    int row = 0;
    for (; row + kTileRows <= rows; row += kTileRows)
      tile<kTileRows>(keys_ + row * row_step, row_step, depth_step, factors, depth, sums + row);
    for (; row + 4 <= rows; row += 4)
      tile<4>(keys_ + row * row_step, row_step, depth_step, factors, depth, sums + row);
    for (; row < rows; ++row)
      tile<1>(keys_ + row * row_step, row_step, depth_step, factors, depth, sums + row);
  }

  template <int R>
  static INLINED void tile(const float* x, int64_t row_step, int64_t depth_step,
                           const HeadLanes* factors, int depth, HeadLanes* sums) {
    Vec tile[R][2];
    UNROLLED for (int r = 0; r < R; ++r) tile[r][0] = sums[r].halves[0],
                                         tile[r][1] = sums[r].halves[1];
    for (int k = 0; k < depth; ++k, x += depth_step) {
      const Vec low = factors[k].halves[0], high = factors[k].halves[1];
      UNROLLED for (int r = 0; r < R; ++r) {
        const Vec element = splat(x[r * row_step]);
        fma_in_place(element, low, tile[r][0]);
        fma_in_place(element, high, tile[r][1]);
      }
    }
    UNROLLED for (int r = 0; r < R; ++r) sums[r] = {tile[r][0], tile[r][1]};
  }

  const RowPages& cache_;
  const int stride_;
  float* const keys_;
  int size_ = 0;
};

// Turns [heads][width] into [width] lanes of heads. Lanes beyond the last head are zero.
inline void into_lanes(const float* x, int heads, int width, HeadLanes* lanes) {
  __builtin_memset(lanes, 0, width * sizeof(HeadLanes));
  for (int head = 0; head < min(heads, kJobHeads); ++head) {
    for (int i = 0; i < width; ++i)
      lanes[i].halves[head / kLanes][head % kLanes] = x[head * width + i];
  }
}

}  // namespace
}  // namespace truedraft
