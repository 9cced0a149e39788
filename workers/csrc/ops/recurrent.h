// Layers that carry a state from token to token. Drafts work on a copy of it.
#pragma once

#include "ops/operands.h"

namespace truedraft {

constexpr int kMaxTaps = 16;

// One layer's pool of states, and for each row the slots to read and write. Negative means none.
struct States {
  float* data;
  int64_t slot_floats;
  const int32_t* source;    // Read by a sequence's first row. Without one, the state is zeros.
  const int32_t* keep;      // Gets the state after the last committed row. Drafts follow that row.
  const int32_t* snapshot;  // Gets a copy of the state after this row.
};

// A filter over a row and its ancestors. The state is the last `taps` - 1 inputs.
struct ConvolveHistory {
  Rows x;
  const float* weights;  // [taps][columns], earliest first.
  int taps;
  Layout layout;
  States states;
  Rows out;
  bool silu = true;  // Whether the result goes through SiLU.
};

// For each value head, with decay = exp(-exp(a_log) * softplus(a + dt_bias)) and beta = sigmoid(b):
// S = decay * S, then S += k (beta (v - S^T k))^T, and the output is S^T q.
// A head's state is [value_dim / 32, rounded up][key_dim][32].
struct DeltaRule {
  Rows q, k, v, a, b;
  const float* a_log;
  const float* dt_bias;
  int key_dim;
  int group;         // Value heads for each key head.
  int group_offset;  // Heads of the first group that belong to an earlier rank.
  Layout layout;
  States states;
  Rows out;
};

}  // namespace truedraft
