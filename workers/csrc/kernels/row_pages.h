// Finding, writing and reading the vectors that a sequence has cached.
#pragma once

#include "kernels/quantized_block.h"

namespace truedraft {
namespace {

constexpr int padded_width(const RowPages& cache) {
  return ceil_div(cache.width, kBlockDepth) * kBlockDepth;
}

constexpr int entry_bytes(const RowPages& cache) {
  const int bytes_in_block = cache.format == Format::int8   ? kBlockDepth + 4
                             : cache.format == Format::bf16 ? 2 * kBlockDepth
                                                            : 4 * kBlockDepth;
  return padded_width(cache) / kBlockDepth * bytes_in_block;
}

inline void write_entry(const RowPages& cache, const float* x, std::byte* to) {
  const int width = padded_width(cache);
  if (cache.format == Format::int8) {
    for (int i = 0; i < width; i += kBlockDepth) {
      float block[kBlockDepth] = {};
      __builtin_memcpy(block, x + i, min(cache.width - i, kBlockDepth) * sizeof(float));
      const Rounding rounding(peak_of(block, kBlockDepth));
      for (int k = 0; k < kBlockDepth; k += kLanes) store(to + i + k, rounding(block + k));
      store(to + width + i / kBlockDepth * 4, rounding.scale);
    }
    return;
  }
  for (int i = 0; i < width; i += kLanes) {
    const Vec part = load_up_to(x + i, cache.width - i);
    if (cache.format == Format::bf16)
      store(to + 2 * i, to_bf16(part));
    else
      store(to + 4 * i, part);
  }
}

inline void read_entry(const RowPages& cache, const std::byte* from, float* out) {
  const int width = padded_width(cache);
  if (cache.format == Format::int8) {
    for (int i = 0; i < width; i += kLanes)
      store(out + i, from_int8(from + i) * load<float>(from + width + i / kBlockDepth * 4));
  } else if (cache.format == Format::bf16) {
    for (int i = 0; i < width; i += kLanes) store(out + i, from_bf16(load<Halves>(from + 2 * i)));
  } else {
    __builtin_memcpy(out, from, width * sizeof(float));
  }
}

// What one row can see of its sequence.
class Past {
 public:
  Past(const Layout& layout, int row) : layout_(layout), row_(row) {}

  int position() const { return layout_.position[row_]; }
  // Beyond its own position only in a block, whose rows all see each other.
  int end() const { return max(layout_.visible[row_], position() + 1); }

  std::byte* in_slot(const RowPages& cache, int slot) const {
    const int64_t page = cache.pages[layout_.table[row_] + slot / kPageTokens];
    const int64_t entry =
        page * ceil_div(kPageTokens, cache.every) + slot % kPageTokens / cache.every;
    return cache.data + entry * entry_bytes(cache);
  }

  const std::byte* token(const RowPages& cache, int at) const {
    return in_slot(cache, slot_of(at));
  }

  int count(const Entries& entries) const { return end() / entries.in_place.every; }

  const std::byte* entry(const Entries& entries, int index) const {
    const int last = (index + 1) * entries.in_place.every - 1;
    return last < layout_.visible[row_] ? in_slot(entries.in_place, last)
                                        : token(entries.displaced, last);
  }

 private:
  int slot_of(int at) const {
    if (at < layout_.visible[row_]) return at;
    int row = row_;
    while (layout_.position[row] > at) row = layout_.parent[row];
    return layout_.slot[row];
  }

  const Layout& layout_;
  const int row_;
};

void store_rows(const StoreRows& op, const Worker& worker) {
  const Span rows = worker.share(*op.x.count);
  const int every = op.cache.every;
  for (int row = rows.begin; row < rows.end; ++row) {
    const int slot = op.layout.slot[row];
    if (every > 1 && (slot != op.layout.position[row] || (slot + 1) % every)) continue;
    write_entry(op.cache, row_of(op.x, row), Past(op.layout, row).in_slot(op.cache, slot));
  }
}

}  // namespace
}  // namespace truedraft
