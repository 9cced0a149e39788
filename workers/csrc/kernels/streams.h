// Every sum goes over the streams in their order.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

// Makes each of the n lines of a square matrix sum to one.
inline void normalize_lines(float* matrix, int n, int line_step, int step, float eps) {
  for (int line = 0; line < n; ++line, matrix += line_step) {
    float total = 0;
    for (int i = 0; i < n; ++i) total += matrix[i * step];
    for (int i = 0; i < n; ++i) matrix[i * step] /= total + eps;
  }
}

inline void sinkhorn(float* matrix, int n, int iterations, float eps) {
  for (float* line = matrix; line < matrix + n * n; line += n) {
    const float peak = largest_of(line, n);
    for (int i = 0; i < n; ++i) line[i] = exp(splat(line[i] - peak))[0];
  }
  normalize_lines(matrix, n, n, 1, 0);
  for (int i = 0; i < n * n; ++i) matrix[i] += eps;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration > 0) normalize_lines(matrix, n, n, 1, eps);
    normalize_lines(matrix, n, 1, n, eps);
  }
}

void stream_weights(const StreamWeights& op, const Worker& worker) {
  const int n = op.streams;
  const Span rows = worker.share(*op.x.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    float* x = row_of(op.x, row);
    for (int i = 0; i < op.x.columns; ++i) x[i] = x[i] * op.scales[min(i / n, 2)] + op.base[i];
    for (int i = 0; i < n; ++i) x[i] = sigmoid(splat(x[i]))[0] + op.eps;
    if (op.x.columns == n) continue;
    for (int i = n; i < 2 * n; ++i) x[i] = 2 * sigmoid(splat(x[i]))[0];
    sinkhorn(x + 2 * n, n, op.iterations, op.eps);
  }
}

void blend_streams(const BlendStreams& op, const Worker& worker) {
  const int width = op.x.columns / op.streams, outputs = op.out.columns / width;
  const Span vectors = worker.share(ceil_div(width, kLanes));
  for (int row = 0; row < *op.x.count; ++row) {
    const float* mix = row_of(op.mix, row);
    for (int i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      const int left = width - i;
      Vec streams[kMaxStreams];
      for (int from = 0; from < op.streams; ++from) {
        streams[from] = load_up_to(row_of(op.x, row) + from * width + i, left);
      }
      for (int to = 0; to < outputs; ++to) {
        Vec sum = {};
        for (int from = 0; from < op.streams; ++from) {
          sum = fma(splat(mix[from * outputs + to]), streams[from], sum);
        }
        if (op.update.columns) {
          const Vec update = load_up_to(row_of(op.update, row) + i, left);
          sum = fma(splat(row_of(op.gains, row)[to]), update, sum);
        }
        store_up_to(row_of(op.out, row) + to * width + i, sum, left);
      }
    }
  }
}

}  // namespace
}  // namespace truedraft
