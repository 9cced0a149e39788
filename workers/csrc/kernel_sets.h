#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace truedraft {

// The kernel sets of class `fma` that this CPU can run, best first.
std::vector<const KernelSet*> supported_kernel_sets();

// Why this process cannot use the `amx` kernel set. It is empty if the process can.
std::string amx_obstacle();

// Null if this process cannot run it.
const KernelSet* find_kernel_set(const std::string& name);

// `base`, with its products on AMX tiles. It is called once, and only where there are tiles.
KernelSet with_tiles(const KernelSet& base);

}  // namespace truedraft
