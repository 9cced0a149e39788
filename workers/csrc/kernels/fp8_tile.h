// The inner loop for block-scaled FP8 and fp32 activations. A weight is dequantized to fp32, and
// the chain is that of any other floating-point product.
#pragma once

#include "kernels/float_tile.h"

namespace truedraft {
namespace {

// A block of a panel is a header, then e4m3 codes as [depth][32]. A scale covers at least 32
// outputs, so a panel meets at most two.
struct Fp8Loop : F32Loop {
  struct alignas(16) Header {
    float low, high;
    int32_t split;  // The first column with the second scale.
  };

  static constexpr int kBlockBytes = sizeof(Header) + kBlockDepth * kPanelColumns;
  static constexpr int kPieceBlocks = (66 << 10) / kBlockBytes;

  static INLINED Vec scales_at(const std::byte* block, int column) {
    const Header header = load<Header>(block);
    return (lane_numbers() + column < header.split ? splat(header.low) : splat(header.high)) *
           256.f;
  }

  // A code's bits, moved into an fp16, are 1/256 of its value, subnormal or not.
  static INLINED Vec level_at(const std::byte* block, int k, int column) {
    const std::byte* codes = block + sizeof(Header) + k * kPanelColumns + column;
    return from_f16(halves_from_int8(codes) << 7 & 0xBF80);
  }

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    constexpr int kSweeps = kPanelColumns / (V * kLanes), kTurnDepth = 8;
    constexpr int kTurnBytes =
        ceil_div(kBlockBytes / Lookahead::kRuns, kSweeps * kBlockDepth / kTurnDepth);
    const std::byte* line = ahead.advance();
    Vec scales[V];
    UNROLLED for (int v = 0; v < V; ++v) scales[v] = scales_at(block, column + v * kLanes);
    _Pragma("GCC unroll 1") for (int turn = 0; turn < kBlockDepth; turn += kTurnDepth) {
      UNROLLED for (int i = 0; i < kTurnDepth; ++i) {
        // A turn can be a little over a line long, so one fetch for each run would skip some.
        const int along = i / Lookahead::kRuns * Lookahead::kRuns * kTurnBytes / kTurnDepth;
        prefetch(line + i % Lookahead::kRuns * ahead.run_bytes + along);
        const int k = turn + (i ^ 1);
        Vec weights[V];
        UNROLLED for (int v = 0; v < V; ++v) {
          weights[v] = level_at(block, k, column + v * kLanes) * scales[v];
        }
        UNROLLED for (int r = 0; r < R; ++r) {
          const Vec activation = splat(x[r].values[k]);
          UNROLLED for (int v = 0; v < V; ++v) fma_in_place(activation, weights[v], sums[r][v]);
        }
      }
      line += kTurnBytes;
    }
  }
};

}  // namespace
}  // namespace truedraft
