// The inner loop of the floating-point matrix product: a few rows times a block of one panel.
//
// An output is one chain of fused multiply-adds over the depth, odd element of each pair first,
// as in `vdpbf16ps`. The chain may rest in memory between pieces, which changes no bit.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/weights.h"

namespace truedraft {
namespace {

// Multiplies fp32 activations by weights widened to fp32.
template <class Weights>
struct Widening : Weights {
  using Element = float;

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
        UNROLLED for (int v = 0; v < V; ++v) fma_in_place(activation, weights[v], sums[r][v]);
      }
    }
  }
};

#if defined(__AVX512BF16__)
// Multiplies bf16 pairs by bf16 pairs.
struct PairedBf16 : Reader<Format::bf16> {
  using Element = uint16_t;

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

// A few rows times a piece of one panel. `x` is [blocks][R] and `sums` is [R][32].
template <class Loop, int R>
__attribute__((noinline)) void multiply_tile(const typename Loop::Staged* x, const std::byte* piece,
                                             int blocks, bool fresh, float* sums,
                                             Lookahead& lookahead) {
  constexpr int V = Loop::tile_vectors(R);
  Lookahead ahead = lookahead;
  for (int column = 0; column < kPanelColumns; column += V * kLanes) {
    Vec tile[R][V];
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        tile[r][v] = fresh ? Vec{} : load(sums + r * kPanelColumns + column + v * kLanes);
      }
    }
    for (int block = 0; block < blocks; ++block) {
      Loop::accumulate(x + block * R, piece + block * Loop::kBlockBytes, column, tile, ahead);
    }
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        store(sums + r * kPanelColumns + column + v * kLanes, tile[r][v]);
      }
    }
  }
  lookahead.cursor = ahead.cursor;
}

// A product whose blocks all have one size. Unless `Loop` has its own `multiply`, a tile's sums
// stay in registers over a whole piece.
template <class Loop>
struct UniformProduct : Loop {
  static constexpr int group_blocks() { return 1; }
  static constexpr int piece_blocks() { return Loop::kPieceBlocks; }
  static constexpr int64_t bytes_of(int blocks) { return int64_t{blocks} * Loop::kBlockBytes; }
  static constexpr int sweeps(int rows) {
    return kPanelColumns / kLanes / Loop::tile_vectors(rows);
  }

  static INLINED void stage(typename Loop::Staged* to, int, const float* x, int count, int,
                            bool rounded) {
    Loop::stage(*to, x, count, rounded);
  }

  static INLINED void multiply(const typename Loop::Staged* x, int rows, const std::byte* piece,
                               int blocks, bool fresh, float* sums, Lookahead& ahead) {
    if constexpr (requires { &Loop::multiply; }) {
      Loop::multiply(x, rows, piece, blocks, fresh, sums, ahead);
    } else {
      with_constant<Loop::kTileRows>(rows, [&](auto height) {
        multiply_tile<Loop, height.value>(x, piece, blocks, fresh, sums, ahead);
      });
    }
  }
};

template <class Pairs>
struct FloatLoop {
  struct Staged {
    typename Pairs::Element values[kBlockDepth];
  };

  static constexpr int kPairBytes = 2 * kPanelColumns * Pairs::kElementBytes;
  static constexpr int kBlockBytes = kBlockDepth / 2 * kPairBytes;
  static constexpr int kPieceBlocks = 32;
  static constexpr int kTileRows = kAccumulators / 2;

  // As many vectors of a panel as the registers can sum for this many rows.
  static constexpr int tile_vectors(int rows) {
    int vectors = kPanelColumns / kLanes;
    while (vectors > 2 && vectors * (rows + 1) > kAccumulators) vectors /= 2;
    return vectors;
  }

  static INLINED void stage(Staged& to, const float* x, int count, bool rounded) {
    for (int k = 0; k < kBlockDepth; k += kLanes) {
      const Vec part = load_up_to(x + k, count - k);
      Pairs::stage(to.values + k, rounded ? round_to_bf16(part) : part);
    }
  }

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    constexpr int kSweeps = kPanelColumns / (V * kLanes);
    constexpr int kLinesPerPair = ceil_div(kPairBytes / kLineBytes, kSweeps);
    constexpr int kLinesPerTurn = max(Lookahead::kRuns, kLinesPerPair);
    constexpr int kPairsPerTurn = kLinesPerTurn / kLinesPerPair;
    const auto* activations = reinterpret_cast<const typename Pairs::Element*>(x);
    const std::byte* pair = block + column * Pairs::kColumnBytes;
    const std::byte* line = ahead.advance();
    _Pragma("GCC unroll 1") for (int k = 0; k < kBlockDepth; k += 2 * kPairsPerTurn) {
      UNROLLED for (int i = 0; i < kPairsPerTurn; ++i) {
        UNROLLED for (int j = 0; j < kLinesPerPair; ++j) {
          ahead.fetch_floats(line, i * kLinesPerPair + j);
        }
        Pairs::accumulate(activations + k + 2 * i, pair, sums);
        pair += kPairBytes;
      }
      line += kLinesPerTurn / Lookahead::kRuns * kLineBytes;
    }
  }
};

using F32Loop = FloatLoop<Widening<Reader<Format::f32>>>;

}  // namespace
}  // namespace truedraft
