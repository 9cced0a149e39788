// Activations as integers, and their dot products with codes. These are exact on every
// instruction set.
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
  int run = kQuads;          // The quads that follow one start.
};

constexpr DotKind dot_kind(const Coding& c) {
  DotKind kind{c.parts, sums_by_group(c), c.offset != Coding::symmetric, c.zero != 0};
  kind.run /= c.parts;
#if defined(SUMS_IN_PAIRS) || defined(__ARM_FEATURE_DOTPROD)
  if (c.zero == 128) kind.whole_bytes = true, kind.has_start = false;
#endif
#if defined(SUMS_IN_PAIRS)
  // A run's sum fits in 16 bits. It may wrap on the way there.
  while (kind.run * 2 * 127 * (c.zero ? c.zero : (1 << c.bits) - 1) > 32767) kind.run /= 2;
#endif
  return kind;
}

// The bits of the largest magnitude, which order as magnitudes do and put NaN above all.
INLINED float peak_of(const float* x, int count) {
  Ints peaks = {};
  for (int i = 0; i < count; i += kLanes) {
    peaks = max(peaks, (Ints)load_up_to(x + i, count - i) & 0x7FFFFFFF);
  }
  return ((Vec)across_lanes(peaks, [](Ints a, Ints b) { return max(a, b); }))[0];
}

// One row's block of activations, as integers from -127 to 127.
struct QuantizedBlock {
  int8_t values[kBlockDepth];
  float scale;        // NaN if any activation is not finite.
  float totals[2];    // The sum of each part, for the weights' offsets.
  int32_t starts[4];  // Each takes the weights' zero out of the dot product of a run.

  INLINED void set(const float* x, int count, float peak) {
    const float inverse = peak > kSmallestPeak ? 127 / peak : 0;
    UNROLLED for (int i = 0; i < kBlockDepth; i += kLanes) {
      const Vec rounded = load_up_to(x + i, count - i) * inverse + kIntegerRounder;
      store(values + i, to_int8((Ints)rounded));
    }
    scale = peak * (1.f / 127) + (peak - peak);
  }

  INLINED void sum_for(const DotKind& kind, int zero) {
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
    UNROLLED for (int part = 0; part < 2; ++part) {
      const int sum = parts[2 * part] + parts[2 * part + 1];
      totals[part] = scale * sum;
      starts[part] = -zero * sum;
    }
#if defined(SUMS_IN_PAIRS)
    store(starts, (kind.run == 8 ? whole : kind.run == 4 ? halves : runs) * int16_t(-zero));
#endif
  }
};

#if defined(SUMS_IN_PAIRS)
using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

#if defined(__AVX512F__)
INLINED Shorts multiply_bytes(Bits a, Ints b) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINED Ints multiply_pairs(Shorts a, Ints b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
INLINED Ints with_sign(Ints x, Bits of) {
  return (Ints)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)of), __m512i{},
                                    (__m512i)x);
}
INLINED Bits magnitude(Bits x) { return (Bits)_mm512_abs_epi8((__m512i)x); }
#else
INLINED Shorts multiply_bytes(Bits a, Ints b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINED Ints multiply_pairs(Shorts a, Ints b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINED Ints with_sign(Ints x, Bits of) { return (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)of); }
INLINED Bits magnitude(Bits x) { return (Bits)_mm256_abs_epi8((__m256i)x); }
#endif

// Each lane's lower half in both halves.
INLINED Ints twice(Ints x) {
  using Words = uint16_t __attribute__((vector_size(sizeof(Ints))));
  return (Ints)__builtin_shuffle((Words)x, (Words)(lane_numbers() * 0x00020002));
}

// Sums the products of a run of quads of unsigned codes and signed activations.
template <DotKind K>
struct Dot {
  Shorts pairs;

  INLINED void begin(int32_t start) { pairs = (Shorts)((K.has_start ? start : 0) + Ints{}); }
  INLINED void add(Bits codes, Ints x) {
    // Two products of whole bytes could saturate. Those of magnitudes cannot, even with -128.
    const Bits levels = codes ^ 0x80808080u;
    pairs += K.whole_bytes ? multiply_bytes(magnitude(levels), with_sign(x, levels))
                           : multiply_bytes(codes, x);
    // Left to itself, GCC forms all the products first, and spills them.
    if (K.run > 1) asm volatile("" : "+v"(pairs));
  }
  INLINED void add_to(Ints& sum, Ints multiplier) const {
    sum += multiply_pairs(pairs, K.by_group ? twice(multiplier) : 0x00010001 + Ints{});
  }
};
#else
template <DotKind K>
struct Dot {
  Ints dot;

  INLINED void begin(int32_t start) { dot = (K.has_start ? start : 0) + Ints{}; }
  INLINED void add(Bits codes, Ints x) {
    // As an intrinsic, GCC copies the sum to another register and back around `vpdpbusd`.
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(codes), "v"(x));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(dot) : "x"(codes), "x"(x));
#elif defined(__ARM_FEATURE_DOTPROD)
    dot = vdotq_s32(dot, (int8x16_t)(K.whole_bytes ? codes ^ 0x80808080u : codes), (int8x16_t)x);
#else
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    const Shorts even = (Shorts)(codes & 0x00FF00FFu) * ((Shorts)x << 8 >> 8);
    const Shorts odd = (Shorts)(codes >> 8 & 0x00FF00FFu) * ((Shorts)x >> 8);
    dot += ((Ints)even << 16 >> 16) + ((Ints)even >> 16);
    dot += ((Ints)odd << 16 >> 16) + ((Ints)odd >> 16);
#endif
  }
  INLINED void add_to(Ints& sum, Ints multiplier) const {
    sum += K.by_group ? dot * multiplier : dot;
  }
};
#endif

// The peak of these dot products, for codes short enough that a whole block is one run.
inline void integer_arithmetic(const Arithmetic& op, const Worker& worker) {
  constexpr int kOperations = kAccumulators * 8 * kLanes;
  Dot<DotKind{}> dots[kAccumulators];
  UNROLLED for (int i = 0; i < kAccumulators; ++i) dots[i].begin(0);
  Bits codes = worker.count + Bits{};
  const Ints x = worker.index + Ints{};
  for (int64_t left = op.steps * Arithmetic::kProbeFlops; left > 0; left -= kOperations) {
    UNROLLED for (auto& dot : dots) {
      dot.add(codes, x);
      // Otherwise GCC would form one product for all the sums.
      asm volatile("" : IN_VECTOR(codes));
    }
  }
  UNROLLED for (int i = 0; i < kAccumulators; ++i)
      store(worker.scratch + i * sizeof(Ints), dots[i]);
}

}  // namespace
}  // namespace truedraft
