#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "runtime/barrier.h"
#include "runtime/worker.h"

namespace truedraft {

using Task = std::function<void(const Worker&)>;

// One thread for each core, pinned unless the core is negative. The thread that calls `run` is the
// first of them.
class ThreadPool {
 public:
  ThreadPool(std::vector<int> cores, bool spin);
  ~ThreadPool();

  // Runs each task on every thread, with a barrier after each. One caller at a time.
  void run(const std::vector<Task>& tasks);
  void sync(int index);
  int claim(int index, int owner);
  bool spins() const { return spin_; }

 private:
  struct alignas(4096) Scratch {
    std::byte bytes[kScratchBytes];
  };

  // One counter serves the stretch between two barriers, while its thread resets the other.
  struct Counters {
    alignas(64) std::atomic<int> claimed[2] = {};
    alignas(64) int current = 0;
  };

  void serve(int index);
  void execute(int index);

  const std::vector<int> cores_;
  const bool spin_;
  std::unique_ptr<Scratch[]> scratch_;
  std::unique_ptr<Counters[]> counters_;
  Barrier barrier_;
  const std::vector<Task>* tasks_ = nullptr;
  std::vector<std::thread> threads_;
};

}  // namespace truedraft
