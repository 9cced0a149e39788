#include "runtime/barrier.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace truedraft {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge ops and the Python between two passes, short enough to leave the core to
// the coordinator between rounds.
constexpr std::chrono::microseconds kSpinTime{400};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool Barrier::wait(uint32_t parties, bool spin, std::chrono::seconds timeout) {
  const uint32_t phase = phase_.load();
  if (phase & kBroken) return false;
  if (arrived_.fetch_add(1) + 1 == parties) {
    arrived_.store(0, std::memory_order_relaxed);
    phase_.fetch_add(kStep);
    wake_sleepers();
    return true;
  }
  if (spin) spin_while(phase);
  if (phase_.load() == phase) sleep_while(phase, timeout);
  return (phase_.load() & ~kBroken) != phase;
}

void Barrier::abandon() {
  phase_.fetch_or(kBroken);
  wake_sleepers();
}

void Barrier::spin_while(uint32_t phase) const {
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (phase_.load(std::memory_order_relaxed) != phase) return;
      relax();
    }
  } while (Clock::now() < deadline);
}

void Barrier::sleep_while(uint32_t phase, std::chrono::seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  const timespec limit{timeout.count(), 0};
  sleepers_.fetch_add(1);
  while (phase_.load() == phase) {
    syscall(SYS_futex, &phase_, FUTEX_WAIT, phase, timeout == kForever ? nullptr : &limit);
    if (timeout != kForever && phase_.load() == phase && Clock::now() >= deadline) abandon();
  }
  sleepers_.fetch_sub(1);
}

void Barrier::wake_sleepers() {
  if (sleepers_.load() > 0) syscall(SYS_futex, &phase_, FUTEX_WAKE, INT_MAX);
}

}  // namespace truedraft
