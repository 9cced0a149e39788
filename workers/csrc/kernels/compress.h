// An entry is computed from its tokens' cached vectors, in their order, whichever passes wrote
// them. An unfinished group therefore has no state of its own.
#pragma once

#include "kernels/math.h"
#include "kernels/row_pages.h"

namespace truedraft {
namespace {

void compress(const Compress& op, const Worker& worker) {
  const int width = op.out.columns, gates = op.tokens.width / 2;
  const Span vectors = worker.share(ceil_div(width, kLanes));
  const auto tokens = reinterpret_cast<const float**>(worker.scratch);
  for (int row = 0; row < *op.out.count; ++row) {
    const Past past(op.layout, row);
    const int end = past.position() + 1, own = end - op.ratio;
    const int first = end % op.ratio ? end : max(op.overlap ? own - op.ratio : own, 0);
    for (int at = first; at < end; ++at) {
      tokens[at - first] = reinterpret_cast<const float*>(past.token(op.tokens, at));
    }
    for (int i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      const int left = width - i;
      auto column = [&](int at) { return op.overlap && at >= own ? width + i : i; };
      auto gate_at = [&](int at) {
        return load_up_to(tokens[at - first] + gates + column(at), left) +
               load_up_to(op.bias + at % op.ratio * gates + column(at), left);
      };
      Vec peak = splat(-kInfinity), total = {}, sum = {};
      for (int at = first; at < end; ++at) peak = max(peak, gate_at(at));
      for (int at = first; at < end; ++at) {
        const Vec weight = exp(gate_at(at) - peak);
        total += weight;
        sum = fma(weight, load_up_to(tokens[at - first] + column(at), left), sum);
      }
      store_up_to(row_of(op.out, row) + i, first < end ? sum / total : Vec{}, left);
    }
  }
}

}  // namespace
}  // namespace truedraft
