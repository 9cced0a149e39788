// Finding and writing a sequence's keys and values.
#pragma once

#include "kernels/weights.h"

namespace truedraft {
namespace {

constexpr int padded_head_dim(const KvPages& cache) { return ceil_div(cache.head_dim, 16) * 16; }

// One KV head of one sequence.
template <class Elements>
class HeadPages {
 public:
  HeadPages(const KvPages& cache, const Layout& layout, int row, int head)
      : pages_(layout.pages + layout.table[row]),
        value_bytes_(padded_head_dim(cache) * Elements::kElementBytes),
        page_bytes_(int64_t{cache.heads} * bytes_in_page()),
        first_(cache.data + head * bytes_in_page()) {}

  int bytes_in_page() const { return 2 * kPageTokens * value_bytes_; }
  std::byte* page(int slot) const { return first_ + pages_[slot / kPageTokens] * page_bytes_; }
  std::byte* key(int slot) const {
    return page(slot) + slot % kPageTokens * Elements::kColumnBytes;
  }
  std::byte* value(int slot) const {
    return page(slot) + (kPageTokens + slot % kPageTokens) * value_bytes_;
  }

  void write(int slot, const float* k, const float* v, int head_dim) const {
    std::byte *key_column = key(slot), *value_row = value(slot);
    // A key's elements go 4 bytes at a time, one fp32 or a bf16 pair, into consecutive lines.
    constexpr int kPerLine = 4 / Elements::kElementBytes;
    for (int i = 0; i < value_bytes_ / Elements::kElementBytes; i += kLanes) {
      const auto keys = narrow(load_up_to(k + i, head_dim - i));
      UNROLLED for (int lane = 0; lane < kLanes; lane += kPerLine) {
        const auto* from = reinterpret_cast<const char*>(&keys) + lane * Elements::kElementBytes;
        __builtin_memcpy(key_column + (i + lane) / kPerLine * kPageTokens * 4, from, 4);
      }
      store(value_row + i * Elements::kElementBytes, narrow(load_up_to(v + i, head_dim - i)));
    }
  }

 private:
  static INLINED auto narrow(Vec x) {
    if constexpr (Elements::kElementBytes == 2)
      return to_bf16(x);
    else
      return x;
  }

  const int32_t* const pages_;
  const int value_bytes_;
  const int64_t page_bytes_;
  std::byte* const first_;
};

template <class Body>
INLINED void with_cache_reader(const KvPages& cache, Body body) {
  if (cache.format == Format::bf16) return body(Reader<Format::bf16>{});
  body(Reader<Format::f32>{});
}

}  // namespace
}  // namespace truedraft
