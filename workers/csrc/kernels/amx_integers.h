// Quantized products on AMX tiles. Integer sums are exact, so the bits are those of class `fma`.
//
// All the tiles of a band take the shape of the tallest, since a change of shape is slow. The sums
// of a row too many are not used.
#pragma once

#include "kernels/amx_tiles.h"
#include "kernels/coded_products.h"

namespace truedraft {
namespace {

class IntegerTiles : public IntegerActivations {
 public:
  static constexpr int kCachedBlocks = 16;

  using IntegerActivations::IntegerActivations;

  static constexpr bool in_strips(int) { return false; }
  static constexpr int tiles_for(int rows) { return ceil_div(rows, kSumsRows); }

 protected:
  static constexpr int V = kPanelColumns / kLanes;
  static constexpr int kFetchBytes = kBlockDepth * kPanelColumns + Lookahead::kRuns * kLineBytes;

  using Dots = int32_t[kSumsRows][2 * kTileColumns];

  // With fewer rows, unpacking and scaling take about as long as the whole vector kernel.
  static bool has_many_rows(const Matmul& op) {
    return *op.out.count / (op.starts ? op.groups : 1) >= kSumsRows;
  }
};

// For codings with a scale for each block. Every block needs sums of its own, so deeper tiles would
// save no instruction.
class BlockTiles : public IntegerTiles {
 public:
  using IntegerTiles::IntegerTiles;

  // Half a block is too short to pay for storing its sums.
  static bool suits(const Matmul& op) {
    const Coding& coding = coding_of(op.weight.format);
    return has_many_rows(op) && !sums_by_group(coding) && coding.parts == 1;
  }

  void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) const {
    if (strip.fresh) clear_sums(strip.sums, x.rows, 1);
    TileLookahead ahead(next, x.count, x.blocks);
    const TileSums sums(ceil_div(x.rows, x.count), kBlockDepth);
    for (int first = 0, count; first < x.blocks; first += count) {
      count = first + kBatch <= x.blocks ? kBatch : 1;
      const Scaler add_dots = count == 1 ? scaler<1>() : scaler<kBatch>();
      Unpacked blocks[kBatch];
      for (int i = 0; i < count; ++i) unpack(strip.pieces[0], first + i, blocks[i]);
      x.each([&](const Staged* tile, int row, int height) {
        alignas(kLineBytes) Dots dots[kBatch];
        for (int i = 0; i < count; ++i) {
          ahead.fetch<kFetchBytes>();
          sums.clear();
          sums.add<TileType::uint8>(tile + (first + i) * height, blocks[i].quads);
          sums.store(dots[i][0], kPanelColumns);
        }
        add_dots(tile + first * height, height, blocks, dots, strip.sums + row * kStripColumns);
      });
    }
  }

 private:
  // A tile's store is slow to reach a vector's load, so this many blocks are stored before any
  // load. The sums of more would not stay in the L1 cache.
  static constexpr int kBatch = 4;

  using Scaler = void (*)(const Staged*, int64_t, const Unpacked*, const Dots*, float*);

  template <int Count>
  Scaler scaler() const {
    return kind_.has_offsets ? scale<Count, Coding::minimum> : scale<Count, Coding::symmetric>;
  }

  template <int Count, Coding::Offset Offset>
  static void scale(const Staged* x, int64_t rows, const Unpacked* blocks, const Dots* dots,
                    float* __restrict sums) {
    constexpr DotKind K = dot_kind({.bits = 4, .offset = Offset});
    for (int row = 0; row < rows; ++row, sums += kStripColumns) {
      Vec own[V];
      UNROLLED for (int v = 0; v < V; ++v) own[v] = load(sums + v * kLanes);
      UNROLLED for (int i = 0; i < Count; ++i) {
        const Staged& block = x[i * rows + row];
        UNROLLED for (int v = 0; v < V; ++v) {
          const Ints dot = load<Ints>(dots[i][row] + v * kLanes) + block.starts[0];
          own[v] = add_block<K>(own[v], dot, dot, blocks[i], v * kLanes, block);
        }
      }
      UNROLLED for (int v = 0; v < V; ++v) store(sums + v * kLanes, own[v]);
    }
  }
};

// For codings whose subscales are whole numbers. A level times its subscale is 256 * high + low in
// signed bytes, so tiles of full depth sum a whole group for each of the two.
class GroupTiles : public IntegerTiles {
 public:
  // The first of two blocks holds the integers of both, and the second their factors.
  union Staged {
    int8_t values[2][kBlockDepth];
    struct {
      float scale;
      float totals[2][2];
    } factors;
  };

  using IntegerTiles::IntegerTiles;

  static bool suits(const Matmul& op) {
    const bool in_pairs = op.weight.blocks % 2 == 0;
    return has_many_rows(op) && sums_by_group(coding_of(op.weight.format)) && in_pairs;
  }

  INLINED void stage(Staged* to, int stride, const float* x, int blocks, bool) const {
    QuantizedBlock rounded[kGroupBlocks];
    IntegerActivations::stage(rounded, 1, x, blocks, false);
    for (int i = 0; i < blocks; ++i) {
      Staged* pair = to + (i - i % 2) * stride;
      __builtin_memcpy(pair->values[i % 2], rounded[i].values, kBlockDepth);
      pair[stride].factors.scale = rounded[i].scale;
      __builtin_memcpy(pair[stride].factors.totals[i % 2], rounded[i].totals, 2 * sizeof(float));
    }
  }

  void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) const {
    if (strip.fresh) clear_sums(strip.sums, x.rows, 1);
    TileLookahead ahead(next, x.count, x.blocks);
    const TileSums sums(ceil_div(x.rows, x.count));
    const auto add_dots = !kind_.has_offsets ? scale<0> : kind_.parts == 1 ? scale<1> : scale<2>;
    for (int first = 0; first < x.blocks; first += kGroupBlocks) {
      const int count = min(kGroupBlocks, x.blocks - first);
      Unpacked blocks[kGroupBlocks];
      alignas(kLineBytes) Planes planes;
      for (int i = 0; i < count; ++i) {
        ahead.fetch<kFetchBytes>();
        unpack(strip.pieces[0], first + i, blocks[i]);
        fold(blocks[i], i, planes);
      }
      x.each([&](const Staged* tile, int row, int height) {
        alignas(kLineBytes) Dots dots[2];
        for (int half = 0; half < 2; ++half) {
          sums.clear();
          for (int i = 0; i < count; i += 2) {
            if (row > 0) ahead.fetch<kFetchBytes>();
            sums.add<TileType::int8>(tile + (first + i) * height, planes[half][i]);
          }
          sums.store(dots[half][0], 2 * kTileColumns);
        }
        add_dots(tile + (first + 1) * height, height, blocks, count, dots,
                 strip.sums + row * kStripColumns);
      });
    }
  }

 private:
  // For each half of the columns, the low bytes of a quad beside its high bytes.
  using Planes = uint32_t[2][kGroupBlocks][kQuads][2][kTileColumns];
  using Words = uint16_t __attribute__((vector_size(sizeof(Bits))));

  INLINED void fold(const Unpacked& block, int index, Planes& planes) const {
    const uint16_t zero = coding_.zero;
    UNROLLED for (int column = 0; column < kPanelColumns; column += kLanes) {
      auto& quads = planes[column / kTileColumns][index];
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Bits wide = (Bits)block.multiplier(half * (kind_.parts - 1), column);
        // With 128 added, the upper byte is `high` and the lower one is `low` + 128.
        const Words multiplier = (Words)((wide & 0xFFFFu) | wide << 16);
        const Words start = 128 - zero * multiplier;
        UNROLLED for (int quad = half * kQuads / 2; quad < (half + 1) * kQuads / 2; ++quad) {
          const Words codes = (Words)block.quad(quad, column);
          const Words even = (codes & 0xFF) * multiplier + start;
          const Words odd = (codes >> 8) * multiplier + start;
          store(quads[quad][0] + column % kTileColumns, ((even & 0xFF) | odd << 8) ^ 0x8080);
          store(quads[quad][1] + column % kTileColumns, even >> 8 | (odd & 0xFF00));
        }
      }
    }
  }

  // `x` is the factors of the group's first two blocks.
  template <int OffsetParts>
  static void scale(const Staged* x, int64_t rows, const Unpacked* blocks, int count,
                    const Dots* dots, float* __restrict sums) {
    for (int row = 0; row < rows; ++row, sums += kStripColumns) {
      QuantizedBlock factors;
      factors.scale = x[row].factors.scale;
      Vec own[V];
      UNROLLED for (int v = 0; v < V; ++v) {
        const int column = v * kLanes;
        const int32_t* low = dots[column / kTileColumns][row] + column % kTileColumns;
        const Ints dot = load<Ints>(low) + load<Ints>(low + kTileColumns) * 256;
        own[v] = add_group(load(sums + column), dot, blocks[0], column, factors);
      }
      UNROLLED for (int i = 0; i < kGroupBlocks; ++i) {
        if (OffsetParts == 0 || i - i % 2 >= count) continue;
        const float* totals = x[(i - i % 2) * rows + row].factors.totals[i % 2];
        factors.totals[0] = totals[0], factors.totals[1] = totals[1];
        UNROLLED for (int v = 0; v < V; ++v) {
          own[v] = add_offsets<DotKind{OffsetParts}>(own[v], blocks[i], v * kLanes, factors);
        }
      }
      UNROLLED for (int v = 0; v < V; ++v) store(sums + v * kLanes, own[v]);
    }
  }
};

}  // namespace
}  // namespace truedraft
