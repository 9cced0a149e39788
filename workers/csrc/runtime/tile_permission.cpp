#include "runtime/tile_permission.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

namespace truedraft {
namespace {

std::string ask() {
#if defined(__x86_64__)
  // From <asm/prctl.h> of Linux 5.16, which the compiler's headers may predate.
  constexpr long kGetSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;
  uint64_t features = 0;
  const bool has_tiles =
      syscall(SYS_arch_prctl, kGetSupported, &features) == 0 && features >> kTileData & 1;
  if (!has_tiles) return "this CPU has no AMX, or Linux is older than 5.16";
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return "";
  return std::string("Linux refused permission for its tiles (") + std::strerror(errno) + ")";
#else
  return "only x86-64 has it";
#endif
}

}  // namespace

const std::string& request_tiles() {
  static const std::string obstacle = ask();
  return obstacle;
}

}  // namespace truedraft
