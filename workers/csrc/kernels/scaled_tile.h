// The inner loops for quantized weights and fp32 activations. A weight is dequantized to fp32, and
// the chain is that of any other floating-point product.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/quantized_tile.h"

namespace truedraft {
namespace {

using F32Loop = FloatLoop<Widening<Reader<Format::f32>>>;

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

// Dequantizes each block once for all the rows of a tile.
class DequantizedProduct : public CodedProduct {
 public:
  using Staged = F32Loop::Staged;

  static constexpr int kTileRows = 48;

  explicit DequantizedProduct(const Packed& weight)
      : CodedProduct(weight), dequantize_(dequantizer_of(weight.format)) {}

  static constexpr int sweeps(int) { return 1; }

  static INLINED void stage(Staged& to, const float* x, int count, bool) {
    F32Loop::stage(to, x, count, false);
  }

  void multiply(const Staged* x, int rows, const std::byte* piece, int blocks, bool fresh,
                float* sums, Lookahead& ahead) const {
    alignas(kLineBytes) float weights[kBlockDepth * kPanelColumns];
    const auto* block_of_floats = reinterpret_cast<const std::byte*>(weights);
    Lookahead idle{block_of_floats, 0, 0, 0};
    for (int block = 0; block < blocks; ++block, x += rows) {
      ahead.fetch<kBlockDepth * kPanelColumns>();
      dequantize_(piece, block, grid_, {0, kPanelColumns}, weights);
      for (int row = 0; row < rows; row += F32Loop::kTileRows) {
        UniformProduct<F32Loop>::multiply(x + row, min(rows - row, F32Loop::kTileRows),
                                          block_of_floats, 1, fresh && block == 0,
                                          sums + row * kPanelColumns, idle);
      }
    }
  }

 private:
  const Dequantizer dequantize_;
};

}  // namespace
}  // namespace truedraft
