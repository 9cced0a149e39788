// The `amx` kernel set. Matrix products and attention use tiles where those suit them, and the rest
// is another set's.
#include "kernel_sets.h"
#include "kernels/amx_attention.h"
#include "kernels/amx_floats.h"
#include "kernels/amx_integers.h"
#include "kernels/attention.h"

namespace truedraft {
namespace {

const KernelSet* vectors;

template <class Product>
void multiply_on_tiles(const Product& product, const Matmul& op, const Worker& worker) {
  const TileScope scope;
  multiply(product, op, worker);
}

void multiply_floats(const Matmul& op, const Worker& worker) {
  if (op.round_to_bf16) {
    const Format format = op.weight.format;
    if (format == Format::bf16) return multiply_on_tiles(Bf16Tiles{}, op, worker);
    if (format == Format::fp8) return multiply_on_tiles(Fp8Tiles<Fp8Block>{}, op, worker);
    if (format == kFp8Channel) return multiply_on_tiles(Fp8Tiles<Fp8ChannelBlock>{}, op, worker);
  }
  vectors->matmul(op, worker);
}

void multiply_codes(const Matmul& op, const Worker& worker) {
  if (GroupTiles::suits(op)) return multiply_on_tiles(GroupTiles(op.weight), op, worker);
  if (BlockTiles::suits(op)) return multiply_on_tiles(BlockTiles(op.weight), op, worker);
  vectors->quantized_matmul(op, worker);
}

void attend(const Attention& op, const Worker& worker) {
  if (!TiledSegmentAttention::suits(op)) return vectors->attention(op, worker);
  const TileScope scope;
  Attending<Reader<Format::bf16>, TiledSegmentAttention>(op, worker).run();
}

}  // namespace

KernelSet with_tiles(const KernelSet& base) {
  vectors = &base;
  KernelSet set = base;
  set.name = "amx";
  set.matmul = multiply_floats;
  set.quantized_matmul = multiply_codes;
  set.attention = attend;
  return set;
}

}  // namespace truedraft
