// Prefetches the next piece of weights while this one is multiplied, as several runs side by side:
// one sequential run keeps too few reads in flight to fill the memory bus.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

struct Lookahead {
#if defined(__AVX512BF16__)
  // Zen 4, which stands for AVX-512 BF16, loses over a tenth with eight.
  static constexpr int kRuns = 2;
#else
  // Ice Lake, which stands for AVX-512, is fastest with eight. Zen 3 loses a tenth above four.
  static constexpr int kRuns = kLanes == 16 ? 8 : 4;
#endif
  static constexpr int kFractionBits = 8;

  const std::byte* piece;
  int64_t run_bytes;
  int64_t cursor;  // Bytes into each run, in fixed point.
  int64_t step;    // For each block multiplied, so that the last block ends the runs.

  // Where the first run goes on during the next block.
  INLINED const std::byte* advance(int parts = 1) {
    const std::byte* line = piece + (cursor >> kFractionBits);
    cursor += uint64_t(step) / parts;
    return line;
  }

  // Goes on by one of the parts of a step, which is at most about `Bytes` over all runs.
  template <int Bytes, int Parts = 1>
  INLINED void fetch() {
    const std::byte* line = advance(Parts);
    UNROLLED for (int along = 0; along < Bytes / Parts / kRuns; along += kLineBytes) {
      UNROLLED for (int run = 0; run < kRuns; ++run) prefetch(line + run * run_bytes + along);
    }
  }

  // For floating-point weights, whose runs are a power of two long. Ice Lake reads them faster
  // when they are a line further apart than that, and go all the way to L1.
  INLINED void fetch_floats(const std::byte* line, int nth) const {
    if constexpr (kRuns == 8)
      __builtin_prefetch(line + nth * (run_bytes + kLineBytes), 0, 3);
    else
      prefetch(line + nth % kRuns * run_bytes + nth / kRuns * kLineBytes);
  }
};

}  // namespace
}  // namespace truedraft
