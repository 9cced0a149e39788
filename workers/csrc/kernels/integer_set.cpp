// Compiled for instruction sets that differ from another only in their integer products, with
// KERNEL_SET as the name of a function that puts those products into the other's table.
#include "kernels/coded_products.h"

namespace truedraft {

KernelSet KERNEL_SET(KernelSet base) {
  base.quantized_matmul = [](const Matmul& op, const Worker& worker) {
    multiply(IntegerProduct(op.weight), op, worker);
  };
  base.integer_arithmetic = integer_arithmetic;
  return base;
}

}  // namespace truedraft
