// The inner loop for published codes and fp32 activations. A weight is its level times its scale,
// rounded to fp32, and the chain is that of any other floating-point product.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/published.h"

namespace truedraft {
namespace {

template <class Coded>
struct ScaledProduct : FloatProduct<Widening<Reader<Format::f32>>> {
  static constexpr int kBlockBytes = Coded::kBlockBytes;
  static constexpr int kPieceBlocks = (66 << 10) / kBlockBytes;

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    constexpr int kSweeps = kPanelColumns / (V * kLanes), kTurnDepth = 8;
    constexpr int kTurnBytes =
        ceil_div(kBlockBytes / Lookahead::kRuns, kSweeps * kBlockDepth / kTurnDepth);
    const std::byte* line = ahead.advance();
    Vec scales[V];
    UNROLLED for (int v = 0; v < V; ++v) scales[v] = Coded::scales_at(block, column + v * kLanes);
    _Pragma("GCC unroll 1") for (int turn = 0; turn < kBlockDepth; turn += kTurnDepth) {
      UNROLLED for (int i = 0; i < kTurnDepth; ++i) {
        // A turn can be a little over a line long, so one fetch for each run would skip some.
        const int along = i / Lookahead::kRuns * Lookahead::kRuns * kTurnBytes / kTurnDepth;
        prefetch(line + i % Lookahead::kRuns * ahead.run_bytes + along);
        const int k = turn + (i ^ 1);
        Vec weights[V];
        UNROLLED for (int v = 0; v < V; ++v) {
          weights[v] = Coded::level_at(block, k, column + v * kLanes) * scales[v];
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
