// Reads quantized weights, in the layouts of `ops/formats.h`. A lane is a column.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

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
  INLINED CodedBlock(const std::byte* group, unsigned block_in_group, const uint32_t* grid)
      : header_(group),
        codes_(header_ + header_bytes(C) + block_in_group * code_bytes(C)),
        first_part_(block_in_group * C.parts),
        grid_(grid) {}

  // Each lane has four levels plus the zero, a byte each.
  INLINED Bits quad(int quad, int column) const {
    const std::byte* words = codes_ + 4 * column;
    if constexpr (C.bits == 8) return load<Bits>(words + quad * kWordRowBytes);
    Bits codes = nibbles_at(column, quad / 2) >> quad % 2 * 4 & 0x0F0F0F0Fu;
    if constexpr (C.bits == 5 || C.bits == 6) {
      codes |= field<C.bits - 4, 0x01010101u>(words + 4 * kWordRowBytes, quad, 4);
    }
    return C.levels == Coding::linear ? codes : look_up(kTable.codes, codes);
  }

  // A subscale that is a whole number is left to `multiplier`.
  INLINED Vec scale(int part, int column) const {
    const Vec scale = C.unit == 1 ? factor(0, column) : factor(0, column) * C.unit;
    if constexpr (C.subscale != Coding::e4m3) return scale;
    const std::byte* row = header_ + subscales_start(C) + (first_part_ + part) * kPanelColumns;
    return scale * from_f16(halves_from_int8(row + column) << 7);
  }

  INLINED Ints multiplier(int part, int column) const { return subscale(part, 0, column); }

  // As 16 bits, beside 16 of zeros.
  INLINED Ints short_multiplier(int part, int column) const {
    return multiplier(part, column) & 0xFFFF;
  }

  INLINED Vec offset(int part, int column) const {
    if constexpr (C.offset == Coding::zero_point) {
      return -scale(part, column) * from_int8(header_ + scale_bytes(C) + column);
    }
    const Vec minimum = factor(1, column);
    if constexpr (C.subscale == Coding::none) return minimum;
    return minimum * __builtin_convertvector(subscale(part, 1, column), Vec);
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

  // On Zen 3 this takes half as long as `vpgatherdd`.
  static INLINED Bits gather(const uint32_t* grid, const uint8_t* indices) {
    Bits words;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) words[lane] = grid[indices[lane]];
    return words;
  }

  INLINED Vec factor(int nth, int column) const {
    const std::byte* at = header_ + nth * scale_bytes(C) + column * scale_bytes(C) / kPanelColumns;
    if constexpr (C.scale == Coding::f16) return from_f16(load<Halves>(at));
    if constexpr (C.scale == Coding::bf16) return from_bf16(load<Halves>(at));
    if constexpr (C.scale == Coding::f32) return load(at);
    return (Vec)(from_uint8(at) << 23);
  }

  INLINED Ints subscale(int part, int nth, int column) const {
    const int row = (first_part_ + part) * subscales_per_part(C) + nth;
    const std::byte* rows = header_ + subscales_start(C) + column;
    if constexpr (!has_nibbles(C)) return ints_from_int8(rows + row * kPanelColumns);
    const Bits nibbles = from_uint8(rows + row / 2 * kPanelColumns) >> row % 2 * 4 & 15u;
    return (Ints)(C.subscale == Coding::odd ? 2 * nibbles + 1 : nibbles);
  }

  const std::byte* const header_;
  const std::byte* const codes_;
  const unsigned first_part_;
  const uint32_t* const grid_;
};

// The blocks from the start of a group on. `near` is for those within that group.
template <Coding C>
struct CodedBlocks {
  static constexpr int kColumns = kPanelColumns;
  static constexpr int kBytes = panel_bytes(C, C.group) / C.group;

  const std::byte* start;
  const uint32_t* grid;

  INLINED CodedBlocks from(unsigned first) const {
    return {start + first / C.group * panel_bytes(C, C.group), grid};
  }
  INLINED CodedBlock<C> near(unsigned index) const { return {start, index, grid}; }
  INLINED CodedBlock<C> operator()(unsigned index) const {
    return from(index).near(index % C.group);
  }
};

// A block in the one layout to which every coding unpacks.
struct alignas(kLineBytes) Unpacked {
  uint32_t quads[kQuads][kPanelColumns];
  float scales[2][kPanelColumns];
  int32_t multipliers[2][kPanelColumns];
  int32_t short_multipliers[2][kPanelColumns];
  float offsets[2][kPanelColumns];
  std::byte padding[3 * kLineBytes];  // Spreads the lines in use over the sets of the cache.

  INLINED Bits quad(int quad, int column) const { return load<Bits>(quads[quad] + column); }
  INLINED Vec scale(int part, int column) const { return load(scales[part] + column); }
  INLINED Ints multiplier(int part, int column) const {
    return load<Ints>(multipliers[part] + column);
  }
  INLINED Vec offset(int part, int column) const { return load(offsets[part] + column); }

  // Writes the weights of a vector of columns into [depth][32] floats.
  void dequantize(const Coding& coding, int column, float* weights) const {
    for (int index = 0; index < kQuads; ++index) {
      const int part = index * coding.parts / kQuads;
      const Vec factor =
          sums_by_group(coding)
              ? scale(0, column) * __builtin_convertvector(multiplier(part, column), Vec)
              : scale(part, column);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const Bits code = quad(index, column) >> 8 * i & 0xFFu;
        Vec weight = coding.levels == Coding::floating
                         ? from_e4m3(code)
                         : __builtin_convertvector((Ints)code - coding.zero, Vec);
        weight *= factor;
        if (coding.offset != Coding::symmetric) weight += offset(part, column);
        store(weights + (4 * index + i) * kPanelColumns + column, weight);
      }
    }
  }
};

// `index` counts blocks from `group`, where a group starts. `columns` are whole vectors.
template <Coding C>
void unpack(const std::byte* group, int index, Span columns, const uint32_t* grid,
            Unpacked& __restrict out) {
  const CodedBlock<C> block = CodedBlocks<C>{group, grid}(index);
  _Pragma("GCC unroll 1") for (int column = columns.begin; column < columns.end; column += kLanes) {
    UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      store(out.quads[quad] + column, block.quad(quad, column));
    }
    UNROLLED for (int part = 0; part < C.parts; ++part) {
      if (part == 0 || !sums_by_group(C))
        store(out.scales[part] + column, block.scale(part, column));
      if constexpr (sums_by_group(C)) {
        store(out.multipliers[part] + column, block.multiplier(part, column));
        if (kHasVnni)
          store(out.short_multipliers[part] + column, block.short_multiplier(part, column));
      }
      if constexpr (C.offset != Coding::symmetric) {
        store(out.offsets[part] + column, block.offset(part, column));
      }
    }
  }
}

constexpr const Coding& coding_of(Format format) { return kCodings[coding_index(format)].coding; }

// Returns `choose.operator()<C>()` for the coding of a format.
template <int Index = 0, class Choose>
INLINED auto for_coding(Format format, Choose choose) {
  if constexpr (Index + 1 < kCodingCount) {
    if (coding_index(format) != Index) return for_coding<Index + 1>(format, choose);
  }
  return choose.template operator()<kCodings[Index].coding>();
}

using Unpacker = void (*)(const std::byte*, int, Span, const uint32_t*, Unpacked&);

inline Unpacker unpacker_of(Format format) {
  return for_coding(format, []<Coding C>() -> Unpacker { return unpack<C>; });
}

}  // namespace
}  // namespace truedraft
