// The products of attention, a block of 64 keys by 64 of a head's elements at a time.
//
// A score is one chain over the head's elements, and an output element one chain over the keys in
// position order. Lanes and tiles divide scores and output elements, never a chain.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/kv_prefetcher.h"

namespace truedraft {
namespace {

constexpr int kBlockSide = 64;
constexpr int kBlockPages = kBlockSide / kPageTokens;
constexpr int kSideVectors = kBlockSide / kLanes;
constexpr int kTileQueries = min(kAccumulators / 2, 6);

// A row for each query, stored as [columns / 64][rows][64], so that a tile's part of a block is
// contiguous.
struct QueryRows {
  float* data;
  int rows;

  static constexpr int floats(int rows, int columns) {
    return rows * ceil_div(columns, kBlockSide) * kBlockSide;
  }
  float* block(int row, int index) const { return data + (index * rows + row) * kBlockSide; }
  float* at(int row, unsigned column) const {
    return block(row, column / kBlockSide) + column % kBlockSide;
  }
};

// The three kinds of block. `strip<V>(column)` gives a function for V vectors of columns, which
// reads one of them at `depth + step`. A loop takes kSteps depths at a time, and with
// kWholeSteps none are left over. With kOverreads it may go on past the columns that it needs.

// Depths are elements, which come in pairs, and columns are keys.
template <class Elements>
struct KeyBlock {
  static constexpr int kSteps = 2;
  static constexpr bool kWholeSteps = true;
  static constexpr bool kOverreads = true;
  static constexpr int kElementBytes = Elements::kElementBytes;

  const std::byte* const* pages;
  int first_element;

  template <int V>
  INLINED auto strip(int column) const {
    constexpr int kPageVectors = kPageTokens / kLanes;
    const std::byte* starts[ceil_div(V, kPageVectors)];
    UNROLLED for (int v = 0; v < V; v += kPageVectors) {
      const unsigned key = column + v * kLanes;
      starts[v / kPageVectors] =
          pages[key / kPageTokens] + first_element * kPageTokens * kElementBytes;
      if constexpr (V < kPageVectors) starts[0] += key % kPageTokens * Elements::kColumnBytes;
    }
    return [=](int64_t depth, int step, int v) __attribute__((always_inline)) {
      const std::byte* keys =
          starts[v / kPageVectors] + v % kPageVectors * kLanes * Elements::kColumnBytes;
      return Elements::template at_depth<kPageTokens>(keys + depth * kPageTokens * kElementBytes,
                                                      step);
    };
  }
};

// Depths are keys, and columns are elements.
template <class Elements>
struct ValueBlock {
  static constexpr int kSteps = 2;
  static constexpr bool kWholeSteps = false;
  static constexpr bool kOverreads = false;
  static constexpr int kElementBytes = Elements::kElementBytes;

  const std::byte* const* values;
  int first_element;

  template <int V>
  INLINED auto strip(int column) const {
    const int64_t offset = (first_element + column) * kElementBytes;
    return [=, rows = values](int64_t depth, int step, int v) __attribute__((always_inline)) {
      return Elements::in_order(rows[depth + step] + offset + v * kLanes * kElementBytes);
    };
  }
};

// A copy of either in fp32, which stays in the L1 cache while many tiles use it.
struct WideBlock {
  static constexpr int kSteps = kLanes > 4 ? 4 : 1;
  static constexpr bool kWholeSteps = kSteps == 1;
  static constexpr bool kOverreads = false;
  static constexpr int kElementBytes = 0;  // Of the cache.

  float* data;

  template <int V>
  INLINED auto strip(int column) const {
    return [first = data + column](int64_t depth, int step, int v) __attribute__((always_inline)) {
      return load(first + (depth + step) * kBlockSide + v * kLanes);
    };
  }
};

// Whether a tile is tall enough to have time to store a WideBlock for the other tiles.
constexpr bool widens(int queries) { return 2 * queries > kTileQueries; }

// As `fma_in_place`. GCC would also shuffle and spill the sums of an unrolled AVX-512 loop.
INLINED void accumulate(Vec a, Vec b, Vec& sum) {
#if defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  fma_in_place(a, b, sum);
#endif
}

// In a short tile, GCC would load a vector again for each query.
INLINED Vec in_register(Vec x) {
#if defined(__AVX512F__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Brings a part of the rows before these, which are the next tile's, into the L1 cache.
INLINED void fetch_next_tile(const float* x, const float* out, int step) {
  const int first = (step * WideBlock::kSteps - kBlockSide) * kTileQueries;
  UNROLLED for (int i = 0; i < WideBlock::kSteps * kTileQueries; i += 16) {
    __builtin_prefetch(x + first + i);
    __builtin_prefetch(out + first + i);
  }
}

// For each query of a tile, adds x[depth] * block[depth][column] to out[column].
struct BlockProduct {
  const float* x;
  float* out;
  Span depths;
  bool fresh;      // The sums start at zero instead.
  WideBlock copy;  // Where a tile that `widens` leaves what it reads of the cache.
  KvPrefetcher& prefetcher;
};

// Q queries, by V vectors of columns at a time.
template <int Q, int V, class Block>
__attribute__((noinline)) void multiply_strips(const BlockProduct& product, Block block,
                                               Span columns) {
  constexpr bool kWide = Block::kElementBytes == 0;
  // Enough to keep up with a tile that is alone.
  constexpr int kStepBytes = Block::kSteps * V * kLanes * Block::kElementBytes;
  constexpr int kFetches = max(kStepBytes / (KvPrefetcher::kStreams * kLineBytes), 1);
  const auto [begin, end] = product.depths;
  const int steps = static_cast<unsigned>(end - begin) / Block::kSteps;
  const float* const x = product.x;
  KvPrefetcher::Loop<Q * V * Block::kSteps / kFetches> fetching(
      product.prefetcher,
      static_cast<unsigned>(columns.end - columns.begin) / (V * kLanes) * steps * kFetches);
  for (int column = columns.begin; column < columns.end; column += V * kLanes) {
    float *const out = product.out + column, *const copy = product.copy.data + column;
    Vec sums[Q][V] = {};
    if (!product.fresh) {
      UNROLLED for (int q = 0; q < Q; ++q) {
        UNROLLED for (int v = 0; v < V; ++v) sums[q][v] = load(out + q * kBlockSide + v * kLanes);
      }
    }
    const auto read = block.template strip<V>(column);
    auto add = [&](int64_t depth, int step) __attribute__((always_inline)) {
      Vec vectors[V];
      UNROLLED for (int v = 0; v < V; ++v) vectors[v] = in_register(read(depth, step, v));
      if constexpr (!kWide && widens(Q)) {
        UNROLLED for (int v = 0; v < V; ++v)
            store(copy + (depth + step) * kBlockSide + v * kLanes, vectors[v]);
      }
      UNROLLED for (int q = 0; q < Q; ++q) {
        const Vec factor = splat(x[q * kBlockSide + depth + step]);
        UNROLLED for (int v = 0; v < V; ++v) accumulate(factor, vectors[v], sums[q][v]);
      }
    };
    int64_t depth = begin;
    for (int i = 0; i < steps; ++i, depth += Block::kSteps) {
      if constexpr (kWide) {
        fetching.step_if_due(i);
        if constexpr (V * kLanes == kBlockSide) fetch_next_tile(x, out, i);
      } else {
        UNROLLED for (int fetch = 0; fetch < kFetches; ++fetch) fetching.step();
      }
      UNROLLED for (int step = 0; step < Block::kSteps; ++step) add(depth, step);
    }
    if constexpr (!Block::kWholeSteps) {
      _Pragma("GCC unroll 1") for (; depth < end; ++depth) add(depth, 0);
    }
    // `store` would make GCC keep a second copy of the sums, as integers.
    typedef Vec Unaligned __attribute__((aligned(4)));
    UNROLLED for (int q = 0; q < Q; ++q) {
      UNROLLED for (int v = 0; v < V; ++v) reinterpret_cast<Unaligned*>(out + q * kBlockSide)[v] =
          sums[q][v];
    }
  }
}

// `columns` is a multiple of 16.
template <int Q, class Block>
INLINED void multiply_block(const BlockProduct& product, Block block, int columns) {
  constexpr int V = 4 * Q <= kAccumulators ? 4 : 2;
  if constexpr (Block::kOverreads) columns = ceil_div(columns, V * kLanes) * (V * kLanes);
  const int whole = columns / (V * kLanes) * (V * kLanes);
  if (whole > 0) multiply_strips<Q, V>(product, block, {0, whole});
  if constexpr (V * kLanes > 16 && !Block::kOverreads) {
    if (whole < columns) multiply_strips<Q, 16 / kLanes>(product, block, {whole, columns});
  }
}

}  // namespace
}  // namespace truedraft
