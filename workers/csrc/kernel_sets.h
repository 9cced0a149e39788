#pragma once

#include <vector>

#include "ops.h"

namespace truedraft {

// The kernel sets that this CPU can run, best first.
std::vector<const KernelSet*> supported_kernel_sets();

}  // namespace truedraft
