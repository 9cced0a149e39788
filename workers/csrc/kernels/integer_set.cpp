// Compiled for instruction sets that differ from another only in their integer products, with
// KERNEL_SET as the name of a function that puts those products into the other's table.
#include "kernels/coded_products.h"
#include "kernels/grouped_matmul.h"

namespace truedraft {

KernelSet KERNEL_SET(KernelSet base) {
  base.quantized_matmul = multiply_integers<IntegerProduct>;
  base.quantized_grouped_matmul = multiply_integers<IntegerProduct>;
  base.integer_arithmetic = integer_arithmetic;
  return base;
}

}  // namespace truedraft
