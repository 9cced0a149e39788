#include "kernel_sets.h"

#include <sys/auxv.h>

#include "runtime/tile_permission.h"

namespace truedraft {

extern const KernelSet portable;
#if defined(__x86_64__)
extern const KernelSet avx2, avx512, avx512bf16;
KernelSet with_avxvnni(KernelSet base), with_avx512bw(KernelSet base);
#elif defined(__aarch64__)
extern const KernelSet neon;
#endif

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512bf16);
  if (has_avx512) {
    // Only the quantized products use VNNI, which the first AVX-512 CPUs lack.
    static const KernelSet set = has_vnni ? avx512 : with_avx512bw(avx512);
    sets.push_back(&set);
  }
  if (has_avx2 && __builtin_cpu_supports("avxvnni")) {
    static const KernelSet set = [] {
      KernelSet renamed = with_avxvnni(avx2);
      renamed.name = "avxvnni";
      return renamed;
    }();
    sets.push_back(&set);
  }
  if (has_avx2) sets.push_back(&avx2);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon);
#endif
  sets.push_back(&portable);
  return sets;
}

std::string amx_obstacle() {
#if defined(__x86_64__)
  if (request_tiles().empty() && !__builtin_cpu_supports("avx512vnni"))
    return "this CPU's AVX-512 is turned off";
#endif
  return request_tiles();
}

const KernelSet* find_kernel_set(const std::string& name) {
  const auto sets = supported_kernel_sets();
#if defined(__x86_64__)
  if (name == "amx" && amx_obstacle().empty()) {
    static const KernelSet amx = with_tiles(*sets[0]);
    return &amx;
  }
#endif
  for (const KernelSet* set : sets) {
    if (name == set->name) return set;
  }
  return nullptr;
}

}  // namespace truedraft
