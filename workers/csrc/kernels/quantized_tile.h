// The inner loop of the quantized matrix product. A block is an exact integer sum, however the
// instruction set forms it, and then one fused multiply-add, in depth order.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/quantized.h"

namespace truedraft {
namespace {

// Sums the products of a block's quads of unsigned codes and signed activations.
template <class Coded>
struct Dot {
  Ints sum;

#if defined(__AVX512VNNI__)
  INLINED void begin(const QuantizedBlock& x) { sum = x.start + Ints{}; }
  INLINED void add(Bits codes, const int8_t* x) {
    // As an intrinsic, GCC copies the sum to another register and back around it.
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(sum)
        : "v"(codes), "m"(*reinterpret_cast<const int8_t (*)[4]>(x)));
  }
  INLINED Ints end(const QuantizedBlock&) const { return sum; }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr bool kInHalves = Coded::kZero <= 8;

  static INLINED Ints widen(__m256i pairs) {
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }

  INLINED void begin(const QuantizedBlock&) { sum = Ints{}; }
  INLINED void add(Bits codes, const int8_t* x) {
    const __m256i activations = _mm256_set1_epi32(load<int32_t>(x));
    if constexpr (kInHalves) {
      // A block's 16 products in each half of a lane stay below 2^15.
      sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, activations));
    } else if constexpr (Coded::kBits == 4) {
      sum += widen(_mm256_maddubs_epi16((__m256i)codes, activations));
    } else {
      // Two products of whole bytes could saturate. Those of magnitudes cannot.
      const __m256i weights = (__m256i)(codes ^ 0x80808080u);
      sum += widen(
          _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations, weights)));
    }
    asm("" : "+x"(sum));
  }
  INLINED Ints end(const QuantizedBlock& x) const {
    return Coded::kBits == 8 ? sum : (kInHalves ? widen((__m256i)sum) : sum) + x.start;
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  // `sdot` takes signed bytes. Four-bit codes fit in those, and whole bytes lose their zero point.
  INLINED void begin(const QuantizedBlock& x) { sum = (Coded::kBits == 8 ? 0 : x.start) + Ints{}; }
  INLINED void add(Bits codes, const int8_t* x) {
    const Bits weights = Coded::kBits == 8 ? codes ^ 0x80808080u : codes;
    sum = vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(load<int32_t>(x)));
  }
  INLINED Ints end(const QuantizedBlock&) const { return sum; }
#else
  INLINED void begin(const QuantizedBlock& x) { sum = x.start + Ints{}; }
  INLINED void add(Bits codes, const int8_t* x) {
    UNROLLED for (int i = 0; i < 4; ++i) sum += (Ints)(codes >> 8 * i & 0xFFu) * int32_t{x[i]};
  }
  INLINED Ints end(const QuantizedBlock&) const { return sum; }
#endif
};

template <class Coded>
struct IntegerProduct {
  using Staged = QuantizedBlock;

  static constexpr int kBlockBytes = Coded::kBlockBytes;
  static constexpr int kPieceBlocks = (72 << 10) / kBlockBytes;
  static constexpr int kTileRows = kAccumulators / 4;

  static constexpr int tile_vectors(int) { return 2; }

  static INLINED void stage(Staged& to, const float* x, int count, bool) {
    to.set(x, count, Coded::kZero);
  }

  template <int R, int V>
  static INLINED void accumulate(const Staged* x, const std::byte* block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    constexpr int kSweeps = kPanelColumns / (V * kLanes);
    constexpr int kLinesPerRun = ceil_div(kBlockBytes / Lookahead::kRuns, kSweeps * kLineBytes);
    constexpr int kLines = kLinesPerRun * Lookahead::kRuns;
    const std::byte* first_run = ahead.advance();
    Dot<Coded> dots[R][V];
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) dots[r][v].begin(x[r]);
    }
    UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      UNROLLED for (int i = quad * kLines / kQuads; i < (quad + 1) * kLines / kQuads; ++i) {
        prefetch(first_run + i / kLinesPerRun * ahead.run_bytes + i % kLinesPerRun * kLineBytes);
      }
      UNROLLED for (int v = 0; v < V; ++v) {
        const Bits codes = Coded::quad_at(block, quad, column + v * kLanes);
        UNROLLED for (int r = 0; r < R; ++r) dots[r][v].add(codes, x[r].values + 4 * quad);
      }
    }
    UNROLLED for (int v = 0; v < V; ++v) {
      const Vec scales = Coded::scales_at(block, column + v * kLanes);
      UNROLLED for (int r = 0; r < R; ++r) {
        const Vec dot = __builtin_convertvector(dots[r][v].end(x[r]), Vec);
        sums[r][v] = fma(dot, scales * x[r].scale, sums[r][v]);
      }
    }
  }
};

}  // namespace
}  // namespace truedraft
