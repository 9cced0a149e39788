// Ops that move rows.
#pragma once

#include "kernels/codes.h"
#include "kernels/weights.h"

namespace truedraft {
namespace {

template <class Weights>
void read_column(const Packed& table, int column, int depth, float scale, float* out) {
  constexpr int kPairBytes = 2 * kPanelColumns * Weights::kElementBytes;
  const int64_t panel_bytes = int64_t{table.blocks} * kBlockDepth / 2 * kPairBytes;
  const int lane = column % kLanes;
  const std::byte* first = table.data + column / kPanelColumns * panel_bytes +
                           (column % kPanelColumns - lane) * Weights::kColumnBytes;
  for (int k = 0; k < depth; ++k) {
    out[k] =
        Weights::template at_depth<kPanelColumns>(first + k / 2 * kPairBytes, k % 2)[lane] * scale;
  }
}

void decode_column(const Packed& table, int column, int depth, float scale, float* out) {
  const Coding& coding = coding_of(table.format);
  const Unpacker unpack = unpacker_of(table.format);
  const int64_t bytes = panel_bytes(coding, table.blocks);
  const std::byte* panel = table.data + column / kPanelColumns * bytes;
  const int own = column % kPanelColumns, first = own - own % kLanes;
  float weights[kBlockDepth][kPanelColumns];
  for (int k = 0; k < depth; ++k) {
    if (k % kBlockDepth == 0) {
      const int block = k / kBlockDepth;
      Unpacked unpacked;
      unpack(panel, block, {first, first + kLanes}, table.grid, unpacked);
      unpacked.dequantize(coding, first, weights[0]);
    }
    out[k] = weights[k % kBlockDepth][own] * scale;
  }
}

// The weights of one output, in any format.
void read_output(const Packed& table, int column, int depth, float scale, float* out) {
  if (is_coded(table.format)) {
    decode_column(table, column, depth, scale, out);
  } else {
    with_reader(table.format, [&]<class Weights>(Weights) {
      read_column<Weights>(table, column, depth, scale, out);
    });
  }
}

void embed(const Embed& op, const Worker& worker) {
  const Span rows = worker.share(*op.out.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    float* out = row_of(op.out, row);
    const int column = op.tokens[row] - op.first_id;
    if (column < 0 || column >= op.ids) {
      __builtin_memset(out, 0, op.out.columns * sizeof(float));
    } else {
      read_output(op.table, column, op.out.columns, op.scale, out);
    }
  }
}

void merge_owned(const MergeOwned& op, const Worker& worker) {
  const Span rows = worker.share(*op.out.count);
  const int width = op.out.columns;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < width; i += kLanes) {
      Bits merged = {};
      for (int copy = 0; copy < op.x.columns; copy += width) {
        merged |= (Bits)load_up_to(row_of(op.x, row) + copy + i, width - i);
      }
      store_up_to(row_of(op.out, row) + i, (Vec)merged, width - i);
    }
  }
}

void select_rows(const SelectRows& op, const Worker& worker) {
  const Span rows = worker.share(*op.out.count);
  for (int row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(op.x, op.indices ? op.indices[row] : row);
    __builtin_memcpy(row_of(op.out, row), from, op.out.columns * sizeof(float));
  }
}

void select_columns(const SelectColumns& op, const Worker& worker) {
  const Span columns = worker.share(op.out.columns);
  for (int row = 0; row < *op.out.count; ++row) {
    const float* from = row_of(op.x, row);
    float* out = row_of(op.out, row);
    for (int i = columns.begin; i < columns.end; ++i)
      out[i] = op.indices[i] < 0 ? -kInfinity : from[op.indices[i]];
  }
}

}  // namespace
}  // namespace truedraft
