// Chooses the entries that a row attends to. Threads divide the entries to score, and then the
// rows.
#pragma once

#include "kernels/head_lanes.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

inline void score_entries(const SelectEntries& op, const Worker& worker, int row, float* scores) {
  const Past past(op.layout, row);
  const int heads = op.weights.columns, width = op.entries.in_place.width;
  const int parts = ceil_div(heads, kJobHeads), count = past.count(op.entries);
  Chunk chunk(op.entries.in_place, worker.scratch);
  HeadLanes* const q = reinterpret_cast<HeadLanes*>(chunk.end());
  HeadLanes* const dots = q + parts * width;
  for (int part = 0; part < parts; ++part) {
    const int head = part * kJobHeads;
    into_lanes(row_of(op.q, row) + head * width, heads - head, width, q + part * width);
  }
  const float* weights = row_of(op.weights, row);
  const Span own = worker.share(count);
  for (int first = own.begin; first < own.end; first += kChunkKeys) {
    const int size = min(kChunkKeys, own.end - first);
    chunk.read({first, first + size}, [&](int i) { return past.entry(op.entries, i); });
    for (int part = 0; part < parts; ++part)
      chunk.score(q + part * width, dots + part * kChunkKeys);
    for (int key = 0; key < size; ++key) {
      scores[first + key] = sum_of(heads, [&](int head) {
        if (head >= heads) return Vec{};
        const Vec dot = dots[head / kJobHeads * kChunkKeys + key].halves[head / kLanes % 2];
        const Vec term = max(dot, Vec{}) * load_up_to(weights + head, heads - head);
        return lane_numbers() + head < heads ? term : Vec{};
      });
    }
  }
}

// An integer that sorts as the score does, with NaN as the lowest.
INLINED uint32_t rank_of(float score) {
  const uint32_t bits = load<uint32_t>(&score);
  return score != score ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A radix select: finds the lowest score that is kept, and how many ties with it are kept.
inline void keep_highest(const float* scores, int count, int wanted, int32_t* kept) {
  uint32_t lowest = 0, known = 0;
  for (int shift = 24; shift >= 0; known |= 0xFFu << shift, shift -= 8) {
    int histogram[256] = {};
    for (int i = 0; i < count; ++i) {
      const uint32_t rank = rank_of(scores[i]);
      if ((rank & known) == lowest) ++histogram[rank >> shift & 0xFF];
    }
    uint32_t byte = 255;
    while (histogram[byte] < wanted) wanted -= histogram[byte--];
    lowest |= byte << shift;
  }
  for (int i = 0; i < count; ++i) {
    const uint32_t rank = rank_of(scores[i]);
    if (rank > lowest || (rank == lowest && wanted-- > 0)) *kept++ = i;
  }
}

void select_entries(const SelectEntries& op, const Worker& worker) {
  const int rows = *op.q.count, size = op.selection.size;
  auto count_of = [&](int row) { return Past(op.layout, row).count(op.entries); };
  for (int row = 0; row < rows;) {
    int scored = 0, own_row = -1;
    for (; row < rows && scored < worker.count; ++row) {
      if (count_of(row) <= size) continue;
      if (scored == worker.index) own_row = row;
      score_entries(op, worker, row, op.scores + scored++ * op.most_entries);
    }
    if (scored == 0) return;
    worker.sync();
    if (own_row >= 0) {
      keep_highest(op.scores + worker.index * op.most_entries, count_of(own_row), size,
                   op.selection.indices + int64_t{own_row} * size);
    }
    worker.sync();
  }
}

}  // namespace
}  // namespace truedraft
