// Fetches the next piece of weights while this one is multiplied, as several runs side by side:
// one sequential run keeps too few reads in flight to fill the memory bus.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

struct Lookahead {
  // Ice Lake, which stands for AVX-512, is fastest with eight. Zen 3 loses a tenth above four.
  static constexpr int kRuns = kLanes == 16 ? 8 : 4;
  static constexpr int kFractionBits = 8;

  const std::byte* piece;
  int64_t run_bytes;
  int64_t cursor;  // Bytes into each run, in fixed point.
  int64_t step;    // For each block multiplied, so that the last block ends the runs.

  // Where the first run goes on during the next block.
  INLINED const std::byte* advance() {
    const std::byte* line = piece + (cursor >> kFractionBits);
    cursor += step;
    return line;
  }
};

}  // namespace
}  // namespace truedraft
