// The product of many rows and codes of a whole byte, on AVX2. Its multiplication of bytes needs
// help with signs there, so it is faster to widen a block to 16 bits once for all the rows.
#pragma once

#include "kernels/coded_products.h"

namespace truedraft {
namespace {

class WidenedProduct : public IntegerActivations {
 public:
  static constexpr int kCachedBlocks = 8;

  struct Staged : QuantizedBlock {
    int32_t pairs[2][kQuads];  // The even depths of each quad, and then the odd ones.
  };
  static_assert(sizeof(Staged) <= kBlockDepth * sizeof(float), "Python stages a block in as much");

  using IntegerActivations::IntegerActivations;

  static bool suits(const Matmul& op) {
    const DotKind kind = dot_kind(coding_of(op.weight.format));
    const int rows = *op.out.count / (op.starts ? op.groups : 1);
    return rows >= kLeastRows && kind.whole_bytes && !kind.by_group && !kind.has_offsets;
  }

  static constexpr bool in_strips(int) { return false; }
  static constexpr int tiles_for(int) { return 1; }
  // Few enough for their activations to stay in the cache.
  static constexpr int piece_blocks() { return 16; }

  INLINED void stage(Staged* to, int stride, const float* x, int blocks, bool) const {
    IntegerActivations::stage(to, stride, x, blocks, false);
    for (; blocks > 0; --blocks, to += stride) widen_pairs(load<Bits>(to->values), to->pairs);
  }

  void multiply(Tiles<const Staged> tile, const Strip& strip, const Upcoming& next) const {
    const std::byte* piece = strip.pieces[0];
    float* sums = strip.sums;
    const Staged* x = tile.start;
    const int rows = tile.rows;
    Lookahead ahead(next, tile.blocks);
    if (strip.fresh) clear_sums(sums, rows, 1);
    for (int index = 0; index < tile.blocks; ++index, x += rows) {
      ahead.fetch<kBlockDepth * kPanelColumns>();
      Unpacked block;
      unpack(piece, index, block);
      Pairs pairs;
      for (int quad = 0; quad < kQuads; ++quad) {
        UNROLLED for (int v = 0; v < V; ++v) {
          widen_pairs(block.quad(quad, v * kLanes) ^ 0x80808080u, pairs[quad][v]);
        }
      }
      for (int row = 0; row < rows; row += kDotRows) {
        with_constant<kDotRows>(
            min(rows - row, kDotRows), [&](auto r) __attribute__((always_inline)) {
              add_rows<r.value>(x + row, block, pairs, sums + row * kPanelColumns);
            });
      }
    }
  }

 private:
  static constexpr int kLeastRows = 20;
  static constexpr int V = kPanelColumns / kLanes;
  using Pairs = Ints[kQuads][V][2];

  static INLINED void widen_pairs(Bits bytes, auto& to) {
    store(&to[0], (Shorts)bytes << 8 >> 8);
    store(&to[1], (Shorts)bytes >> 8);
  }

  template <int R>
  static INLINED void add_rows(const Staged* x, const Unpacked& block, const Pairs& pairs,
                               float* sums) {
    Ints dots[R][V];
    UNROLLED for (int step = 0; step < 2 * kQuads; ++step) {
      UNROLLED for (int r = 0; r < R; ++r) {
        const Ints activations = x[r].pairs[step % 2][step / 2] + Ints{};
        UNROLLED for (int v = 0; v < V; ++v) {
          // Beside the sums, only two vectors of weights fit in registers. GCC would spill sums.
          const Ints& weights = pairs[step / 2][v][step % 2];
          Ints products;
          if (v < 2)
            asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(activations), "x"(weights));
          else
            asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(activations), "m"(weights));
          dots[r][v] = step ? dots[r][v] + products : products;
          asm volatile("" : "+x"(dots[r][v]));
        }
      }
      asm("" ::: "memory");
    }
    EACH_SUM {
      float* sum = sums + r * kPanelColumns + v * kLanes;
      store(sum, add_block<DotKind{}>(load(sum), dots[r][v], Ints{}, block, v * kLanes, x[r]));
    }
  }
};

}  // namespace
}  // namespace truedraft
