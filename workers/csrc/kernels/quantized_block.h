// Activations as integers, with all that their dot products with a coding need.
#pragma once

#include "kernels/codes.h"

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
#define SUMS_IN_PAIRS
#endif

namespace truedraft {
namespace {

#if defined(SUMS_IN_PAIRS)
constexpr bool kSumsInPairs = true;
#else
constexpr bool kSumsInPairs = false;
#endif

// All that the inner loop needs to know of a coding, so that many codings share one loop.
struct DotKind {
  int parts = 1;
  bool by_group = false;
  bool has_offsets = false;
  bool has_start = false;
  bool whole_bytes = false;  // The codes lose their zero, 128, and are multiplied as signed bytes.
  bool narrow = false;  // A part's dot product nearly always fits in 16 bits, and that is faster.
  bool biased = false;  // A dot product starts from the bits of `kIntegerRounder`, as a float.
  int run = kQuads;     // The quads that follow one start.
};

// No level is further from zero, and those of a coding without a zero are never negative.
constexpr int largest_level(const Coding& c) { return c.zero ? c.zero : (1 << c.bits) - 1; }

constexpr DotKind dot_kind(const Coding& c) {
  DotKind kind{c.parts, sums_by_group(c), c.offset != Coding::symmetric, c.zero != 0};
  kind.run /= c.parts;
#if defined(SUMS_IN_PAIRS) || defined(__ARM_FEATURE_DOTPROD)
  if (c.zero == 128) kind.whole_bytes = true, kind.has_start = false;
#endif
#if defined(SUMS_IN_PAIRS)
  // A run's sum fits in 16 bits. It may wrap on the way there.
  while (kind.run * 2 * 127 * largest_level(c) > 32767) kind.run /= 2;
#endif
  const int depth = kBlockDepth / c.parts / (c.zero ? 1 : 2);
  kind.narrow = kHasVnni && kind.by_group && depth * largest_level(c) <= 512;
  if (kHasVnni && c.parts == 1 && !kind.by_group) kind.biased = kind.has_start = true;
  return kind;
}

// The bits of the largest magnitude, which order as magnitudes do and put NaN above all.
INLINED float peak_of(const float* x, int count) {
  Ints peaks = {};
  for (int i = 0; i < count; i += kLanes) peaks = max(peaks, load<Ints>(x + i) & 0x7FFFFFFF);
  return ((Vec)across_lanes(peaks, [](Ints a, Ints b) { return max(a, b); }))[0];
}

struct Rounding {
  float inverse;
  float scale;  // NaN if any element is not finite.

  INLINED explicit Rounding(float peak)
      : inverse(peak > kSmallestPeak ? 127 / peak : 0), scale(peak * (1.f / 127) + (peak - peak)) {}

  // With 22 significant bits, the product with `kIntegerRounder` is exact. It is NaN if that
  // product would overflow.
  INLINED float short_scale() const {
    const float cut = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, scale) & ~3u);
    const float product = cut * kIntegerRounder;
    return cut + (product - product);
  }

  INLINED Bytes operator()(const float* x) const {
    return to_int8((Ints)(load(x) * inverse + kIntegerRounder));
  }
};

// One row's block of activations, as integers from -127 to 127.
struct alignas(8) QuantizedBlock {
  int8_t values[kBlockDepth];
  float scale;
  float totals[2];  // The sum of each part, for the weights' offsets.
  // Each takes the weights' zero out of the dot product of a run.
  int32_t starts[kSumsInPairs ? 4 : 2];
#if !defined(SUMS_IN_PAIRS)
  float unbias;  // Takes the bias out of a scaled dot product.
#endif
  // Whether each part's dot product fits in 16 bits, whatever the weights. The first block of a
  // group answers for all.
  bool narrow;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  INLINED void set(const float* x, Rounding rounding, const DotKind& kind, const Coding& coding) {
#if defined(__AVX512F__)
    const __m256i bytes = _mm256_set_m128i((__m128i)rounding(x + 16), (__m128i)rounding(x));
#else
    const __m256i bytes = {(int64_t)rounding(x), (int64_t)rounding(x + 8),
                           (int64_t)rounding(x + 16), (int64_t)rounding(x + 24)};
#endif
    store(values, bytes);
    // For each part, the sum of the positive activations and then that of the others' magnitudes.
    using Sums = int32_t __attribute__((vector_size(32)));
    const __m256i above = _mm256_max_epi8(bytes, __m256i{}), below = _mm256_sub_epi8(above, bytes);
    Sums sums = (Sums)(_mm256_sad_epu8(above, __m256i{}) | _mm256_sad_epu8(below, __m256i{}) << 32);
    sums += __builtin_shuffle(sums, Sums{2, 3, 0, 1, 6, 7, 4, 5});
    if (kind.parts == 1) sums += __builtin_shuffle(sums, Sums{4, 5, 6, 7, 0, 1, 2, 3});
    const Sums swapped = __builtin_shuffle(sums, Sums{1, 0, 3, 2, 5, 4, 7, 6});
    const __m256i bounds = _mm256_madd_epi16((__m256i)(coding.zero ? sums + swapped : sums),
                                             _mm256_set1_epi32(largest_level(coding)));
    narrow = _mm256_testz_si256(bounds, _mm256_set1_epi32(-32768));
    sums -= swapped;
    scale = rounding.short_scale();
    set_sums(sums[0], sums[4], coding.zero);
    if (kind.biased) starts[0] += __builtin_bit_cast(int32_t, kIntegerRounder);
    unbias = scale * -kIntegerRounder;
  }
#else
  INLINED void set(const float* x, Rounding rounding, const DotKind& kind, const Coding& coding) {
    UNROLLED for (int i = 0; i < kBlockDepth; i += kLanes) store(values + i, rounding(x + i));
    scale = rounding.short_scale();
    narrow = false;
    if (!kind.has_start && !kind.has_offsets) return;
    // Neighbours are summed in 16 bits, so that a quad is two pairs.
    using Pairs = int16_t __attribute__((vector_size(16)));
    auto pairs_of = [&](int half) {
      const Pairs bytes = load<Pairs>(values + 16 * half);
      return (bytes << 8 >> 8) + (bytes >> 8);
    };
    const Pairs a = pairs_of(0), b = pairs_of(1);
    Pairs runs = __builtin_shuffle(a, b, Pairs{0, 1, 4, 5, 8, 9, 12, 13}) +
                 __builtin_shuffle(a, b, Pairs{2, 3, 6, 7, 10, 11, 14, 15});
    const Pairs halves = __builtin_shuffle(runs, Pairs{0, 1, 4, 5, 0, 1, 4, 5}) +
                         __builtin_shuffle(runs, Pairs{2, 3, 6, 7, 2, 3, 6, 7});
    const Pairs whole = halves + __builtin_shuffle(halves, Pairs{2, 3, 0, 1, 2, 3, 0, 1});
    const Pairs parts = kind.parts == 1 ? whole : halves;
    set_sums(parts[0] + parts[1], parts[2] + parts[3], coding.zero);
#if defined(SUMS_IN_PAIRS)
    store(starts, (kind.run == 8 ? whole : kind.run == 4 ? halves : runs) * int16_t(-coding.zero));
#endif
  }
#endif

 private:
  INLINED void set_sums(int first, int second, int zero) {
    totals[0] = scale * first, totals[1] = scale * second;
    starts[0] = -zero * first, starts[1] = -zero * second;
  }
};
static_assert(sizeof(QuantizedBlock) == kLineBytes);

}  // namespace
}  // namespace truedraft
