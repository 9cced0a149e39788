// Choosing tokens: the argmax of logits plus Gumbel noise that is hashed from the token's id.
#pragma once

#include "kernels/math.h"

namespace truedraft {
namespace {

INLINED Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

INLINED Vec gumbel(uint64_t key, Ints ids) {
  const Bits once = scramble((Bits)ids * 0x9E3779B9u + static_cast<uint32_t>(key));
  const Bits hash = scramble(once ^ static_cast<uint32_t>(key >> 32));
  // 23 bits and a half are exact in fp32, so the uniform is never 0 or 1.
  const Vec uniform = (__builtin_convertvector((Ints)(hash >> 9), Vec) + 0.5f) * 0x1p-23f;
  return -log(-log(uniform));
}

// The best scores so far, best first.
template <int Choices>
struct Ranking {
  float mass = 0;
  struct {
    float score = -kInfinity;
    float id = -1;
  } choices[Choices];

  // Takes in the next scores in id order, so that a tie stays with the lower id.
  void extend(const float* scores, int count, int first_id) {
    const float earlier_peak = choices[0].score;
    if (largest_of(scores, count) > last()) {
      for (int i = 0; i < count; ++i) {
        if (scores[i] > last()) insert(scores[i], first_id + i);
      }
    }
    const float peak = choices[0].score, base = peak == -kInfinity ? 0 : peak;
    if (peak > earlier_peak) mass *= exp(splat(earlier_peak - peak))[0];
    mass += sum_of(
        count, [&](int i) { return exp(load_up_to(scores + i, count - i, -kInfinity) - base); });
  }

  float last() const { return choices[Choices - 1].score; }

  void insert(float score, int id) {
    int place = Choices - 1;
    for (; place > 0 && score > choices[place - 1].score; --place)
      choices[place] = choices[place - 1];
    choices[place] = {score, static_cast<float>(id)};
  }
};

constexpr int kChunk = 1024;

void pick(const Pick& op, const Worker& worker) {
  alignas(64) float noisy[kChunk];
  const Span rows = worker.share(*op.logits.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    const float temperature = op.temperature[row];
    Ranking<kPickChoices> ranking;
    for (int first = 0; first < op.logits.columns; first += kChunk) {
      const float* logits = row_of(op.logits, row) + first;
      const int count = min(kChunk, op.logits.columns - first), first_id = op.first_id + first;
      // Scaling the noise picks what dividing the logits would, and cannot overflow near zero.
      for (int i = 0; temperature > 0 && i < count; i += kLanes) {
        const Vec noise = gumbel(op.noise_key[row], lane_numbers() + (first_id + i));
        store(noisy + i, fma(noise, splat(temperature), load_up_to(logits + i, count - i)));
      }
      ranking.extend(temperature > 0 ? noisy : logits, count, first_id);
    }
    store(row_of(op.out, row), ranking);
  }
}

void top_logits(const TopLogits& op, const Worker& worker) {
  const Span rows = worker.share(*op.logits.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    Ranking<kTopLogprobs> ranking;
    for (int first = 0; first < op.logits.columns; first += kChunk)
      ranking.extend(row_of(op.logits, row) + first, min(kChunk, op.logits.columns - first), first);
    ranking.mass = ranking.mass > 0 ? log(splat(ranking.mass))[0] : __builtin_nanf("");
    store(row_of(op.out, row), ranking);
  }
}

void soft_cap(const SoftCap& op, const Worker& worker) {
  const Span rows = worker.share(*op.x.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    float* x = row_of(op.x, row);
    for (int i = 0; i < op.x.columns; i += kLanes) {
      const Vec scaled = load_up_to(x + i, op.x.columns - i) * op.multiplier;
      store_up_to(x + i, op.cap > 0 ? tanh(scaled / op.cap) * op.cap : scaled, op.x.columns - i);
    }
  }
}

}  // namespace
}  // namespace truedraft
