// The operands that ops share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/formats.h"

namespace truedraft {

constexpr int kPageTokens = 16;
constexpr int kMaxHeadDim = 512;
constexpr int kPickChoices = 4;
constexpr int kTopLogprobs = 20;

struct Stretch {
  const std::byte* start;
  int64_t bytes;
};

// Activations, always fp32.
struct Rows {
  float* data;
  int64_t stride;
  int columns;
  const int32_t* count;
};

// Weights [columns, depth], zero-padded to whole panels and blocks. A panel is
// [depth / 2][32][2] in bf16, [depth][32] in f16 and f32, and otherwise as in
// `ops/formats.h` and `kernels/fp8_tile.h`.
struct Packed {
  const std::byte* data;
  Format format;
  int panels;
  int blocks;
  const uint32_t* grid = nullptr;   // The low bits of two quads' codes, for each index.
  const int32_t* inputs = nullptr;  // Optional: the column of `x` for each depth, for each group.
};

// Where each row of a pass sits. A sequence's rows are adjacent, parents before children. A draft
// token on a side branch of a tree is "displaced": its slot in the cache is not its position.
struct Layout {
  const int32_t* position;
  const int32_t* slot;     // Where in its sequence's pages the row's key and value go.
  const int32_t* parent;   // A row, followed only from rows whose slot is not their position.
  const int32_t* visible;  // The row sees this many leading slots, then its displaced ancestors.
  const int32_t* table;    // Where the sequence's page table starts in `pages`.
  const int32_t* pages;
};

// One layer's cache, [page][head][keys, values]. With D the head size padded to 16, keys are
// [D / 2][16][2] in bf16 and otherwise [D][16], and values are [16][D]. In int8 the keys and the
// values are each followed by their 16 scales, in fp32.
struct KvPages {
  std::byte* data;
  Format format;
  int heads;
  int head_dim;
  int first_slot = 0;  // Earlier slots are empty, and attention skips them.
};

enum class Epilogue {
  store,
  add,     // Adds to what `out` holds.
  swiglu,  // Panels alternate between gate and up, which a `Glu` joins.
  up,      // The same for the up projection alone, where `out` holds the gate's product.
};

enum class Glu {
  swiglu,      // silu(gate) * up
  geglu,       // gelu_tanh(gate) * up
  swiglu_oai,  // gate * sigmoid(1.702 * gate) * (up + 1)
};

// `signed_sqrt` is sign(x) * sqrt(max(|x|, 1e-6)).
enum class Activation { identity, sigmoid, silu, gelu, gelu_tanh, signed_sqrt };

// A sliding window, which narrows what the layout lets a row see. Pages outside it are never read.
struct Window {
  static constexpr int kUnlimited = 1 << 30;

  int behind = kUnlimited;  // Positions before the row's own.
  int ahead = kUnlimited;   // Positions after it.
  bool anchored = false;    // `behind` counts from the first row that its sequence has in the pass.
};

}  // namespace truedraft
