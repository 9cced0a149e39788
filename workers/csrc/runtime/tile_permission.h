#pragma once

#include <string>

namespace truedraft {

// Asks Linux, once, to let this process use AMX tiles. Returns why it may not, or "".
const std::string& request_tiles();

}  // namespace truedraft
