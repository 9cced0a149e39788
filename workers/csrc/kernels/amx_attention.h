// Attention over one segment of a bf16 cache on AMX tiles, with queries and weights in bf16.
//
// A score is one chain over the head's elements, and an output element one chain over chunks of 32
// positions, in order. A key that a query does not see weighs zero, which changes no sum as long as
// its value is finite. So a job's queries share the chunks that are in place, and a row gathers its
// own where it has displaced ancestors, or where it would meet another row's NaN.
#pragma once

#include "kernels/amx_tiles.h"
#include "kernels/attention_segment.h"
#include "kernels/float_tile.h"

namespace truedraft {
namespace {

class TiledSegmentAttention : SegmentAttention<Reader<Format::bf16>> {
  using Elements = Reader<Format::bf16>;

  static constexpr int kChunkKeys = kBlockDepth;
  static constexpr int kSegmentChunks = kSegmentKeys / kChunkKeys;
  static constexpr int kStripElements = 2 * kTileColumns;

 public:
  static constexpr int kLargestHead = 256;

 private:
  struct Operands {
    Bf16Block queries[kLargestHead / kBlockDepth][kJobQueries];
    Bf16Block weights[kSegmentChunks][kJobQueries];
    // A word has an element of two neighbouring keys.
    uint32_t values[kLargestHead / kStripElements][kSegmentChunks][kChunkKeys / 2][kStripElements];
  };

 public:
  static constexpr int kScratchFloats =
      SegmentAttention::kScratchFloats + sizeof(Operands) / sizeof(float);

  // Only the model's shapes and formats decide, since the vector kernel has other bits.
  static bool suits(const Attention& op) {
    const int size = padded_head_dim(op.cache);
    return op.cache.format == Format::bf16 && !op.selection.indices && size % kBlockDepth == 0 &&
           size <= kLargestHead;
  }

  TiledSegmentAttention(const Attention& op, const HeadPages<Elements>& head, const Query* queries,
                        QueryRows vectors, float* scratch)
      : SegmentAttention(op, head, queries, vectors, scratch),
        count_(vectors.rows),
        groups_(ceil_div(count_, kSumsRows)),
        operands_(*reinterpret_cast<Operands*>(scratch + SegmentAttention::kScratchFloats)) {
    for (int q = 0; q < count_; ++q) {
      for (int i = 0; i < size_; i += kLanes)
        operands_.queries[i / kBlockDepth][q].set(i % kBlockDepth, load(vectors.at(q, i)));
    }
  }

  void attend(const SegmentPages<Elements>& segment, const SegmentPages<Elements>* next,
              const Partials& results) {
    move_to(segment, next);
    for (int key = 0; key < kSegmentKeys; key += kChunkKeys) {
      if (!plan_.scoring(key / kBlockSide)) continue;
      const std::byte* const* pages = pages_[key / kBlockSide] + key % kBlockSide / kPageTokens;
      for_groups([&](Span queries) {
        score(queries, pages[0], pages[1], ceil_div(kStepLines, groups_))
            .store(weights_.at(queries.begin, key), kBlockSide);
      });
    }
    for_rows([&](Span queries) { score_displaced(queries); });
    for (const QueryTile& tile : plan_) {
      for (int q = tile.first; q < tile.end(); ++q) cap_and_mask(q, tile);
      results.weigh(weights_, {tile.first, tile.end()}, tile.blocks, prefetcher_);
    }
    const bool shared = mix_shared(results.values);
    for_rows([&](Span queries) { mix_own(queries, shared, results.values); });
  }

 private:
  // The lines of each of the prefetcher's streams that make up two tiles.
  static constexpr int kStepLines = 2 * kTileHeight / KvPrefetcher::kStreams;
  static constexpr uint16_t kNoValue[kLargestHead] = {};

  static Span chunks_of(Span keys) {
    if (keys.begin >= keys.end) return {0, 0};
    return {keys.begin / kChunkKeys, ceil_div(keys.end, kChunkKeys)};
  }

  // The groups have one height, since a change of shape is slow, so the last two may overlap.
  template <class Visit>
  INLINED void for_groups(Visit visit) const {
    const int height = ceil_div(count_, groups_);
    for (int group = 0; group < groups_; ++group) {
      const int end = min((group + 1) * height, count_);
      visit(Span{end - height, end});
    }
  }

  // The queries of a row see the same keys.
  template <class Visit>
  INLINED void for_rows(Visit visit) const {
    for (int first = 0, end = 1; first < count_; first = end++) {
      while (end < min(count_, first + kSumsRows) && queries_[end].row == queries_[first].row)
        ++end;
      visit(Span{first, end});
    }
  }

  // A page's keys are laid out as tiles take them.
  INLINED TileSums score(Span queries, const std::byte* first, const std::byte* second, int lines) {
    constexpr int kStepBytes = kTileHeight * kTileBytes;
    const TileSums sums(queries.end - queries.begin);
    sums.clear();
    for (int step = 0; step < size_ / kBlockDepth; ++step) {
      prefetcher_.fetch_lines(lines);
      sums.add<TileType::bf16>(operands_.queries[step] + queries.begin, first + step * kStepBytes,
                               second + step * kStepBytes, kTileBytes);
    }
    return sums;
  }

  void score_displaced(Span queries) {
    alignas(kLineBytes) float scores[kSumsRows][2 * kPageTokens];
    const std::byte* scored = nullptr;
    for_displaced(queries_[queries.begin], [&](int key, int slot) {
      if (scored != head_.page(slot)) {
        scored = head_.page(slot);
        score(queries, scored, scored, 0).store(scores[0], 2 * kPageTokens);
      }
      for (int q = queries.begin; q < queries.end; ++q)
        *weights_.at(q, key) = scores[q - queries.begin][slot % kPageTokens];
    });
  }

  // The chunks that a query sees, before the first that has a displaced key.
  Span chunks_in_place(int q) const {
    const Span seen = chunks_of(plan_.seen_by(q));
    if (queries_[q].in_place == queries_[q].keys) return seen;
    const int displaced = plan_.within(queries_[q].in_place) / kChunkKeys;
    return {seen.begin, min(max(displaced, seen.begin), seen.end)};
  }

  // A NaN may be lost here, but it is in the query's total too.
  INLINED void round_weights(int q, int chunk) const {
    Shorts upper;
    UNROLLED for (int i = 0; i < 2 * kLanes; ++i) upper[i] = 2 * i + 1;
    const float* from = weights_.at(q, chunk * kChunkKeys);
    UNROLLED for (int i = 0; i < kChunkKeys; i += 2 * kLanes) {
      const Bits a = load<Bits>(from + i) + 0x8000u, b = load<Bits>(from + i + kLanes) + 0x8000u;
      store(operands_.weights[chunk][q].values + i, __builtin_shuffle((Shorts)a, (Shorts)b, upper));
    }
  }

  // Finds the values of the positions `in_place`, and gives zeros for the rest of the chunks.
  void find_values(Span chunks, Span in_place, const void** values) const {
    for (int key = chunks.begin * kChunkKeys; key < chunks.end * kChunkKeys; ++key) {
      values[key] = kNoValue;
      if (key >= in_place.begin && key < in_place.end)
        values[key] = head_.value(plan_.first() + key);
    }
  }

  void pair_values(Span chunks, const void* const* values, int lines) {
    const int strips = size_ / kStripElements;
    auto& paired = operands_.values;
    for (unsigned key = chunks.begin * kChunkKeys; int(key) < chunks.end * kChunkKeys; key += 2) {
      prefetcher_.fetch_lines(lines);
      const auto* even = static_cast<const Halves*>(values[key]);
      const auto* odd = static_cast<const Halves*>(values[key + 1]);
      for (int strip = 0; strip < strips; ++strip) {
        uint32_t* to = paired[strip][key / kChunkKeys][key % kChunkKeys / 2];
        UNROLLED for (int i = 0; i < kStripElements; i += kLanes)
            store(to + i, widen(load<Halves>(even++)) | widen(load<Halves>(odd++)) << 16);
      }
    }
  }

  bool is_finite(int chunk) const {
    Shorts peaks = {};
    for (int strip = 0; strip < size_ / kStripElements; ++strip) {
      for (const uint32_t* pairs : operands_.values[strip][chunk]) {
        UNROLLED for (int i = 0; i < kStripElements; i += kLanes) peaks =
            max(peaks, load<Shorts>(pairs + i) & 0x7FFF);
      }
    }
    return !across_lanes((Ints)(peaks >= 0x7F80), [](Ints a, Ints b) { return a | b; })[0];
  }

  INLINED void mix(Span queries, Span chunks, int strip, bool fresh, QueryRows out) const {
    float* to = out.at(queries.begin, strip * kStripElements);
    const TileSums sums(queries.end - queries.begin);
    fresh ? sums.clear() : sums.load(to, kBlockSide);
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      sums.add<TileType::bf16>(operands_.weights[chunk] + queries.begin,
                               operands_.values[strip][chunk]);
    }
    sums.store(to, kBlockSide);
  }

  // Takes every query through its chunks in place. It clears the sums instead, and returns false,
  // if a value that some query does not see is not finite.
  bool mix_shared(QueryRows out) {
    Span all{0, kSegmentKeys}, any{kSegmentKeys, 0};
    for (const QueryTile& tile : plan_) {
      all = {max(all.begin, tile.shared.begin), min(all.end, tile.shared.end)};
      any = {min(any.begin, plan_.within(tile.any.begin)),
             max(any.end, plan_.within(tile.any.end))};
    }
    Span chunks = chunks_of(any);
    const void* values[kSegmentKeys];
    find_values(chunks, any, values);
    pair_values(chunks, values, ceil_div(size_, 2 * kBlockDepth));
    bool finite = true;
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      if (chunk * kChunkKeys < all.begin || (chunk + 1) * kChunkKeys > all.end)
        finite &= is_finite(chunk);
    }
    if (!finite) chunks = {0, 0};
    for (int q = 0; q < count_; ++q) {
      const Span own = chunks_in_place(q);
      for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        if (chunk >= own.begin && chunk < own.end)
          round_weights(q, chunk);
        else
          operands_.weights[chunk][q] = {};
      }
    }
    for (int strip = 0; strip < size_ / kStripElements; ++strip)
      for_groups([&](Span queries) { mix(queries, chunks, strip, true, out); });
    return finite;
  }

  // Takes a row's queries through the chunks that remain.
  void mix_own(Span queries, bool after_shared, QueryRows out) {
    const Query& query = queries_[queries.begin];
    const Span seen = plan_.seen_by(queries.begin);
    Span chunks = chunks_of(seen);
    if (after_shared) chunks.begin = chunks_in_place(queries.begin).end;
    if (chunks.begin == chunks.end) return;
    const void* values[kSegmentKeys];
    find_values(chunks, {seen.begin, plan_.within(query.in_place)}, values);
    for_displaced(query, [&](int key, int slot) { values[key] = head_.value(slot); });
    pair_values(chunks, values, 0);
    for (int q = queries.begin; q < queries.end; ++q) {
      for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) round_weights(q, chunk);
    }
    for (int strip = 0; strip < size_ / kStripElements; ++strip)
      mix(queries, chunks, strip, false, out);
  }

  const int count_, groups_;
  Operands& operands_;
};

}  // namespace
}  // namespace truedraft
