// Shares tasks among the threads of a pool that someone else owns.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "cpu/kernels.h"

namespace gcnkern::cpu {

struct ThreadPool {
  int64_t size;
  // Calls work(0) to work(workers - 1), at once if it can, and returns when all have ended.
  void (*run)(int64_t workers, const std::function<void(int64_t)>& work);
};

// Calls body(task, worker) once for each task. A worker starts on its own run of tasks, which
// keeps its rows in its cache from one product to the next, and then helps the others.
template <typename Body>
void share_tasks(const ThreadPool& pool, int64_t workers, int64_t tasks, const Body& body) {
  constexpr int64_t kMostWorkers = 512;
  workers = std::min({workers, tasks, kMostWorkers});
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // With nothing to share, queues would only pass cache lines between the cores.
  if (tasks == workers) return pool.run(workers, [&](int64_t worker) { body(worker, worker); });
  struct alignas(64) Queue {
    std::atomic<int64_t> next;
    int64_t end;
  };
  Queue queues[kMostWorkers];
  for (int64_t worker = 0; worker < workers; ++worker) {
    queues[worker].next.store(tasks * worker / workers, std::memory_order_relaxed);
    queues[worker].end = tasks * (worker + 1) / workers;
  }
  pool.run(workers, [&](int64_t worker) {
    for (int64_t turn = 0; turn < workers; ++turn) {
      Queue& queue = queues[(worker + turn) % workers];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (task < queue.end) body(task, worker);
      }
    }
  });
}

// Calls body(range, part) for each of `parts` equal runs of `count` items, on as many workers.
template <typename Body>
void share_evenly(const ThreadPool& pool, int64_t count, int64_t parts, const Body& body) {
  share_tasks(pool, parts, parts, [&](int64_t part, int64_t) {
    body(Range{count * part / parts, count * (part + 1) / parts}, part);
  });
}

}  // namespace gcnkern::cpu
