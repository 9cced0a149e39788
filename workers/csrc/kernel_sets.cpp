#include "kernel_sets.h"

namespace truedraft {

extern const KernelSet portable;
#if defined(__x86_64__)
extern const KernelSet avx2, avx512, avx512bf16;
#endif

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512bf16);
  if (has_avx512) sets.push_back(&avx512);
  if (has_avx2) sets.push_back(&avx2);
#endif
  sets.push_back(&portable);
  return sets;
}

}  // namespace truedraft
