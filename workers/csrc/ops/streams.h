// Hyper-connections: a row holds several residual streams, and each sublayer reads and writes a
// weighted sum of them.
#pragma once

#include "ops/operands.h"

namespace truedraft {

constexpr int kMaxStreams = 8;

// Turns a row of logits into weights in place: one for reading each stream, and if there are more
// columns, one for writing to each and a doubly stochastic matrix [from][to] for mixing them.
struct StreamWeights {
  Rows x;
  const float* scales;  // One for each of those parts.
  const float* base;
  int streams;
  int iterations;  // Of Sinkhorn's normalization.
  float eps;
};

// Stream j of `out` is the sum over i of mix[i][j] * (stream i of x), plus gains[j] * update unless
// that has no columns. `out` may be `x`.
struct BlendStreams {
  Rows x;
  int streams;
  Rows mix;
  Rows update;
  Rows gains;
  Rows out;
};

}  // namespace truedraft
