#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "ops.h"

namespace truedraft {

// The ranks of one host, gathering through a mapped file.
class SharedGroup {
 public:
  // Waits for the other ranks, then removes the file, so that nothing outlives the processes.
  SharedGroup(const std::string& path, int index, int size, int timeout_seconds);
  ~SharedGroup();
  SharedGroup(const SharedGroup&) = delete;

  static int max_columns();

  // Rank r holds columns [edges[r], edges[r + 1]) of `x`. Afterwards every rank holds them all.
  void all_gather(const Rows& x, const std::vector<int>& edges, const Worker& worker);
  // Whether a gather has failed because a rank left or never arrived.
  bool failed() const { return failed_; }
  // Fails the gathers of the other ranks, so that they do not wait for this one.
  void leave();

 private:
  struct Region;

  Region* region_;
  const int index_;
  const int size_;
  const int timeout_seconds_;
  unsigned exchanges_ = 0;
  std::atomic<bool> failed_ = false;
};

}  // namespace truedraft
