// Attention in which all heads share one cached vector for each token, or for each group of tokens.
#pragma once

#include "ops/operands.h"

namespace truedraft {

constexpr int kMaxLatentDim = 1536;

// Cached vectors, [page][entry][width padded to 32]. In int8 each is followed by an fp32 scale for
// every 32. An entry stands for `every` tokens, and is in the page of the last of them.
struct RowPages {
  std::byte* data;  // Null if there is no such cache.
  Format format;
  int width;
  int every;             // It divides a page, or a page divides it.
  const int32_t* pages;  // Replaces the layout's, since each pool has its own page tables.
  int first_slot;        // Earlier slots are empty, and attention skips them.
};

// A sequence's entries. One whose last token is a displaced row is under that row's slot instead.
struct Entries {
  RowPages in_place;
  RowPages displaced;
};

// The entries that each row attends to, in rising order. A row with at most `size` attends to all.
struct Selection {
  int32_t* indices;  // [rows][size], or null for all entries.
  int size;
};

// Stores rows in their slots. Where an entry is for several tokens, only the last stores it, and
// only if it is in place.
struct StoreRows {
  Rows x;
  Layout layout;
  RowPages cache;
};

// A row that ends a group of `ratio` tokens gets their values, averaged in each column by the
// softmax of their gates. Other rows get zeros. A token's cached vector is its values, then its
// gates. With `overlap` each has two halves: the first for the next group, the second for its own.
struct Compress {
  RowPages tokens;  // In fp32.
  Layout layout;
  int ratio;
  bool overlap;
  const float* bias;  // For the gates, by place in the group.
  Rows out;
};

// Chooses the entries with the highest sum over heads of weight * max(0, q . entry). Ties go to the
// earlier entry.
struct SelectEntries {
  Rows q;
  Rows weights;
  Layout layout;
  Entries entries;
  float* scores;  // [threads][most_entries]
  int64_t most_entries;
  Selection selection;
};

// One softmax over a row's entries and then over its window of recent tokens. A vector is a key,
// and its leading columns are the value.
struct LatentAttention {
  Rows q;
  int heads;
  Layout layout;
  Entries entries;
  Selection selection;
  RowPages recent;
  Window window;
  const float* sinks;  // Optional: for each head, the score of a key without a value.
  float scale;
  Rows out;
};

}  // namespace truedraft
