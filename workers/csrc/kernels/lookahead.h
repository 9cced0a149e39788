// Prefetches the next piece of a product while this one is multiplied, as several runs side by
// side: one sequential run keeps too few reads in flight to fill the memory bus.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

// The neighbouring panels that a tile of many rows spans. A square tile loads least for each
// product.
constexpr int kStripPanels = kLanes == 16 ? 2 : 1;
constexpr int kStripColumns = kStripPanels * kPanelColumns;

// What a thread will read after the piece at hand, and does not have in its cache.
struct Upcoming {
  Stretch weights[kStripPanels];
  // Short panels each fetch a part of every run of several, since longer runs are faster to read.
  int part, parts;
  Stretch activations;
  Stretch outputs;  // Of the first row.
  int64_t output_stride;
};

// For a few rows, which wait for memory. Every step has the instructions to fetch at full speed.
struct Lookahead {
#if defined(__AVX512BF16__)
  // Zen 4, which stands for AVX-512 BF16, loses over a tenth with eight.
  static constexpr int kRuns = 2;
#else
  // Ice Lake, which stands for AVX-512, is fastest with eight. Zen 3 loses a tenth above four.
  static constexpr int kRuns = kLanes == 16 ? 8 : 4;
#endif
  static constexpr int kFractionBits = 8;

  const std::byte* piece;
  int64_t run_bytes;
  int64_t cursor;  // Bytes into each run, in fixed point.
  int64_t step;    // For each block multiplied, so that the last block ends the runs.

  Lookahead(const Upcoming& next, int steps)
      : piece(next.weights[0].start),
        run_bytes(next.weights[0].bytes / kRuns),
        cursor(unsigned(run_bytes << kFractionBits) / next.parts * next.part),
        step(unsigned(run_bytes << kFractionBits) / (next.parts * steps)) {}

  // Where the first run goes on during the next block.
  INLINED const std::byte* advance(int parts = 1) {
    const std::byte* line = piece + (cursor >> kFractionBits);
    cursor += uint64_t(step) / parts;
    return line;
  }

  // Catches up with a copy that has taken some steps.
  INLINED void skip(int steps) { cursor += steps * step; }

  // Goes on by one of the parts of a step, which is at most about `Bytes` over all runs.
  template <int Bytes, int Parts = 1>
  INLINED void fetch() {
    const std::byte* line = advance(Parts);
    UNROLLED for (int along = 0; along < Bytes / Parts / kRuns; along += kLineBytes) {
      UNROLLED for (int run = 0; run < kRuns; ++run) prefetch(line + run * run_bytes + along);
    }
  }

  // For floating-point weights, whose runs are a power of two long. Ice Lake reads them faster
  // when they are a line further apart than that, and go all the way to L1.
  INLINED void fetch_floats(const std::byte* line, int nth) const {
    if constexpr (kRuns == 8)
      __builtin_prefetch(line + nth * (run_bytes + kLineBytes), 0, 3);
    else
      prefetch(line + nth % kRuns * run_bytes + nth / kRuns * kLineBytes);
  }
};

// For many rows, which wait for arithmetic. Each step fetches a few lines of another run.
struct Trickle {
  const std::byte* line;
  int run_bytes;
  int bytes;

  template <int Bytes = 0, int Parts = 1>
  INLINED void fetch() {
    _Pragma("GCC unroll 1") for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(line + at);
    line += run_bytes;
  }
};

// Spreads all that is upcoming over the calls that one piece takes, each of `Steps` steps.
template <int Steps>
class Pacer {
 public:
  Pacer(const Upcoming& next, int calls) : next_(next) {
    int lines = 0;
    for (int i = 0; i <= kStripPanels; ++i) {
      lines += own_lines(i);
      calls -= i > 0 && run_lines(i) > 0;
    }
    bytes_ = ceil_div(lines, max(calls, 1)) * kLineBytes;
    enter(0);
  }

  // `outputs` are the rows of a tile that is about to take its last blocks.
  INLINED Trickle for_call(Span outputs = {}) {
    for (int row = outputs.begin; next_.outputs.bytes && row < outputs.end; ++row) {
      const std::byte* start = next_.outputs.start + row * next_.output_stride;
      for (int at = 0; at < next_.outputs.bytes; at += kLineBytes) prefetch(start + at);
    }
    while (left_ == 0 && index_ < kStripPanels) enter(index_ + 1);
    const Trickle trickle{line_, run_bytes_, min(bytes_, left_)};
    line_ += trickle.bytes, left_ -= trickle.bytes;
    return trickle;
  }

 private:
  const Stretch& stretch(int i) const {
    return i < kStripPanels ? next_.weights[i] : next_.activations;
  }
  int run_lines(int i) const { return ceil_div(stretch(i).bytes, Steps * kLineBytes); }

  int own_lines(int i) const { return ceil_div(run_lines(i), next_.parts); }

  void enter(int index) {
    index_ = index;
    run_bytes_ = run_lines(index) * kLineBytes;
    left_ = own_lines(index) * kLineBytes;
    line_ = stretch(index).start + next_.part * left_;
  }

  const Upcoming& next_;
  const std::byte* line_;
  int index_, run_bytes_, left_, bytes_;
};

}  // namespace
}  // namespace truedraft
