#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

inline float inverse_rms(const float* x, int size, float eps) {
  const float squares = sum_of(size, [&](int i) {
    const Vec value = load_up_to(x + i, size - i);
    return value * value;
  });
  return 1 / __builtin_sqrtf(squares / size + eps);
}

inline void normalize(const float* x, const float* weight, int size, float eps, float* out,
                      Epilogue epilogue = Epilogue::store) {
  const float scale = inverse_rms(x, size, eps);
  for (int i = 0; i < size; i += kLanes) {
    const int left = size - i;
    const Vec normed = load_up_to(x + i, left) * scale * load_up_to(weight + i, left);
    put_up_to(out + i, normed, left, epilogue);
  }
}

inline void layer_norm(const RmsNorm& op, const float* x, float* out) {
  const int size = op.size;
  const float mean = sum_of(size, [&](int i) { return load_up_to(x + i, size - i); }) / size;
  for (int i = 0; i < size; ++i) out[i] = x[i] - mean;
  normalize(out, op.weight, size, op.eps, out);
  for (int i = 0; i < size; ++i) out[i] += op.bias[i];
}

void rms_norm(const RmsNorm& op, const Worker& worker) {
  const int groups = op.x.columns / op.size;
  const Span jobs = worker.share(*op.x.count * groups);
  for (int job = jobs.begin; job < jobs.end; ++job) {
    const float* x = row_of(op.x, job / groups) + job % groups * op.size;
    float* out = row_of(op.out, job / groups) + job % groups * op.size;
    if (op.bias)
      layer_norm(op, x, out);
    else
      normalize(x, op.weight, op.size, op.eps, out, op.epilogue);
  }
}

}  // namespace
}  // namespace truedraft
