// Matrix products on AMX tiles. Every row count takes the same instructions, and a tile computes
// each of its rows alone.
//
// The intrinsics paste their tile numbers into assembly, so those have to be literals:
//   0, 1: sums of the first 16 rows, for each half of a panel.  2, 3: those of the other rows.
//   4: activations of the first 16 rows.  5: those of the others.  6, 7: the halves of a panel.
#pragma once

#include <immintrin.h>

#include "kernels/coded_products.h"

namespace truedraft {
namespace {

constexpr int kTileHeight = 16;
constexpr int kTileBytes = 64;
constexpr int kSumsStride = kStripColumns * sizeof(float);

// GCC's intrinsics do not tell the compiler which memory they read.
INLINED void finish_stores(const void* to) { asm volatile("" : : "r"(to) : "memory"); }

// This thread's use of the tiles during one op. Other libraries may reconfigure them in between.
class TileScope {
 public:
  TileScope() { shaped_rows_ = 0; }
  ~TileScope() { _tile_release(); }

  // For `rows` rows of activations, of which a block takes `block_bytes`.
  static INLINED void shape(int rows, int block_bytes) {
    if (rows == shaped_rows_) return;
    shaped_rows_ = rows;
    Config config;
    const int first = min(rows, kTileHeight), others = rows - first;
    for (int half = 0; half < 2; ++half) {
      config.set(0 + half, first, kTileBytes);
      config.set(2 + half, others, kTileBytes);
      config.set(4 + half, half ? others : first, block_bytes);
      config.set(6 + half, block_bytes / 4, kTileBytes);
    }
    finish_stores(&config);
    _tile_loadconfig(&config);
  }

 private:
  struct alignas(64) Config {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};

    void set(int tile, int height, int bytes) {
      rows[tile] = height;
      row_bytes[tile] = height ? bytes : 0;
    }
  };

  static inline thread_local int shaped_rows_;
};

// `tdpbf16ps` sums a block's even and odd products apart and then adds them to the chain, so these
// bits are not those of class `fma`.
struct Bf16Tiles : FloatActivations<Bf16Block, kBandRows> {
  static constexpr int kPairBytes = 2 * kTileBytes;
  static constexpr int kBlockBytes = kBlockDepth / 2 * kPairBytes;
  static constexpr int kCachedBlocks = 16;

  static constexpr int group_blocks() { return 1; }
  static constexpr int piece_blocks() { return 32; }
  static constexpr int64_t bytes_of(int blocks) { return int64_t{blocks} * kBlockBytes; }
  static constexpr int tiles_for(int rows) { return ceil_div(rows, 2 * kTileHeight); }

  static void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) {
    Lookahead ahead(next, x.count * x.blocks);
    x.each([&](const Staged* tile, int row, int height) {
      multiply_tile(tile, height, strip.pieces[0], x.blocks, strip.fresh,
                    strip.sums + row * kStripColumns, ahead);
    });
  }

 private:
  static void multiply_tile(const Staged* x, int rows, const std::byte* weights, int blocks,
                            bool fresh, float* sums, Lookahead& ahead) {
    TileScope::shape(rows, sizeof(Staged));
    const bool tall = rows > kTileHeight;
    float* const lower_sums = sums + kTileHeight * kStripColumns;
    if (fresh) clear_sums(sums, rows, 1);
    finish_stores(sums);
    _tile_loadd(0, sums, kSumsStride);
    _tile_loadd(1, sums + kPanelColumns / 2, kSumsStride);
    if (tall) {
      _tile_loadd(2, lower_sums, kSumsStride);
      _tile_loadd(3, lower_sums + kPanelColumns / 2, kSumsStride);
    }
    for (int block = 0; block < blocks; ++block, x += rows, weights += kBlockBytes) {
      ahead.fetch<kBlockBytes>();
      _tile_loadd(4, x, sizeof(Staged));
      _tile_loadd(6, weights, kPairBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, weights + kTileBytes, kPairBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (tall) {
        _tile_loadd(5, x + kTileHeight, sizeof(Staged));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    _tile_stored(0, sums, kSumsStride);
    _tile_stored(1, sums + kPanelColumns / 2, kSumsStride);
    if (tall) {
      _tile_stored(2, lower_sums, kSumsStride);
      _tile_stored(3, lower_sums + kPanelColumns / 2, kSumsStride);
    }
  }
};

// Tiles form each part's integer sums, which are exact, so the bits are those of class `fma`.
class IntegerTiles : public IntegerActivations {
 public:
  static constexpr int kCachedBlocks = 16;

  explicit IntegerTiles(const Packed& weight)
      : IntegerActivations(weight),
        scale_(for_coding(weight.format, []<Coding C>() -> Scale { return scale<dot_kind(C)>; })) {}

  static constexpr bool in_strips(int) { return false; }
  static constexpr int tiles_for(int rows) { return ceil_div(rows, kTileHeight); }

  void multiply(Tiles<const Staged> x, const Strip& strip, const Upcoming& next) const {
    if (strip.fresh) clear_sums(strip.sums, x.rows, 1);
    Lookahead ahead(next, x.count * x.blocks);
    for (int first = 0; first < x.blocks; first += kGroupBlocks) {
      const int count = min(kGroupBlocks, x.blocks - first);
      Unpacked unpacked[kGroupBlocks];
      for (int i = 0; i < count; ++i) unpack(strip.pieces[0], first + i, unpacked[i]);
      finish_stores(unpacked);
      x.each([&](const Staged* tile, int row, int rows) {
        TileScope::shape(rows, kBlockDepth / coding_.parts);
        // A tile's store is slow to reach a vector's load, so a group is stored before any load.
        alignas(64) Dots dots[kGroupBlocks];
        for (int i = 0; i < count; ++i) {
          ahead.fetch<kBlockDepth * kPanelColumns>();
          sum_block(tile + (first + i) * rows, unpacked[i], dots[i]);
        }
        scale_(tile + first * rows, rows, unpacked, count, dots, strip.sums + row * kStripColumns);
      });
    }
  }

 private:
  using Dots = int32_t[2][kTileHeight][kPanelColumns];
  using Scale = void (*)(const Staged*, int, const Unpacked*, int, const Dots*, float*);

  INLINED void sum_block(const Staged* x, const Unpacked& block, Dots& dots) const {
    for (int part = 0; part < coding_.parts; ++part) {
      const uint32_t* quads = block.quads[part * kQuads / 2];
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(4, x->values + part * kBlockDepth / 2, sizeof(Staged));
      _tile_loadd(6, quads, kWordRowBytes);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, quads + kPanelColumns / 2, kWordRowBytes);
      _tile_dpbsud(1, 4, 7);
      _tile_stored(0, dots[part][0], kWordRowBytes);
      _tile_stored(1, dots[part][0] + kPanelColumns / 2, kWordRowBytes);
    }
  }

  template <DotKind K>
  static void scale(const Staged* x, int rows, const Unpacked* blocks, int count, const Dots* dots,
                    float* sums) {
    for (int row = 0; row < rows; ++row, ++x, sums += kStripColumns) {
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        auto dot = [&](int i, int part) {
          return load<Ints>(dots[i][part][row] + column) + x[i * rows].starts[part];
        };
        Vec sum = load(sums + column);
        if constexpr (K.by_group) {
          Ints total = {};
          for (int i = 0; i < count; ++i) {
            UNROLLED for (int part = 0; part < K.parts; ++part) {
              total += dot(i, part) * blocks[i].multiplier(part, column);
            }
          }
          sum = add_group(sum, total, blocks[0], column, x[0]);
        }
        for (int i = 0; i < count; ++i) {
          if constexpr (!K.by_group) {
            sum = add_block<K>(sum, dot(i, 0), dot(i, K.parts - 1), blocks[i], column, x[i * rows]);
          } else if constexpr (K.has_offsets) {
            sum = add_offsets<K>(sum, blocks[i], column, x[i * rows]);
          }
        }
        store(sums + column, sum);
      }
    }
  }

  const Scale scale_;
};

}  // namespace
}  // namespace truedraft
