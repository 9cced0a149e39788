// The `amx` kernel set. Only bf16 and quantized products use tiles, and the rest is another set's.
#include "kernel_sets.h"
#include "kernels/amx_tiles.h"
#include "kernels/grouped_matmul.h"

namespace truedraft {
namespace {

const KernelSet* vectors;

bool fits_tiles(const Matmul& op) { return op.weight.format == Format::bf16 && op.round_to_bf16; }

bool is_empty(const Matmul& op) { return *op.x.count == 0 || op.weight.panels == 0; }

void tiled_matmul(const Matmul& op, const Worker& worker) {
  if (!fits_tiles(op)) return vectors->matmul(op, worker);
  if (is_empty(op)) return;
  const TileScope scope;
  Multiplication<Bf16Tiles>(op, worker).run();
}

void tiled_grouped_matmul(const GroupedMatmul& op, const Worker& worker) {
  if (!fits_tiles(op.all)) return vectors->grouped_matmul(op, worker);
  if (op.all.weight.panels == 0) return;
  const TileScope scope;
  GroupedMultiplication<Bf16Tiles>(op, worker).run();
}

void tiled_quantized_matmul(const Matmul& op, const Worker& worker) {
  if (is_empty(op)) return;
  const TileScope scope;
  with_integer_codes(
      op, [&]<class Coded>(Coded) { Multiplication<IntegerTiles<Coded>>(op, worker).run(); });
}

void tiled_quantized_grouped_matmul(const GroupedMatmul& op, const Worker& worker) {
  if (op.all.weight.panels == 0) return;
  const TileScope scope;
  with_integer_codes(op.all, [&]<class Coded>(Coded) {
    GroupedMultiplication<IntegerTiles<Coded>>(op, worker).run();
  });
}

}  // namespace

KernelSet with_tiles(const KernelSet& base) {
  vectors = &base;
  KernelSet set = base;
  set.name = "amx";
  set.matmul = tiled_matmul;
  set.grouped_matmul = tiled_grouped_matmul;
  set.quantized_matmul = tiled_quantized_matmul;
  set.quantized_grouped_matmul = tiled_quantized_grouped_matmul;
  return set;
}

}  // namespace truedraft
