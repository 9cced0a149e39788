#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace truedraft {

// A reusable barrier for threads or processes. All-zero memory is a valid one.
class Barrier {
 public:
  static constexpr std::chrono::seconds kForever{0};

  // Waits until `parties` have arrived. Returns false if the barrier is broken or time runs out.
  bool wait(uint32_t parties, bool spin, std::chrono::seconds timeout = kForever);
  // Fails every wait that has not completed, now and later.
  void abandon();

 private:
  // Bit 0 of `phase_` says that the barrier is broken; the rest counts completed waits.
  static constexpr uint32_t kBroken = 1;
  static constexpr uint32_t kStep = 2;

  void spin_while(uint32_t phase) const;
  void sleep_while(uint32_t phase, std::chrono::seconds timeout);
  void wake_sleepers();

  alignas(64) std::atomic<uint32_t> arrived_{0};
  alignas(64) std::atomic<uint32_t> phase_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace truedraft
