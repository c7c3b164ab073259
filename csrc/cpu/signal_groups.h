// Cuts a batch into groups of signals that one core takes through a whole layer.
#pragma once

#include <mutex>
#include <vector>

#include "cpu/threads.h"

namespace gcnkern::cpu {

// One worker's part of a call's workspace. Each group gets the memory of the last, still in cache.
class ReusedWorkspace final : public Workspace {
 public:
  ReusedWorkspace(Workspace& shared, std::mutex& mutex) : shared_(shared), mutex_(mutex) {}

  void* allocate(int64_t bytes) override {
    if (used_ == blocks_.size()) blocks_.push_back({nullptr, -1});
    Allocation& block = blocks_[used_++];
    if (block.bytes < bytes) {
      const std::lock_guard lock(mutex_);
      block = {shared_.allocate(bytes), bytes};
    }
    return block.data;
  }

  void release() { used_ = 0; }

 private:
  struct Allocation {
    void* data;
    int64_t bytes;
  };

  Workspace& shared_;
  std::mutex& mutex_;
  std::vector<Allocation> blocks_;
  size_t used_ = 0;
};

// The groups, and the chunks of them that a task takes in turn, follow from the shapes alone.
class SignalGroups {
 public:
  SignalGroups(int64_t batch, int64_t nodes)
      : batch_(batch), groups_(std::clamp<int64_t>(batch * nodes / kFewestRows, 1, batch)) {
    if (groups_ > 8 && groups_ < batch) groups_ -= groups_ % 8;  // for the usual thread counts
  }

  bool is_one() const { return groups_ == 1; }
  int64_t chunks() const { return std::min(groups_, kMostChunks); }

  // Calls body(signals, chunk, pool, workspace) for each group. With too few chunks to balance,
  // all the threads share each group in turn.
  template <typename Body>
  void for_each(const ThreadPool& pool, Workspace& workspace, const Body& body) const {
    const bool balances = chunks() % pool.size == 0 || chunks() >= 4 * pool.size;
    const ThreadPool inner{balances ? 1 : pool.size, pool.run};
    const int64_t workers = balances ? pool.size : 1;
    std::mutex mutex;
    std::vector<ReusedWorkspace> workspaces(workers, {workspace, mutex});
    share_tasks(pool, workers, chunks(), [&](int64_t chunk, int64_t worker) {
      const int64_t end = groups_ * (chunk + 1) / chunks();
      for (int64_t group = groups_ * chunk / chunks(); group < end; ++group) {
        workspaces[worker].release();
        body(Range{batch_ * group / groups_, batch_ * (group + 1) / groups_}, chunk, inner,
             workspaces[worker]);
      }
    });
  }

 private:
  // Fewer rows do not repay packing the weights, and joining their gradients.
  static constexpr int64_t kFewestRows = 768;
  static constexpr int64_t kMostChunks = 64;

  int64_t batch_, groups_;
};

}  // namespace gcnkern::cpu
