// Token ids are cached like any other row, so an n-gram reaches into earlier passes and follows the
// branches of a tree.
#pragma once

#include "kernels/row_pages.h"

namespace truedraft {
namespace {

void hash_ngrams(const HashNgrams& op, const Worker& worker) {
  const Span rows = worker.share(*op.count);
  for (int row = rows.begin; row < rows.end; ++row)
    store(Past(op.layout, row).in_slot(op.recent, op.layout.slot[row]), op.tokens[row]);
  worker.sync();
  for (int row = rows.begin; row < rows.end; ++row) {
    const Past past(op.layout, row);
    uint64_t hash = op.tokens[row] * static_cast<uint64_t>(op.multipliers[0]);
    bool ended = false;
    for (int back = 1, head = 0; back < op.longest; ++back) {
      ended |= back > past.position();
      const int32_t token =
          ended ? op.end_token : load<int32_t>(past.token(op.recent, past.position() - back));
      ended |= token == op.end_token;
      hash ^= token * static_cast<uint64_t>(op.multipliers[back]);
      for (; head < back * op.heads; ++head) {
        const int64_t id = op.offsets[head] + (hash & INT64_MAX) % op.sizes[head];
        op.ids[head * op.ids_stride + row] = id / op.part_ids * op.part_stride + id % op.part_ids;
      }
    }
  }
}

}  // namespace
}  // namespace truedraft
