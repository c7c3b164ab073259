// Cuts a product into tasks for the kernels.
#pragma once

#include <unistd.h>

#include <cstdlib>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

// Work is counted in cache lines moved. A row costs about as much as this many of its entries.
constexpr int64_t kRowCost = 4;
// About 3 microseconds: less than this does not repay waking a thread.
constexpr int64_t kWorkPerThread = 6000;
constexpr int64_t kWorkPerTask = 10000;
constexpr int64_t kTasksPerThread = 16;
// What a core can keep close: the L2 cache of most server cores.
constexpr int64_t kCoreCacheBytes = 1 << 20;
// Half of the last cache that a group of cores shares, on most servers.
constexpr int64_t kStreamedBytes = 16 << 20;
constexpr int64_t kLongRow = 16;

inline int64_t row_bytes(const Signals& signals) {
  return signals.width * element_size(signals.dtype);
}

inline int64_t work_of(const Csr& csr, const Signals& signals) {
  return (csr.entries + kRowCost * csr.rows) * signals.batch * ceil_div(row_bytes(signals), 64);
}

inline int64_t workers_for(const ThreadPool& pool, int64_t work) {
  return std::clamp<int64_t>(work / kWorkPerThread, 1, pool.size);
}

inline int64_t tasks_for(int64_t workers, int64_t work) {
  if (workers == 1) return 1;
  return workers * std::clamp<int64_t>(work / workers / kWorkPerTask, 1, kTasksPerThread);
}

// Up to this size, x stays in a core's own cache.
inline int64_t cached_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::clamp(bytes, kCoreCacheBytes / 2, kCoreCacheBytes);
#else
  return kCoreCacheBytes / 2;
#endif
}

inline bool should_prefetch(const Csr& csr, const Signals& signals) {
  // Over narrow features the processor by itself runs far enough ahead for L3, and further still
  // where long rows spare it mispredicted branches.
  const bool runs_ahead = row_bytes(signals) <= (csr.entries >= kLongRow * csr.rows ? 128 : 64);
  return csr.cols * row_bytes(signals) > (runs_ahead ? 4 * kCoreCacheBytes : cached_bytes());
}

// An output this large has left the cache before anything reads it.
inline bool should_stream(int64_t rows, const Signals& signals, const Dense& y) {
  const int64_t strides = (y.row_stride | y.batch_stride) * element_size(signals.dtype);
  return rows * row_bytes(signals) >= kStreamedBytes &&
         (reinterpret_cast<uintptr_t>(y.data) | strides | row_bytes(signals)) % 64 == 0;
}

// Where most entries lie in a band, as of an image or of communities, their rows are in the core's
// cache. The processor copes with the rest while x is in the last one.
inline bool reads_in_order(const Csr& csr, const Signals& signals) {
  constexpr int64_t kBandBytes = 128 << 10, kSamples = 32, kMostEntries = 32;
  const int64_t bytes = csr.cols * row_bytes(signals), band = kBandBytes / row_bytes(signals);
  if (bytes <= kCoreCacheBytes || bytes >= kStreamedBytes) return false;
  int64_t seen = 0, far = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const int64_t row = csr.rows * sample / kSamples, begin = csr.offsets[row];
    const int64_t end = std::min<int64_t>(csr.offsets[row + 1], begin + kMostEntries);
    for (int64_t at = begin; at < end; ++at) far += std::abs(csr.columns[at] - row) > band;
    seen += end - begin;
  }
  return 6 * far <= seen;
}

// The first row of one of `parts` runs of rows that cost about the same.
inline int64_t first_row(const Csr& csr, int64_t part, int64_t parts) {
  const int64_t target = (csr.entries + kRowCost * csr.rows) * part / parts;
  int64_t low = 0, high = csr.rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (csr.offsets[middle] + kRowCost * middle < target) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

inline Range rows_of(const Csr& csr, int64_t part, int64_t parts) {
  return {first_row(csr, part, parts), first_row(csr, part + 1, parts)};
}

// Calls body(block) on blocks that together cover the output once.
template <typename Body>
void for_each_block(const ThreadPool& pool, const Csr& csr, const Signals& signals,
                    const Body& body) {
  const int64_t work = work_of(csr, signals), workers = workers_for(pool, work);
  const int64_t parts = ceil_div(tasks_for(workers, work), signals.batch);
  share_tasks(pool, workers, signals.batch * parts, [&](int64_t task, int64_t) {
    body(Block{task / parts, rows_of(csr, task % parts, parts), {0, signals.width}});
  });
}

}  // namespace gcnkern::cpu
