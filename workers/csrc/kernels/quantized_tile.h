// The inner loop of the quantized matrix product. Integer sums are exact, however the instruction
// set forms them, and `add_block` and `add_group` are the only rules for what follows.
#pragma once

#include "kernels/integer_dot.h"
#include "kernels/lookahead.h"

namespace truedraft {
namespace {

template <DotKind K, class Block>
INLINED Vec add_offsets(Vec sum, const Block& block, int column, const QuantizedBlock& x) {
  UNROLLED for (int part = 0; part < K.parts; ++part) {
    sum = fma(block.offset(part, column), splat(x.totals[part]), sum);
  }
  return sum;
}

// Adds the dot product of each part of a block.
template <DotKind K, class Block>
INLINED Vec add_block(Vec sum, Ints first_dot, Ints second_dot, const Block& block, int column,
                      const QuantizedBlock& x) {
  const Vec first = __builtin_convertvector(first_dot, Vec);
  if constexpr (K.parts == 1) {
    sum = fma(first, block.scale(0, column) * x.scale, sum);
  } else {
    const Vec second = __builtin_convertvector(second_dot, Vec);
    const Vec both = fma(second, block.scale(1, column), first * block.scale(0, column));
    sum = fma(both, splat(x.scale), sum);
  }
  if constexpr (K.has_offsets) sum = add_offsets<K>(sum, block, column, x);
  return sum;
}

// Adds the sum of a group's dot products, each times its multiplier. Its offsets follow in order.
template <class Block>
INLINED Vec add_group(Vec sum, Ints dots, const Block& first, int column, const QuantizedBlock& x) {
  return fma(__builtin_convertvector(dots, Vec), first.scale(0, column) * x.scale, sum);
}

constexpr int kDotVectors = 2;
constexpr int kDotSweeps = kPanelColumns / (kDotVectors * kLanes);
constexpr int kDotRows = kAccumulators / (2 * kDotVectors);

#define EACH_SUM UNROLLED for (int v = 0; v < V; ++v) UNROLLED for (int r = 0; r < R; ++r)

// R rows by a few vectors of columns, whose sums stay in registers.
template <DotKind K, int R>
struct DotTile {
  static constexpr int V = kDotVectors;

  // `x` is [blocks][stride], and `block_at` gives each block, coded or unpacked.
  template <class BlockAt>
  static INLINED void multiply(const QuantizedBlock* x, int stride, BlockAt block_at, int blocks,
                               float* sums, Lookahead& ahead) {
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanelColumns; column += V * kLanes) {
      if constexpr (K.by_group) {
        for (int first = 0; first < blocks; first += kGroupBlocks) {
          multiply_group(x + first * stride, stride, block_at.from(first),
                         min(kGroupBlocks, blocks - first), column, sums, ahead);
        }
      } else {
        multiply_blocks(x, stride, block_at, blocks, column, sums, ahead);
      }
    }
  }

 private:
  template <class Block>
  static INLINED void sum_part(const QuantizedBlock* x, const Block& block, int part, int column,
                               Ints (&sums)[R][V]) {
    constexpr int kRuns = kQuads / K.parts / K.run;
    UNROLLED for (int run = part * kRuns; run < (part + 1) * kRuns; ++run) {
      Dot<K> dots[R][V];
      EACH_SUM dots[r][v].begin(x[r].starts[run % 4]);
      UNROLLED for (int step = 0; step < K.run; ++step) {
        const int quad = run * K.run + step;
        Bits codes[V];
        UNROLLED for (int v = 0; v < V; ++v) codes[v] = block.quad(quad, column + v * kLanes);
        UNROLLED for (int r = 0; r < R; ++r) {
          const Ints activations = load<int32_t>(x[r].values + 4 * quad) + Ints{};
          UNROLLED for (int v = 0; v < V; ++v) dots[r][v].add(codes[v], activations);
        }
        // Reading a word again is cheaper than holding it in a register that the sums need.
        asm("" ::: "memory");
      }
      EACH_SUM {
        const Ints multiplier = K.by_group ? block.multiplier(part, column + v * kLanes) : Ints{};
        dots[r][v].add_to(sums[r][v], multiplier);
      }
    }
  }

  template <class Blocks>
  static INLINED void multiply_blocks(const QuantizedBlock* x, int stride, Blocks block_at,
                                      int blocks, int column, float* sums, Lookahead& ahead) {
    Vec tile[R][V];
    EACH_SUM tile[r][v] = load(at(sums, r, column + v * kLanes));
    _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index, x += stride) {
      ahead.fetch<Blocks::kBytes / kDotSweeps>();
      const auto& block = block_at(index);
      Ints dots[K.parts][R][V];
      UNROLLED for (int part = 0; part < K.parts; ++part) {
        EACH_SUM dots[part][r][v] = Ints{};
        sum_part(x, block, part, column, dots[part]);
      }
      EACH_SUM {
        tile[r][v] = add_block<K>(tile[r][v], dots[0][r][v], dots[K.parts - 1][r][v], block,
                                  column + v * kLanes, x[r]);
      }
    }
    EACH_SUM store(at(sums, r, column + v * kLanes), tile[r][v]);
  }

  template <class Blocks>
  static INLINED void multiply_group(const QuantizedBlock* x, int stride, Blocks group, int blocks,
                                     int column, float* sums, Lookahead& ahead) {
    Ints dots[R][V];
    EACH_SUM dots[r][v] = Ints{};
    _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index) {
      ahead.fetch<Blocks::kBytes / kDotSweeps>();
      UNROLLED for (int part = 0; part < K.parts; ++part) {
        sum_part(x + index * stride, group.near(index), part, column, dots);
      }
    }
    Vec tile[R][V];
    EACH_SUM {
      const int own = column + v * kLanes;
      tile[r][v] = add_group(load(at(sums, r, own)), dots[r][v], group.near(0), own, x[r]);
    }
    if constexpr (K.has_offsets) {
      _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index, x += stride) {
        EACH_SUM {
          tile[r][v] = add_offsets<K>(tile[r][v], group.near(index), column + v * kLanes, x[r]);
        }
      }
    }
    EACH_SUM store(at(sums, r, column + v * kLanes), tile[r][v]);
  }

  static INLINED float* at(float* sums, int row, int column) {
    return sums + row * kPanelColumns + column;
  }
};

// Divides the rows evenly among tiles of at most `Height`.
template <DotKind K, int Height, class Blocks>
__attribute__((noinline)) void multiply_rows(const QuantizedBlock* x, int rows, Blocks from,
                                             int blocks, float* sums, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  for (int row = 0, tiles = ceil_div(rows, Height); row < rows; --tiles) {
    const int height = (rows - row) / tiles;
    with_constant<Height>(height, [&](auto r) __attribute__((always_inline)) {
      DotTile<K, r.value>::multiply(x + row, rows, from, blocks, sums + row * kPanelColumns, ahead);
    });
    row += height;
  }
  lookahead.cursor = ahead.cursor;
}

}  // namespace
}  // namespace truedraft
