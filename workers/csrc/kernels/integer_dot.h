// Dot products of codes and quantized activations. These are exact on every instruction set.
#pragma once

#include "kernels/quantized_block.h"

namespace truedraft {
namespace {

#if defined(SUMS_IN_PAIRS)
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

  INLINED void begin(int32_t start) {
    dot = (K.has_start ? start : 0) + Ints{};
#if defined(__AVX512VNNI__)
    // GCC would copy a register of zeros, which is not free as clearing one is.
    if constexpr (!K.has_start) asm volatile("vpxord %0, %0, %0" : "=v"(dot));
#endif
  }
  INLINED void add(Bits codes, Ints x) {
    // As an intrinsic, GCC copies the sum to another register and back around `vpdpbusd`.
#if defined(__AVX512VNNI__)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(codes), "v"(x));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(dot) : "x"(codes), "x"(x));
#elif defined(__ARM_FEATURE_DOTPROD)
    dot = vdotq_s32(dot, (int8x16_t)(K.whole_bytes ? codes ^ 0x80808080u : codes), (int8x16_t)x);
#else
    const Shorts even = (Shorts)(codes & 0x00FF00FFu) * ((Shorts)x << 8 >> 8);
    const Shorts odd = (Shorts)(codes >> 8 & 0x00FF00FFu) * ((Shorts)x >> 8);
    dot += ((Ints)even << 16 >> 16) + ((Ints)even >> 16);
    dot += ((Ints)odd << 16 >> 16) + ((Ints)odd >> 16);
#endif
  }
  INLINED void add_to(Ints& sum, Ints multiplier) const {
    if constexpr (K.narrow) {
#if defined(__AVX512VNNI__)
      asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(dot), "v"(multiplier));
#elif defined(__AVXVNNI__)
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(dot), "x"(multiplier));
#endif
    } else {
      sum += K.by_group ? dot * multiplier : dot;
    }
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
