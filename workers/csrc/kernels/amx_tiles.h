// AMX tiles. A tile computes each of its sums alone, so neither its height nor its other rows and
// columns change a result.
//
// The intrinsics paste their tile numbers into assembly, so those have to be literals:
//   0, 1: sums of the first 16 rows, for each half of the columns.  2, 3: those of the other rows.
//   4: the first 16 rows of the left operand.  5: the others.  6, 7: the halves of the right one.
#pragma once

#include <immintrin.h>

#include "kernels/lookahead.h"

namespace truedraft {
namespace {

constexpr int kTileHeight = 16;
constexpr int kTileBytes = 64;
constexpr int kTileColumns = kTileBytes / 4;
constexpr int kSumsRows = 2 * kTileHeight;

// GCC's intrinsics do not tell the compiler which memory they read.
INLINED void order_stores(const void* to) { asm volatile("" : : "r"(to) : "memory"); }

// This thread's use of the tiles during one op. Other libraries may reconfigure them in between.
class TileScope {
 public:
  TileScope() { shaped_rows_ = 0; }
  ~TileScope() { _tile_release(); }

  // `depth_bytes` must stay the same for the whole op.
  static INLINED void shape(int rows, int depth_bytes) {
    if (rows != shaped_rows_) configure(rows, depth_bytes);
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

  static __attribute__((noinline)) void configure(int rows, int depth_bytes) {
    shaped_rows_ = rows;
    Config config;
    const int first = min(rows, kTileHeight), others = rows - first;
    for (int half = 0; half < 2; ++half) {
      config.set(0 + half, first, kTileBytes);
      config.set(2 + half, others, kTileBytes);
      config.set(4 + half, half ? others : first, depth_bytes);
      config.set(6 + half, depth_bytes / 4, kTileBytes);
    }
    order_stores(&config);
    _tile_loadconfig(&config);
  }

  static inline thread_local int shaped_rows_;
};

// The type of the right operand. The left one is bf16 or signed bytes.
enum class TileType { bf16, int8, uint8 };

// Up to 32 rows of 32 sums, in four tiles, which keep the multiplier busy through its latency.
class TileSums {
 public:
  INLINED explicit TileSums(int rows, int depth_bytes = kTileBytes) : tall_(rows > kTileHeight) {
    TileScope::shape(rows, depth_bytes);
  }

  INLINED void clear() const {
    _tile_zero(0);
    _tile_zero(1);
    if (!tall_) return;
    _tile_zero(2);
    _tile_zero(3);
  }

  // `stride` is in sums.
  INLINED void load(const float* from, int64_t stride) const {
    order_stores(from);
    _tile_loadd(0, from, 4 * stride);
    _tile_loadd(1, from + kTileColumns, 4 * stride);
    if (!tall_) return;
    _tile_loadd(2, from + kTileHeight * stride, 4 * stride);
    _tile_loadd(3, from + kTileHeight * stride + kTileColumns, 4 * stride);
  }

  INLINED void store(auto* to, int64_t stride) const {
    _tile_stored(0, to, 4 * stride);
    _tile_stored(1, to + kTileColumns, 4 * stride);
    if (!tall_) return;
    _tile_stored(2, to + kTileHeight * stride, 4 * stride);
    _tile_stored(3, to + kTileHeight * stride + kTileColumns, 4 * stride);
  }

  // `left` has an element for each row. A half of the right operand has a word for each of its 16
  // columns, in rows that are `stride` bytes apart.
  template <TileType Type, class Row>
  INLINED void add(const Row* left, const void* first, const void* second, int64_t stride) const {
#define MULTIPLY(sums, rows, half)                                        \
  if constexpr (Type == TileType::bf16) _tile_dpbf16ps(sums, rows, half); \
  if constexpr (Type == TileType::int8) _tile_dpbssd(sums, rows, half);   \
  if constexpr (Type == TileType::uint8) _tile_dpbsud(sums, rows, half)
    order_stores(left), order_stores(first), order_stores(second);
    _tile_loadd(4, left, sizeof(Row));
    _tile_loadd(6, first, stride);
    MULTIPLY(0, 4, 6);
    _tile_loadd(7, second, stride);
    MULTIPLY(1, 4, 7);
    if (!tall_) return;
    _tile_loadd(5, left + kTileHeight, sizeof(Row));
    MULTIPLY(2, 5, 6);
    MULTIPLY(3, 5, 7);
#undef MULTIPLY
  }

  // For halves that lie side by side, as in a block of a panel.
  template <TileType Type>
  INLINED void add(const auto* left, const void* right) const {
    add<Type>(left, right, static_cast<const std::byte*>(right) + kTileBytes, 2 * kTileBytes);
  }

 private:
  const bool tall_;
};

// Prefetches the next piece of a product, in a step for each block of each of `tiles`.
class TileLookahead {
 public:
  TileLookahead(const Upcoming& next, int tiles, int blocks)
      : alone_(tiles == 1), fast_(next, blocks), paced_(next, tiles * blocks / kSteps) {}

  template <int BlockBytes>
  INLINED void fetch() {
    if (alone_) return fast_.fetch<BlockBytes>();
    if (steps_++ % kSteps == 0) trickle_ = paced_.for_call();
    trickle_.fetch();
  }

 private:
  static constexpr int kSteps = 8;

  const bool alone_;
  Lookahead fast_;
  Pacer<kSteps> paced_;
  Trickle trickle_ = {};
  unsigned steps_ = 0;
};

}  // namespace
}  // namespace truedraft
