// The vectors of the instruction set being compiled for. Lanes of floats never interact here, so
// the width cannot change a result.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "ops.h"

// GCC keeps an array of accumulators in registers only if every loop over it is unrolled.
#define UNROLLED _Pragma("GCC unroll 32")
#define INLINED __attribute__((always_inline)) inline

// An operand of `asm` that is read and written in a vector register.
#if defined(__aarch64__)
#define IN_VECTOR "+w"
#else
#define IN_VECTOR "+v"
#endif

namespace truedraft {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 8;
#endif

constexpr int kLineBytes = 64;
constexpr float kInfinity = __builtin_inff();

// To nearest, ties to even, for magnitudes below 2^22.
constexpr float kIntegerRounder = 0x1.8p23f;

// Smaller numbers are quantized to zeros, since the inverse of their scale could overflow.
constexpr float kSmallestPeak = 0x1p-100f;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return b > a ? b : a;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body(Constant<n>)` for a run-time n in [Least, Max].
template <int Max, int Least = 1, class Body>
INLINED void with_constant(int n, Body body) {
  if (n == Max) return body(Constant<Max>{});
  if constexpr (Max > Least) with_constant<Max - 1, Least>(n, body);
}

template <class V = Vec>
INLINED V load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
INLINED void store(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// For a value that several rows use. GCC would load it for each, or copy it between registers.
template <class V>
INLINED V held(V vector) {
#if defined(__AVX512F__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Subtracting zero keeps the sign of -0, which adding it would not.
INLINED Vec splat(float value) { return value - Vec{}; }

INLINED Ints lane_numbers() {
  Ints lanes;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Combines all lanes into every lane. Integers leave no rounding for the width to change.
template <class Combine>
INLINED Ints across_lanes(Ints x, Combine combine) {
  UNROLLED for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
  }
  return x;
}

// Reads at most `count` floats, which may be none, and fills the other lanes.
INLINED Vec load_up_to(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec vector = splat(fill);
  if (count > 0) __builtin_memcpy(&vector, from, count * sizeof(float));
  return vector;
}

INLINED void store_up_to(float* to, Vec vector, int count) {
  if (count >= kLanes) return store(to, vector);
  const Vec copy = vector;
  if (count > 0) __builtin_memcpy(to, &copy, count * sizeof(float));
}

// For the `store` and `add` epilogues.
INLINED void put_up_to(float* to, Vec vector, int count, Epilogue epilogue) {
  store_up_to(to, epilogue == Epilogue::add ? vector + load_up_to(to, count) : vector, count);
}

INLINED Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vfmaq_f32(c, a, b);
#else
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  }
  return c;
#endif
}

// For loops whose sums fill the registers. Left to itself, GCC reorders those and spills some sums.
INLINED void fma_in_place(Vec a, Vec b, Vec& sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// The two bf16 elements of each 32-bit lane.
INLINED Vec even_of(Bits pairs) { return (Vec)(pairs << 16); }
INLINED Vec odd_of(Bits pairs) { return (Vec)(pairs & 0xFFFF0000u); }

// To nearest, ties to even. The result is still fp32, and a NaN is still a NaN.
INLINED Vec round_to_bf16(Vec x) {
  const Bits bits = (Bits)x;
  return odd_of(x == x ? bits + 0x7FFFu + ((bits >> 16) & 1u) : bits | 0x400000u);
}

INLINED Halves to_bf16(Vec x) {
  return __builtin_convertvector((Bits)round_to_bf16(x) >> 16, Halves);
}

INLINED Bits widen(Halves x) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)x);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vmovl_u16(x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

INLINED Vec from_bf16(Halves x) { return even_of(widen(x)); }

#if defined(__ARM_FEATURE_DOTPROD)
INLINED int16x4_t widen_four(const void* bytes) {
  return vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(bytes))));
}
#endif

INLINED Ints ints_from_int8(const void* from) {
#if defined(__AVX512F__)
  const Ints wide = (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(__ARM_FEATURE_DOTPROD)
  const Ints wide = vmovl_s16(widen_four(from));
#else
  const Ints wide = __builtin_convertvector(load<Bytes>(from), Ints);
#endif
  return wide;
}

INLINED Vec from_int8(const void* from) {
  return __builtin_convertvector(ints_from_int8(from), Vec);
}

INLINED Bits from_uint8(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Bits) & 0xFFu;
#endif
}

INLINED Halves halves_from_int8(const void* from) {
#if defined(__AVX512F__)
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Halves)widen_four(from);
#else
  return __builtin_convertvector(load<Bytes>(from), Halves);
#endif
}

// Twice as many as `halves_from_int8`.
INLINED Shorts shorts_from_int8(const void* from) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using TwiceBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<TwiceBytes>(from), Shorts);
#endif
}

// The low byte of each lane.
INLINED Bytes to_int8(Ints x) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)x);
#elif defined(__AVX2__)
  const __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  const __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  return (Bytes)_mm_cvtsi128_si64(both);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

INLINED Vec from_f16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vcvt_f32_f16((float16x4_t)x);
#else
  const Bits bits = widen(x);
  const Bits magnitude = bits & 0x7FFFu;
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits special = normal | 0x7F800000u;
  const Bits value = magnitude < 0x400u ? subnormal : magnitude < 0x7C00u ? normal : special;
  return (Vec)(value | (bits & 0x8000u) << 16);
#endif
}

INLINED void prefetch(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

INLINED float* row_of(const Rows& rows, int row) { return rows.data + row * rows.stride; }

}  // namespace
}  // namespace truedraft
