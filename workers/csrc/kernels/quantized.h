// Quantized weights and activations. Both have one scale for each block of 32 depths.
//
// A block of a panel is its 32 columns' scales in bf16, then their codes as [quad][column][4]. A
// code is a weight over its scale, plus a zero point. In int4 a byte holds two quads' codes.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

constexpr int kQuads = kBlockDepth / 4;
constexpr int kScalesBytes = 2 * kPanelColumns;
constexpr int kQuadBytes = 4 * kPanelColumns;

template <int CodeBits>
struct Codes {
  static constexpr int kBits = CodeBits;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr int kQuadsPerWord = 8 / kBits;
  static constexpr int kBlockBytes = kScalesBytes + kQuads / kQuadsPerWord * kQuadBytes;

  static constexpr int offset_of(int quad, int column) {
    return kScalesBytes + quad / kQuadsPerWord * kQuadBytes + 4 * column;
  }

  // Each lane has one column's four codes, a byte each.
  static INLINED Bits quad_at(const std::byte* block, int quad, int column) {
    const Bits word = load<Bits>(block + offset_of(quad, column));
    return kBits == 8 ? word : word >> quad % 2 * 4 & 0x0F0F0F0Fu;
  }

  static INLINED Vec scales_at(const std::byte* block, int column) {
    return from_bf16(load<Halves>(block + 2 * column));
  }
};

template <class Body>
INLINED void with_codes(Format format, Body body) {
  if (format == Format::int8) return body(Codes<8>{});
  body(Codes<4>{});
}

// To nearest, ties to even, for magnitudes below 2^22.
constexpr float kIntegerRounder = 0x1.8p23f;

// A block of smaller numbers is taken for zeros, since the inverse of its scale could overflow.
constexpr float kSmallestPeak = 0x1p-100f;

// One row's block of activations, as integers from -127 to 127.
struct QuantizedBlock {
  int8_t values[kBlockDepth];
  float scale;    // NaN if any activation is not finite.
  int32_t start;  // Takes the weights' zero point out of a dot product that begins with it.

  INLINED void set(const float* x, int count, int zero_point) {
    constexpr int kVectors = kBlockDepth / kLanes;
    Vec parts[kVectors];
    Ints peaks = {}, sums = {};
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      parts[v] = load_up_to(x + v * kLanes, count - v * kLanes);
      peaks = max(peaks, (Ints)parts[v] & 0x7FFFFFFF);
    }
    const Vec peak = (Vec)across_lanes(peaks, [](Ints a, Ints b) { return max(a, b); });
    const float inverse = peak[0] > kSmallestPeak ? 127 / peak[0] : 0;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints rounded =
          (Ints)((Bits)(parts[v] * inverse + kIntegerRounder) - (Bits)splat(kIntegerRounder));
      store(values + v * kLanes, __builtin_convertvector(rounded, Bytes));
      sums += rounded << 24 >> 24;
    }
    scale = peak[0] * (1.f / 127) + (peak[0] - peak[0]);
    start = -zero_point * across_lanes(sums, [](Ints a, Ints b) { return a + b; })[0];
  }
};

}  // namespace
}  // namespace truedraft
