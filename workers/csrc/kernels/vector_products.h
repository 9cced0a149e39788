// Which inner loop multiplies which format, in the kernel sets of class `fma`.
#pragma once

#include "kernels/coded_products.h"
#include "kernels/fp8_tile.h"

#if defined(SUMS_IN_PAIRS) && !defined(__AVX512F__)
#define WIDENS_BYTES
#include "kernels/widened_product.h"
#endif

namespace truedraft {
namespace {

inline void multiply_floats(const Matmul& op, const Worker& worker) {
  const Packed& weight = op.weight;
#if defined(__AVX512BF16__)
  if (weight.format == Format::bf16 && op.round_to_bf16) {
    return multiply(FloatProduct<PairedBf16>{}, op, worker);
  }
#endif
  if (weight.format == Format::fp8) return multiply(Fp8Product<Fp8Block>{}, op, worker);
  if (weight.format == kFp8Channel) return multiply(Fp8Product<Fp8ChannelBlock>{}, op, worker);
  if (is_coded(weight.format)) return multiply(DequantizedProduct(weight), op, worker);
  with_reader(weight.format, [&]<class Weights>(Weights) {
    multiply(FloatProduct<Widening<Weights>>{}, op, worker);
  });
}

inline void multiply_quantized(const Matmul& op, const Worker& worker) {
#if defined(WIDENS_BYTES)
  if (WidenedProduct::suits(op)) return multiply(WidenedProduct(op.weight), op, worker);
#endif
  multiply(IntegerProduct(op.weight), op, worker);
}

}  // namespace
}  // namespace truedraft
