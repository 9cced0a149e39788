#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

inline void normalize(const float* x, const float* weight, int size, float eps, float* out) {
  const float squares = sum_of(size, [&](int i) {
    const Vec value = load_up_to(x + i, size - i);
    return value * value;
  });
  const float scale = 1 / __builtin_sqrtf(squares / size + eps);
  for (int i = 0; i < size; i += kLanes) {
    const int left = size - i;
    store_up_to(out + i, load_up_to(x + i, left) * scale * load_up_to(weight + i, left), left);
  }
}

void rms_norm(const RmsNorm& op, const Worker& worker) {
  const Span rows = worker.share(*op.x.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    normalize(row_of(op.x, row), op.weight, op.x.columns, op.eps, row_of(op.out, row));
  }
}

}  // namespace
}  // namespace truedraft
