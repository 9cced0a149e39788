// The inner loop of the matrix product: a few rows times a piece of one panel.
//
// An output is one chain of fused multiply-adds over the depth, odd element of each pair first,
// as in `vdpbf16ps`. The chain may rest in memory between pieces, which changes no bit.
#pragma once

#include "kernels/weights.h"

namespace truedraft {
namespace {

// Multiplies fp32 activations by weights widened to fp32.
template <class Weights>
struct Widening : Weights {
  using Staged = float;

  static INLINED void stage(float* to, Vec x) { store(to, x); }

  template <int R, int V>
  static INLINED void accumulate(const float* x, const std::byte* pair, Vec (&sums)[R][V]) {
    UNROLLED for (int odd = 1; odd >= 0; --odd) {
      // Reading the pair again is cheaper than holding it in registers that the sums need.
      asm("" : "+r"(pair));
      Vec weights[V];
      UNROLLED for (int v = 0; v < V; ++v) {
        const std::byte* columns = pair + v * kLanes * Weights::kColumnBytes;
        weights[v] = Weights::template at_depth<kPanelColumns>(columns, odd);
      }
      UNROLLED for (int r = 0; r < R; ++r) {
        const Vec activation = splat(x[r * kBlockDepth + odd]);
        UNROLLED for (int v = 0; v < V; ++v) sums[r][v] = fma(activation, weights[v], sums[r][v]);
      }
    }
  }
};

#if defined(__AVX512BF16__)
// Multiplies bf16 pairs by bf16 pairs.
struct PairedBf16 : Reader<Format::bf16> {
  using Staged = uint16_t;

  static INLINED void stage(uint16_t* to, Vec x) { store(to, to_bf16(x)); }

  template <int R, int V>
  static INLINED void accumulate(const uint16_t* x, const std::byte* pair, Vec (&sums)[R][V]) {
    Bits weights[V];
    UNROLLED for (int v = 0; v < V; ++v) weights[v] = load<Bits>(pair + v * sizeof(Bits));
    UNROLLED for (int r = 0; r < R; ++r) {
      const Bits activations = load<uint32_t>(x + r * kBlockDepth) + Bits{};
      UNROLLED for (int v = 0; v < V; ++v) {
        sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)activations, (__m512bh)weights[v]);
      }
    }
  }
};
#endif

constexpr int kTileRows = kAccumulators / 2;
constexpr int kPanelVectors = kPanelColumns / kLanes;

// As many vectors of a panel as the registers can sum for this many rows.
constexpr int tile_vectors(int rows) {
  int vectors = kPanelVectors;
  while (vectors > 2 && vectors * (rows + 1) > kAccumulators) vectors /= 2;
  return vectors;
}

// Fetches the next piece of weights while this one is multiplied, as several runs side by side:
// one sequential run keeps too few reads in flight to fill the memory bus.
struct Lookahead {
  static constexpr int kRuns = 8;
  static constexpr int kFractionBits = 8;

  const std::byte* piece;
  int64_t run_bytes;
  int64_t cursor;  // Bytes into each run, in fixed point.
  int64_t step;    // For each block multiplied, so that the last block ends the runs.
};

template <class Product>
constexpr int kPairBytes = 2 * kPanelColumns * Product::kElementBytes;
template <class Product>
constexpr int kBlockBytes = kBlockDepth / 2 * kPairBytes<Product>;

// `x` is [blocks][R][32] and `sums` is [R][32].
template <class Product, int R>
void multiply_tile(const typename Product::Staged* x, const std::byte* piece, int blocks,
                   bool fresh, float* sums, Lookahead& lookahead) {
  constexpr int V = tile_vectors(R);
  constexpr int kLinesPerPair = kPairBytes<Product> / kLineBytes;
  constexpr int kPairsPerSweep = Lookahead::kRuns / kLinesPerPair;
  Lookahead ahead = lookahead;
  for (int column = 0; column < kPanelColumns; column += V * kLanes) {
    Vec tile[R][V];
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        tile[r][v] = fresh ? Vec{} : load(sums + r * kPanelColumns + column + v * kLanes);
      }
    }
    const std::byte* pair = piece + column * Product::kColumnBytes;
    for (int block = 0; block < blocks; ++block) {
      const auto* activations = x + block * R * kBlockDepth;
      const std::byte* line = ahead.piece + (ahead.cursor >> Lookahead::kFractionBits);
      ahead.cursor += ahead.step;
      _Pragma("GCC unroll 1") for (int k = 0; k < kBlockDepth; k += 2 * kPairsPerSweep) {
        UNROLLED for (int i = 0; i < kPairsPerSweep; ++i) {
          UNROLLED for (int j = 0; j < kLinesPerPair; ++j) {
            prefetch(line + (i * kLinesPerPair + j) * ahead.run_bytes);
          }
          Product::accumulate(activations + k + 2 * i, pair, tile);
          pair += kPairBytes<Product>;
        }
        line += kLineBytes;
      }
    }
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        store(sums + r * kPanelColumns + column + v * kLanes, tile[r][v]);
      }
    }
  }
  lookahead.cursor = ahead.cursor;
}

}  // namespace
}  // namespace truedraft
