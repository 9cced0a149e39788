// Products with many small matrices. Each that has any rows is read once, and the others never.
// Threads take consecutive stretches of all that work, so that each reads long runs.
#pragma once

#include "kernels/matmul.h"

namespace truedraft {
namespace {

template <class Product>
class GroupedMultiplication {
 public:
  GroupedMultiplication(const Product& product, const GroupedMatmul& op, const Worker& worker)
      : product_(product), op_(op), worker_(worker) {}

  void run() const {
    const int units = op_.all.weight.panels / op_.groups / panels_per_unit(op_.all);
    int64_t total = 0;
    for_groups([&](const Multiplication<Product>& product, Span rows) {
      product.stage(true, op_.picks ? op_.picks + rows.begin : nullptr);
      total += units * unit_cost(rows);
    });
    worker_.sync();
    int64_t begin = total * worker_.index / worker_.count;
    int64_t end = total * (worker_.index + 1) / worker_.count;
    for_groups([&](const Multiplication<Product>& product, Span rows) {
      const int64_t cost = unit_cost(rows);
      auto unit_at = [&](int64_t edge) {
        return static_cast<int>(min<int64_t>(max<int64_t>(edge, 0) / cost, units));
      };
      product.produce({unit_at(begin), unit_at(end)});
      begin -= units * cost, end -= units * cost;
    });
  }

 private:
  // Reading weights takes about as long as multiplying them by this many rows.
  static constexpr int kRowsWhileReading = 4;

  static int64_t unit_cost(Span rows) { return max(rows.end - rows.begin, kRowsWhileReading); }

  template <class Visit>
  void for_groups(Visit visit) const {
    int64_t staged_rows = 0;
    for (int group = 0; group < op_.groups; ++group) {
      const Span rows =
          op_.starts ? Span{op_.starts[group], op_.starts[group + 1]} : Span{0, *op_.all.x.count};
      const int32_t count = rows.end - rows.begin;
      if (count == 0) continue;
      Matmul one = op_.all;
      one.x.count = &count;
      one.weight.panels /= op_.groups;
      one.weight.data += group * (one.weight.panels * product_.bytes_of(one.weight.blocks));
      if (one.bias) one.bias += group * one.weight.panels * kPanelColumns;
      one.staging += staged_rows * one.weight.blocks * sizeof(typename Product::Staged);
      if (op_.starts) {
        if (!op_.picks) one.x.data = row_of(one.x, rows.begin);
        one.out.data = row_of(one.out, rows.begin);
      } else {
        one.x.data += group * (one.x.columns /= op_.groups);
        one.out.data += group * (one.out.columns /= op_.groups);
      }
      if (one.weight.inputs) one.weight.inputs += group * one.x.columns;
      visit(Multiplication<Product>(product_, one, worker_), rows);
      staged_rows += count;
    }
  }

  const Product& product_;
  const GroupedMatmul& op_;
  const Worker& worker_;
};

template <class Product>
void multiply(const Product& product, const Matmul& op, const Worker& worker) {
  if (*op.x.count && op.weight.panels) Multiplication<Product>(product, op, worker).run();
}

template <class Product>
void multiply(const Product& product, const GroupedMatmul& op, const Worker& worker) {
  if (op.all.weight.panels) GroupedMultiplication<Product>(product, op, worker).run();
}

constexpr const Matmul& matmul_of(const Matmul& op) { return op; }
constexpr const Matmul& matmul_of(const GroupedMatmul& op) { return op.all; }

template <class Product, class Op>
void multiply_integers(const Op& op, const Worker& worker) {
  multiply(Product(matmul_of(op).weight), op, worker);
}

}  // namespace
}  // namespace truedraft
