// Mixture of experts: choosing each row's experts, and summing their weighted outputs.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

// Marks the `count` highest of the eligible values. NaN counts as the lowest.
inline void mark_highest(const float* scores, const bool* barred, int size, int count,
                         bool* marks) {
  for (int i = 0; i < size; ++i) marks[i] = false;
  while (count-- > 0) {
    int best = -1;
    float highest = -kInfinity;
    for (int i = 0; i < size; ++i) {
      if ((best < 0 || scores[i] > highest) && !marks[i] && !(barred && barred[i]))
        best = i, highest = max(highest, scores[i]);
    }
    marks[best] = true;
  }
}

inline void score_experts(Scoring scoring, const float* logits, int experts, float* scores) {
  if (scoring == Scoring::softmax) {
    const float peak = largest_of(logits, experts);
    const float total = sum_of(experts, [&](int i) {
      store(scores + i, exp(load_up_to(logits + i, experts - i, -kInfinity) - peak));
      return load(scores + i);
    });
    for (int i = 0; i < experts; ++i) scores[i] /= total;
    return;
  }
  for (int i = 0; i < experts; i += kLanes) {
    const Vec x = load_up_to(logits + i, experts - i);
    store(scores + i, scoring == Scoring::sigmoid ? sigmoid(x) : softplus(x));
  }
  for (int i = 0; scoring == Scoring::sqrt_softplus && i < experts; ++i) {
    scores[i] = __builtin_sqrtf(scores[i]);
  }
}

inline void bar_weak_groups(const Route& op, const float* merits, bool* barred) {
  const int size = op.logits.columns / op.groups;
  float sums[kMaxExperts];
  bool kept[kMaxExperts];
  for (int group = 0; group < op.groups; ++group) {
    float first = -kInfinity, second = -kInfinity;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = max(second, min(merits[i], first));
      first = max(first, merits[i]);
    }
    sums[group] = first + second;
  }
  mark_highest(sums, nullptr, op.groups, op.kept_groups, kept);
  for (int i = 0; i < op.logits.columns; ++i) barred[i] = !kept[i / size];
}

inline void choose_experts(const Route& op, const float* scores, int32_t* chosen) {
  const int experts = op.logits.columns;
  float merits[kMaxExperts];
  bool barred[kMaxExperts], marks[kMaxExperts];
  for (int i = 0; i < experts; ++i) merits[i] = op.bias ? scores[i] + op.bias[i] : scores[i];
  if (op.groups > 1) bar_weak_groups(op, merits, barred);
  mark_highest(merits, op.groups > 1 ? barred : nullptr, experts, op.routes.chosen, marks);
  for (int i = 0; i < experts; ++i) {
    if (marks[i]) *chosen++ = i;
  }
}

inline void sort_by_expert(const Routes& routes, int rows, int experts) {
  const int pairs = *routes.count = rows * routes.chosen;
  int32_t* starts = routes.starts;
  for (int i = 0; i <= experts; ++i) starts[i] = 0;
  for (int pair = 0; pair < pairs; ++pair) ++starts[routes.experts[pair]];
  for (int i = 1; i <= experts; ++i) starts[i] += starts[i - 1];
  for (int pair = pairs - 1; pair >= 0; --pair) {
    const int place = routes.places[pair] = --starts[routes.experts[pair]];
    routes.rows[place] = pair / routes.chosen;
  }
}

void route(const Route& op, const Worker& worker) {
  const int count = op.routes.chosen;
  const Span rows = worker.share(*op.logits.count);
  float* scores = reinterpret_cast<float*>(worker.scratch);
  for (int row = rows.begin; row < rows.end; ++row) {
    int32_t* chosen = op.routes.experts + row * count;
    float* weights = op.routes.weights + row * count;
    score_experts(op.scoring, row_of(op.logits, row), op.logits.columns, scores);
    if (op.by_token) {
      const int64_t token =
          0 <= op.tokens[row] && op.tokens[row] < op.table_tokens ? op.tokens[row] : 0;
      __builtin_memcpy(chosen, op.by_token + token * count, count * sizeof *chosen);
    } else {
      choose_experts(op, scores, chosen);
    }
    float total = 1e-20f;
    for (int i = 0; i < count; ++i) total += weights[i] = scores[chosen[i]];
    for (int i = 0; i < count; ++i)
      weights[i] = weights[i] / (op.normalized ? total : 1) * op.scale;
    for (int i = 0; op.gains && i < count; ++i) weights[i] *= op.gains[chosen[i]];
  }
  worker.sync();
  if (worker.index == 0) sort_by_expert(op.routes, *op.logits.count, op.logits.columns);
}

void mix_experts(const MixExperts& op, const Worker& worker) {
  const Routes& routes = op.routes;
  const Span vectors = worker.share(ceil_div(op.out.columns, kLanes));
  for (int row = 0; row < *op.out.count; ++row) {
    for (int i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      const int left = op.out.columns - i;
      Vec sum = {};
      for (int pair = row * routes.chosen; pair < (row + 1) * routes.chosen; ++pair) {
        const Vec output = load_up_to(row_of(op.placed, routes.places[pair]) + i, left);
        sum = fma(splat(routes.weights[pair]), output, sum);
      }
      put_up_to(row_of(op.out, row) + i, sum, left, op.epilogue);
    }
  }
}

}  // namespace
}  // namespace truedraft
