// The layouts of quantized weights. Python packs weights by this table too.
//
// A panel is a series of groups. A group is a header and then the codes of its blocks, of which
// the panel's last group may have fewer. Every field is a row with an entry for each of 32 columns.
//
//   header: the scale, then the minimum or zero point, then the subscales of each part of each
//           block, each followed by its minimum's. Two rows of nibbles share a row of bytes.
//   codes:  planes of 8, 4, 2 and 1 bits, for the low bits first. A plane of w bits is w rows of
//           32-bit words. Each byte of a word belongs to one of four consecutive depths, a "quad".
//           Even quads fill the low nibbles, and odd quads the high ones.
//
// A weight is level * (scale * unit * subscale) + offset, and its level is its code minus `zero`.
#pragma once

#include <cstdint>

namespace truedraft {

constexpr int kPanelColumns = 32;
constexpr int kBlockDepth = 32;
constexpr int kGroupBlocks = 8;  // The most, and what every coding with subscales has.

// The rest of `kCodings` follow on from these.
enum class Format { bf16, f16, f32, fp8, int8, int4 };

struct Coding {
  enum Scale { f16, bf16, f32, e8m0 };
  enum Subscale {
    none,
    byte,  // Signed.
    nibble,
    odd,   // A nibble n stands for 2n + 1.
    e4m3,  // Read as 1/256 of its value, as are codes in e4m3.
  };
  enum Offset {
    symmetric,
    minimum,     // A second scale, times its own subscale.
    zero_point,  // A signed byte, times minus the scale.
  };
  enum Levels {
    linear,
    table,    // A code is an index into `values`.
    grid,     // The same, but its two low bits come from a grid, by one byte for eight weights.
    floating  // A code is an e4m3 number, so there is no integer product.
  };

  int bits;
  int zero = 0;   // For a table, what makes all of its values positive.
  int group = 1;  // Blocks.
  int parts = 1;  // With 2, each half of a block has its own subscale.
  Scale scale = f16;
  float unit = 1;
  Subscale subscale = none;
  Offset offset = symmetric;
  Levels levels = linear;
  int8_t values[16] = {};
};

struct NamedCoding {
  const char* name;
  Coding coding;
};

#define E2M1_TWICE {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
#define IQ4_VALUES {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
#define IQ2_VALUES {8, 25, 43, 0, -8, -25, -43, 0}
#define IQ1_VALUES {-7, 1, 9, 0, -9, -1, 7, 0}

// clang-format off
constexpr NamedCoding kCodings[] = {
  {"int8", {.bits = 8, .zero = 128, .scale = Coding::bf16}},
  {"int4", {.bits = 4, .zero = 8, .scale = Coding::bf16}},
  {"mxfp4", {.bits = 4, .zero = 12, .scale = Coding::e8m0, .unit = 0.5f,
             .levels = Coding::table, .values = E2M1_TWICE}},
  {"nvfp4", {.bits = 4, .zero = 12, .group = 8, .parts = 2, .scale = Coding::f32, .unit = 128,
             .subscale = Coding::e4m3, .levels = Coding::table, .values = E2M1_TWICE}},
  {"q4_0", {.bits = 4, .zero = 8}},
  {"q4_1", {.bits = 4, .offset = Coding::minimum}},
  {"q5_0", {.bits = 5, .zero = 16}},
  {"q5_1", {.bits = 5, .offset = Coding::minimum}},
  {"q8_0", {.bits = 8, .zero = 128}},
  {"q2_k", {.bits = 2, .group = 8, .parts = 2, .subscale = Coding::nibble,
            .offset = Coding::minimum}},
  {"q3_k", {.bits = 3, .zero = 4, .group = 8, .parts = 2, .subscale = Coding::byte}},
  {"q4_k", {.bits = 4, .group = 8, .subscale = Coding::byte, .offset = Coding::minimum}},
  {"q5_k", {.bits = 5, .group = 8, .subscale = Coding::byte, .offset = Coding::minimum}},
  {"q6_k", {.bits = 6, .zero = 32, .group = 8, .parts = 2, .subscale = Coding::byte}},
  {"iq4_nl", {.bits = 4, .zero = 128, .levels = Coding::table, .values = IQ4_VALUES}},
  {"iq4_xs", {.bits = 4, .zero = 128, .group = 8, .subscale = Coding::byte,
              .levels = Coding::table, .values = IQ4_VALUES}},
  {"iq1", {.bits = 3, .zero = 9, .group = 8, .parts = 2, .unit = 0.125f, .subscale = Coding::odd,
           .levels = Coding::table, .values = IQ1_VALUES}},
  {"iq2", {.bits = 3, .zero = 43, .group = 8, .parts = 2, .unit = 0.125f, .subscale = Coding::odd,
           .levels = Coding::table, .values = IQ2_VALUES}},
  {"iq2_xxs", {.bits = 3, .zero = 43, .group = 8, .unit = 0.125f, .subscale = Coding::odd,
               .levels = Coding::grid, .values = IQ2_VALUES}},
  {"iq3_xxs", {.bits = 4, .zero = 62, .group = 8, .unit = 0.25f, .subscale = Coding::odd,
               .levels = Coding::table,
               .values = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}}},
  {"iq3_s", {.bits = 4, .zero = 15, .group = 8, .subscale = Coding::odd, .levels = Coding::table,
             .values = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}}},
  {"int4_g32", {.bits = 4, .zero = 8, .scale = Coding::f32, .offset = Coding::zero_point}},
  {"int4_g128", {.bits = 4, .zero = 8, .group = 4, .scale = Coding::f32,
                 .offset = Coding::zero_point}},
  {"int8_g32", {.bits = 8, .zero = 128, .scale = Coding::f32, .offset = Coding::zero_point}},
  {"int8_g128", {.bits = 8, .zero = 128, .group = 4, .scale = Coding::f32,
                 .offset = Coding::zero_point}},
  {"fp8_channel", {.bits = 8, .group = 8, .scale = Coding::f32, .unit = 256,
                   .levels = Coding::floating}},
};
// clang-format on

constexpr int kCodingCount = sizeof kCodings / sizeof *kCodings;

static constexpr bool is_coded(Format format) { return format >= Format::int8; }
static constexpr int coding_index(Format format) { return int(format) - int(Format::int8); }
static constexpr Format coded_format(int index) { return Format(int(Format::int8) + index); }

constexpr Format kFp8Channel = coded_format(kCodingCount - 1);
static_assert(kCodings[kCodingCount - 1].coding.levels == Coding::floating);

static constexpr int scale_bytes(const Coding& c) {
  return kPanelColumns * (c.scale == Coding::f32 ? 4 : c.scale == Coding::e8m0 ? 1 : 2);
}

// Where a header's subscales start.
static constexpr int subscales_start(const Coding& c) {
  if (c.offset == Coding::minimum) return 2 * scale_bytes(c);
  return scale_bytes(c) + (c.offset == Coding::zero_point ? kPanelColumns : 0);
}

static constexpr int subscales_per_part(const Coding& c) {
  return c.subscale == Coding::none ? 0 : c.offset == Coding::minimum ? 2 : 1;
}

// With whole numbers for subscales, a group is summed as integers, and its activations share one
// scale. Otherwise each block's do.
static constexpr bool sums_by_group(const Coding& c) {
  return c.subscale != Coding::none && c.subscale != Coding::e4m3;
}

static constexpr bool has_nibbles(const Coding& c) {
  return c.subscale == Coding::nibble || c.subscale == Coding::odd;
}

static constexpr int header_bytes(const Coding& c) {
  const int rows = c.group * c.parts * subscales_per_part(c);
  return subscales_start(c) + rows * kPanelColumns / (has_nibbles(c) ? 2 : 1);
}

static constexpr int code_bytes(const Coding& c) {
  return (c.levels == Coding::grid ? 2 : c.bits) * kBlockDepth * kPanelColumns / 8;
}

// The size of a panel of this many blocks.
static constexpr int64_t panel_bytes(const Coding& c, int blocks) {
  return int64_t{(blocks + c.group - 1) / c.group} * header_bytes(c) +
         int64_t{blocks} * code_bytes(c);
}

}  // namespace truedraft
