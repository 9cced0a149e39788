// The inner loop of the floating-point matrix product: a few rows times a block of one panel.
//
// An output is one chain of fused multiply-adds over the depth, odd element of each pair first,
// as in `vdpbf16ps`. The chain may rest in memory between pieces, which changes no bit.
#pragma once

#include "kernels/matmul.h"
#include "kernels/weights.h"

namespace truedraft {
namespace {

constexpr int kFloatRows = kAccumulators / 2;

// As many vectors of a panel as the registers can sum for this many rows.
constexpr int tile_vectors(int rows) {
  int vectors = kPanelColumns / kLanes;
  while (vectors > 2 && vectors * (rows + 1) > kAccumulators) vectors /= 2;
  return vectors;
}

constexpr int sweeps_of(int rows) { return kPanelColumns / kLanes / tile_vectors(rows); }

// Where a tile's vector of columns is, in panels that are `PanelBytes` apart.
template <class Weights, int PanelBytes>
constexpr int offset_of(int vector) {
  const int column = vector * kLanes;
  return column / kPanelColumns * PanelBytes + column % kPanelColumns * Weights::kColumnBytes;
}

// One row's block of activations.
struct FloatBlock {
  float values[kBlockDepth];

  INLINED void set(int k, Vec x) { store(values + k, x); }
};

template <int R, int V>
INLINED void add_depth(const FloatBlock* x, int k, const Vec (&weights)[V], Vec (&sums)[R][V]) {
  UNROLLED for (int r = 0; r < R; ++r) {
    const Vec activation = splat(x[r].values[k]);
    UNROLLED for (int v = 0; v < V; ++v) fma_in_place(activation, weights[v], sums[r][v]);
  }
}

// Multiplies fp32 activations by weights widened to fp32.
template <class Weights>
struct Widening : Weights {
  using Staged = FloatBlock;

  template <int PanelBytes = 0, int R, int V>
  static INLINED void accumulate(const Staged* x, int k, const std::byte* pair, Vec (&sums)[R][V]) {
    UNROLLED for (int odd = 1; odd >= 0; --odd) {
      // Reading the pair again is cheaper than holding it in registers that the sums need.
      if constexpr (kLanes < 16) asm("" : "+r"(pair));
      Vec weights[V];
      UNROLLED for (int v = 0; v < V; ++v) {
        const std::byte* columns = pair + offset_of<Weights, PanelBytes>(v);
        weights[v] = Weights::template at_depth<kPanelColumns>(columns, odd);
      }
      add_depth(x, k + odd, weights, sums);
    }
  }
};

struct Bf16Block {
  uint16_t values[kBlockDepth];

  INLINED void set(int k, Vec x) { store(values + k, to_bf16(x)); }
};

#if defined(__AVX512BF16__)
// Multiplies bf16 pairs by bf16 pairs.
struct PairedBf16 : Reader<Format::bf16> {
  using Staged = Bf16Block;

  template <int PanelBytes = 0, int R, int V>
  static INLINED void accumulate(const Staged* x, int k, const std::byte* pair, Vec (&sums)[R][V]) {
    Bits weights[V];
    UNROLLED for (int v = 0; v < V; ++v) weights[v] =
        load<Bits>(pair + offset_of<PairedBf16, PanelBytes>(v));
    UNROLLED for (int r = 0; r < R; ++r) {
      const Bits activations = load<uint32_t>(x[r].values + k) + Bits{};
      UNROLLED for (int v = 0; v < V; ++v) {
        sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)activations, (__m512bh)weights[v]);
      }
    }
  }
};
#endif

template <class Pairs>
struct FloatLoop {
  using Staged = typename Pairs::Staged;

  static constexpr int kPairBytes = 2 * kPanelColumns * Pairs::kElementBytes;
  static constexpr int kBlockBytes = kBlockDepth / 2 * kPairBytes;

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* piece, int block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    constexpr int kLinesPerPair = ceil_div(kPairBytes / kLineBytes, sweeps_of(R));
    constexpr int kLinesPerTurn = max(Lookahead::kRuns, kLinesPerPair);
    constexpr int kPairsPerTurn = kLinesPerTurn / kLinesPerPair;
    const std::byte* pair = piece + block * kBlockBytes + column * Pairs::kColumnBytes;
    const std::byte* line = ahead.advance();
    _Pragma("GCC unroll 1") for (int k = 0; k < kBlockDepth; k += 2 * kPairsPerTurn) {
      UNROLLED for (int i = 0; i < kPairsPerTurn; ++i) {
        UNROLLED for (int j = 0; j < kLinesPerPair; ++j) {
          ahead.fetch_floats(line, i * kLinesPerPair + j);
        }
        Pairs::accumulate(x, k + 2 * i, pair, sums);
        pair += kPairBytes;
      }
      line += kLinesPerTurn / Lookahead::kRuns * kLineBytes;
    }
  }
};

// R rows times a piece of `Columns` columns, V vectors of them at a time. `x` is [blocks][R].
template <class Loop, int R, int V, int Columns, class Ahead>
__attribute__((noinline)) void multiply_tile(const typename Loop::Staged* x, const std::byte* piece,
                                             int blocks, bool fresh, float* sums, Ahead ahead) {
  for (int column = 0; column < Columns; column += V * kLanes) {
    Vec tile[R][V];
    EACH_SUM tile[r][v] = fresh ? Vec{} : load(sums + r * kStripColumns + column + v * kLanes);
    for (int block = 0; block < blocks; ++block) {
      Loop::accumulate(x + block * R, piece, block, column, tile, ahead);
    }
    EACH_SUM store(sums + r * kStripColumns + column + v * kLanes, tile[r][v]);
  }
}

// Each tile reads one panel's weights as they are stored.
template <class Loop>
void multiply_stored(Tiles<const typename Loop::Staged> x, const Strip& strip,
                     const Upcoming& next) {
  Lookahead ahead(next, x.count * sweeps_of(x.rows / x.count) * x.blocks);
  x.each([&](auto* tile, int row, int height) {
    with_constant<kFloatRows>(height, [&](auto r) {
      multiply_tile<Loop, r.value, tile_vectors(r.value), kPanelColumns>(
          tile, strip.pieces[0], x.blocks, strip.fresh, strip.sums + row * kStripColumns, ahead);
    });
    ahead.skip(sweeps_of(height) * x.blocks);
  });
}

constexpr int kStripVectors = 2 * kStripPanels;
constexpr int kStripRows = kAccumulators / kStripVectors;

// Some blocks of a strip, which stay in L1 while the activations come from L2, a block ahead.
template <class Pairs>
struct CachedLoop {
  using Staged = typename Pairs::Staged;

  static constexpr int kBlocks = 4 * sizeof(FloatBlock) / sizeof(Staged);
  static constexpr int kPairBytes = FloatLoop<Pairs>::kPairBytes;
  static constexpr int kPanelBytes = kBlocks * FloatLoop<Pairs>::kBlockBytes;

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* piece, int block, int column,
                                 Vec (&sums)[R][V], Trickle& ahead) {
    constexpr int kTurnDepth = 8, kTurnBytes = R * sizeof(Staged) * kTurnDepth / kBlockDepth;
    const std::byte* pair =
        piece + block * FloatLoop<Pairs>::kBlockBytes + column * Pairs::kColumnBytes;
    const auto* later = reinterpret_cast<const std::byte*>(x + R);
    ahead.fetch();
    _Pragma("GCC unroll 1") for (int k = 0; k < kBlockDepth; k += kTurnDepth, later += kTurnBytes) {
      UNROLLED for (int i = 0; i < kTurnBytes; i += kLineBytes) __builtin_prefetch(later + i);
      UNROLLED for (int i = 0; i < kTurnDepth; i += 2, pair += kPairBytes) {
        Pairs::template accumulate<kPanelBytes>(x, k + i, pair, sums);
      }
    }
  }
};

// Writes a block of a piece of one panel as the tiles of many rows read them.
using Widener = void (*)(const Packed&, const std::byte* piece, int block, std::byte* out);

// Widens each weight once for all the rows.
template <class Pairs = Widening<Reader<Format::f32>>>
void multiply_widened(Tiles<const typename Pairs::Staged> x, const Packed& weight, Widener widen,
                      const Strip& strip, const Upcoming& next) {
  using Loop = CachedLoop<Pairs>;
  constexpr int kSweeps = kStripColumns / (kStripVectors * kLanes);
  alignas(kLineBytes) std::byte widened[kStripPanels][Loop::kPanelBytes];
  Pacer<kSweeps * Loop::kBlocks> pacer(
      next, (x.count + kStripPanels) * ceil_div(x.blocks, Loop::kBlocks));
  for (int first = 0; first < x.blocks; first += Loop::kBlocks) {
    const int blocks = min(Loop::kBlocks, x.blocks - first);
    for (int i = 0; i < kStripPanels; ++i) {
      Trickle ahead = pacer.for_call();
      for (int block = 0; block < blocks; ++block) {
        UNROLLED for (int sweep = 0; sweep < kSweeps; ++sweep) ahead.fetch();
        widen(weight, strip.pieces[i], first + block,
              widened[i] + block * FloatLoop<Pairs>::kBlockBytes);
      }
    }
    x.each([&](auto* tile, int row, int height) {
      const Trickle ahead = pacer.for_call({row, first + blocks == x.blocks ? row + height : row});
      with_constant<kStripRows>(height, [&](auto r) {
        multiply_tile<Loop, r.value, kStripVectors, kStripColumns>(
            tile + first * height, widened[0], blocks, strip.fresh && first == 0,
            strip.sums + row * kStripColumns, ahead);
      });
    });
  }
}

constexpr int kWidenedBlocks = CachedLoop<Widening<Reader<Format::f32>>>::kBlocks;

template <class Block, int FewRows>
struct FloatActivations {
  using Staged = Block;

  static constexpr bool in_strips(int rows) { return rows > FewRows; }
  static constexpr int tiles_for(int rows) {
    return in_strips(rows) ? ceil_div(rows, kStripRows) : ceil_div(rows, kFloatRows);
  }

  static INLINED void stage(Block* to, int stride, const float* x, int blocks, bool rounded) {
    for (; blocks > 0; --blocks, to += stride, x += kBlockDepth) {
      UNROLLED for (int k = 0; k < kBlockDepth; k += kLanes) {
        const Vec part = load(x + k);
        to->set(k, rounded ? round_to_bf16(part) : part);
      }
    }
  }
};

// The product of weights in bf16, f16 or fp32. Three tiles widen them for themselves in no more
// time than it takes to store them widened.
template <class Pairs>
struct FloatProduct : FloatActivations<typename Pairs::Staged, 3 * kFloatRows> {
  using Loop = FloatLoop<Pairs>;

  static constexpr bool kPaired = sizeof(typename Pairs::Staged) < sizeof(FloatBlock);
  static constexpr int kCachedBlocks = CachedLoop<Pairs>::kBlocks;

  static constexpr int group_blocks() { return 1; }
  static constexpr int piece_blocks() { return 32; }
  static constexpr int64_t bytes_of(int blocks) { return int64_t{blocks} * Loop::kBlockBytes; }

  static void multiply(Tiles<const typename Pairs::Staged> x, const Strip& strip,
                       const Upcoming& next) {
    if (!FloatProduct::in_strips(x.rows)) return multiply_stored<Loop>(x, strip, next);
    if constexpr (kPaired) {
      multiply_widened<Pairs>(x, {}, copy, strip, next);
    } else {
      multiply_widened(x, {}, widen, strip, next);
    }
  }

 private:
  static void copy(const Packed&, const std::byte* piece, int block, std::byte* out) {
    __builtin_memcpy(out, piece + bytes_of(block), bytes_of(1));
  }

  static void widen(const Packed&, const std::byte* piece, int block, std::byte* out) {
    const std::byte* pair = piece + bytes_of(block);
    _Pragma("GCC unroll 2") for (int k = 0; k < kBlockDepth; k += 2, pair += Loop::kPairBytes) {
      UNROLLED for (int odd = 0; odd < 2; ++odd) {
        UNROLLED for (int column = 0; column < kPanelColumns; column += kLanes) {
          const std::byte* from = pair + column * Pairs::kColumnBytes;
          store(out, Pairs::template at_depth<kPanelColumns>(from, odd));
          out += sizeof(Vec);
        }
      }
    }
  }
};

}  // namespace
}  // namespace truedraft
