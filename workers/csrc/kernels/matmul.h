// The matrix product. Threads divide rows and panels; tiles divide rows; nothing divides a chain.
//
// A `Product` stages a row's activations for a group of blocks, and multiplies a band's tiles by a
// piece of a panel. A piece is whole groups of blocks.
#pragma once

#include "kernels/bands.h"
#include "kernels/lookahead.h"
#include "kernels/math.h"

namespace truedraft {
namespace {

#define EACH_SUM UNROLLED for (int v = 0; v < V; ++v) UNROLLED for (int r = 0; r < R; ++r)

// A band's activations for one piece of the depth, as [tile][block][row].
template <class Staged>
struct Tiles {
  Staged* start;
  int rows;
  int count;
  int blocks;

  // Calls `visit(the tile's activations, its first row, its height)`. Heights differ by at most 1.
  template <class Visit>
  INLINED void each(Visit visit) const {
    const int least = rows / count, taller = rows % count;
    for (int tile = 0, row = 0; tile < count; ++tile) {
      const int height = least + (tile < taller);
      visit(start + row * blocks, row, height);
      row += height;
    }
  }
};

// One piece of each of the panels that are multiplied together. Few rows use only the first.
struct Strip {
  const std::byte* pieces[kStripPanels];
  float* sums;  // [row][kStripColumns]
  bool fresh;   // The sums start from zero.
};

// A task's sums are [strip][row][kStripColumns].
INLINED float* sums_of(float* sums, int rows, unsigned panel) {
  return sums + panel / kStripPanels * rows * kStripColumns + panel % kStripPanels * kPanelColumns;
}

INLINED void clear_sums(float* sums, int rows, int panels) {
  for (int row = 0; row < rows; ++row, sums += kStripColumns) {
    for (int column = 0; column < panels * kPanelColumns; column += kLanes)
      store(sums + column, Vec{});
  }
}

// The panels that give 32 columns of the output.
constexpr int panels_per_output(const Matmul& op) {
  return op.epilogue == Epilogue::swiglu ? 2 : 1;
}

// Out of line, since every product's epilogue would otherwise hold a copy.
__attribute__((noinline)) inline Vec other_glu(Glu glu, Vec gate, Vec up) {
  return glu == Glu::geglu ? gelu_tanh(gate) * up : gate * sigmoid(gate * 1.702f) * (up + 1.f);
}

INLINED Vec glu(const Matmul& op, Vec gate, Vec up) {
  const Vec limit = splat(op.limit);
  gate = min(gate, limit), up = max(min(up, limit), -limit);
  return __builtin_expect(op.glu == Glu::swiglu, 1) ? silu(gate) * up : other_glu(op.glu, gate, up);
}

constexpr int output_columns(const Matmul& op) {
  return op.starts ? op.out.columns : op.out.columns / op.groups;
}

INLINED float* outputs_of(const Matmul& op, const Band& band) {
  return row_of(op.out, band.first_row) + (op.starts ? 0 : band.group * output_columns(op));
}

// Takes a task's sums through the epilogue.
template <Epilogue E>
void write_outputs(const Matmul& recorded, const PanelTask& task, float* sums) {
  constexpr int kUnit = E == Epilogue::swiglu ? 2 : 1;
  const Matmul op = recorded;
  const int rows = task.band.rows, panels = task.panels.end - task.panels.begin;
  const int first_column = task.panels.begin / kUnit * kPanelColumns;
  const int columns = output_columns(op) - first_column;
  const int first_panel = task.band.group * (op.weight.panels / op.groups) + task.panels.begin;
  const float* bias = op.bias ? op.bias + first_panel * kPanelColumns : nullptr;
  float* out = outputs_of(op, task.band) + first_column;
  for (int row = 0; row < rows; ++row, sums += kStripColumns, out += op.out.stride) {
    for (int panel = 0, column = 0; panel < panels; panel += kUnit) {
      UNROLLED for (int i = 0; i < kPanelColumns; i += kLanes, column += kLanes) {
        auto product = [&](int offset) {
          const Vec sum = load(sums_of(sums, rows, panel + offset) + i);
          return bias ? sum + load(bias + (panel + offset) * kPanelColumns + i) : sum;
        };
        const int left = columns - column;
        Vec value = product(0);
        if constexpr (E == Epilogue::add) value += load_up_to(out + column, left);
        if constexpr (E == Epilogue::swiglu) value = glu(op, value, product(1));
        if constexpr (E == Epilogue::up) value = glu(op, load_up_to(out + column, left), value);
        store_up_to(out + column, value, left);
      }
    }
  }
}

// In the order of `Epilogue`.
constexpr decltype(&write_outputs<Epilogue::store>) kWriters[] = {
    write_outputs<Epilogue::store>, write_outputs<Epilogue::add>, write_outputs<Epilogue::swiglu>,
    write_outputs<Epilogue::up>};

template <class Product>
class Multiplication {
 public:
  using Staged = typename Product::Staged;

  Multiplication(const Product& product, const Matmul& op, const Worker& worker)
      : product_(product),
        op_(op),
        worker_(worker),
        blocks_(op.weight.blocks),
        panels_(op.weight.panels / op.groups),
        panel_bytes_(product.bytes_of(blocks_)),
        sums_(reinterpret_cast<float*>(worker.scratch)) {}

  void run() {
    // Strips halve the tasks, so with many threads the bands must be shorter.
    const int units = ceil_div(panels_, 2) * op_.groups;
    const int even_rows = min<int64_t>(int64_t{*op_.out.count} * units / worker_.count, kBandRows);
    const Bands bands(op_, max(even_rows, kLeastBandRows));
    int most_rows = 0;
    Band end = bands.first();
    for (; end.rows; end = bands.after(end)) most_rows = max(most_rows, end.rows);
    // A few rows are cheaper for each thread to stage for itself than to share.
    shared_ = staged_bytes(most_rows) > kPrivateStagingBytes;
    if (shared_) stage_share(bands, end.rows_before);
    const int unit = max(panels_per_output(op_), product_.in_strips(most_rows) ? kStripPanels : 1);
    TaskQueue queue(bands, end, panels_, unit, panel_bytes_, worker_);
    int64_t staged = -1;
    for (PanelTask task = queue.next(); task.exists();) {
      if (!shared_ && staged != task.band.rows_before) {
        staged = task.band.rows_before;
        stage(task.band, {0, task.band.rows * depth_steps()});
      }
      const PanelTask next = multiply(task, queue);
      kWriters[int(op_.epilogue)](op_, task, sums_);
      task = next;
    }
  }

 private:
  static constexpr int kSumsBytes = kTaskPanels * kBandRows * kPanelColumns * sizeof(float);
  static constexpr int kLeastBandRows = 12;
  static constexpr int kStepBytes = 80 << 10;
  static constexpr int kPrivateStagingBytes = 64 << 10;
  static constexpr int kCachedStagingBytes = kLanes == 16 ? 512 << 10 : 256 << 10;
  static_assert(kSumsBytes + kPrivateStagingBytes <= kScratchBytes);

  // How a band's work is cut into steps, each a piece of the depth of some panels. While its
  // activations fit in the cache, the weights are read in memory order, in long pieces. Otherwise a
  // short piece goes through all of a task's panels, to use those activations before they leave it.
  struct Pieces {
    bool in_memory_order;
    bool in_strips;  // A step's panels are multiplied together, and not in turn.
    int panels;
    int blocks;
    int count;
  };

  int64_t staged_bytes(int rows) const { return int64_t{rows} * blocks_ * sizeof(Staged); }
  int depth_steps() const { return ceil_div(blocks_, kGroupBlocks); }

  Pieces long_pieces() const {
    const int group = product_.group_blocks(), even = ceil_div(blocks_, product_.piece_blocks());
    const int blocks = ceil_div(blocks_, even * group) * group;
    int panels = 1;
    while (even == 1 && panels < kTaskPanels && 2 * panels * panel_bytes_ <= kStepBytes)
      panels *= 2;
    return {true, false, panels, blocks, ceil_div(blocks_, blocks)};
  }

  Pieces pieces_of(const Band& band) const {
    const bool in_strips = product_.in_strips(band.rows);
    if (staged_bytes(band.rows) > kCachedStagingBytes) {
      constexpr int kBlocks = Product::kCachedBlocks;
      return {false, in_strips, in_strips ? kStripPanels : 1, kBlocks, ceil_div(blocks_, kBlocks)};
    }
    return {true, in_strips, in_strips ? kStripPanels : long_.panels, long_.blocks, long_.count};
  }

  // A band is staged as [piece][tile][block][row].
  Tiles<Staged> tiles_of(const Band& band, const Pieces& pieces, int piece) const {
    Staged* start = shared_ ? reinterpret_cast<Staged*>(op_.staging) + band.rows_before * blocks_
                            : reinterpret_cast<Staged*>(worker_.scratch + kSumsBytes);
    const int block = piece * pieces.blocks;
    return {start + block * band.rows, band.rows, product_.tiles_for(band.rows),
            min(pieces.blocks, blocks_ - block)};
  }

  const std::byte* weights_at(const Band& band, int panel, int block) const {
    return op_.weight.data + (band.group * panels_ + panel) * panel_bytes_ +
           product_.bytes_of(block);
  }

  // Where the weights of the step from this panel on are.
  void locate(const PanelTask& task, const Pieces& pieces, int panel, int piece,
              Upcoming& found) const {
    const int block = piece * pieces.blocks, panels = min(pieces.panels, task.panels.end - panel);
    const int64_t bytes = product_.bytes_of(min(pieces.blocks, blocks_ - block));
    const std::byte* start = weights_at(task.band, panel, block);
    found.weights[0] = {start, pieces.in_strips ? bytes : panels * bytes};
    for (int i = 1; i < kStripPanels; ++i) {
      found.weights[i] = {start + i * panel_bytes_, pieces.in_strips && i < panels ? bytes : 0};
    }
  }

  // Where this thread will start in the next product, which keeps the bus busy between the two.
  void locate_following(Upcoming& found) const {
    const Stretch& all = op_.following;
    const int64_t begin = all.bytes * worker_.index / worker_.count / kLineBytes * kLineBytes;
    for (Stretch& weights : found.weights) weights.bytes = 0;
    if (all.bytes)
      found.weights[0] = {all.start + begin, min<int64_t>(all.bytes / worker_.count, kStepBytes)};
  }

  void stage_share(const Bands& bands, int64_t rows) const {
    const int64_t total = rows * depth_steps();
    for (Band band = bands.first(); band.rows; band = bands.after(band)) {
      auto edge = [&](int thread) -> int {
        const int64_t at = total * thread / worker_.count - band.rows_before * depth_steps();
        return min<int64_t>(max<int64_t>(at, 0), band.rows * depth_steps());
      };
      stage(band, {edge(worker_.index), edge(worker_.index + 1)});
    }
    worker_.sync();
  }

  // Rounds some of a band's activations. `share` counts along its rows, in steps of `kGroupBlocks`.
  void stage(const Band& band, Span share) const {
    if (share.begin == share.end) return;
    const int columns = op_.starts ? op_.x.columns : op_.x.columns / op_.groups;
    const int32_t* inputs = op_.weight.inputs ? op_.weight.inputs + band.group * columns : nullptr;
    auto inputs_at = [&](int place) {
      return row_of(op_.x, op_.picks ? op_.picks[place] : place) +
             (op_.starts ? 0 : band.group * columns);
    };
    const Pieces pieces = pieces_of(band);
    const Tiles<Staged> all = tiles_of(band, pieces, 0);
    const int steps = depth_steps();
    all.each([&](Staged*, int first_row, int height) {
      for (int row = first_row; row < first_row + height; ++row) {
        const int begin = max(share.begin - row * steps, 0) * kGroupBlocks;
        const int end = min(min(share.end - row * steps, steps) * kGroupBlocks, blocks_);
        if (begin >= end) continue;
        const int place = band.first_row + row;
        const float *x = inputs_at(place), *later = inputs_at(place + (row + 1 < band.rows));
        for (int block = begin, piece = begin - begin % pieces.blocks; block < end;) {
          if (block == piece + pieces.blocks) piece = block;
          const int depth = min(pieces.blocks, blocks_ - piece), k = block * kBlockDepth;
          const int blocks = min(kGroupBlocks, min(end, piece + depth) - block);
          const int count = min(columns - k, blocks * kBlockDepth);
          float gathered[kGroupBlocks * kBlockDepth];
          const bool in_place = !inputs && count == blocks * kBlockDepth;
          for (int i = 0; !in_place && i < blocks * kBlockDepth; ++i) {
            gathered[i] = i < count ? x[inputs ? inputs[k + i] : k + i] : 0;
          }
          Staged* tile = all.start + piece * band.rows + first_row * depth;
          Staged* to = tile + (block - piece) * height + row - first_row;
          for (int i = 0; shared_ && i < blocks; ++i) {
            const auto* in_next_tile = reinterpret_cast<std::byte*>(to + (depth + i) * height);
            for (size_t at = 0; at < sizeof(Staged); at += kLineBytes) prefetch(in_next_tile + at);
          }
          for (int i = 0; shared_ && i < count; i += kLineBytes / sizeof(float)) {
            prefetch(reinterpret_cast<const std::byte*>(later + k + i));
          }
          product_.stage(to, height, in_place ? x + k : gathered, blocks, op_.round_to_bf16);
          block += blocks;
        }
      }
    });
  }

  // Returns the next task, which it claims as late as it can and still prefetch it.
  PanelTask multiply(const PanelTask& task, TaskQueue& queue) const {
    const Band& band = task.band;
    const Pieces pieces = pieces_of(band);
    const int across = ceil_div(task.panels.end - task.panels.begin, pieces.panels);
    const int steps = across * pieces.count,
              claim_at = steps - (pieces.in_memory_order ? 1 : across);
    auto panel_at = [&](int index) { return task.panels.begin + index * pieces.panels; };
    PanelTask next = {};
    for (int step = 0, index = 0, piece = 0; step < steps; ++step) {
      if (step == claim_at) next = queue.next();
      const int own_panel = panel_at(index), own_piece = piece;
      Upcoming upcoming{};
      upcoming.weights[0].start = op_.weight.data;
      if (pieces.in_memory_order) {
        if (++piece == pieces.count) piece = 0, ++index;
      } else {
        if (piece + 1 < pieces.count) {
          upcoming.activations = part_of(tiles_of(band, pieces, piece + 1), index, across);
        } else if (next.exists() && !pieces_of(next.band).in_memory_order) {
          upcoming.activations = part_of(tiles_of(next.band, pieces, 0), index, across);
        }
        if (++index == across) index = 0, ++piece;
      }
      if (step + 1 < steps) {
        locate(task, pieces, panel_at(index), piece, upcoming);
      } else if (next.exists()) {
        locate(next, pieces_of(next.band), next.panels.begin, 0, upcoming);
      } else {
        locate_following(upcoming);
      }
      take_step(task, pieces, own_panel, own_piece, upcoming);
    }
    return next;
  }

  void take_step(const PanelTask& task, const Pieces& pieces, int panel, int piece,
                 Upcoming& upcoming) const {
    const Band& band = task.band;
    const Tiles<Staged> x = tiles_of(band, pieces, piece);
    const int panels = min(pieces.panels, task.panels.end - panel);
    if (pieces.in_strips && piece + 1 == pieces.count) {
      const int columns = kPanelColumns / panels_per_output(op_);
      const float* start = outputs_of(op_, band) + panel * columns;
      upcoming.outputs = {reinterpret_cast<const std::byte*>(start),
                          panels * columns * int{sizeof(float)}};
      upcoming.output_stride = op_.out.stride * sizeof(float);
    }
    upcoming.parts = pieces.in_strips ? 1 : panels;
    for (upcoming.part = 0; upcoming.part < upcoming.parts; ++upcoming.part, ++panel) {
      Strip strip{{}, sums_of(sums_, band.rows, panel - task.panels.begin), piece == 0};
      // A strip that lacks a panel has its first again, whose sums are not used.
      for (int i = 0; i < kStripPanels; ++i) {
        strip.pieces[i] = weights_at(band, panel + (i < panels ? i : 0), piece * pieces.blocks);
      }
      product_.multiply({x.start, x.rows, x.count, x.blocks}, strip, upcoming);
    }
  }

  static Stretch part_of(const Tiles<Staged>& x, int part, int parts) {
    const int bytes = x.rows * x.blocks * int{sizeof(Staged)} / parts;
    return {reinterpret_cast<const std::byte*>(x.start) + part * bytes, bytes};
  }

  const Product& product_;
  const Matmul& op_;
  const Worker& worker_;
  const int blocks_, panels_;
  const int64_t panel_bytes_;
  const Pieces long_ = long_pieces();
  float* const sums_;
  bool shared_ = false;
};

template <class Product>
void multiply(const Product& product, const Matmul& op, const Worker& worker) {
  if (op.weight.panels) Multiplication<Product>(product, op, worker).run();
}

}  // namespace
}  // namespace truedraft
