// The products of coded weights, with activations as integers or as floats.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/quantized_tile.h"

namespace truedraft {
namespace {

class CodedProduct {
 public:
  static constexpr int kTileRows = 48;

  explicit CodedProduct(const Packed& weight)
      : coding_(coding_of(weight.format)),
        grid_(weight.grid),
        unpack_(unpacker_of(weight.format)) {}

  int group_blocks() const { return coding_.group; }
  int piece_blocks() const { return (72 << 10) / bytes_of(coding_.group) * coding_.group; }
  int64_t bytes_of(int blocks) const { return panel_bytes(coding_, blocks); }

 protected:
  // Calls `body(first, blocks, count)` with a few unpacked blocks at a time.
  template <class Body>
  INLINED void for_unpacked(const std::byte* piece, int blocks, Body body) const {
    Unpacked unpacked[kGroupBlocks];
    for (int first = 0; first < blocks; first += kGroupBlocks) {
      const Span some{first, min(first + kGroupBlocks, blocks)};
      unpack_(piece, some, {0, kPanelColumns}, grid_, unpacked);
      body(first, unpacked, some.end - first);
    }
  }

  const Coding& coding_;
  const uint32_t* const grid_;
  const Unpacker unpack_;
};

class IntegerActivations : public CodedProduct {
 public:
  using Staged = QuantizedBlock;
  using CodedProduct::CodedProduct;

  INLINED void stage(auto* to, int stride, const float* x, int count, int blocks, bool) const {
    float peak = kind_.by_group ? peak_of(x, count) : 0;
    for (; blocks > 0; --blocks, to += stride, x += kBlockDepth, count -= kBlockDepth) {
      if (!kind_.by_group) peak = peak_of(x, min(count, kBlockDepth));
      to->set(x, count, peak);
      to->sum_for(kind_, coding_.zero);
    }
  }

 private:
  const DotKind kind_ = dot_kind(coding_);
};

// A few rows multiply the codes as they decode them. For more, a group is unpacked once, and every
// row reads it from the cache.
class IntegerProduct : public IntegerActivations {
 public:
  explicit IntegerProduct(const Packed& weight)
      : IntegerActivations(weight),
        loops_(for_coding(weight.format, []<Coding C>() { return loops_for<C>(); })) {}

  int sweeps(int rows) const {
    return ceil_div(rows, rows <= loops_.coded_rows ? loops_.coded_height : kDotRows);
  }

  void multiply(const Staged* x, int rows, const std::byte* piece, int blocks, bool fresh,
                float* sums, Lookahead& ahead) const {
    if (fresh) __builtin_memset(sums, 0, rows * kPanelColumns * sizeof(float));
    if (rows <= loops_.coded_rows) return loops_.coded(x, rows, piece, grid_, blocks, sums, ahead);
    for_unpacked(piece, blocks, [&](int first, const Unpacked* unpacked, int count) {
      loops_.unpacked(x + first * rows, rows, {unpacked}, count, sums, ahead);
    });
  }

 private:
  struct Loops {
    int coded_rows;  // The most for which decoding in every tile is faster than unpacking.
    int coded_height;
    void (*coded)(const Staged*, int, const std::byte*, const uint32_t*, int, float*, Lookahead&);
    void (*unpacked)(const Staged*, int, UnpackedBlocks, int, float*, Lookahead&);
  };

  template <Coding C>
  static constexpr Loops loops_for() {
    if constexpr (C.levels == Coding::floating) {
      return {};
    } else {
      // Each height of tile is compiled for each coding, so the rarer ones decode for one row
      // alone.
      constexpr bool kCommon = C.bits >= 4 && C.subscale <= Coding::byte && kAccumulators > 8;
      constexpr DotKind K = dot_kind(C);
      constexpr int kHeight = kCommon ? decoding_rows(K) : 1;
      auto coded = [](const Staged* x, int rows, const std::byte* piece, const uint32_t* grid,
                      int blocks, float* sums, Lookahead& ahead) {
        multiply_rows<K, kHeight>(x, rows, CodedBlocks<C>{piece, grid}, blocks, sums, ahead);
      };
      if constexpr (kCommon && C.bits == 8) {
        return {kTileRows, kHeight, coded, nullptr};
      } else {
        const int tiles = kCommon && C.bits == 4 && C.levels == Coding::linear ? 3 : 1;
        return {tiles * kHeight, kHeight, coded, multiply_rows<K, kDotRows, UnpackedBlocks>};
      }
    }
  }

  const Loops loops_;
};

// Dequantizes each block once for all the rows of a tile. The chain is that of fp32 weights.
class DequantizedProduct : public CodedProduct {
 public:
  using Staged = F32Loop::Staged;

  using CodedProduct::CodedProduct;

  static constexpr int sweeps(int) { return 1; }

  static INLINED void stage(Staged* to, int stride, const float* x, int count, int blocks, bool) {
    for (int k = 0; k < blocks * kBlockDepth; k += kBlockDepth, to += stride) {
      F32Loop::stage(*to, x + k, count - k, false);
    }
  }

  void multiply(const Staged* x, int rows, const std::byte* piece, int blocks, bool fresh,
                float* sums, Lookahead& ahead) const {
    alignas(kLineBytes) float weights[kBlockDepth * kPanelColumns];
    const auto* block_of_floats = reinterpret_cast<const std::byte*>(weights);
    Lookahead idle{block_of_floats, 0, 0, 0};
    for_unpacked(piece, blocks, [&](int first, const Unpacked* unpacked, int count) {
      for (int i = 0; i < count; ++i, x += rows) {
        ahead.fetch<kBlockDepth * kPanelColumns>();
        for (int column = 0; column < kPanelColumns; column += kLanes) {
          unpacked[i].dequantize(coding_, column, weights);
        }
        for (int row = 0; row < rows; row += F32Loop::kTileRows) {
          UniformProduct<F32Loop>::multiply(x + row, min(rows - row, F32Loop::kTileRows),
                                            block_of_floats, 1, fresh && first + i == 0,
                                            sums + row * kPanelColumns, idle);
        }
      }
    });
  }
};

}  // namespace
}  // namespace truedraft
