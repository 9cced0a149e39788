#include "runtime/shared_group.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "runtime/barrier.h"
#include "runtime/thread_pool.h"

namespace truedraft {
namespace {

constexpr int kSlotFloats = 1 << 20;

void* map_file(const std::string& path, size_t bytes) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0) throw std::system_error(errno, std::generic_category());
  // Reserving the space turns a full /dev/shm into an error here, not a SIGBUS later.
  int error = posix_fallocate(file, 0, bytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (!error && memory == MAP_FAILED) error = errno;
  close(file);
  if (!error) return memory;
  if (memory != MAP_FAILED) munmap(memory, bytes);
  unlink(path.c_str());
  throw std::system_error(error, std::generic_category());
}

}  // namespace

// Exchanges alternate between two slots. A rank can run at most one barrier ahead of another, so
// it never writes a slot that is still being read.
struct SharedGroup::Region {
  Barrier barrier;
  alignas(4096) float slots[2][kSlotFloats];
};

SharedGroup::SharedGroup(const std::string& path, int index, int size, int timeout_seconds)
    : region_(static_cast<Region*>(map_file(path, sizeof(Region)))),
      index_(index),
      size_(size),
      timeout_seconds_(timeout_seconds) {
  failed_ = !region_->barrier.wait(size_, false, std::chrono::seconds(timeout_seconds_));
  unlink(path.c_str());
}

SharedGroup::~SharedGroup() {
  leave();
  munmap(region_, sizeof(Region));
}

int SharedGroup::max_columns() { return kSlotFloats; }

void SharedGroup::leave() { region_->barrier.abandon(); }

void SharedGroup::all_gather(const Rows& x, const std::vector<int>& edges, const Worker& worker) {
  if (x.columns == 0) return;
  const int rows_at_once = kSlotFloats / x.columns;
  const int begin = edges[index_], end = edges[index_ + 1];
  for (int first = 0; first < *x.count; first += rows_at_once) {
    float* slot = region_->slots[exchanges_ % 2];
    const Span rows = worker.share(std::min(rows_at_once, *x.count - first));
    for (int row = rows.begin; row < rows.end; ++row) {
      const float* own = x.data + (first + row) * x.stride;
      std::copy(own + begin, own + end, slot + row * x.columns + begin);
    }
    worker.sync();
    if (worker.index == 0) {
      ++exchanges_;
      const std::chrono::seconds timeout(timeout_seconds_);
      if (!region_->barrier.wait(size_, worker.pool->spins(), timeout)) failed_ = true;
    }
    worker.sync();
    for (int row = rows.begin; row < rows.end; ++row) {
      float* own = x.data + (first + row) * x.stride;
      const float* all = slot + row * x.columns;
      std::copy(all, all + begin, own);
      std::copy(all + end, all + x.columns, own + end);
    }
  }
}

}  // namespace truedraft
