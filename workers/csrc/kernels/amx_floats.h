// Products with bf16 activations on AMX tiles, whatever the number of rows. `tdpbf16ps` sums a
// block's even and odd products apart and then adds them to the chain, so these bits are not those
// of class `fma`.
#pragma once

#include "kernels/amx_tiles.h"
#include "kernels/fp8_tile.h"

namespace truedraft {
namespace {

struct Bf16Activations : FloatActivations<Bf16Block, kBandRows> {
  static constexpr int kCachedBlocks = 16;

  static constexpr int tiles_for(int rows) { return ceil_div(rows, kSumsRows); }
};

struct Bf16Tiles : Bf16Activations {
  static constexpr int kBlockBytes = kBlockDepth * kPanelColumns * 2;

  static constexpr int group_blocks() { return 1; }
  static constexpr int piece_blocks() { return 32; }
  static constexpr int64_t bytes_of(int blocks) { return int64_t{blocks} * kBlockBytes; }

  static void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) {
    TileLookahead ahead(next, x.count, x.blocks);
    x.each([&](const Staged* tile, int row, int height) {
      float* const out = strip.sums + row * kStripColumns;
      const TileSums sums(height);
      strip.fresh ? sums.clear() : sums.load(out, kStripColumns);
      for (int block = 0; block < x.blocks; ++block) {
        ahead.fetch<kBlockBytes>();
        sums.add<TileType::bf16>(tile + block * height, strip.pieces[0] + bytes_of(block));
      }
      sums.store(out, kStripColumns);
    });
  }
};

// An e4m3 code is exact in bf16, so tiles sum the codes and the scale is applied to their sum. A
// column whose scale is the same over a group of blocks has one such sum for the group, and any
// other has one for each block.
template <class Block>
class Fp8Tiles : public Bf16Activations {
 public:
  static constexpr int group_blocks() { return kGroup; }
  static constexpr int piece_blocks() { return 64; }
  static constexpr int64_t bytes_of(int blocks) { return Block::bytes_of(blocks); }

  static void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) {
    if (strip.fresh) clear_sums(strip.sums, x.rows, 1);
    TileLookahead ahead(next, x.count, x.blocks);
    // One shape serves all tiles. The sums of a row too many are not used.
    const TileSums sums(ceil_div(x.rows, x.count));
    for (int first = 0; first < x.blocks; first += kGroup) {
      const int count = min(kGroup, x.blocks - first);
      Group group;
      for (int i = 0; i < count; ++i) {
        ahead.fetch<kFetchBytes>();
        group.decode({strip.pieces[0], first + i}, i);
      }
      const bool any_even = group.has_columns(true), any_uneven = group.has_columns(false);
      x.each([&](const Staged* tile, int row, int height) {
        auto add = [&](Span blocks, bool even) {
          sums.clear();
          for (int i = blocks.begin; i < blocks.end; ++i) {
            if (row > 0) ahead.fetch<kFetchBytes>();
            sums.add<TileType::bf16>(tile + (first + i) * height, group.pairs[i]);
          }
          alignas(kLineBytes) float dots[kSumsRows][kPanelColumns];
          sums.store(dots[0], kPanelColumns);
          group.scale(dots, height, blocks.begin, even, strip.sums + row * kStripColumns);
        };
        if (any_even) add({0, count}, true);
        for (int i = 0; any_uneven && i < count; ++i) add({i, i + 1}, false);
      });
    }
  }

 private:
  // Published scales cover 128 inputs or all of them.
  static constexpr int kGroup = max(Block::kGroup, 4);
  static constexpr int V = kPanelColumns / kLanes;
  // A block is a little over a power of two long, which takes one more line of each run.
  static constexpr int kFetchBytes = kBlockDepth * kPanelColumns + Lookahead::kRuns * kLineBytes;

  struct alignas(kLineBytes) Group {
    uint32_t pairs[kGroup][kBlockDepth / 2][kPanelColumns];
    Vec scales[kGroup][V];
    Ints evens[V];  // The columns whose scales are all the same.

    INLINED void decode(const Block& block, int index) {
      UNROLLED for (int v = 0; v < V; ++v) {
        scales[index][v] = block.scale(v * kLanes);
        const Ints same = (Ints)scales[index][v] == (Ints)scales[0][v];
        evens[v] = index ? evens[v] & same : same;
      }
      for (int column = 0; column < kPanelColumns; column += 2 * kLanes) {
        alignas(kLineBytes) Halves halves[kQuads][4][2];
        for (int quad = 0; quad < kQuads; ++quad) block.decode(quad, column, halves[quad]);
        order_stores(halves);  // Widening from memory is cheaper than from registers.
        UNROLLED for (int k = 0; k < kBlockDepth; k += 2) {
          UNROLLED for (int v = 0; v < 2; ++v) {
            auto code = [&](int at) { return (Bits)from_f16(Block::at(halves[k / 4], at % 4, v)); };
            store(pairs[index][k / 2] + column + v * kLanes, code(k) >> 16 | code(k + 1));
          }
        }
      }
    }

    INLINED bool has_columns(bool even) const {
      Ints found = {};
      UNROLLED for (int v = 0; v < V; ++v) found |= even ? evens[v] : ~evens[v];
      return across_lanes(found, [](Ints a, Ints b) { return a | b; })[0];
    }

    INLINED void scale(const float (*dots)[kPanelColumns], int rows, int index, bool even,
                       float* sums) const {
      UNROLLED for (int v = 0; v < V; ++v) {
        const Ints chosen = even ? evens[v] : ~evens[v];
        const Vec factor = scales[index][v];
        for (int row = 0; row < rows; ++row) {
          float* to = sums + row * kStripColumns + v * kLanes;
          store(to, chosen ? fma(load(dots[row] + v * kLanes), factor, load(to)) : load(to));
        }
      }
    }
  };
};

}  // namespace
}  // namespace truedraft
