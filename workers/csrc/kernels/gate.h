// One tensor scaled by the activation of another.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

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
      const Vec factor = op.silu ? silu(logit) : sigmoid(logit);
      put_up_to(row_of(op.out, row) + i, load_up_to(row_of(op.x, row) + i, left) * factor, left,
                op.epilogue);
    }
  }
}

}  // namespace
}  // namespace truedraft
