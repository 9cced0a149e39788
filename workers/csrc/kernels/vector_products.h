// Which inner loop multiplies which format, in the kernel sets of class `fma`.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/grouped_matmul.h"
#include "kernels/quantized_tile.h"
#include "kernels/scaled_tile.h"

namespace truedraft {
namespace {

template <class Body>
INLINED void with_float_product(const Matmul& op, Body body) {
#if defined(__AVX512BF16__)
  if (op.weight.format == Format::bf16 && op.round_to_bf16) return body(FloatProduct<PairedBf16>{});
#endif
  if (op.weight.format == Format::fp8) return body(ScaledProduct<Fp8Codes>{});
  if (op.weight.format == Format::mxfp4) return body(ScaledProduct<Fp4Codes>{});
  with_reader(op.weight.format,
              [&]<class Weights>(Weights) { body(FloatProduct<Widening<Weights>>{}); });
}

void matmul(const Matmul& op, const Worker& worker) {
  if (*op.x.count == 0 || op.weight.panels == 0) return;
  with_float_product(op,
                     [&]<class Product>(Product) { Multiplication<Product>(op, worker).run(); });
}

void quantized_matmul(const Matmul& op, const Worker& worker) {
  if (*op.x.count == 0 || op.weight.panels == 0) return;
  with_integer_codes(
      op, [&]<class Coded>(Coded) { Multiplication<IntegerProduct<Coded>>(op, worker).run(); });
}

void grouped_matmul(const GroupedMatmul& op, const Worker& worker) {
  if (op.all.weight.panels == 0) return;
  with_float_product(
      op.all, [&]<class Product>(Product) { GroupedMultiplication<Product>(op, worker).run(); });
}

void quantized_grouped_matmul(const GroupedMatmul& op, const Worker& worker) {
  if (op.all.weight.panels == 0) return;
  with_integer_codes(op.all, [&]<class Coded>(Coded) {
    GroupedMultiplication<IntegerProduct<Coded>>(op, worker).run();
  });
}

}  // namespace
}  // namespace truedraft
