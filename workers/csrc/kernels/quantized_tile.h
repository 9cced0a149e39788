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

constexpr int kDotRows = kAccumulators / 4;

// For tiles that decode, which costs more than multiplying a row does. With few registers, sums of
// pairs may take nearly all, since the wider sums that they join once a run can wait in memory.
constexpr int decoding_rows(const DotKind& kind) {
  return kSumsInPairs && kind.run > 1 ? max(kDotRows, 5) : kDotRows;
}

#define EACH_SUM UNROLLED for (int v = 0; v < V; ++v) UNROLLED for (int r = 0; r < R; ++r)

// R rows by a few vectors of columns.
template <DotKind K, int R>
struct DotTile {
  // One row waits for memory, which is fastest if it is read in order.
  static constexpr int V = R == 1 && kLanes == 8 ? 4 : 2;
  static constexpr int kSweeps = kPanelColumns / (V * kLanes);

  // `x` is [blocks][stride]. The blocks, coded or unpacked, are at most `kGroupBlocks`. GCC
  // spills more if tiles of several heights share a function.
  template <class Blocks>
  static __attribute__((noinline)) void multiply(const QuantizedBlock* x, int stride,
                                                 Blocks block_at, int blocks, float* sums,
                                                 Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanelColumns; column += V * kLanes) {
      if constexpr (K.by_group) {
        multiply_group(x, stride, block_at, blocks, column, sums, ahead);
      } else {
        multiply_blocks(x, stride, block_at, blocks, column, sums, ahead);
      }
    }
    lookahead.cursor = ahead.cursor;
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
        if (R > 1 || quad % 2) asm("" ::: "memory");
      }
      UNROLLED for (int v = 0; v < V; ++v) {
        const Ints multiplier = K.by_group ? block.multiplier(part, column + v * kLanes) : Ints{};
        UNROLLED for (int r = 0; r < R; ++r) {
          dots[r][v].add_to(sums[r][v], multiplier);
          if constexpr (R > kDotRows && K.by_group) {
            asm("" : "+m"(sums[r][v]));
          } else if constexpr (kSumsInPairs) {
            asm volatile("" : "+v"(sums[r][v]));
          }
        }
      }
    }
  }

  template <class Blocks>
  static INLINED void multiply_blocks(const QuantizedBlock* x, int stride, Blocks block_at,
                                      int blocks, int column, float* sums, Lookahead& ahead) {
    Vec tile[R][V];
    EACH_SUM tile[r][v] = load(at(sums, r, column + v * kLanes));
    _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index, x += stride) {
      ahead.fetch<Blocks::kBytes, kSweeps>();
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
      ahead.fetch<Blocks::kBytes, kSweeps>();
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
void multiply_rows(const QuantizedBlock* x, int rows, Blocks from, int blocks, float* sums,
                   Lookahead& ahead) {
  const int tiles = ceil_div(rows, Height), least = rows / tiles, taller = rows % tiles;
  for (int first = 0; first < blocks; first += kGroupBlocks, x += kGroupBlocks * rows) {
    const int count = min(kGroupBlocks, blocks - first);
    for (int tile = 0, row = 0; tile < tiles; row += least + (tile++ < taller)) {
      with_constant<Height>(least + (tile < taller), [&](auto r) __attribute__((always_inline)) {
        DotTile<K, r.value>::multiply(x + row, rows, from.from(first), count,
                                      sums + row * kPanelColumns, ahead);
      });
    }
  }
}

}  // namespace
}  // namespace truedraft
