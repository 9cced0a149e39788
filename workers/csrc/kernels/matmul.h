// The matrix product. Threads divide the panels; tiles divide the rows; nothing divides a chain.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

constexpr int panels_per_unit(const Matmul& op) { return op.epilogue == Epilogue::swiglu ? 2 : 1; }

// Out of line, since every product's epilogue would otherwise hold a copy.
__attribute__((noinline)) inline Vec other_glu(Glu glu, Vec gate, Vec up) {
  return glu == Glu::geglu ? gelu_tanh(gate) * up : gate * sigmoid(gate * 1.702f) * (up + 1.f);
}

// A `Product` stages a row's activations for a group of blocks, and multiplies a tile of rows by a
// piece of a panel. A piece is whole groups of blocks.
template <class Product>
class Multiplication {
 public:
  using Staged = typename Product::Staged;

  Multiplication(const Product& product, const Matmul& op, const Worker& worker)
      : product_(product),
        op_(op),
        worker_(worker),
        rows_(*op.x.count),
        blocks_(op.weight.blocks),
        tiles_(ceil_div(rows_, kTileRows)),
        groups_(ceil_div(blocks_, product.group_blocks())),
        pieces_(ceil_div(blocks_, product.piece_blocks())),
        panel_bytes_(product.bytes_of(blocks_)),
        staged_bytes_(int64_t{rows_} * blocks_ * sizeof(Staged)),
        sums_(reinterpret_cast<float*>(worker.scratch)),
        staged_(reinterpret_cast<Staged*>(op.staging)) {}

  void run() {
    // A few rows are cheaper for each thread to stage for itself than to share.
    const bool shared = staged_bytes_ > kPrivateStagingBytes;
    if (!shared) staged_ = reinterpret_cast<Staged*>(worker_.scratch + kSumsBytes);
    stage(shared, nullptr);
    if (shared) worker_.sync();
    produce(worker_.share(op_.weight.panels / panels_per_unit(op_)));
  }

  // Rounds the activations, or the rows of them that `picks` names, and lays them out as
  // [tile][block][row]. If they are `shared`, this thread does its share.
  void stage(bool shared, const int32_t* picks) const {
    const Span groups = shared ? worker_.share(groups_) : Span{0, groups_};
    for (int tile = 0; tile < tiles_; ++tile) {
      const int first = first_row(tile), rows = first_row(tile + 1) - first;
      for (int group = groups.begin; group < groups.end; ++group) {
        const int block = group * product_.group_blocks(), k = block * kBlockDepth;
        const int blocks = min(product_.group_blocks(), blocks_ - block);
        const int count = min(op_.x.columns - k, blocks * kBlockDepth);
        Staged* to = staged_at(tile, block);
        for (int row = first; row < first + rows; ++row) {
          const float* from = row_of(op_.x, picks ? picks[row] : row);
          float gathered[kGroupBlocks * kBlockDepth];
          if (const int32_t* inputs = op_.weight.inputs) {
            for (int i = 0; i < count; ++i) gathered[i] = from[inputs[k + i]];
          }
          from = op_.weight.inputs ? gathered : from + k;
          product_.stage(to++, rows, from, count, blocks, op_.round_to_bf16);
        }
      }
    }
  }

  // A unit is the panels that give 32 columns of the output.
  void produce(Span units) const {
    const int unit = panels_per_unit(op_), end = units.end * unit;
    for (int tile = 0; tile < tiles_; tile += kBandTiles) {
      const Span band{tile, min(tile + kBandTiles, tiles_)};
      for (int panel = units.begin * unit; panel < end; panel += kGroupPanels) {
        const Span group{panel, min(panel + kGroupPanels, end)};
        multiply(band, group);
        finish(band, group, unit);
      }
    }
  }

 private:
  static constexpr int kTileRows = Product::kTileRows;

  // A band of tiles times a group of panels has its sums in the thread's scratch at once.
  static constexpr int kBandRows = 240;
  static constexpr int kBandTiles = kBandRows / kTileRows;
  static constexpr int kGroupPanels = 8;
  static constexpr int kSumsBytes = kGroupPanels * kBandRows * kPanelColumns * sizeof(float);
  static constexpr int kPrivateStagingBytes = 64 << 10;
  static constexpr int kCachedStagingBytes = 256 << 10;
  static_assert(kSumsBytes + kPrivateStagingBytes <= kScratchBytes);

  int first_row(int tile) const { return tile * rows_ / tiles_; }
  int first_block(int piece) const {
    return min(piece * groups_ / pieces_ * product_.group_blocks(), blocks_);
  }

  Staged* staged_at(int tile, int block) const {
    const int rows = first_row(tile + 1) - first_row(tile);
    return staged_ + int64_t{first_row(tile)} * blocks_ + block * rows;
  }

  const std::byte* weights_at(int panel, int block) const {
    return op_.weight.data + panel * panel_bytes_ + product_.bytes_of(block);
  }

  float* sums_at(Span band, int panel_in_group, int row) const {
    const int rows = first_row(band.end) - first_row(band.begin);
    return sums_ + (panel_in_group * rows + row - first_row(band.begin)) * kPanelColumns;
  }

  // Reads the weights in memory order while the activations fit in the cache. Otherwise it takes
  // one piece of the depth through all panels, to use those activations before they leave it.
  void multiply(Span band, Span group) const {
    const int panels = group.end - group.begin;
    const bool in_memory_order = staged_bytes_ <= kCachedStagingBytes;
    int panel = 0, piece = 0;
    while (panel < panels) {
      int next_panel = panel, next_piece = piece;
      if (in_memory_order) {
        if (++next_piece == pieces_) next_piece = 0, ++next_panel;
      } else if (++next_panel == panels) {
        if (++next_piece == pieces_)
          next_piece = 0;
        else
          next_panel = 0;
      }
      multiply_piece(band, panel, weights_at(group.begin + panel, first_block(piece)), piece,
                     lookahead(band, piece, group.begin + next_panel, next_piece));
      panel = next_panel, piece = next_piece;
    }
  }

  Lookahead lookahead(Span band, int piece, int next_panel, int next_piece) const {
    const int next_blocks = first_block(next_piece + 1) - first_block(next_piece);
    const int64_t run_bytes = product_.bytes_of(next_blocks) / Lookahead::kRuns;
    const int sweeps = (band.end - band.begin) * product_.sweeps(rows_ / tiles_);
    const int steps = sweeps * (first_block(piece + 1) - first_block(piece));
    return {weights_at(next_panel, first_block(next_piece)), run_bytes, 0,
            (run_bytes << Lookahead::kFractionBits) / steps};
  }

  void multiply_piece(Span band, int panel_in_group, const std::byte* weights, int piece,
                      Lookahead ahead) const {
    const int block = first_block(piece), blocks = first_block(piece + 1) - block;
    for (int tile = band.begin; tile < band.end; ++tile) {
      const int row = first_row(tile), rows = first_row(tile + 1) - row;
      product_.multiply(staged_at(tile, block), rows, weights, blocks, piece == 0,
                        sums_at(band, panel_in_group, row), ahead);
    }
  }

  void finish(Span band, Span group, int unit) const {
    const Span rows{first_row(band.begin), first_row(band.end)};
    for (int panel = group.begin; panel < group.end; panel += unit) {
      const float* sums = sums_at(band, panel - group.begin, rows.begin);
      const int panel_floats = (rows.end - rows.begin) * kPanelColumns;
      for (int row = rows.begin; row < rows.end; ++row, sums += kPanelColumns) {
        for (int i = 0; i < kPanelColumns; i += kLanes) {
          auto product = [&](int offset) {
            const Vec sum = load(sums + offset * panel_floats + i);
            return op_.bias ? sum + load(op_.bias + (panel + offset) * kPanelColumns + i) : sum;
          };
          const int column = panel / unit * kPanelColumns + i, left = op_.out.columns - column;
          float* out = row_of(op_.out, row) + column;
          Vec value = product(0);
          if (op_.epilogue == Epilogue::add) value += load_up_to(out, left);
          if (op_.epilogue == Epilogue::swiglu) value = glu(value, product(1));
          if (op_.epilogue == Epilogue::up) value = glu(load_up_to(out, left), value);
          store_up_to(out, value, left);
        }
      }
    }
  }

  INLINED Vec glu(Vec gate, Vec up) const {
    const Vec limit = splat(op_.limit);
    gate = min(gate, limit), up = max(min(up, limit), -limit);
    return __builtin_expect(op_.glu == Glu::swiglu, 1) ? silu(gate) * up
                                                       : other_glu(op_.glu, gate, up);
  }

  const Product& product_;
  const Matmul& op_;
  const Worker& worker_;
  const int rows_, blocks_, tiles_, groups_, pieces_;
  const int64_t panel_bytes_, staged_bytes_;
  float* const sums_;
  Staged* staged_;
};

}  // namespace
}  // namespace truedraft
