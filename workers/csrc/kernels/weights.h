// Reading weights and cached keys, which share their layouts: two depths of `Width` columns.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

template <Format F>
struct Reader;

template <>
struct Reader<Format::bf16> {
  static constexpr int kElementBytes = 2;
  static constexpr int kColumnBytes = 4;

  template <int Width>
  static INLINED Vec at_depth(const std::byte* pair, int odd) {
    return odd ? odd_of(load<Bits>(pair)) : even_of(load<Bits>(pair));
  }
  static INLINED Vec in_order(const std::byte* from) { return from_bf16(load<Halves>(from)); }
};

template <>
struct Reader<Format::f16> {
  static constexpr int kElementBytes = 2;
  static constexpr int kColumnBytes = 2;

  template <int Width>
  static INLINED Vec at_depth(const std::byte* pair, int odd) {
    return from_f16(load<Halves>(pair + odd * Width * kElementBytes));
  }
};

template <>
struct Reader<Format::f32> {
  static constexpr int kElementBytes = 4;
  static constexpr int kColumnBytes = 4;

  template <int Width>
  static INLINED Vec at_depth(const std::byte* pair, int odd) {
    return load(pair + odd * Width * kElementBytes);
  }
  static INLINED Vec in_order(const std::byte* from) { return load(from); }
};

// Cached keys and values, before their scales.
template <>
struct Reader<Format::int8> {
  static constexpr int kElementBytes = 1;
  static constexpr int kColumnBytes = 1;

  template <int Width>
  static INLINED Vec at_depth(const std::byte* pair, int odd) {
    return from_int8(pair + odd * Width);
  }
  static INLINED Vec in_order(const std::byte* from) { return from_int8(from); }
};

// Calls `body` with the reader of a floating-point format.
template <class Body>
INLINED void with_reader(Format format, Body body) {
  if (format == Format::bf16) return body(Reader<Format::bf16>{});
  if (format == Format::f16) return body(Reader<Format::f16>{});
  body(Reader<Format::f32>{});
}

}  // namespace
}  // namespace truedraft
