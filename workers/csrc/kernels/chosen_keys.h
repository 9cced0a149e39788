// Sets of the keys in a block of 64, as the bits of a word.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

using KeySet = uint64_t;

constexpr int kSetKeys = 64;
constexpr KeySet kAllKeys = ~KeySet{0};

// Those of `keys` that are in the given block.
INLINED KeySet set_of(Span keys, int block) {
  const int begin = max(keys.begin - block * kSetKeys, 0);
  const int end = min(keys.end - block * kSetKeys, kSetKeys);
  return begin < end ? kAllKeys >> (kSetKeys - (end - begin)) << begin : 0;
}

template <class Visit>
INLINED void for_runs(KeySet keys, Visit visit) {
  while (keys) {
    const KeySet carried = keys + (keys & -keys);
    visit(Span{__builtin_ctzll(keys), carried ? __builtin_ctzll(carried) : kSetKeys});
    keys &= carried;
  }
}

// Which lanes are in the set, for a vector that starts at the key `first`.
INLINED Ints lanes_in(KeySet keys, int first) {
  return ((1 << lane_numbers()) & static_cast<int32_t>(keys >> first)) != 0;
}

// Sparse attention: the keys that a row with `keys` keys has chosen, in the blocks from position
// `first` on. The others weigh exactly zero, so skipping them changes no finite sum.
template <int Blocks>
void find_chosen(const Attention& op, int row, int keys, int first, KeySet (&chosen)[Blocks]) {
  const int size = op.selection.size, tokens = op.group_tokens, groups = keys / tokens;
  const Span last{(groups > size ? groups * tokens : 0) - first, keys - first};
  for (int block = 0; block < Blocks; ++block) chosen[block] = set_of(last, block);
  if (groups <= size) return;
  const int32_t* indices = op.selection.indices + int64_t{row} * size;
  int low = 0;
  for (int high = size; low < high;) {
    const int middle = (low + high) / 2;
    if (indices[middle] < first / tokens)
      low = middle + 1;
    else
      high = middle;
  }
  for (int i = low; i < size && indices[i] * tokens < first + Blocks * kSetKeys; ++i) {
    const Span group{indices[i] * tokens - first, (indices[i] + 1) * tokens - first};
    for (int block = max(group.begin, 0) / kSetKeys; block < Blocks && block * kSetKeys < group.end;
         ++block)
      chosen[block] |= set_of(group, block);
  }
}

}  // namespace
}  // namespace truedraft
