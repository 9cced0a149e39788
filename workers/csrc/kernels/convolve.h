// An output is one chain over the taps, from the row's own to the earliest.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

void convolve(const Convolve& op, const Worker& worker) {
  const int columns = op.x.columns, groups = op.dynamic.columns / op.taps, size = columns / groups;
  const int32_t* table = op.layout.table;
  const Span rows = worker.share(*op.x.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    int taps = 1;
    while (taps < min(op.taps, row + 1) && table[row - taps] == table[row]) ++taps;
    const float* dynamic = row_of(op.dynamic, row);
    float* out = row_of(op.out, row);
    for (int group = 0; group < groups; ++group) {
      for (int i = group * size, left = size; left > 0; i += kLanes, left -= kLanes) {
        Vec sum = {};
        for (int tap = 0; tap < taps; ++tap) {
          const Vec base = load_up_to(op.base + tap * columns + i, left);
          const Vec x = load_up_to(row_of(op.x, row - tap) + i, left);
          sum = fma(base + dynamic[tap * groups + group], x, sum);
        }
        put_up_to(out + i, sum, left, op.epilogue);
      }
    }
  }
}

}  // namespace
}  // namespace truedraft
