// Stands in for `vdpbf16ps` when forced into a kernel set with `-include`.
//
// Intel's manual defines each lane as two fp32 fused multiply-adds: the odd elements, then the even
// ones. Each rounds to nearest, reads denormals as zero and flushes a denormal result.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>

namespace dpbf16_model {

// The wrong order, with which a test shows that its results come from this model.
const bool kEvenFirst = std::getenv("DPBF16_EVEN_FIRST") != nullptr;

inline float flushed(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::bit_cast<float>(bits & 0x7F800000u ? bits : bits & 0x80000000u);
}

inline float element(__m512bh vector, int index) {
  uint16_t elements[32];
  __builtin_memcpy(elements, &vector, sizeof elements);
  return flushed(std::bit_cast<float>(uint32_t{elements[index]} << 16));
}

__attribute__((noinline)) inline __m512 dot_pairs(__m512 sums, __m512bh a, __m512bh b) {
  for (int lane = 0; lane < 16; ++lane) {
    for (const bool odd : {!kEvenFirst, kEvenFirst}) {
      const int index = 2 * lane + odd;
      sums[lane] =
          flushed(__builtin_fmaf(element(a, index), element(b, index), flushed(sums[lane])));
    }
  }
  return sums;
}

}  // namespace dpbf16_model

#define _mm512_dpbf16_ps dpbf16_model::dot_pairs
