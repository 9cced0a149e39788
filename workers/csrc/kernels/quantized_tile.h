// The inner loop of the quantized matrix product. Integer sums are exact, however the instruction
// set forms them, and `add_block` and `add_group` are the only rules for what follows.
#pragma once

#include "kernels/integer_dot.h"
#include "kernels/matmul.h"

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
    Vec scaled = first * x.scale;
#if !defined(SUMS_IN_PAIRS)
    if constexpr (K.biased) scaled = fma((Vec)first_dot, splat(x.scale), splat(x.unbias));
#endif
    sum = fma(scaled, block.scale(0, column), sum);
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
constexpr int kDotSweeps = kPanelColumns / (2 * kLanes);

// For tiles that decode, which costs more than multiplying a row does. With few registers, sums of
// pairs may take nearly all, since the wider sums that they join once a run can wait in memory.
constexpr int decoding_rows(const DotKind& kind) {
  return kSumsInPairs && kind.run > 1 ? max(kDotRows, 5) : kDotRows;
}

constexpr int kUnpackedBlocks = kGroupBlocks;
constexpr int unpacked_rows(const DotKind& kind) {
  return kind.narrow && kStripPanels == 2 ? 4 : kDotRows / kStripPanels;
}

// One block of a strip, whose panels are unpacked one after the other.
struct UnpackedStrip {
  const Unpacked* first;

  INLINED const Unpacked& panel(int column) const {
    return first[kStripPanels > 1 ? column / kPanelColumns * kUnpackedBlocks : 0];
  }
  static INLINED int own(int column) { return kStripPanels > 1 ? column % kPanelColumns : column; }

  INLINED Bits quad(int quad, int column) const {
    return held(load<Bits>(panel(column).quads[quad] + own(column)));
  }
  INLINED Vec scale(int part, int column) const {
    return held(load(panel(column).scales[part] + own(column)));
  }
  INLINED Ints multiplier(int part, int column) const {
    return load<Ints>(panel(column).multipliers[part] + own(column));
  }
  INLINED Ints short_multiplier(int part, int column) const {
    return load<Ints>(panel(column).short_multipliers[part] + own(column));
  }
  INLINED Vec offset(int part, int column) const {
    return held(load(panel(column).offsets[part] + own(column)));
  }
};

struct UnpackedBlocks {
  static constexpr int kColumns = kStripColumns;
  static constexpr int kBytes = sizeof(Unpacked);

  const Unpacked* start;

  INLINED UnpackedBlocks from(int first) const { return {start + first}; }
  INLINED UnpackedStrip near(int index) const { return {start + index}; }
  INLINED UnpackedStrip operator()(int index) const { return near(index); }
};

constexpr DotKind in_full_width(DotKind kind) {
  kind.narrow = false;
  return kind;
}

// R rows by a few vectors of columns.
template <DotKind K, int R, int Columns>
struct DotTile {
  // One row waits for memory, which is fastest if it is read in order.
  static constexpr int V = (R == 1 && kLanes == 8) || Columns > kPanelColumns ? 4 : 2;
  static constexpr int kSweeps = Columns / (V * kLanes);

  // `x` is [blocks][stride], and the blocks are coded or unpacked. GCC spills more if tiles of
  // several heights share a function.
  template <class Blocks, class Ahead>
  static __attribute__((noinline)) void multiply(const QuantizedBlock* x, int stride,
                                                 Blocks block_at, int blocks, float* sums,
                                                 Ahead ahead) {
    if constexpr (K.by_group) {
      for (int first = 0; first < blocks; first += kGroupBlocks, x += kGroupBlocks * stride) {
        const int count = min(kGroupBlocks, blocks - first);
        if (K.narrow && !all_narrow(x)) [[unlikely]] {
          multiply_apart(x, stride, block_at.from(first), count, sums, ahead);
          continue;
        }
        _Pragma("GCC unroll 1") for (int column = 0; column < Columns; column += V * kLanes) {
          multiply_group(x, stride, block_at.from(first), count, column, sums, ahead);
        }
      }
    } else {
      _Pragma("GCC unroll 1") for (int column = 0; column < Columns; column += V * kLanes) {
        multiply_blocks(x, stride, block_at, blocks, column, sums, ahead);
      }
    }
  }

 private:
  static INLINED bool all_narrow(const QuantizedBlock* x) {
    bool narrow = true;
    UNROLLED for (int r = 0; r < R; ++r) narrow &= x[r].narrow;
    return narrow;
  }

  template <class Blocks, class Ahead>
  static INLINED void multiply_apart(const QuantizedBlock* x, int stride, Blocks group, int blocks,
                                     float* sums, const Ahead& ahead) {
    for (int r = 0; r < R; ++r) {
      DotTile<in_full_width(K), 1, Columns>::multiply(x + r, stride, group, blocks, at(sums, r, 0),
                                                      ahead);
    }
  }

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
        if ((R > 1 && kLanes < 16) || quad % 2) asm("" ::: "memory");
      }
      UNROLLED for (int v = 0; v < V; ++v) {
        const Ints multiplier = K.narrow     ? block.short_multiplier(part, column + v * kLanes)
                                : K.by_group ? block.multiplier(part, column + v * kLanes)
                                             : Ints{};
        UNROLLED for (int r = 0; r < R; ++r) {
          dots[r][v].add_to(sums[r][v], multiplier);
          if constexpr (kSumsInPairs && R > kDotRows && K.by_group) {
            asm("" : "+m"(sums[r][v]));
          } else if constexpr (kSumsInPairs) {
            asm volatile("" : "+v"(sums[r][v]));
          }
        }
      }
    }
  }

  template <class Blocks, class Ahead>
  static INLINED void multiply_blocks(const QuantizedBlock* x, int stride, Blocks block_at,
                                      int blocks, int column, float* sums, Ahead& ahead) {
    Vec tile[R][V];
    EACH_SUM tile[r][v] = held(load(at(sums, r, column + v * kLanes)));
    _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index, x += stride) {
      ahead.template fetch<Blocks::kBytes, kSweeps>();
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

  template <class Blocks, class Ahead>
  static INLINED void multiply_group(const QuantizedBlock* x, int stride, Blocks group, int blocks,
                                     int column, float* sums, Ahead& ahead) {
    Ints dots[R][V];
    EACH_SUM dots[r][v] = Ints{};
    _Pragma("GCC unroll 1") for (int index = 0; index < blocks; ++index) {
      ahead.template fetch<Blocks::kBytes, kSweeps>();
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
      _Pragma("GCC unroll 2") for (int index = 0; index < blocks; ++index, x += stride) {
        EACH_SUM {
          tile[r][v] = add_offsets<K>(tile[r][v], group.near(index), column + v * kLanes, x[r]);
        }
      }
    }
    EACH_SUM store(at(sums, r, column + v * kLanes), tile[r][v]);
  }

  static INLINED float* at(float* sums, int row, int column) {
    return sums + row * kStripColumns + column;
  }
};

using DotPacer = Pacer<kUnpackedBlocks * kDotSweeps>;

// Takes every tile through some blocks, of which `from` has the first.
template <DotKind K, int Height, int Least, class Blocks, class Ahead>
void multiply_tiles(Tiles<const QuantizedBlock> x, Span blocks, Blocks from, float* sums,
                    Ahead& ahead) {
  const int count = blocks.end - blocks.begin;
  x.each([&](const QuantizedBlock* tile, int row, int height) __attribute__((always_inline)) {
    const auto own = [&] {
      if constexpr (requires { ahead.cursor; }) {
        const Lookahead before = ahead;
        ahead.skip(count);
        return before;
      } else {
        return ahead.for_call({row, blocks.end == x.blocks ? row + height : row});
      }
    }();
    with_constant<Height, Least>(height, [&](auto r) __attribute__((always_inline)) {
      DotTile<r.value == 1 ? in_full_width(K) : K, r.value, Blocks::kColumns>::multiply(
          tile + blocks.begin * height, height, from, count, sums + row * kStripColumns, own);
    });
  });
}

}  // namespace
}  // namespace truedraft
