// Which inner loop multiplies which format, in the kernel sets of class `fma`.
#pragma once

#include "kernels/coded_products.h"
#include "kernels/fp8_tile.h"
#include "kernels/grouped_matmul.h"

#if defined(SUMS_IN_PAIRS) && !defined(__AVX512F__)
#define WIDENS_BYTES
#include "kernels/widened_product.h"
#endif

namespace truedraft {
namespace {

template <class Op>
void multiply_floats(const Op& op, const Worker& worker) {
  const Packed& weight = matmul_of(op).weight;
#if defined(__AVX512BF16__)
  if (weight.format == Format::bf16 && matmul_of(op).round_to_bf16) {
    return multiply(UniformProduct<FloatLoop<PairedBf16>>{}, op, worker);
  }
#endif
  if (is_coded(weight.format)) return multiply(DequantizedProduct(weight), op, worker);
  if (weight.format == Format::fp8) return multiply(UniformProduct<Fp8Loop>{}, op, worker);
  with_reader(weight.format, [&]<class Weights>(Weights) {
    multiply(UniformProduct<FloatLoop<Widening<Weights>>>{}, op, worker);
  });
}

inline void multiply_quantized(const Matmul& op, const Worker& worker) {
#if defined(WIDENS_BYTES)
  if (WidenedProduct::suits(op)) return multiply(WidenedProduct(op.weight), op, worker);
#endif
  multiply_integers<IntegerProduct>(op, worker);
}

}  // namespace
}  // namespace truedraft
