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
      const float angle =
          static_cast<float>(max(op.positions[row] - op.back, 0)) * op.frequencies[i];
      const auto [sine, cosine] = sine_and_cosine(angle);
      out[i] = static_cast<float>(cosine);
      out[half + i] = static_cast<float>(sine);
    }
  }
}

void rotate_pairs(const RotatePairs& op, const Worker& worker) {
  const int heads = op.x.columns / op.head_dim, pairs = op.angles.columns / 2;
  const Span jobs = worker.share(*op.x.count * heads);
  for (int job = jobs.begin; job < jobs.end; ++job) {
    const float* angles = row_of(op.angles, job / heads);
    float* x = row_of(op.x, job / heads) + job % heads * op.head_dim + op.offset;
    for (int i = 0; i < pairs; ++i) {
      const float cosine = angles[i], sine = op.backwards ? -angles[pairs + i] : angles[pairs + i];
      const float low = x[2 * i], high = x[2 * i + 1];
      // Written as fused, since GCC fuses alternating sums and differences whatever it is told.
      x[2 * i] = __builtin_fmaf(low, cosine, -(high * sine));
      x[2 * i + 1] = __builtin_fmaf(high, cosine, low * sine);
    }
  }
}

inline void rotate(const RopeAndCache& op, float* head, const float* norm, const float* angles) {
  if (norm) normalize(head, norm, op.cache.head_dim, op.eps, head);
  const int half = op.angles.columns / 2;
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
      rotate(op, row_of(op.q, row) + head * size, op.q_norm, angles);
    }
    for (int head = kv_heads.begin; head < kv_heads.end; ++head) {
      float* k = row_of(op.k, row) + head * size;
      rotate(op, k, op.k_norm, angles);
      with_cache_reader(op.cache, [&]<class Elements>(Elements) {
        HeadPages<Elements>(op.cache, op.layout, row, head)
            .write(op.layout.slot[row], k, row_of(op.v, row) + head * size, size);
      });
    }
  }
}

}  // namespace
}  // namespace truedraft
