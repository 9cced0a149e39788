// Which keys of a segment each tile of a job's queries needs.
#pragma once

#include "kernels/attention_tile.h"
#include "kernels/chosen_keys.h"

namespace truedraft {
namespace {

constexpr int kJobQueries = 128;
constexpr int kSegmentKeys = 256;
constexpr int kSegmentBlocks = kSegmentKeys / kBlockSide;
static_assert(kSetKeys == kBlockSide);

struct Query {
  int row;
  int head;
  int hidden;    // Leading keys that are outside its window.
  int in_place;  // Keys whose slot is their position.
  int keys;      // Those, and the displaced ancestors that follow them.
};

// Neighbouring queries whose sums are in registers together.
struct QueryTile {
  int first, count;
  Span all, any;  // The positions in place that all of them see, and that any does.
  int keys;       // The most that any has.

  // These are of the current segment, and count from its start.
  bool uniform;                // They all see the whole of it, in place.
  Span blocks;                 // Those in which any of them sees a key.
  Span shared;                 // The part of `all`.
  int scored[kSegmentBlocks];  // Whole pages of keys, up to the last of `any` that any has chosen.
  KeySet mixed[kSegmentBlocks];  // The keys of `shared` that any has chosen.

  int end() const { return first + count; }
};

class TilePlan {
 public:
  // The tiles differ in height by at most one, and the taller come last.
  TilePlan(const Attention& op, const Query* queries, int count)
      : op_(op), queries_(queries), count_(ceil_div(count, kTileQueries)) {
    const int height = count / count_, shorter = count_ - count % count_;
    for (int i = 0, first = 0; i < count_; first = tiles_[i++].end()) {
      QueryTile& tile = tiles_[i];
      tile.first = first, tile.count = height + (i >= shorter);
      tile.all = {0, Window::kUnlimited}, tile.any = {Window::kUnlimited, 0}, tile.keys = 0;
      tile.uniform = false;
      for (const Query* query = queries + first; query < queries + tile.end(); ++query) {
        tile.all = {max(tile.all.begin, query->hidden), min(tile.all.end, query->in_place)};
        tile.any = {min(tile.any.begin, query->hidden), max(tile.any.end, query->in_place)};
        tile.keys = max(tile.keys, query->keys);
      }
    }
  }

  void move_to(int segment) {
    first_ = segment * kSegmentKeys;
    for (int& queries : scoring_) queries = 0;
    for (int q = 0; sparse() && q < end()[-1].end(); ++q) {
      if (q > 0 && queries_[q].row == queries_[q - 1].row)
        __builtin_memcpy(chosen_[q], chosen_[q - 1], sizeof chosen_[q]);
      else
        find_chosen(op_, queries_[q].row, queries_[q].keys, first_, chosen_[q]);
    }
    for (QueryTile* tile = tiles_; tile < tiles_ + count_; ++tile) {
      const bool uniform =
          tile->all.begin <= first_ && tile->all.end >= first_ + kSegmentKeys && !sparse();
      if (!uniform || !tile->uniform) find_keys(*tile);
      tile->uniform = uniform;
      for (int block = 0; block < kSegmentBlocks; ++block)
        scoring_[block] += tile->scored[block] ? tile->count : 0;
    }
  }

  const QueryTile* begin() const { return tiles_; }
  const QueryTile* end() const { return tiles_ + count_; }
  // The segment's first position.
  int first() const { return first_; }
  // How many of the first `keys` positions are in the segment.
  int within(int keys) const { return min(max(keys - first_, 0), kSegmentKeys); }
  Span seen_by(int q) const { return {within(queries_[q].hidden), within(queries_[q].keys)}; }
  KeySet chosen_by(int q, int block) const { return sparse() ? chosen_[q][block] : kAllKeys; }
  // How many queries are in the tiles that score a block.
  int scoring(int block) const { return scoring_[block]; }

 private:
  bool sparse() const { return op_.selection.indices; }

  void find_keys(QueryTile& tile) const {
    const Span any{within(tile.any.begin), within(tile.any.end)};
    tile.shared = {within(tile.all.begin), within(max(tile.all.begin, tile.all.end))};
    tile.blocks = {any.begin / kBlockSide, ceil_div(max(within(tile.keys), any.begin), kBlockSide)};
    for (int block = 0; block < kSegmentBlocks; ++block) {
      KeySet chosen = chosen_by(tile.first, block);
      for (int q = tile.first + 1; sparse() && q < tile.end(); ++q) chosen |= chosen_[q][block];
      const KeySet scored = chosen & set_of(any, block);
      tile.scored[block] =
          scored ? kSetKeys - __builtin_clzll(scored) / kPageTokens * kPageTokens : 0;
      tile.mixed[block] = chosen & set_of(tile.shared, block);
    }
  }

  const Attention& op_;
  const Query* const queries_;
  const int count_;
  int first_;
  int scoring_[kSegmentBlocks];
  QueryTile tiles_[ceil_div(kJobQueries, kTileQueries)];
  KeySet chosen_[kJobQueries][kSegmentBlocks];
};

}  // namespace
}  // namespace truedraft
