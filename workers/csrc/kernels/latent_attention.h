// A row's keys form one list, which depends on nothing but the row. The softmax takes it in fixed
// chunks, in order. Threads divide rows and heads.
#pragma once

#include "kernels/head_lanes.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

static_assert(kChunkKeys * Chunk::stride_for(kMaxLatentDim) * sizeof(float) +
                  2 * kMaxLatentDim * sizeof(HeadLanes) <=
              kScratchBytes);

class LatentJob {
 public:
  LatentJob(const LatentAttention& op, std::byte* scratch, int row, int first_head)
      : op_(op),
        past_(op.layout, row),
        row_(row),
        first_head_(first_head),
        heads_(min(op.heads - first_head, kJobHeads)),
        key_dim_(op.q.columns / op.heads),
        value_dim_(op.out.columns / op.heads),
        chunk_(op.recent.data ? op.recent : op.entries.in_place, scratch),
        q_(reinterpret_cast<HeadLanes*>(chunk_.end())),
        sums_(q_ + key_dim_) {}

  void run() {
    begin();
    if (op_.entries.in_place.data) attend_entries();
    if (op_.recent.data) attend(window(), [&](int at) { return past_.token(op_.recent, at); });
    finish();
  }

 private:
  void begin() {
    into_lanes(row_of(op_.q, row_) + first_head_ * key_dim_, heads_, key_dim_, q_);
    __builtin_memset(sums_, 0, value_dim_ * sizeof(HeadLanes));
    for (int half = 0; half < 2; ++half) {
      const int head = half * kLanes;
      peak_[half] =
          op_.sinks ? load_up_to(op_.sinks + first_head_ + head, heads_ - head) : splat(-kInfinity);
      total_[half] = splat(op_.sinks ? 1 : 0);
    }
  }

  void attend_entries() {
    const Selection& selection = op_.selection;
    const int count = past_.count(op_.entries);
    if (!selection.indices || count <= selection.size) {
      const int first = op_.entries.in_place.first_slot;
      return attend({first, count}, [&](int i) { return past_.entry(op_.entries, i); });
    }
    const int32_t* indices = selection.indices + int64_t{row_} * selection.size;
    attend({0, selection.size}, [&](int i) { return past_.entry(op_.entries, indices[i]); });
  }

  Span window() const {
    const int32_t* table = op_.layout.table;
    int origin = row_;
    while (op_.window.anchored && origin > 0 && table[origin - 1] == table[row_]) --origin;
    return {max(op_.layout.position[origin] - op_.window.behind, op_.recent.first_slot),
            min(past_.end(), past_.position() + op_.window.ahead + 1)};
  }

  template <class Locate>
  void attend(Span keys, Locate locate) {
    for (int first = keys.begin; first < keys.end; first += kChunkKeys) {
      const int size = min(kChunkKeys, keys.end - first);
      HeadLanes weights[kChunkKeys];
      chunk_.read({first, first + size}, locate);
      chunk_.score(q_, weights);
      for (int half = 0; half < 2; ++half) weigh(weights, size, half);
      chunk_.mix(weights, sums_, value_dim_);
    }
  }

  // Turns scores into weights, and rescales the sums so far to the new maximum.
  void weigh(HeadLanes* scores, int size, int half) {
    Vec peak = peak_[half];
    for (int key = 0; key < size; ++key) peak = max(peak, scores[key].halves[half] *= op_.scale);
    const Vec shrink = exp(peak_[half] - peak);
    Vec total = total_[half] * shrink;
    for (int key = 0; key < size; ++key) {
      total += scores[key].halves[half] = exp(scores[key].halves[half] - peak);
    }
    for (int i = 0; i < value_dim_; ++i) sums_[i].halves[half] *= shrink;
    peak_[half] = peak, total_[half] = total;
  }

  void finish() const {
    for (int i = 0; i < value_dim_; ++i) {
      for (int half = 0; half < 2; ++half) sums_[i].halves[half] /= total_[half];
    }
    for (int head = 0; head < heads_; ++head) {
      float* out = row_of(op_.out, row_) + (first_head_ + head) * value_dim_;
      for (int i = 0; i < value_dim_; ++i) out[i] = sums_[i].halves[head / kLanes][head % kLanes];
    }
  }

  const LatentAttention& op_;
  const Past past_;
  const int row_, first_head_, heads_, key_dim_, value_dim_;
  Chunk chunk_;
  HeadLanes *const q_, *const sums_;
  Vec peak_[2], total_[2];
};

void latent_attention(const LatentAttention& op, const Worker& worker) {
  const int parts = ceil_div(op.heads, kJobHeads);
  for (int job = worker.index; job < *op.q.count * parts; job += worker.count) {
    LatentJob(op, worker.scratch, job / parts, job % parts * kJobHeads).run();
  }
}

}  // namespace
}  // namespace truedraft
