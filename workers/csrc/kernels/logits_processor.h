// The logits processor, which applies a request's sampling options to a whole row of logits.
#pragma once

#include "ops.h"

// The options of `protocol/sampling_params.py`, by the same names. Each line becomes a field of
// `LogitsParams`, both here and in Python. Only the filters use the temperature: the sampler scales
// its noise instead of dividing the logits.
#define FOR_EACH_SAMPLING_OPTION(OPTION) \
  OPTION(float, repetition_penalty)      \
  OPTION(float, frequency_penalty)       \
  OPTION(float, presence_penalty)        \
  OPTION(float, temperature)             \
  OPTION(int32_t, top_k)                 \
  OPTION(float, top_p)                   \
  OPTION(float, min_p)

namespace truedraft {

struct Bias {
  int32_t id;
  float value;
};

// One row's options. Ids outside the row, which a drafter's smaller vocabulary causes, are ignored.
struct LogitsParams {
  const int32_t* seen;  // The prompt's tokens, then the output's.
  const Bias* biases;
  const uint32_t* allowed;  // Optional: a bit for each column.
  int32_t seen_count;
  int32_t prompt_count;
  int32_t bias_count;
#define DECLARE_OPTION(type, name) type name;
  FOR_EACH_SAMPLING_OPTION(DECLARE_OPTION)
#undef DECLARE_OPTION
};

struct Candidate {
  float score;
  int32_t id;
  float weight;
};

}  // namespace truedraft

// The bindings need only the structs above.
#ifdef KERNEL_SET
#include "kernels/math.h"

namespace truedraft {
namespace {

void penalize(const LogitsParams& params, float* scores, int columns, int32_t* counts) {
  auto for_each_seen = [&](auto visit) {
    for (int i = 0; i < params.seen_count; ++i) {
      if (params.seen[i] >= 0 && params.seen[i] < columns)
        visit(params.seen[i], i >= params.prompt_count);
    }
  };
  constexpr int kDone = -1;
  for_each_seen([&](int id, bool) { counts[id] = 0; });
  for_each_seen([&](int id, bool generated) { counts[id] += generated; });
  for_each_seen([&](int id, bool) {
    if (counts[id] == kDone) return;
    float& score = scores[id];
    score = score < 0 ? score * params.repetition_penalty : score / params.repetition_penalty;
    if (counts[id]) score = score - counts[id] * params.frequency_penalty - params.presence_penalty;
    counts[id] = kDone;
  });
}

void apply_mask(const uint32_t* allowed, float* scores, int columns) {
  for (int i = 0; i < columns; i += kLanes) {
    const Bits bits = (Bits{} + (allowed[i / 32] >> i % 32)) >> (Bits)lane_numbers();
    const Vec kept = (bits & 1u) != 0 ? load_up_to(scores + i, columns - i) : splat(-kInfinity);
    store_up_to(scores + i, kept, columns - i);
  }
}

// A lower bound on the `count`-th best score: the smallest of the maxima of `count` blocks.
float floor_of_best(const float* scores, int columns, int count) {
  const int block = columns / count;
  float floor = kInfinity;
  for (int i = 0; i < count; ++i) floor = min(floor, largest_of(scores + i * block, block));
  return floor;
}

// A weighted quickselect. A candidate is kept if all better ones together weigh less than `budget`.
// Moves the kept ones to the front and returns their number.
template <class Weight>
int keep_best(Candidate* candidates, int count, double budget, Weight weight_of) {
  auto swap = [&](int a, int b) {
    const Candidate first = candidates[a];
    candidates[a] = candidates[b];
    candidates[b] = first;
  };
  int kept = 0;
  while (kept < count && budget > 0) {
    swap((kept + count) / 2, count - 1);
    const Candidate pivot = candidates[count - 1];
    int place = kept;
    double better_weight = 0;
    for (int i = kept; i < count - 1; ++i) {
      const Candidate& other = candidates[i];
      if (other.score > pivot.score || (other.score == pivot.score && other.id < pivot.id)) {
        better_weight += weight_of(other);
        swap(i, place++);
      }
    }
    swap(place, count - 1);
    if (better_weight < budget) {
      budget -= better_weight + weight_of(pivot);
      kept = place + 1;
    } else {
      count = place;
    }
  }
  return kept;
}

void filter(const LogitsParams& params, float* scores, int columns, Candidate* candidates) {
  const float peak = largest_of(scores, columns);
  if (peak == kInfinity || peak == -kInfinity) return;
  // A token's weight is its probability divided by that of the best token.
  auto weights = [&](Vec x) { return exp((x - peak) / params.temperature); };
  const bool by_count = params.top_k > 0 && params.top_k < columns, by_mass = params.top_p < 1;

  // Only tokens above a floor can be kept, and they are usually few.
  double total = 0;
  float floor = -kInfinity;
  if (by_count) {
    floor = floor_of_best(scores, columns, params.top_k);
  } else {
    if (by_mass) {
      total = sum_of(
          columns, [&](int i) { return weights(load_up_to(scores + i, columns - i, -kInfinity)); });
    }
    // Tokens lighter than this cannot pass min-p or top-p. It is halved to allow for rounding.
    const float least = max<float>(params.min_p, (1 - params.top_p) * total / columns) / 2;
    if (least > 0) floor = peak + params.temperature * log(splat(least))[0];
  }
  constexpr int kBlock = 64;
  int count = 0;
  for (int first = 0; first < columns; first += kBlock) {
    const int end = min(first + kBlock, columns);
    if (largest_of(scores + first, end - first) < floor) continue;
    for (int id = first; id < end; ++id) {
      if (scores[id] >= floor && scores[id] > -kInfinity) candidates[count++] = {scores[id], id, 0};
    }
  }

  if (by_count)
    count = keep_best(candidates, count, params.top_k, [](const Candidate&) { return 1; });
  for (int i = 0; i < count; ++i) {
    candidates[i].weight = weights(splat(candidates[i].score))[0];
    if (by_count) total += candidates[i].weight;
  }
  if (by_mass) {
    // The best token weighs 1, and always stays.
    const double budget = max(params.top_p * total, 0.5);
    count = keep_best(candidates, count, budget, [](const Candidate& c) { return c.weight; });
  }
  for (int i = 0; i < columns; i += kLanes) store_up_to(scores + i, splat(-kInfinity), columns - i);
  for (int i = 0; i < count; ++i) {
    if (candidates[i].weight >= params.min_p) scores[candidates[i].id] = candidates[i].score;
  }
}

void process_logits(const ProcessLogits& op, const Worker& worker) {
  const Span rows = worker.share(*op.logits.count);
  const int columns = op.logits.columns;
  for (int row = rows.begin; row < rows.end; ++row) {
    const LogitsParams& params = op.params[row];
    float* scores = row_of(op.out, row);
    std::byte* work = op.work + size_t{sizeof(Candidate)} * columns * row;
    __builtin_memcpy(scores, row_of(op.logits, row), columns * sizeof(float));
    penalize(params, scores, columns, reinterpret_cast<int32_t*>(work));
    for (int i = 0; i < params.bias_count; ++i) {
      const Bias& bias = params.biases[i];
      if (bias.id >= 0 && bias.id < columns) scores[bias.id] += bias.value;
    }
    if (params.allowed) apply_mask(params.allowed, scores, columns);
    if (params.temperature > 0 && (params.top_k > 0 || params.top_p < 1 || params.min_p > 0))
      filter(params, scores, columns, reinterpret_cast<Candidate*>(work));
  }
}

}  // namespace
}  // namespace truedraft
#endif  // KERNEL_SET
