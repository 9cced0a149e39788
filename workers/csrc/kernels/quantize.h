// Quantizing packed weights. A lane is a column, so no code depends on how columns are divided.
#pragma once

#include "kernels/codes.h"
#include "kernels/weights.h"

namespace truedraft {
namespace {

// Writes int8 or int4.
template <int CodeBits>
class BlockQuantizer {
 public:
  static constexpr int kZero = 1 << (CodeBits - 1), kHeaderBytes = 2 * kPanelColumns;
  static constexpr int kBlockBytes = kHeaderBytes + CodeBits * kWordRowBytes;

  template <class Weights>
  BlockQuantizer(Weights, const std::byte* block, int column) : column_(column) {
    constexpr int kPairBytes = 2 * kPanelColumns * Weights::kElementBytes;
    for (int k = 0; k < kBlockDepth; ++k) {
      const std::byte* pair = block + k / 2 * kPairBytes + column * Weights::kColumnBytes;
      weights_[k] = Weights::template at_depth<kPanelColumns>(pair, k % 2);
      extreme_ = magnitude(weights_[k]) > magnitude(extreme_) ? weights_[k] : extreme_;
    }
  }

  void write(std::byte* block) const {
    const Vec scale = round_to_bf16(CodeBits == 8 ? extreme_ / 127.f : fitted_scale());
    // A weight that is not finite must still spoil its outputs.
    const Ints finite = magnitude(extreme_) < 0x7F800000;
    store(block + 2 * column_, to_bf16(finite ? scale : splat(__builtin_nanf(""))));
    const Vec inverse = inverse_of(scale);
    constexpr int kPerWord = 32 / CodeBits;
    for (int first = 0; first < kBlockDepth; first += kPerWord) {
      Bits word = {};
      UNROLLED for (int i = 0; i < kPerWord; ++i) {
        const Vec level = finite ? level_of(weights_[first + i] * inverse) : Vec{};
        word |= (Bits)(__builtin_convertvector(level, Ints) + kZero) << (i % 4 * 8 + i / 4 * 4);
      }
      store(block + kHeaderBytes + first / kPerWord * kWordRowBytes + 4 * column_, word);
    }
  }

 private:
  static INLINED Ints magnitude(Vec x) { return (Ints)x & 0x7FFFFFFF; }

  static INLINED Vec inverse_of(Vec scale) {
    return (Vec)magnitude(scale) > kSmallestPeak ? 1.f / scale : Vec{};
  }

  static INLINED Vec level_of(Vec x) {
    constexpr float kLowest = CodeBits == 8 ? -127 : -8;
    const Vec clamped = min(max(x, splat(kLowest)), splat(kZero - 1));
    return clamped + kIntegerRounder - kIntegerRounder;
  }

  // Tries the extreme weight at several levels, and keeps the least squares fit of the best.
  Vec fitted_scale() const {
    constexpr float kExtremeLevels[] = {-7, -7.5f, -8, -8.5f, -9};
    const Vec inverse = inverse_of(extreme_);
    Vec best_scale = {}, best_fit = {};
    for (const float extreme_level : kExtremeLevels) {
      Vec products = {}, squares = {};
      for (const Vec& weight : weights_) {
        const Vec level = level_of(weight * (inverse * extreme_level));
        products = fma(weight, level, products);
        squares = fma(level, level, squares);
      }
      const Vec scale = products / max(squares, splat(1)), fit = scale * products;
      best_scale = fit >= best_fit ? scale : best_scale;
      best_fit = max(best_fit, fit);
    }
    return best_scale;
  }

  const int column_;
  Vec weights_[kBlockDepth];
  Vec extreme_ = {};
};

void quantize(const Quantize& op, const Worker& worker) {
  const Span blocks = worker.share(op.source.panels * op.source.blocks);
  with_reader(op.source.format, [&]<class Weights>(Weights weights) {
    auto write = [&]<class Quantizer>() {
      constexpr int kSourceBytes = kBlockDepth * kPanelColumns * Weights::kElementBytes;
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        for (int column = 0; column < kPanelColumns; column += kLanes) {
          Quantizer(weights, op.source.data + block * kSourceBytes, column)
              .write(op.out + block * Quantizer::kBlockBytes);
        }
      }
    };
    if (op.format == Format::int8) return write.template operator()<BlockQuantizer<8>>();
    write.template operator()<BlockQuantizer<4>>();
  });
}

}  // namespace
}  // namespace truedraft
