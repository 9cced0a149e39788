#include "runtime/thread_pool.h"

#include <sched.h>

#include <cstdint>
#include <stdexcept>

namespace truedraft {
namespace {

// Round to nearest, with denormals read and written as zero, as the bf16 instructions always do.
#if defined(__x86_64__)
constexpr uint64_t kFlushToZero = 0x9FC0;
uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushToZero = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "truedraft runs on x86-64 and AArch64"
#endif

// Makes the current thread a compute thread until the end of the scope. A refusal to pin costs
// only speed, so it is ignored.
class ComputeScope {
 public:
  explicit ComputeScope(int core) : mode_(float_mode()) {
    set_float_mode(kFlushToZero);
    if (core < 0) return;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    pinned_ = sched_getaffinity(0, sizeof allowed_, &allowed_) == 0 &&
              sched_setaffinity(0, sizeof only, &only) == 0;
  }

  ~ComputeScope() {
    if (pinned_) sched_setaffinity(0, sizeof allowed_, &allowed_);
    set_float_mode(mode_);
  }

 private:
  const uint64_t mode_;
  cpu_set_t allowed_;
  bool pinned_ = false;
};

}  // namespace

Span Worker::share(int total) const {
  auto edge = [&](int64_t part) { return static_cast<int>((total * part + count - 1) / count); };
  return {edge(index), edge(index + 1)};
}

int Worker::claim(int owner) const { return pool->claim(index, owner); }

void Worker::sync() const { pool->sync(index); }

ThreadPool::ThreadPool(std::vector<int> cores, bool spin)
    : cores_(std::move(cores)),
      spin_(spin),
      scratch_(new Scratch[cores_.size()]),
      counters_(new Counters[cores_.size()]) {
  if (cores_.empty()) throw std::invalid_argument("a thread pool needs at least one core");
  for (size_t index = 1; index < cores_.size(); ++index) {
    threads_.emplace_back(&ThreadPool::serve, this, index);
  }
}

ThreadPool::~ThreadPool() {
  barrier_.abandon();
  for (auto& thread : threads_) thread.join();
}

void ThreadPool::run(const std::vector<Task>& tasks) {
  if (tasks.empty()) return;
  const ComputeScope scope(cores_[0]);
  tasks_ = &tasks;
  if (cores_.size() > 1) barrier_.wait(cores_.size(), spin_);
  execute(0);
}

void ThreadPool::sync(int index) {
  Counters& own = counters_[index];
  own.current ^= 1;
  own.claimed[own.current].store(0, std::memory_order_relaxed);
  if (cores_.size() > 1) barrier_.wait(cores_.size(), spin_);
}

int ThreadPool::claim(int index, int owner) {
  return counters_[owner].claimed[counters_[index].current].fetch_add(1, std::memory_order_relaxed);
}

void ThreadPool::serve(int index) {
  const ComputeScope scope(cores_[index]);
  while (barrier_.wait(cores_.size(), spin_)) execute(index);
}

void ThreadPool::execute(int index) {
  const Worker worker{index, static_cast<int>(cores_.size()), scratch_[index].bytes, this};
  for (const Task& task : *tasks_) {
    task(worker);
    sync(index);
  }
}

}  // namespace truedraft
