// The formats in which models are published. Codes and scales are kept as they came.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

// A block of a panel is a header, then e4m3 codes as [depth][32]. A scale covers at least 32
// outputs, so a panel meets at most two.
struct Fp8Codes {
  struct alignas(16) Header {
    float low, high;
    int32_t split;  // The first column with the second scale.
  };

  static constexpr int kBlockBytes = sizeof(Header) + kBlockDepth * kPanelColumns;

  static INLINED Vec scales_at(const std::byte* block, int column) {
    const Header header = load<Header>(block);
    return (lane_numbers() + column < header.split ? splat(header.low) : splat(header.high)) *
           256.f;
  }

  // A code's bits, moved into an fp16, are 1/256 of its value, subnormal or not.
  static INLINED Vec level_at(const std::byte* block, int k, int column) {
    const std::byte* codes = block + sizeof(Header) + k * kPanelColumns + column;
#if defined(__AVX512F__)
    const Halves wide = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(codes));
#elif defined(__AVX2__)
    const Halves wide = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes)));
#elif defined(__ARM_FEATURE_DOTPROD)
    const Halves wide = (Halves)widen_four(codes);
#else
    const Halves wide = __builtin_convertvector(load<Bytes>(codes), Halves);
#endif
    return from_f16(wide << 7 & 0xBF80);
  }
};

// A block of a panel is its 32 columns' powers of two, a byte each, then e2m1 codes placed as those
// of int4 are. Twice an e2m1 number is an integer, so the quantized product can take them.
struct Fp4Codes {
  static constexpr int kBits = 4;
  static constexpr int kZero = 12;
  static constexpr int kBlockBytes = kPanelColumns + kBlockDepth * kPanelColumns / 2;

  static INLINED Bits quad_at(const std::byte* block, int quad, int column) {
    using Table = uint8_t __attribute__((vector_size(16)));
    constexpr Table kLevels = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const Bits word = load<Bits>(block + kPanelColumns + (quad / 2 * kPanelColumns + column) * 4);
    const Bits codes = word >> quad % 2 * 4 & 0x0F0F0F0Fu;
#if defined(__AVX512F__)
    const __m512i levels = _mm512_maskz_broadcast_i32x4(0xFFFF, (__m128i)kLevels);
    return (Bits)_mm512_shuffle_epi8(levels, (__m512i)codes);
#elif defined(__AVX2__)
    return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)kLevels), (__m256i)codes);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Bits)vqtbl1q_u8(kLevels, (Table)codes);
#else
    return (Bits)__builtin_shuffle(kLevels, (Table)codes);
#endif
  }

  static INLINED Vec scales_at(const std::byte* block, int column) {
#if defined(__AVX512F__)
    const Bits powers = (Bits)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(block + column));
#elif defined(__AVX2__)
    const Bits powers =
        (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(block + column)));
#else
    const Bits powers = __builtin_convertvector(load<Bytes>(block + column), Bits) & 0xFFu;
#endif
    return (Vec)(powers << 23) * 0.5f;
  }

  static INLINED Vec level_at(const std::byte* block, int k, int column) {
    const Ints level = (Ints)(quad_at(block, k / 4, column) >> k % 4 * 8 & 0xFFu) - kZero;
    return __builtin_convertvector(level, Vec);
  }
};

}  // namespace
}  // namespace truedraft
