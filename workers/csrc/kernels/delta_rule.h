// Gated-delta layers. Prefill, decoding and verification all take one token after another, with the
// same sums. Lanes and threads divide the columns of a state, which are independent.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

template <class Visit>
INLINED void for_sequences(const Layout& layout, int rows, Visit visit) {
  for (int first = 0, end = 0; first < rows; first = end) {
    while (end < rows && layout.table[end] == layout.table[first]) ++end;
    visit(Span{first, end});
  }
}

INLINED float* state_in(const States& states, int slot) {
  return slot < 0 ? nullptr : states.data + slot * states.slot_floats;
}

// The inputs of a row's filter, earliest first. Null stands for zeros.
inline void find_taps(const ConvolveHistory& op, int first_row, int row, const float** inputs) {
  int tap = op.taps - 1;
  for (; tap >= 0 && row >= first_row; row = row > first_row ? op.layout.parent[row] : -1) {
    inputs[tap--] = row_of(op.x, row);
  }
  const float* history = state_in(op.states, op.states.source[first_row]);
  for (int held = op.taps - 2; tap >= 0; --held) {
    inputs[tap--] = history ? history + held * op.x.columns : nullptr;
  }
}

void convolve_history(const ConvolveHistory& op, const Worker& worker) {
  const int width = op.x.columns;
  const Span vectors = worker.share(ceil_div(width, kLanes));
  const int begin = vectors.begin * kLanes, end = min(vectors.end * kLanes, width);
  const float* inputs[kMaxTaps];
  auto input = [&](int tap, int i) {
    return inputs[tap] ? load_up_to(inputs[tap] + i, end - i) : Vec{};
  };
  for_sequences(op.layout, *op.x.count, [&](Span rows) {
    auto save = [&](const int32_t* slots) {
      for (int row = rows.begin; row < rows.end; ++row) {
        float* history = state_in(op.states, slots[row]);
        if (!history) continue;
        find_taps(op, rows.begin, row, inputs);
        for (int tap = 1; tap < op.taps; ++tap, history += width) {
          for (int i = begin; i < end; i += kLanes)
            store_up_to(history + i, input(tap, i), end - i);
        }
      }
    };
    for (int row = rows.begin; row < rows.end; ++row) {
      find_taps(op, rows.begin, row, inputs);
      for (int i = begin; i < end; i += kLanes) {
        Vec sum = {};
        for (int tap = 0; tap < op.taps; ++tap) {
          sum = fma(load_up_to(op.weights + tap * width + i, end - i), input(tap, i), sum);
        }
        store_up_to(row_of(op.out, row) + i, op.silu ? silu(sum) : sum, end - i);
      }
    }
    // The new history may overwrite the one that other rows read, so it is written last.
    save(op.states.snapshot);
    save(op.states.keep);
  });
}

// 32 columns of one head's state, which stay in the nearest cache while a sequence's rows go by.
class DeltaStrip {
 public:
  static constexpr int kColumns = 32;

  DeltaStrip(const DeltaRule& op, std::byte* scratch, int value_dim, int strip)
      : op_(op),
        head_(strip / ceil_div(value_dim, kColumns)),
        within_head_(strip % ceil_div(value_dim, kColumns) * kColumns),
        column_(head_ * value_dim + within_head_),
        columns_(value_dim - within_head_),
        key_column_((head_ + op.group_offset) / op.group * op.key_dim),
        floats_(op.key_dim * kColumns),
        offset_(int64_t{strip} * floats_),
        state_(reinterpret_cast<float*>(scratch)) {}

  void run(Span rows) const {
    int anchor = -1;
    restore(op_.states.source[rows.begin]);
    for (int row = rows.begin; row < rows.end; ++row) {
      if (anchor >= 0 && op_.layout.parent[row] != row - 1)
        return_to(anchor, op_.layout.parent[row]);
      step(row);
      save(op_.states.snapshot[row]);
      save(op_.states.keep[row]);
      if (op_.states.keep[row] >= 0) anchor = row;
    }
  }

 private:
  static constexpr int V = kColumns / kLanes;

  // Another branch of the tree starts from the committed state, and replays its ancestors.
  void return_to(int anchor, int row) const {
    if (row == anchor) return restore(op_.states.keep[anchor]);
    return_to(anchor, op_.layout.parent[row]);
    step(row);
  }

  void restore(int slot) const {
    if (slot < 0)
      __builtin_memset(state_, 0, floats_ * sizeof(float));
    else
      __builtin_memcpy(state_, state_in(op_.states, slot) + offset_, floats_ * sizeof(float));
  }

  void save(int slot) const {
    if (slot >= 0)
      __builtin_memcpy(state_in(op_.states, slot) + offset_, state_, floats_ * sizeof(float));
  }

  void step(int row) const {
    const float *q = row_of(op_.q, row) + key_column_, *k = row_of(op_.k, row) + key_column_;
    const Vec rate = softplus(splat(row_of(op_.a, row)[head_] + op_.dt_bias[head_]));
    const Vec decay = exp(-exp(splat(op_.a_log[head_])) * rate);
    const Vec beta = sigmoid(splat(row_of(op_.b, row)[head_]));
    float* const state = state_;
    const int key_dim = op_.key_dim;
    Vec change[V] = {}, out[V] = {};
    for (int i = 0; i < key_dim; ++i) {
      UNROLLED for (int v = 0; v < V; ++v) {
        change[v] = fma(splat(k[i]), load(state + i * kColumns + v * kLanes), change[v]);
      }
    }
    UNROLLED for (int v = 0; v < V; ++v) {
      const Vec value =
          load_up_to(row_of(op_.v, row) + column_ + v * kLanes, columns_ - v * kLanes);
      change[v] = (value - change[v] * decay) * beta;
    }
    for (int i = 0; i < key_dim; ++i) {
      const Vec key = splat(k[i]), query = splat(q[i]);
      UNROLLED for (int v = 0; v < V; ++v) {
        float* place = state + i * kColumns + v * kLanes;
        const Vec updated = fma(key, change[v], load(place) * decay);
        store(place, updated);
        out[v] = fma(query, updated, out[v]);
      }
    }
    UNROLLED for (int v = 0; v < V; ++v) {
      store_up_to(row_of(op_.out, row) + column_ + v * kLanes, out[v], columns_ - v * kLanes);
    }
  }

  const DeltaRule& op_;
  const int head_, within_head_, column_, columns_, key_column_, floats_;
  const int64_t offset_;
  float* const state_;
};

void delta_rule(const DeltaRule& op, const Worker& worker) {
  const int heads = op.a.columns;
  if (heads == 0) return;
  const int value_dim = op.v.columns / heads;
  const Span strips = worker.share(heads * ceil_div(value_dim, DeltaStrip::kColumns));
  for_sequences(op.layout, *op.v.count, [&](Span rows) {
    for (int strip = strips.begin; strip < strips.end; ++strip) {
      DeltaStrip(op, worker.scratch, value_dim, strip).run(rows);
    }
  });
}

}  // namespace
}  // namespace truedraft
