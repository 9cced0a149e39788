// Finding and writing a sequence's keys and values.
#pragma once

#include "kernels/simd.h"
#include "kernels/weights.h"

namespace truedraft {
namespace {

constexpr int padded_head_dim(const KvPages& cache) { return ceil_div(cache.head_dim, 16) * 16; }

// One KV head of one sequence.
template <class Elements>
class HeadPages {
 public:
  static constexpr bool kScaled = Elements::kElementBytes == 1;

  HeadPages(const KvPages& cache, const Layout& layout, int row, int head)
      : pages_(layout.pages + layout.table[row]),
        value_bytes_(padded_head_dim(cache) * Elements::kElementBytes),
        page_bytes_(int64_t{cache.heads} * bytes_in_page()),
        first_(cache.data + head * bytes_in_page()) {}

  int bytes_in_page() const { return 2 * kPageTokens * (value_bytes_ + (kScaled ? 4 : 0)); }
  int values_offset() const { return bytes_in_page() / 2; }
  // From the start of a page's keys or of its values.
  int scales_offset() const { return kPageTokens * value_bytes_; }
  std::byte* page(int slot) const { return first_ + pages_[slot / kPageTokens] * page_bytes_; }
  std::byte* key(int slot) const {
    return page(slot) + slot % kPageTokens * Elements::kColumnBytes;
  }
  std::byte* value(int slot) const {
    return page(slot) + values_offset() + slot % kPageTokens * value_bytes_;
  }
  float* key_scale(int slot) const {
    return reinterpret_cast<float*>(page(slot) + scales_offset()) + slot % kPageTokens;
  }
  float* value_scale(int slot) const { return key_scale(slot) + bytes_in_page() / 8; }

  void write(int slot, const float* k, const float* v, int head_dim) const
    requires kScaled
  {
    *key_scale(slot) = quantize_into(key(slot), kPageTokens, k, head_dim);
    *value_scale(slot) = quantize_into(value(slot), 1, v, head_dim);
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
  // Returns the scale, which is NaN if any element is not finite.
  float quantize_into(std::byte* to, int stride, const float* x, int size) const {
    Ints peaks = {};
    for (int i = 0; i < size; i += kLanes) {
      peaks = max(peaks, (Ints)load_up_to(x + i, size - i) & 0x7FFFFFFF);
    }
    const float peak = ((Vec)across_lanes(peaks, [](Ints a, Ints b) { return max(a, b); }))[0];
    const float inverse = peak > kSmallestPeak ? 127 / peak : 0;
    for (int i = 0; i < value_bytes_; i += kLanes) {
      const Bits rounded = (Bits)(load_up_to(x + i, size - i) * inverse + kIntegerRounder);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        to[(i + lane) * stride] = static_cast<std::byte>(rounded[lane]);
      }
    }
    return peak * (1.f / 127) + (peak - peak);
  }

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
  if (cache.format == Format::int8) return body(Reader<Format::int8>{});
  body(Reader<Format::f32>{});
}

}  // namespace
}  // namespace truedraft
