// What a kernel knows about the thread that runs it.
#pragma once

#include <cstddef>

namespace truedraft {

constexpr size_t kScratchBytes = 1 << 20;

class ThreadPool;

struct Span {
  int begin;
  int end;
};

// The methods are out of line, so that no copy compiled for one instruction set serves another.
struct Worker {
  int index;
  int count;
  std::byte* scratch;  // This thread's own kScratchBytes, aligned to a page.
  ThreadPool* pool;

  // This thread's even share of [0, total).
  Span share(int total) const;
  // Counts up from 0 over all threads, and starts again after each `sync`. Every thread has such a
  // counter, from which any may draw.
  int claim(int owner = 0) const;
  // Waits for all threads of the pool.
  void sync() const;
};

}  // namespace truedraft
