#pragma once

#include "kernels/simd.h"

namespace truedraft {
namespace {

void read_memory(const ReadMemory& op, const Worker& worker) {
  const int64_t run_bytes = op.bytes / worker.count / op.streams / kLineBytes * kLineBytes;
  const std::byte* first = op.data + worker.index * op.streams * run_bytes;
  Bits seen = {};
  for (int64_t offset = 0; offset < run_bytes; offset += kLineBytes) {
    for (int stream = 0; stream < op.streams; ++stream) {
      const std::byte* line = first + stream * run_bytes + offset;
      if (op.prefetch_bytes) prefetch(line + op.prefetch_bytes);
      UNROLLED for (size_t i = 0; i < kLineBytes; i += sizeof seen) seen |= load<Bits>(line + i);
    }
  }
  store(worker.scratch, seen);
}

}  // namespace
}  // namespace truedraft
