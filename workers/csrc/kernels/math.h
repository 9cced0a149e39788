// Reductions whose order is fixed by index, and transcendentals built from IEEE operations alone.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

constexpr int kSumLanes = 16;

// Combines the lanes as a tree, each with the one half the remaining width above it.
template <class Combine>
INLINED float fold_lanes(Vec x, Combine combine) {
  UNROLLED for (int width = kLanes / 2; width > 0; width /= 2) {
    x = combine(x, __builtin_shuffle(x, lane_numbers() ^ width));
  }
  return x[0];
}

// Adds 16 partial sums as a fixed tree.
INLINED float sum_lanes(Vec (&parts)[kSumLanes / kLanes]) {
  UNROLLED for (int width = kSumLanes / kLanes / 2; width > 0; width /= 2) {
    UNROLLED for (int i = 0; i < width; ++i) parts[i] += parts[i + width];
  }
  return fold_lanes(parts[0], [](Vec a, Vec b) { return a + b; });
}

// Sums `term(i)`, a vector for the elements from i on, over `count` rounded up to 16. Element i
// goes to partial sum i % 16.
template <class Term>
INLINED float sum_of(int count, Term term) {
  constexpr int kParts = kSumLanes / kLanes;
  Vec parts[kParts] = {};
  for (int i = 0; i < count; i += kSumLanes) {
    UNROLLED for (int part = 0; part < kParts; ++part) parts[part] += term(i + part * kLanes);
  }
  return sum_lanes(parts);
}

INLINED float largest_lane(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return max(a, b); });
}

// NaN is ignored.
INLINED float largest_of(const float* x, int count) {
  Vec best = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes)
    best = max(best, load_up_to(x + i, count - i, -kInfinity));
  return largest_lane(best);
}

template <int N>
INLINED Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec sum = splat(highest_first[0]);
  UNROLLED for (int i = 1; i < N; ++i) sum = fma(sum, x, splat(highest_first[i]));
  return sum;
}

constexpr float kLog2E = 0x1.715476p0f;
constexpr float kLn2High = 0x1.62e4p-1f;
constexpr float kLn2Low = 0x1.7f7d1cp-20f;

// Exactly 0 below -87, and constant above 88.
INLINED Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  constexpr float kSeries[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  x = min(x, splat(88));
  const Vec shifted = fma(x, splat(kLog2E), splat(kRounder));
  const Vec n = shifted - kRounder;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  const Vec two_to_n = (Vec)(((Bits)shifted + 127u) << 23);
  return x < -87.f ? Vec{} : polynomial(r, kSeries) * two_to_n;
}

// Replaces each x <= 0 with 2^x, good to 2e-7. A result below 2^-126 is flushed to 0, so both forms
// give the same bits. The vectors go side by side, since each is one long chain.
template <int N>
INLINED void exp2_each(Vec (&x)[N]) {
  constexpr float kSeries[] = {0x1.5bba14p-10f, 0x1.3cea88p-7f, 0x1.c6b752p-5f,
                               0x1.ebf9bcp-3f,  0x1.62e42ap-1f, 1};
  Vec fractions[N], sums[N];
  UNROLLED for (int i = 0; i < N; ++i) {
#if defined(__AVX512F__)
    fractions[i] = _mm512_maskz_reduce_ps(0xFFFF, x[i], _MM_FROUND_TO_NEAREST_INT);
    x[i] -= fractions[i];
#else
    const Vec bounded = max(x[i], splat(-127)), shifted = bounded + kIntegerRounder;
    fractions[i] = bounded - (shifted - kIntegerRounder);
    x[i] = (Vec)(((Bits)shifted + 127u) << 23);
#endif
    sums[i] = splat(kSeries[0]);
  }
  UNROLLED for (int term = 1; term < 6; ++term) {
    UNROLLED for (int i = 0; i < N; ++i) sums[i] = fma(sums[i], fractions[i], splat(kSeries[term]));
  }
  UNROLLED for (int i = 0; i < N; ++i) {
#if defined(__AVX512F__)
    x[i] = _mm512_maskz_scalef_ps(0xFFFF, sums[i], x[i]);
#else
    x[i] *= sums[i];
#endif
  }
}

INLINED Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
}

// For positive, normal x.
INLINED Vec log(Vec x) {
  constexpr int32_t kSqrtHalf = 0x3F3504F3;
  constexpr float kSeries[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
  const Ints exponent = ((Ints)x - kSqrtHalf) >> 23;
  const Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  const Vec s = (mantissa - 1.f) / (mantissa + 1.f);
  const Vec n = __builtin_convertvector(exponent, Vec);
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), s * polynomial(s * s, kSeries)));
}

INLINED Vec silu(Vec x) { return x / (1.f + exp(-x)); }

INLINED Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// log(1 + exp(x)). The quotient corrects for the rounding of the sum.
INLINED Vec softplus(Vec x) {
  const Vec power = exp(x), sum = 1.f + power;
  return x > 20.f ? x : sum == 1.f ? power : log(sum) * power / (sum - 1.f);
}

INLINED Vec tanh(Vec x) { return 1.f - 2.f / (exp(x + x) + 1.f); }

// x / 2 * (1 + tanh(y)) is x * sigmoid(2 * y), which cancels nothing.
INLINED Vec gelu_tanh(Vec x) {
  return x / (1.f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.5957691216f))));
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
INLINED Vec gelu(Vec x) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                               0.254829592f};
  const Vec t = 1.f / fma(max(x, -x), splat(0.2316418883f), splat(1));
  const Vec tail = polynomial(t, kSeries) * t * 0.5f * exp(x * x * -0.5f);
  return x * (x < 0.f ? tail : 1.f - tail);
}

INLINED Vec signed_sqrt(Vec x) {
  Vec root = max(max(x, -x), splat(1e-6f));
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(root[lane]);
  return x > 0.f ? root : x < 0.f ? -root : x;
}

struct SineAndCosine {
  double sine;
  double cosine;
};

// For angles from 0 to several million.
inline SineAndCosine sine_and_cosine(double angle) {
  constexpr double kHalfPiHigh = 0x1.921fb54p0, kHalfPiLow = 0x1.10b4611a62633p-30;
  const int64_t quarters = static_cast<int64_t>(angle * 0x1.45f306dc9c883p-1 + 0.5);
  const double r = angle - quarters * kHalfPiHigh - quarters * kHalfPiLow;
  double sine = 1, cosine = 1;
  UNROLLED for (int n = 12; n > 0; n -= 2) {
    sine = 1 - sine * r * r * (1.0 / (n * (n + 1)));
    cosine = 1 - cosine * r * r * (1.0 / (n * (n - 1)));
  }
  sine *= r;
  switch (quarters % 4) {
    case 0:
      return {sine, cosine};
    case 1:
      return {cosine, -sine};
    case 2:
      return {-sine, -cosine};
    default:
      return {-cosine, sine};
  }
}

}  // namespace
}  // namespace truedraft
