// Loops that find the limits of the machine.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

void read_memory(const ReadMemory& op, const Worker& worker) {
  const int64_t run_bytes = op.bytes / worker.count / op.streams / kLineBytes * kLineBytes;
  const std::byte* first = op.data + worker.index * op.streams * run_bytes;
  Bits seen = {};
  for (int64_t offset = 0; offset < run_bytes; offset += kLineBytes) {
    for (int stream = 0; stream < op.streams; ++stream) {
      const std::byte* line = first + stream * run_bytes + offset;
      if (op.prefetch_bytes) prefetch(line + op.prefetch_bytes);
      UNROLLED for (size_t i = 0; i < kLineBytes; i += sizeof seen) seen |= load<Bits>(line + i);
    }
  }
  store(worker.scratch, seen);
}

void arithmetic(const Arithmetic& op, const Worker& worker) {
#if defined(__AVX512BF16__)
  constexpr int kFlops = 4 * kLanes;
  auto step = [](Vec x, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); };
#else
  constexpr int kFlops = 2 * kLanes;
  auto step = [](Vec x, Vec sum) { return fma(x, x, sum); };
#endif
  static_assert(Arithmetic::kProbeFlops % (kAccumulators * kFlops) == 0);
  Vec sums[kAccumulators];
  UNROLLED for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(i);
  const Vec x = splat(worker.count);
  for (int64_t left = op.steps * Arithmetic::kProbeFlops; left > 0;
       left -= kAccumulators * kFlops) {
    UNROLLED for (Vec& sum : sums) sum = step(x, sum);
  }
  UNROLLED for (int i = 0; i < kAccumulators; ++i) store(worker.scratch + i * sizeof(Vec), sums[i]);
}

}  // namespace
}  // namespace truedraft
