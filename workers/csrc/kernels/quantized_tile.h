// The inner loop of the quantized matrix product. Each part of a block is an exact integer sum,
// however the instruction set forms it, and `add_block` is the one rule for what follows.
//
// A block's codes are decoded into registers once, and then every row of the tile passes by.
#pragma once

#include "kernels/codes.h"
#include "kernels/lookahead.h"

namespace truedraft {
namespace {

// One row's block of activations, as integers from -127 to 127.
struct QuantizedBlock {
  int8_t values[kBlockDepth];
  float scale;        // NaN if any activation is not finite.
  int32_t starts[2];  // Each takes the weights' zero out of the dot product of its part.
  float totals[2];    // The sum of each part, for the weights' offsets.

  INLINED void set(const float* x, int count, int zero, int parts) {
    constexpr int kVectors = kBlockDepth / kLanes;
    Vec floats[kVectors];
    Ints peaks = {}, halves = {};
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      floats[v] = load_up_to(x + v * kLanes, count - v * kLanes);
      peaks = max(peaks, (Ints)floats[v] & 0x7FFFFFFF);
    }
    const Vec peak = (Vec)across_lanes(peaks, [](Ints a, Ints b) { return max(a, b); });
    const float inverse = peak[0] > kSmallestPeak ? 127 / peak[0] : 0;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints rounded =
          (Ints)((Bits)(floats[v] * inverse + kIntegerRounder) - (Bits)splat(kIntegerRounder));
      store(values + v * kLanes, to_int8(rounded));
      // The second half of the block is summed in the upper 16 bits.
      halves += rounded << 24 >> 24 << (2 * v / kVectors * 16);
    }
    scale = peak[0] * (1.f / 127) + (peak[0] - peak[0]);
    const int both = across_lanes(halves, [](Ints a, Ints b) { return a + b; })[0];
    const int first = int16_t(both), second = (both - first) >> 16;
    const int sums[2] = {parts == 1 ? first + second : first, second};
    UNROLLED for (int part = 0; part < 2; ++part) {
      starts[part] = -zero * sums[part];
      totals[part] = scale * sums[part];
    }
  }
};

// The factors of a vector of columns in one block.
template <class Block>
struct BlockScales {
  static constexpr Coding C = Block::kCoding;

  Vec scales[C.parts], offsets[C.parts];

  INLINED void read(const Block& block, int column) {
    UNROLLED for (int part = 0; part < C.parts; ++part) {
      scales[part] = block.scale(part, column);
      if constexpr (C.offset != Coding::symmetric) offsets[part] = block.offset(part, column);
    }
  }

  INLINED void add_block(const Ints (&dots)[C.parts], const QuantizedBlock& x, float* sums) const {
    Vec sum = load(sums);
    const Vec first = __builtin_convertvector(dots[0], Vec);
    if constexpr (C.parts == 1) {
      sum = fma(first, scales[0] * x.scale, sum);
    } else {
      const Vec both = fma(__builtin_convertvector(dots[1], Vec), scales[1], first * scales[0]);
      sum = fma(both, splat(x.scale), sum);
    }
    if constexpr (C.offset != Coding::symmetric) {
      UNROLLED for (int part = 0; part < C.parts; ++part) {
        sum = fma(offsets[part], splat(x.totals[part]), sum);
      }
    }
    store(sums, sum);
  }
};

// Sums the products of a part's quads of unsigned codes and signed activations.
template <class Block>
struct Dot {
  static constexpr bool kHasZero = Block::kCoding.zero != 0;
  static constexpr bool kWholeBytes = Block::kHighestCode > 127;

  Ints sum;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  INLINED void begin(int32_t start) { sum = (kHasZero ? start : 0) + Ints{}; }
  INLINED void add(int, Bits codes, Ints x) {
    // As an intrinsic, GCC copies the sum to another register and back around it.
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#endif
  }
#elif defined(__AVX2__)
  // Products are summed in 16 bits for as many quads as cannot overflow.
  static constexpr int kFit = 32767 / (2 * 127 * Block::kHighestCode);
  static constexpr int kRun = min(kFit >= 8   ? 8
                                  : kFit >= 4 ? 4
                                  : kFit >= 2 ? 2
                                              : 1,
                                  kQuads / Block::kCoding.parts);

  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  using Signed = int8_t __attribute__((vector_size(sizeof(Ints))));

  Shorts pairs;

#if defined(__AVX512F__)
  static INLINED Shorts multiply(Bits a, Ints b) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  }
  static INLINED Ints widen(Shorts x) {
    return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
  }
  static INLINED Ints with_sign(Ints x, Signed of) {
    return (Ints)(of < 0 ? -(Signed)x : (Signed)x);
  }
  static INLINED Bits magnitude(Signed x) { return (Bits)_mm512_abs_epi8((__m512i)x); }
#else
  static INLINED Shorts multiply(Bits a, Ints b) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  }
  static INLINED Ints widen(Shorts x) {
    return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
  }
  static INLINED Ints with_sign(Ints x, Signed of) {
    return (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)of);
  }
  static INLINED Bits magnitude(Signed x) { return (Bits)_mm256_abs_epi8((__m256i)x); }
#endif

  INLINED void begin(int32_t start) { sum = (kHasZero && !kWholeBytes ? start : 0) + Ints{}; }
  INLINED void add(int quad, Bits codes, Ints x) {
    // Two products of whole bytes could saturate. Those of magnitudes cannot, even with -128.
    const Signed levels = (Signed)(codes ^ 0x80808080u);
    const Shorts products =
        kWholeBytes ? multiply(magnitude(levels), with_sign(x, levels)) : multiply(codes, x);
    pairs = quad % kRun ? pairs + products : products;
    // Left to itself, GCC forms all the products first, and spills them.
    if ((quad + 1) % kRun) {
      asm("" : "+v"(pairs));
    } else {
      sum += widen(pairs);
      asm("" : "+v"(sum));
    }
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  // `sdot` takes signed bytes. Short codes fit in those, and whole bytes lose their zero.
  INLINED void begin(int32_t start) { sum = (kHasZero && !kWholeBytes ? start : 0) + Ints{}; }
  INLINED void add(int, Bits codes, Ints x) {
    sum = vdotq_s32(sum, (int8x16_t)(kWholeBytes ? codes ^ 0x80808080u : codes), (int8x16_t)x);
  }
#else
  INLINED void begin(int32_t start) { sum = start + Ints{}; }
  INLINED void add(int, Bits codes, Ints x) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    const Shorts even = (Shorts)(codes & 0x00FF00FFu) * ((Shorts)x << 8 >> 8);
    const Shorts odd = (Shorts)(codes >> 8 & 0x00FF00FFu) * ((Shorts)x >> 8);
    sum += ((Ints)even << 16 >> 16) + ((Ints)even >> 16);
    sum += ((Ints)odd << 16 >> 16) + ((Ints)odd >> 16);
  }
#endif
};

// The vectors of columns whose codes fit in the registers together, and the rows that pass at once.
constexpr int kCodedVectors = kAccumulators >= 24 ? 2 : 1;
constexpr int kRowsAtOnce = kAccumulators >= 24 ? 4 : 2;

template <class Block>
struct DecodedColumns {
  static constexpr int V = kCodedVectors, kParts = Block::kCoding.parts;

  Bits quads[V][kQuads];
  BlockScales<Block> factors[V];

  INLINED DecodedColumns(const Block& block, int column) {
    UNROLLED for (int v = 0; v < V; ++v) {
      block.read_quads(column + v * kLanes, quads[v]);
      factors[v].read(block, column + v * kLanes);
    }
  }

  template <int R>
  INLINED void multiply(const QuantizedBlock* x, float* sums) const {
    Ints dots[R][V][kParts];
    UNROLLED for (int part = 0; part < kParts; ++part) {
      Dot<Block> dot[R][V];
      UNROLLED for (int i = 0; i < R * V; ++i) dot[i / V][i % V].begin(x[i / V].starts[part]);
      UNROLLED for (int step = 0; step < kQuads / kParts; ++step) {
        const int quad = part * kQuads / kParts + step;
        UNROLLED for (int r = 0; r < R; ++r) {
          const Ints activations = load<int32_t>(x[r].values + 4 * quad) + Ints{};
          UNROLLED for (int v = 0; v < V; ++v) dot[r][v].add(step, quads[v][quad], activations);
        }
      }
      UNROLLED for (int i = 0; i < R * V; ++i) dots[i / V][i % V][part] = dot[i / V][i % V].sum;
    }
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        factors[v].add_block(dots[r][v], x[r], sums + r * kPanelColumns + v * kLanes);
      }
    }
  }
};

template <class Block>
struct VectorTile {
  static constexpr int kSweeps = kPanelColumns / (kCodedVectors * kLanes);

  static void multiply(const QuantizedBlock* x, int rows, const std::byte* piece, int blocks,
                       const uint32_t* grid, float* sums, Lookahead& lookahead) {
    constexpr Coding C = Block::kCoding;
    Lookahead ahead = lookahead;
    for (int index = 0; index < blocks; ++index, x += rows) {
      const Block block(piece, index, grid);
      for (int column = 0; column < kPanelColumns; column += kCodedVectors * kLanes) {
        ahead.fetch<panel_bytes(C, C.group) / C.group / kSweeps>();
        const DecodedColumns<Block> columns(block, column);
        int row = 0;
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) {
          columns.template multiply<kRowsAtOnce>(x + row, sums + row * kPanelColumns + column);
        }
        _Pragma("GCC unroll 1") for (; row < rows; ++row) {
          columns.template multiply<1>(x + row, sums + row * kPanelColumns + column);
        }
      }
    }
    lookahead.cursor = ahead.cursor;
  }
};

// What the products of coded weights share.
class CodedProduct {
 public:
  explicit CodedProduct(const Packed& weight)
      : coding_(kCodings[coding_index(weight.format)].coding), grid_(weight.grid) {}

  int group_blocks() const { return coding_.group; }
  int piece_blocks() const { return (72 << 10) / bytes_of(coding_.group) * coding_.group; }
  int64_t bytes_of(int blocks) const { return panel_bytes(coding_, blocks); }

 protected:
  const Coding& coding_;
  const uint32_t* const grid_;
};

template <template <class> class Tile = VectorTile, int TileRows = 48>
class IntegerProduct : public CodedProduct {
 public:
  using Staged = QuantizedBlock;

  static constexpr int kTileRows = TileRows;

  explicit IntegerProduct(const Packed& weight)
      : CodedProduct(weight), multiply_(for_coding(weight.format, []<class Block>() -> Multiply {
          if constexpr (Block::kCoding.levels == Coding::floating)
            return nullptr;
          else
            return Tile<Block>::multiply;
        })) {}

  static constexpr int sweeps(int) { return Tile<CodedBlock<kCodings[0].coding>>::kSweeps; }

  INLINED void stage(Staged& to, const float* x, int count, bool) const {
    to.set(x, count, coding_.zero, coding_.parts);
  }

  void multiply(const Staged* x, int rows, const std::byte* piece, int blocks, bool fresh,
                float* sums, Lookahead& ahead) const {
    if (fresh) __builtin_memset(sums, 0, rows * kPanelColumns * sizeof(float));
    multiply_(x, rows, piece, blocks, grid_, sums, ahead);
  }

 private:
  using Multiply = void (*)(const Staged*, int, const std::byte*, int, const uint32_t*, float*,
                            Lookahead&);

  const Multiply multiply_;
};

}  // namespace
}  // namespace truedraft
