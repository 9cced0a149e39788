// Attention of a job's queries over one segment of positions: all scores, then the softmaxes, then
// the values. Each block of the cache is read once, and serves every tile of queries in turn.
#pragma once

#include "kernels/attention_partials.h"
#include "kernels/attention_plan.h"

namespace truedraft {
namespace {

// A segment of one KV head, of which no query sees anything outside the positions `keys`.
template <class Elements>
struct SegmentPages {
  HeadPages<Elements> head;
  int index;
  Span keys;

  bool has(int block) const { return set_of(keys, index * kSegmentBlocks + block); }

  // In place of a page outside `keys`, which may not exist, it gives the nearest inside.
  void locate(int block, const std::byte** pages) const {
    const int first = index * kSegmentKeys + block * kBlockSide;
    for (int i = 0; i < kBlockPages; ++i)
      pages[i] = head.page(min(max(first + i * kPageTokens, keys.begin), keys.end - 1));
  }
};

template <class Elements>
class SegmentAttention {
 public:
  static constexpr int kLargestHead = kMaxHeadDim;
  static constexpr int kScratchFloats = kBlockSide * kBlockSide + kJobQueries * kSegmentKeys;

  // `vectors` are scaled, so that a product with a key is a score in base 2.
  SegmentAttention(const Attention& op, const HeadPages<Elements>& head, const Query* queries,
                   QueryRows vectors, float* scratch)
      : op_(op),
        head_(head),
        size_(padded_head_dim(op.cache)),
        queries_(queries),
        vectors_(vectors),
        wide_{scratch},
        weights_{scratch + kBlockSide * kBlockSide, vectors.rows},
        plan_(op, queries, vectors.rows) {}

  // A query that sees no key here gets a result of no weight. `next` is the segment that this
  // thread takes afterwards, if any.
  void attend(const SegmentPages<Elements>& segment, const SegmentPages<Elements>* next,
              const Partials& results) {
    move_to(segment, next);
    for (int block = 0; block < kSegmentBlocks; ++block) {
      if (plan_.scoring(block)) score(block);
    }
    for (const QueryTile& tile : plan_) {
      if (kScaled || op_.cap != 0 || !tile.uniform) finish_scores(tile);
      results.weigh(weights_, {tile.first, tile.end()}, tile.blocks, prefetcher_);
      if constexpr (kScaled) scale_for_values(tile);
      if (!tile.uniform) start_values(tile, results.values);
    }
    for (int block = 0; block < kSegmentBlocks; ++block) {
      if (plan_.scoring(block)) mix(block, results.values);
    }
    for (const QueryTile& tile : plan_) {
      for (int q = tile.first; !tile.uniform && q < tile.end(); ++q)
        mix_own(q, {tile.shared.end, kSegmentKeys}, results.values);
    }
  }

 protected:
  static constexpr bool kScaled = HeadPages<Elements>::kScaled;
  // How many blocks the prefetcher is ahead. A head's pages often lie a large power of two apart,
  // and then share a few sets of the L2 cache, which would not hold many more.
  static constexpr int kBlocksAhead = 2;
  static_assert(KvPrefetcher::kStreams == kBlockPages);

  INLINED void move_to(const SegmentPages<Elements>& segment, const SegmentPages<Elements>* next) {
    plan_.move_to(segment.index);
    for (int block = 0; block < kSegmentBlocks; ++block) segment.locate(block, pages_[block]);
    plan_reads(next);
  }

  // Lists the blocks of keys and of values in the order of their use, on into the next segment.
  void plan_reads(const SegmentPages<Elements>* next) {
    int count = 0, scoring = 0;
    auto add = [&](const std::byte* const* pages, bool values) {
      for (int i = 0; i < kBlockPages; ++i)
        reads_[count * kBlockPages + i] = pages[i] + values * head_.values_offset();
      ++count;
    };
    for (int values = 0; values < 2; ++values) {
      for (int block = 0; block < kSegmentBlocks; ++block) {
        if (plan_.scoring(block)) add(pages_[block], values);
        scoring += values * plan_.scoring(block);
      }
    }
    const int own = count;
    for (int i = 0; next && i < 2 * kSegmentBlocks && count < own + kBlocksAhead; ++i) {
      if (!next->has(i % kSegmentBlocks)) continue;
      const std::byte* pages[kBlockPages];
      next->locate(i % kSegmentBlocks, pages);
      add(pages, i >= kSegmentBlocks);
    }
    const int ahead = count - kBlocksAhead;
    const int work = scoring * kSideVectors * (2 * size_ + kSoftmaxWork);
    if (ahead <= 0) {
      prefetcher_ = {pages_[0], kBlockPages, 0, work};
    } else {
      prefetcher_ = {reads_ + kBlocksAhead * kBlockPages, ahead * kBlockPages,
                     head_.values_offset(), work / own * ahead};
    }
  }

  // Takes `keys` from the block's copy if they are among those `widened` so far.
  template <class Block>
  INLINED void multiply(const QueryTile& tile, const BlockProduct& product, Block block,
                        int columns, KeySet keys, KeySet& widened) {
    with_constant<kTileQueries>(tile.count, [&](auto count) __attribute__((always_inline)) {
      constexpr int Q = count.value;
      if constexpr (widens(Q + 1)) {
        if ((keys & ~widened) == 0) return multiply_block<Q>(product, wide_, columns);
      }
      multiply_block<Q>(product, block, columns);
      if (widens(Q)) widened |= keys;
    });
  }

  // The last tile goes first, since it sees the most keys and so widens them for the others.
  // Scores outside a query's keys are garbage, until `finish_scores`.
  __attribute__((noinline)) void score(int block) {
    const int depth = ceil_div(op_.cache.head_dim, 2) * 2;
    for (int part = 0; part * kBlockSide < depth; ++part) {
      const KeyBlock<Elements> keys{pages_[block], part * kBlockSide};
      const Span depths{0, min(depth - part * kBlockSide, kBlockSide)};
      KeySet widened = 0;
      for (const QueryTile* tile = plan_.end(); tile-- != plan_.begin();) {
        const int columns = tile->scored[block];
        if (columns == 0) continue;
        const BlockProduct product{vectors_.block(tile->first, part),
                                   weights_.block(tile->first, block),
                                   depths,
                                   part == 0,
                                   wide_,
                                   prefetcher_};
        multiply(*tile, product, keys, columns, set_of({0, columns}, 0), widened);
      }
    }
  }

  __attribute__((noinline)) void mix(int block, QueryRows out) {
    const std::byte* rows[kBlockSide];
    const int64_t row_bytes = size_ * Elements::kElementBytes;
    for (int page = 0; page < kBlockPages; ++page) {
      const std::byte* first = pages_[block][page] + head_.values_offset();
      UNROLLED for (int i = 0; i < kPageTokens; ++i) rows[page * kPageTokens + i] =
          first + i * row_bytes;
    }
    for (int part = 0; part * kBlockSide < size_; ++part) {
      const ValueBlock<Elements> values{rows, part * kBlockSide};
      const int columns = min(size_ - part * kBlockSide, kBlockSide);
      KeySet widened = 0;
      for (const QueryTile* tile = plan_.end(); tile-- != plan_.begin();) {
        for_runs(tile->mixed[block], [&](Span keys) __attribute__((always_inline)) {
          const BlockProduct product{weights_.block(tile->first, block),
                                     out.block(tile->first, part),
                                     keys,
                                     tile->uniform && block == 0,
                                     wide_,
                                     prefetcher_};
          multiply(*tile, product, values, columns, set_of(keys, 0), widened);
        });
      }
    }
  }

  // Calls `visit(key in segment, slot)` for the query's displaced ancestors and itself, last first.
  template <class Visit>
  void for_displaced(const Query& query, Visit visit) const {
    int row = query.row;
    const int lowest = max(max(query.hidden, query.in_place), plan_.first());
    for (int position = query.keys - 1; position >= lowest; --position) {
      if (position < plan_.first() + kSegmentKeys)
        visit(position - plan_.first(), op_.layout.slot[row]);
      row = op_.layout.parent[row];
    }
  }

  // Ancestors are often neighbours in the cache, and then one vector has all their scores.
  void score_displaced(int q) const {
    int scored = -1;
    Vec scores = {};
    for_displaced(queries_[q], [&](int key, int slot) {
      if (scored != slot - slot % kLanes) {
        scored = slot - slot % kLanes;
        const std::byte* neighbours = head_.key(scored);
        const auto keys = KeyBlock<Elements>{&neighbours, 0}.template strip<1>(0);
        scores = Vec{};
        for (int i = 0; i < op_.cache.head_dim; i += 2) {
          const float* x = vectors_.at(q, i);
          scores = fma(splat(x[1]), keys(i, 1, 0), fma(splat(x[0]), keys(i, 0, 0), scores));
        }
        if constexpr (kScaled) scores *= load(head_.key_scale(scored));
      }
      *weights_.at(q, key) = scores[slot % kLanes];
    });
  }

  // Calls `change(vector, its first key)` on the given blocks of a query's scores or weights.
  template <class Change>
  INLINED void change_blocks(int q, Span blocks, Change change) const {
    for (int block = blocks.begin; block < blocks.end; ++block) {
      float* row = weights_.block(q, block);
      UNROLLED for (int i = 0; i < kBlockSide; i += kLanes)
          store(row + i, change(load(row + i), block * kBlockSide + i));
    }
  }

  Vec scales_at(unsigned key, int offset) const {
    const std::byte* scales =
        pages_[key / kBlockSide][key % kBlockSide / kPageTokens] + offset + head_.scales_offset();
    return load(scales + key % kPageTokens * sizeof(float));
  }

  // Sets the scores of the keys that the query does not see or choose to -infinity.
  void mask_scores(int q, Span blocks) const {
    const Span seen = plan_.seen_by(q);
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const KeySet kept = set_of(seen, block) & plan_.chosen_by(q, block);
      if (kept == kAllKeys) continue;
      change_blocks(q, {block, block + 1}, [&](Vec scores, int key) {
        return lanes_in(kept, key - block * kBlockSide) ? scores : splat(-kInfinity);
      });
    }
  }

  INLINED void cap_and_mask(int q, const QueryTile& tile) const {
    if (op_.cap != 0) {
      const float cap = op_.cap * kLog2E, inverse = 1 / cap;
      change_blocks(q, tile.blocks, [&](Vec x, int) { return tanh(x * inverse) * cap; });
    }
    if (!tile.uniform) mask_scores(q, tile.blocks);
  }

  __attribute__((noinline)) void finish_scores(const QueryTile& tile) const {
    for (int q = tile.first; q < tile.end(); ++q) {
      if constexpr (kScaled)
        change_blocks(q, tile.blocks, [&](Vec x, int key) { return x * scales_at(key, 0); });
      if (queries_[q].in_place < queries_[q].keys) score_displaced(q);
      cap_and_mask(q, tile);
    }
  }

  // A value's scale goes into its weight, so that its codes can be mixed as they are.
  void scale_for_values(const QueryTile& tile) const {
    for (int q = tile.first; q < tile.end(); ++q) {
      const int in_place = plan_.within(queries_[q].in_place);
      change_blocks(q, tile.blocks, [&](Vec weights, int key) {
        const Vec scales = scales_at(key, head_.values_offset());
        return lane_numbers() < in_place - key ? weights * scales : weights;
      });
      for_displaced(queries_[q],
                    [&](int key, int slot) { *weights_.at(q, key) *= *head_.value_scale(slot); });
    }
  }

  // Takes each query's chains up to the keys that its tile shares.
  __attribute__((noinline)) void start_values(const QueryTile& tile, QueryRows out) const {
    for (int part = 0; part * kBlockSide < size_; ++part)
      __builtin_memset(out.block(tile.first, part), 0, tile.count * kBlockSide * sizeof(float));
    for (int q = tile.first; tile.shared.begin > 0 && q < tile.end(); ++q)
      mix_own(q, {0, tile.shared.begin}, out);
  }

  // The query's keys in a span that not every query of its tile sees. They are few.
  __attribute__((noinline)) void mix_own(int q, Span span, QueryRows out) const {
    const Span seen = plan_.seen_by(q);
    const int begin = max(span.begin, seen.begin), end = min(span.end, seen.end);
    if (begin >= end) return;
    const std::byte* values[kSegmentKeys];
    for (int key = begin; key < min(end, plan_.within(queries_[q].in_place)); ++key)
      values[key] = head_.value(plan_.first() + key);
    for_displaced(queries_[q], [&](int key, int slot) { values[key] = head_.value(slot); });
    int i = 0;
    for (; i + 4 * kLanes <= size_; i += 4 * kLanes)
      mix_elements<4>(q, values, {begin, end}, i, out);
    for (; i < size_; i += kLanes) mix_elements<1>(q, values, {begin, end}, i, out);
  }

  template <int V>
  INLINED void mix_elements(int q, const std::byte* const* values, Span keys, int first,
                            QueryRows out) const {
    float* to = out.at(q, first);
    Vec sums[V];
    UNROLLED for (int v = 0; v < V; ++v) sums[v] = load(to + v * kLanes);
    for (int key = keys.begin; key < keys.end; ++key) {
      const Vec weight = splat(*weights_.at(q, key));
      const std::byte* from = values[key] + first * Elements::kElementBytes;
      UNROLLED for (int v = 0; v < V; ++v) sums[v] =
          fma(weight, Elements::in_order(from + v * kLanes * Elements::kElementBytes), sums[v]);
    }
    UNROLLED for (int v = 0; v < V; ++v) store(to + v * kLanes, sums[v]);
  }

  const Attention& op_;
  const HeadPages<Elements> head_;
  const int size_;
  const Query* const queries_;
  const QueryRows vectors_;
  const WideBlock wide_;
  const QueryRows weights_;
  TilePlan plan_;
  KvPrefetcher prefetcher_;
  const std::byte* pages_[kSegmentBlocks][kBlockPages];
  const std::byte* reads_[(2 * kSegmentBlocks + kBlocksAhead) * kBlockPages];
};

}  // namespace
}  // namespace truedraft
