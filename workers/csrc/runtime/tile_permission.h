#pragma once

#include <string>

namespace truedraft {

// Asks Linux, once, to let this process use AMX tiles. Gives why it may not, or nothing.
const std::string& request_tiles();

}  // namespace truedraft
