// Activations, alone or as the factor of another tensor.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

INLINED Vec activated(Vec x, Activation activation) {
  switch (activation) {
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::silu:
      return silu(x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:
      return gelu_tanh(x);
    case Activation::signed_sqrt:
      return signed_sqrt(x);
    default:
      return x;
  }
}

void activate(const Activate& op, const Worker& worker) {
  const Span rows = worker.share(*op.x.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0, left = op.x.columns; left > 0; i += kLanes, left -= kLanes) {
      const Vec x = load_up_to(row_of(op.x, row) + i, left);
      put_up_to(row_of(op.out, row) + i, activated(x, op.activation), left, op.epilogue);
    }
  }
}

void gate(const Gate& op, const Worker& worker) {
  if (op.x.columns == 0) return;
  const bool shared = op.gates.columns < op.x.columns;
  const int groups = shared ? op.gates.columns : 1, size = op.x.columns / groups;
  const Span jobs = worker.share(*op.x.count * groups);
  for (int job = jobs.begin; job < jobs.end; ++job) {
    const int row = job / groups, group = job % groups;
    const float* gates = row_of(op.gates, row);
    for (int i = group * size, left = size; left > 0; i += kLanes, left -= kLanes) {
      const Vec logit = shared ? splat(gates[group]) : load_up_to(gates + i, left);
      const Vec factor = activated(logit, op.activation);
      put_up_to(row_of(op.out, row) + i, load_up_to(row_of(op.x, row) + i, left) * factor, left,
                op.epilogue);
    }
  }
}

}  // namespace
}  // namespace truedraft
