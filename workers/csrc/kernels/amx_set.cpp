// The `amx` kernel set. Only bf16 and quantized products use tiles, and the rest is another set's.
#include "kernel_sets.h"
#include "kernels/amx_tiles.h"

namespace truedraft {
namespace {

const KernelSet* vectors;

bool fits_tiles(const Matmul& op) { return op.weight.format == Format::bf16 && op.round_to_bf16; }

void multiply_floats(const Matmul& op, const Worker& worker) {
  if (!fits_tiles(op)) return vectors->matmul(op, worker);
  const TileScope scope;
  multiply(Bf16Tiles{}, op, worker);
}

void multiply_codes(const Matmul& op, const Worker& worker) {
  const TileScope scope;
  multiply(IntegerTiles(op.weight), op, worker);
}

}  // namespace

KernelSet with_tiles(const KernelSet& base) {
  vectors = &base;
  KernelSet set = base;
  set.name = "amx";
  set.matmul = multiply_floats;
  set.quantized_matmul = multiply_codes;
  return set;
}

}  // namespace truedraft
