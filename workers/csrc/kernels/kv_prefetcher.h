// Fetches keys and values from memory at an even pace, between the multiply-adds on earlier ones.
// Work is counted in multiply-adds of vectors.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

class KvPrefetcher {
 public:
  // Pages that are read side by side, since one alone leaves the memory bus partly idle.
  static constexpr int kStreams = 4;

  KvPrefetcher() = default;

  // Spreads the first `bytes` of each of the `parts` over `work`. `count` is a positive multiple of
  // kStreams.
  KvPrefetcher(const std::byte* const* parts, int count, int bytes, int work)
      : parts_(parts),
        bytes_(bytes),
        last_((uint64_t{1} << 32) * (count / kStreams) - 1),
        pace_(last_ / max(work, 1)),
        line_work_(work / max(count / kStreams * (bytes / kLineBytes), 1)) {}

  // For a reader that sets the pace itself. Asks for the next lines of each stream.
  INLINED void fetch_lines(int lines) {
    if (bytes_ == 0) return;
    const uint64_t stride = (uint64_t{kLineBytes} << 32) / bytes_;
    for (; lines > 0 && at_ < last_; --lines, at_ = min(at_ + stride, last_)) {
      const std::byte* const* parts = parts_ + (at_ >> 32) * kStreams;
      const uint64_t offset = static_cast<uint32_t>(at_) * bytes_ >> 32;
      UNROLLED for (int i = 0; i < kStreams; ++i) prefetch(parts[i] + offset);
    }
  }

  // The share of one loop, whose state stays in registers.
  template <int Work>
  class Loop {
   public:
    // It takes at most `steps` steps, each of which goes with `Work`.
    INLINED Loop(KvPrefetcher& whole, int steps)
        : parts_(whole.parts_),
          bytes_(whole.bytes_),
          idle_((1 << (31 - __builtin_clz(max(whole.line_work_ / Work, 1)))) - 1),
          at_(whole.at_),
          stride_(whole.pace_ * Work) {
      if (at_ + steps * stride_ > whole.last_) stride_ = (whole.last_ - at_) / max(steps, 1);
      whole.at_ += steps * stride_;
    }

    // Asks for a line of each stream, which at a slow pace may be the last step's again.
    INLINED void step() {
      const std::byte* const* parts = parts_ + (at_ >> 32) * kStreams;
      const uint64_t offset = static_cast<uint32_t>(at_) * bytes_ >> 32;
      UNROLLED for (int i = 0; i < kStreams; ++i) prefetch(parts[i] + offset);
      at_ += stride_;
    }

    // For loops whose pace is often slow. It skips steps in a pattern that is easy to predict.
    INLINED void step_if_due(int index) {
      if (index & idle_)
        at_ += stride_;
      else
        step();
    }

   private:
    const std::byte* const* const parts_;
    const uint64_t bytes_;
    const int idle_;
    uint64_t at_, stride_;
  };

 private:
  const std::byte* const* parts_;
  uint64_t bytes_;
  uint64_t at_ = 0, last_, pace_;  // In groups of kStreams parts, with 32 bits of fraction.
  int line_work_;
};

}  // namespace
}  // namespace truedraft
