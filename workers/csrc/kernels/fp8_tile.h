// The product of FP8 weights and fp32 activations. A weight is dequantized to fp32, and the chain
// is that of any other floating-point product.
//
// A code's bits, moved into an fp16, are 1/256 of its value, subnormal or not. They are moved in
// whole vectors and stored, since widening an fp16 from memory is cheaper than from a register.
#pragma once

#include "kernels/codes.h"
#include "kernels/float_tile.h"

namespace truedraft {
namespace {

constexpr int16_t kHalfOfCode = int16_t(0xBF80);

// A block of a panel is a header, then e4m3 codes as [depth][32]. A scale covers at least 32
// outputs, so a panel meets at most two.
class Fp8Block {
 public:
  static constexpr int kGroup = 1;
  static constexpr int64_t bytes_of(int blocks) {
    return int64_t{blocks} * (sizeof(Header) + kBlockDepth * kPanelColumns);
  }

  INLINED Fp8Block(const std::byte* piece, int block) : start_(piece + bytes_of(block)) {}

  INLINED Vec scale(int column) const {
    const Header header = load<Header>(start_);
    return (lane_numbers() + column < header.split ? splat(header.low) : splat(header.high)) *
           256.f;
  }

  // Writes a quad of depths for two vectors of columns.
  INLINED void decode(int quad, int column, Halves (&out)[4][2]) const {
    const std::byte* codes = start_ + sizeof(Header) + 4 * quad * kPanelColumns + column;
    UNROLLED for (int k = 0; k < 4; ++k) {
      store(out[k], shorts_from_int8(codes + k * kPanelColumns) << 7 & kHalfOfCode);
    }
  }
  static INLINED Halves at(const Halves (&quad)[4][2], int k, int v) { return quad[k][v]; }

 private:
  struct alignas(16) Header {
    float low, high;
    int32_t split;  // The first column with the second scale.
  };

  const std::byte* const start_;
};

// The same for the coding with a scale for each output.
class Fp8ChannelBlock {
  static constexpr Coding kCoding = coding_of(kFp8Channel);

 public:
  static constexpr int kGroup = kCoding.group;
  static constexpr int64_t bytes_of(int blocks) { return panel_bytes(kCoding, blocks); }

  INLINED Fp8ChannelBlock(const std::byte* piece, int block)
      : block_(CodedBlocks<kCoding>{piece, nullptr}(block)) {}

  INLINED Vec scale(int column) const { return block_.scale(0, column); }

  // A vector's worth of `out` is the depths 0 and 2, or 1 and 3, of one vector of columns.
  INLINED void decode(int quad, int column, Halves (&out)[4][2]) const {
    Shorts order;
    UNROLLED for (int i = 0; i < 2 * kLanes; ++i) order[i] = i % kLanes * 2 + i / kLanes;
    UNROLLED for (int v = 0; v < 2; ++v) {
      const Shorts pairs = __builtin_shuffle((Shorts)block_.quad(quad, column + v * kLanes), order);
      store(out[2 * v], pairs << 8 >> 1 & kHalfOfCode);
      store(out[2 * v + 1], pairs >> 1 & kHalfOfCode);
    }
  }
  static INLINED Halves at(const Halves (&quad)[4][2], int k, int v) {
    return quad[2 * v + k % 2][k / 2];
  }

 private:
  const CodedBlock<kCoding> block_;
};

// V vectors of the columns of a block, in fp16.
template <class Block, int V>
class DecodedFp8 {
 public:
  INLINED DecodedFp8(const Block& block, int column) {
    UNROLLED for (int v = 0; v < V; ++v) scales_[v] = block.scale(column + v * kLanes);
    _Pragma("GCC unroll 2") for (int quad = 0; quad < kQuads; ++quad) {
      UNROLLED for (int v = 0; v < V; v += 2) {
        block.decode(quad, column + v * kLanes, halves_[quad][v / 2]);
      }
    }
  }

  INLINED Vec weight(int quad, int k, int v) const {
    return from_f16(Block::at(halves_[quad][v / 2], k, v % 2)) * scales_[v];
  }

 private:
  Vec scales_[V];
  alignas(kLineBytes) Halves halves_[kQuads][V / 2][4][2];
};

template <class Block>
struct Fp8Product : FloatActivations<FloatBlock, kFloatRows> {
  static constexpr int kCachedBlocks = max(kWidenedBlocks, Block::kGroup);

  static constexpr int group_blocks() { return Block::kGroup; }
  static constexpr int piece_blocks() { return 64; }
  static constexpr int64_t bytes_of(int blocks) { return Block::bytes_of(blocks); }

  static void multiply(Tiles<const FloatBlock> x, const Strip& strip, const Upcoming& next) {
    if (!in_strips(x.rows)) return multiply_stored<Fp8Product>(x, strip, next);
    multiply_widened(x, {}, widen, strip, next);
  }

  template <int R, int V>
  static INLINED void accumulate(const FloatBlock* x, const std::byte* piece, int block, int column,
                                 Vec (&sums)[R][V], Lookahead& ahead) {
    // A step is a little over a power of two long, so the last fetch of each run is an extra one.
    constexpr int kLines = kBlockDepth * kPanelColumns / kLineBytes / sweeps_of(R);
    constexpr int kTurns = max(kLines / Lookahead::kRuns, 1), kTurnQuads = kQuads / kTurns;
    const std::byte* line = ahead.advance();
    const DecodedFp8<Block, V> decoded({piece, block}, column);
    _Pragma("GCC unroll 1") for (int turn = 0; turn < kTurns; ++turn, line += kLineBytes) {
      UNROLLED for (int run = 0; run < Lookahead::kRuns; ++run) {
        prefetch(line + run * ahead.run_bytes);
      }
      _Pragma("GCC unroll 1") for (int i = 0; i < kTurnQuads; ++i) {
        const int quad = turn * kTurnQuads + i;
        UNROLLED for (int k = 0; k < 4; ++k) {
          Vec weights[V];
          UNROLLED for (int v = 0; v < V; ++v) weights[v] = decoded.weight(quad, k ^ 1, v);
          add_depth(x, 4 * quad + (k ^ 1), weights, sums);
        }
      }
    }
  }

 private:
  static void widen(const Packed&, const std::byte* piece, int block, std::byte* out) {
    constexpr int V = kPanelColumns / kLanes;
    const DecodedFp8<Block, V> decoded({piece, block}, 0);
    _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
      UNROLLED for (int k = 0; k < 4; ++k) {
        UNROLLED for (int v = 0; v < V; ++v, out += sizeof(Vec))
            store(out, decoded.weight(quad, k, v));
      }
    }
  }
};

}  // namespace
}  // namespace truedraft
