// The `amx` kernel set. Only bf16 and quantized products use tiles, and the rest is another set's.
#include "kernel_sets.h"
#include "kernels/amx_tiles.h"
#include "kernels/grouped_matmul.h"

namespace truedraft {
namespace {

const KernelSet* vectors;

bool fits_tiles(const Matmul& op) { return op.weight.format == Format::bf16 && op.round_to_bf16; }

template <class Op, Kernel<Op> KernelSet::* on_vectors>
void multiply_floats(const Op& op, const Worker& worker) {
  if (!fits_tiles(matmul_of(op))) return (vectors->*on_vectors)(op, worker);
  const TileScope scope;
  multiply(UniformProduct<Bf16Tiles>{}, op, worker);
}

template <class Op>
void multiply_codes(const Op& op, const Worker& worker) {
  const TileScope scope;
  multiply_integers<IntegerTiles>(op, worker);
}

}  // namespace

KernelSet with_tiles(const KernelSet& base) {
  vectors = &base;
  KernelSet set = base;
  set.name = "amx";
  set.matmul = multiply_floats<Matmul, &KernelSet::matmul>;
  set.grouped_matmul = multiply_floats<GroupedMatmul, &KernelSet::grouped_matmul>;
  set.quantized_matmul = multiply_codes;
  set.quantized_grouped_matmul = multiply_codes;
  return set;
}

}  // namespace truedraft
