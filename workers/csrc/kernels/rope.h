// Rotary embeddings. Angles are computed for each pass, so no table limits the context.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/norm.h"

namespace truedraft {
namespace {

void rope_angles(const RopeAngles& op, const Worker& worker) {
  const Span rows = worker.share(*op.out.count);
  const int half = op.out.columns / 2;
  for (int row = rows.begin; row < rows.end; ++row) {
    float* out = row_of(op.out, row);
    for (int i = 0; i < half; ++i) {
      // Models are trained with the angle rounded to fp32.
      const float angle = static_cast<float>(op.positions[row]) * op.frequencies[i];
      const auto [sine, cosine] = sine_and_cosine(angle);
      out[i] = static_cast<float>(cosine);
      out[half + i] = static_cast<float>(sine);
    }
  }
}

inline void rotate(float* head, int size, const float* norm, float eps, const float* angles) {
  if (norm) normalize(head, norm, size, eps, head);
  const int half = size / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec low = load_up_to(head + i, left), high = load_up_to(head + half + i, left);
    const Vec cosine = load_up_to(angles + i, left), sine = load_up_to(angles + half + i, left);
    store_up_to(head + i, low * cosine - high * sine, left);
    store_up_to(head + half + i, high * cosine + low * sine, left);
  }
}

void rope_and_cache(const RopeAndCache& op, const Worker& worker) {
  const int size = op.cache.head_dim, rows = *op.k.count;
  // Threads divide heads, because neighbouring rows share the cache lines of their keys.
  const Span q_heads = worker.share(op.q.columns / size), kv_heads = worker.share(op.cache.heads);
  for (int row = 0; row < rows; ++row) {
    const float* angles = row_of(op.angles, row);
    for (int head = q_heads.begin; head < q_heads.end; ++head) {
      rotate(row_of(op.q, row) + head * size, size, op.q_norm, op.eps, angles);
    }
    for (int head = kv_heads.begin; head < kv_heads.end; ++head) {
      float* k = row_of(op.k, row) + head * size;
      rotate(k, size, op.k_norm, op.eps, angles);
      with_cache_reader(op.cache, [&]<class Elements>(Elements) {
        HeadPages<Elements>(op.cache, op.layout, row, head)
            .write(op.layout.slot[row], k, row_of(op.v, row) + head * size, size);
      });
    }
  }
}

}  // namespace
}  // namespace truedraft
