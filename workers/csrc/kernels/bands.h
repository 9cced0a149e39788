// Dividing a matrix product among threads. A plain product is a grouped one with one group.
//
// A band is some rows that multiply the same matrix, and a task is a band times a few panels. So an
// expert is read once for all its rows, and never if it has none.
#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

// A task has its sums in the thread's scratch, and they must stay in the L2 cache.
constexpr int kBandRows = 264;
constexpr int kTaskPanels = 8;

struct Band {
  int group;
  int first_row;
  int rows;
  int64_t rows_before;  // In all earlier bands.
  int64_t cost_before;  // That of one unit of each of those.

  // Reading weights takes about as long as multiplying them by a few rows.
  int cost() const { return max(rows, 6); }
};

// The bands of a product in order. The one after the last has no rows.
class Bands {
 public:
  Bands(const Matmul& op, int most_rows) : op_(op), most_rows_(most_rows) {}

  Band first() const { return from({0, rows_of(0).begin, 0, 0, 0}); }

  Band after(const Band& band) const {
    return from({band.group, band.first_row + band.rows, 0, band.rows_before + band.rows,
                 band.cost_before + band.cost()});
  }

 private:
  Span rows_of(int group) const {
    return op_.starts ? Span{op_.starts[group], op_.starts[group + 1]} : Span{0, *op_.x.count};
  }

  Band from(Band band) const {
    while (band.first_row == rows_of(band.group).end) {
      if (++band.group == op_.groups) return band;
      band.first_row = rows_of(band.group).begin;
    }
    const int left = rows_of(band.group).end - band.first_row;
    band.rows = left <= most_rows_ ? left : ceil_div(left, ceil_div(left, most_rows_));
    return band;
  }

  const Matmul& op_;
  const int most_rows_;
};

struct PanelTask {
  Band band;
  Span panels;  // Of the band's own matrix.

  bool exists() const { return band.rows > 0; }
};

// Every thread has a consecutive share of the work, so that it reads long runs, and claims it in
// halves of what is left. Cores differ in speed, so it then claims what its neighbours have left.
class TaskQueue {
 public:
  // A unit is panels that must stay together. `end` is the band after the last.
  TaskQueue(const Bands& bands, const Band& end, int panels, int unit, int64_t panel_bytes,
            const Worker& worker)
      : bands_(bands),
        worker_(worker),
        panels_(panels),
        unit_(unit),
        units_(ceil_div(panels, unit)),
        total_(end.cost_before * units_),
        band_(bands_.first()) {
    const int64_t bytes = total_ / Band{}.cost() * unit_ * panel_bytes / worker.count;
    while (worker.count > 1 && claims_ < kMostClaims && bytes >> claims_ >= kLeastBytes) ++claims_;
    take(worker.index, 0);
  }

  PanelTask next() {
    while (true) {
      while (band_.rows && position_ >= (band_.cost_before + band_.cost()) * units_) {
        band_ = bands_.after(band_);
      }
      if (position_ < end_) {
        const int64_t origin = band_.cost_before * units_, cost = band_.cost();
        const int first = (position_ - origin + cost - 1) / cost;
        const int last = min<int64_t>((end_ - origin + cost - 1) / cost, units_);
        const int end = min(last, first + kTaskPanels / unit_);
        position_ = origin + end * cost;
        if (first < end) return {band_, {first * unit_, min(end * unit_, panels_)}};
      } else if (!claim()) {
        return {};
      }
    }
  }

 private:
  static constexpr int kMostClaims = 6;
  static constexpr int kMostOwners = 4;
  static constexpr int kLeastBytes = 64 << 10;

  // The first part of a share is its owner's without a claim.
  bool claim() {
    for (; claims_ > 1 && owners_done_ < min(worker_.count, kMostOwners); ++owners_done_) {
      const int owner = (worker_.index + owners_done_) % worker_.count;
      const int part = 1 + worker_.claim(owner);
      if (part < claims_) return take(owner, part), true;
    }
    return false;
  }

  void take(int owner, int part) {
    const int64_t end = total_ * (owner + 1) / worker_.count;
    const int64_t share = end - total_ * owner / worker_.count;
    position_ = end - (share >> part);
    end_ = part + 1 < claims_ ? end - (share >> (part + 1)) : end;
    if (position_ < band_.cost_before * units_) band_ = bands_.first();
  }

  const Bands& bands_;
  const Worker& worker_;
  const int panels_, unit_, units_;
  const int64_t total_;
  Band band_;
  int claims_ = 1;
  int owners_done_ = 0;
  int64_t position_, end_;  // In cost. A unit goes with the stretch in which it starts.
};

}  // namespace
}  // namespace truedraft
