// Reads quantized weights, in the layouts of `ops/formats.h`. A lane is a column.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

constexpr int kQuads = kBlockDepth / 4;
constexpr int kWordRowBytes = 4 * kPanelColumns;

// Looks each byte up among 16.
INLINED Bits look_up(const uint8_t (&values)[16], Bits indices) {
#if defined(__AVX512F__)
  const __m512i table = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(values));
  return (Bits)_mm512_shuffle_epi8(table, (__m512i)indices);
#elif defined(__AVX2__)
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(values));
  return (Bits)_mm256_shuffle_epi8(table, (__m256i)indices);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Bits)vqtbl1q_u8(vld1q_u8(values), (uint8x16_t)indices);
#else
  using Table = uint8_t __attribute__((vector_size(16)));
  return (Bits)__builtin_shuffle(load<Table>(values), (Table)indices);
#endif
}

// An e4m3 number's bits, moved into an fp16, are 1/256 of its value, subnormal or not.
INLINED Vec from_e4m3(Bits bytes) {
  return from_f16(__builtin_convertvector((bytes & 0x80u) << 8 | (bytes & 0x7Fu) << 7, Halves));
}

// One block of one panel.
template <Coding C>
class CodedBlock {
 public:
  static constexpr Coding kCoding = C;
  static constexpr bool kHasTable = C.levels == Coding::table || C.levels == Coding::grid;
  static constexpr int kHighestCode = kHasTable ? min(2 * C.zero, 255) : (1 << C.bits) - 1;

  // `group` is where a group starts, and `block` counts from there.
  INLINED CodedBlock(const std::byte* group, int block, const uint32_t* grid)
      : header_(group + block / C.group * panel_bytes(C, C.group)),
        codes_(header_ + header_bytes(C) + block % C.group * code_bytes(C)),
        first_part_(block % C.group * C.parts),
        grid_(grid) {}

  // Each lane has four levels plus the zero, a byte each.
  INLINED void read_quads(int column, Bits (&quads)[kQuads]) const {
    const std::byte* words = codes_ + 4 * column;
    UNROLLED for (int quad = 0; quad < kQuads; quad += 2) {
      if constexpr (C.bits == 8) {
        quads[quad] = load<Bits>(words + quad * kWordRowBytes);
        quads[quad + 1] = load<Bits>(words + (quad + 1) * kWordRowBytes);
      } else {
        const Bits nibbles = nibbles_at(column, quad / 2);
        UNROLLED for (int odd = 0; odd < 2; ++odd) {
          Bits codes = nibbles >> 4 * odd & 0x0F0F0F0Fu;
          if constexpr (C.bits > 4) {
            codes |= field<C.bits - 4, 0x01010101u>(words + 4 * kWordRowBytes, quad + odd, 4);
          }
          quads[quad + odd] = kHasTable ? look_up(kTable.codes, codes) : codes;
        }
      }
    }
  }

  INLINED Vec scale(int part, int column) const {
    const Vec scale = C.unit == 1 ? factor(0, column) : factor(0, column) * C.unit;
    return C.subscale == Coding::none ? scale : scale * subscale(part, 0, column);
  }

  INLINED Vec offset(int part, int column) const {
    if constexpr (C.offset == Coding::zero_point) {
      return -scale(part, column) * from_int8(header_ + scale_bytes(C) + column);
    }
    const Vec minimum = factor(1, column);
    return C.subscale == Coding::none ? minimum : minimum * subscale(part, 1, column);
  }

  // Writes the weights of these columns into [depth][32] floats.
  void dequantize(int column, float* weights) const {
    Bits quads[kQuads];
    read_quads(column, quads);
    for (int part = 0, quad = 0; part < C.parts; ++part) {
      const Vec scales = scale(part, column);
      const Vec offsets = C.offset == Coding::symmetric ? Vec{} : offset(part, column);
      for (; quad < (part + 1) * kQuads / C.parts; ++quad) {
        UNROLLED for (int i = 0; i < 4; ++i) {
          const Bits code = quads[quad] >> 8 * i & 0xFFu;
          const Vec level = C.levels == Coding::floating
                                ? from_e4m3(code)
                                : __builtin_convertvector((Ints)code - C.zero, Vec);
          store(weights + (4 * quad + i) * kPanelColumns + column,
                C.offset == Coding::symmetric ? level * scales : level * scales + offsets);
        }
      }
    }
  }

 private:
  struct Table {
    uint8_t codes[16];
  };

  static constexpr Table kTable = [] {
    Table table{};
    for (int i = 0; i < 16; ++i) table.codes[i] = C.values[i] + C.zero;
    return table;
  }();

  // A quad's bits from a plane of this width, moved to bit `to` of wherever `Places` has a one.
  template <int Width, uint32_t Places>
  static INLINED Bits field(const std::byte* plane, int quad, int to) {
    const Bits word = load<Bits>(plane + quad * Width / 8 * kWordRowBytes);
    const int from = quad % 2 * 4 + quad / 2 * Width % 4;
    const Bits moved = from < to ? word << (to - from) : word >> (from - to);
    return moved & ((1 << Width) - 1) * Places << to;
  }

  // The low four bits of the codes of two quads.
  INLINED Bits nibbles_at(int column, int pair) const {
    constexpr uint32_t kNibbles = 0x11111111u;
    const std::byte* words = codes_ + 4 * column;
    if constexpr (C.bits >= 4) return load<Bits>(words + pair * kWordRowBytes);
    Bits low;
    if constexpr (C.levels == Coding::grid) {
      const auto* indices = reinterpret_cast<const uint8_t*>(codes_) + pair * kPanelColumns;
      low = gather(grid_, indices + column);
    } else {
      low = field<2, kNibbles>(words, 2 * pair, 0);
    }
    if constexpr (C.bits == 2) return low;
    return low | field<1, kNibbles>(words + code_bytes(C) - kWordRowBytes, 2 * pair, 2);
  }

  static INLINED Bits gather(const uint32_t* grid, const uint8_t* indices) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (Bits)_mm256_i32gather_epi32((const int*)grid, (__m256i)from_uint8(indices), 4);
#else
    Bits words;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) words[lane] = grid[indices[lane]];
    return words;
#endif
  }

  INLINED Vec factor(int nth, int column) const {
    const std::byte* at = header_ + nth * scale_bytes(C) + column * scale_bytes(C) / kPanelColumns;
    if constexpr (C.scale == Coding::f16) return from_f16(load<Halves>(at));
    if constexpr (C.scale == Coding::bf16) return from_bf16(load<Halves>(at));
    if constexpr (C.scale == Coding::f32) return load(at);
    return (Vec)(from_uint8(at) << 23);
  }

  INLINED Vec subscale(int part, int nth, int column) const {
    const int row = (first_part_ + part) * subscales_per_part(C) + nth;
    const std::byte* rows = header_ + subscales_start(C) + column;
    if constexpr (C.subscale == Coding::byte) return from_int8(rows + row * kPanelColumns);
    if constexpr (C.subscale == Coding::e4m3) {
      return from_f16(halves_from_int8(rows + row * kPanelColumns) << 7);
    }
    const Bits nibbles = from_uint8(rows + row / 2 * kPanelColumns) >> row % 2 * 4 & 15u;
    return __builtin_convertvector((Ints)(C.subscale == Coding::odd ? 2 * nibbles + 1 : nibbles),
                                   Vec);
  }

  const std::byte* const header_;
  const std::byte* const codes_;
  const unsigned first_part_;
  const uint32_t* const grid_;
};

// Returns `choose.operator()<CodedBlock<...>>()` for a coded format.
template <int Index = 0, class Choose>
INLINED auto for_coding(Format format, Choose choose) {
  if constexpr (Index + 1 < kCodingCount) {
    if (coding_index(format) != Index) return for_coding<Index + 1>(format, choose);
  }
  return choose.template operator()<CodedBlock<kCodings[Index].coding>>();
}

// Writes some columns of a block into [depth][32] floats. `block` counts from `group`.
using Dequantizer = void (*)(const std::byte* group, int block, const uint32_t* grid, Span columns,
                             float* weights);

inline Dequantizer dequantizer_of(Format format) {
  return for_coding(format, []<class Block>() -> Dequantizer {
    return [](const std::byte* group, int block, const uint32_t* grid, Span columns, float* out) {
      const Block coded(group, block, grid);
      for (int column = columns.begin; column < columns.end; column += kLanes) {
        coded.dequantize(column, out);
      }
    };
  });
}

}  // namespace
}  // namespace truedraft
