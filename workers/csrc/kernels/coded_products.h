// The products of coded weights, with activations as integers or as floats.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/quantized_tile.h"

namespace truedraft {
namespace {

class CodedProduct {
 public:
  explicit CodedProduct(const Packed& weight)
      : weight_(weight), coding_(coding_of(weight.format)) {}

  int group_blocks() const { return coding_.group; }
  int piece_blocks() const { return (72 << 10) / bytes_of(coding_.group) * coding_.group; }
  int64_t bytes_of(int blocks) const { return panel_bytes(coding_, blocks); }

 protected:
  const Packed& weight_;
  const Coding& coding_;
};

class IntegerActivations : public CodedProduct {
 public:
  using Staged = QuantizedBlock;
  using CodedProduct::CodedProduct;

  INLINED void stage(auto* to, int stride, const float* x, int blocks, bool) const {
    const DotKind kind = kind_;
    auto* const first = to;
    Rounding rounding(kind.by_group ? peak_of(x, blocks * kBlockDepth) : 0);
    bool narrow = true;
    for (; blocks > 0; --blocks, to += stride, x += kBlockDepth) {
      if (!kind.by_group) rounding = Rounding(peak_of(x, kBlockDepth));
      to->set(x, rounding, kind, coding_);
      narrow &= to->narrow;
    }
    first->narrow = narrow;
  }

 protected:
  INLINED void unpack(const std::byte* piece, int block, Unpacked& out) const {
    unpack_(piece, block, {0, kPanelColumns}, weight_.grid, out);
  }

  const DotKind kind_ = dot_kind(coding_);

 private:
  const Unpacker unpack_ = unpacker_of(weight_.format);
};

// A few rows multiply the codes as they decode them. For more, some blocks are unpacked once, and
// every tile reads them from L1.
class IntegerProduct : public IntegerActivations {
 public:
  static constexpr int kCachedBlocks = kUnpackedBlocks;

  explicit IntegerProduct(const Packed& weight)
      : IntegerActivations(weight),
        loops_(for_coding(weight.format, []<Coding C>() { return loops_for<C>(); })) {}

  bool in_strips(int rows) const { return rows > loops_.coded_rows; }
  int tiles_for(int rows) const {
    return ceil_div(rows, in_strips(rows) ? unpacked_rows(kind_) : loops_.coded_height);
  }

  void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) const {
    if (strip.fresh) clear_sums(strip.sums, x.rows, in_strips(x.rows) ? kStripPanels : 1);
    if (!in_strips(x.rows)) {
      return loops_.coded(x, strip.pieces[0], weight_.grid, strip.sums, next);
    }
    Unpacked unpacked[kStripPanels][kCachedBlocks];
    DotPacer pacer(next, (x.count + kStripPanels) * ceil_div(x.blocks, kCachedBlocks));
    for (int first = 0; first < x.blocks; first += kCachedBlocks) {
      const Span blocks{first, min(first + kCachedBlocks, x.blocks)};
      for (int i = 0; i < kStripPanels; ++i) {
        Trickle ahead = pacer.for_call();
        for (int block = first; block < blocks.end; ++block) {
          UNROLLED for (int sweep = 0; sweep < kDotSweeps; ++sweep) ahead.fetch();
          unpack(strip.pieces[i], block, unpacked[i][block - first]);
        }
      }
      loops_.unpacked(x, blocks, {unpacked[0]}, strip.sums, pacer);
    }
  }

 private:
  struct Loops {
    int coded_rows;  // The most for which decoding in every tile is faster than unpacking.
    int coded_height;
    void (*coded)(Tiles<const Staged>, const std::byte*, const uint32_t*, float*, const Upcoming&);
    void (*unpacked)(Tiles<const Staged>, Span, UnpackedBlocks, float*, DotPacer&);
  };

  template <Coding C, int Height>
  static void multiply_coded(Tiles<const Staged> x, const std::byte* piece, const uint32_t* grid,
                             float* sums, const Upcoming& next) {
    auto multiply = [&](auto least, auto ahead) {
      for (int first = 0; first < x.blocks; first += kCachedBlocks) {
        const Span blocks{first, min(first + kCachedBlocks, x.blocks)};
        multiply_tiles<dot_kind(C), Height, least.value>(
            x, blocks, CodedBlocks<C>{piece, grid}.from(first), sums, ahead);
      }
    };
    if constexpr (kLanes == 16 && Height > 1 && is_cheap(C)) {
      if (x.count > 1) {
        return multiply(Constant<Height / 2>{},
                        DotPacer(next, x.count * ceil_div(x.blocks, kCachedBlocks)));
      }
    }
    multiply(Constant<1>{}, Lookahead(next, x.count * x.blocks));
  }

  // To decode in each of three tiles.
  static constexpr bool is_cheap(const Coding& c) {
    return c.bits == 8 || (c.bits == 4 && c.levels == Coding::linear);
  }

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
      if constexpr (kCommon && C.bits == 8 && kSumsInPairs) {
        return {kBandRows, kHeight, multiply_coded<C, kHeight>, nullptr};
      } else {
        return {(kCommon && is_cheap(C) ? 3 : 1) * kHeight, kHeight, multiply_coded<C, kHeight>,
                multiply_tiles<K, unpacked_rows(K), 1, UnpackedBlocks, DotPacer>};
      }
    }
  }

  const Loops loops_;
};

// Dequantizes each block once for all the rows. The chain is that of fp32 weights.
struct DequantizedProduct : CodedProduct, FloatActivations<FloatBlock, 0> {
  static constexpr int kCachedBlocks = kGroupBlocks;

  using CodedProduct::CodedProduct;

  void multiply(Tiles<const FloatBlock> x, const Strip& strip, const Upcoming& next) const {
    multiply_widened(x, weight_, widen, strip, next);
  }

 private:
  static void widen(const Packed& weight, const std::byte* piece, int block, std::byte* out) {
    Unpacked unpacked;
    unpacker_of(weight.format)(piece, block, {0, kPanelColumns}, weight.grid, unpacked);
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      unpacked.dequantize(coding_of(weight.format), column, reinterpret_cast<float*>(out));
    }
  }
};

}  // namespace
}  // namespace truedraft
