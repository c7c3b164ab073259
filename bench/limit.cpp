// The memory traffic of a product and nothing else: no weights, no sums, and no branch for a row.
// It is compiled for one WIDTH of float32 features.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = WIDTH > 8 ? 16 : 8;
#else
constexpr int kLanes = 8;
#endif
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int kLineWords = 16, kChains = 4;
// Reading and writing take turns often enough to overlap.
constexpr int64_t kStripRows = std::max(512 / WIDTH, 1);
constexpr int64_t kTasksPerThread = 16, kWordsPerTask = 160000;

// As bench/limit.py has it.
struct Traffic {
  const int32_t *offsets, *columns;  // `columns` runs on for `ahead`
  const int32_t* targets;            // where each row is written; runs on for kStripRows
  const uint32_t* x;                 // runs on to a whole vector
  const uint32_t* addend;            // if given, each row is also read there and in y
  uint32_t* y;
  int64_t rows, threads, ahead, streams;  // it prefetches so many entries ahead, if any
};

Bits load(const uint32_t* source) {
  Bits bits;
  std::memcpy(&bits, source, sizeof bits);
  return bits;
}

void store(uint32_t* target, Bits bits, bool streams) {
#if defined(__AVX512F__) && WIDTH % 16 == 0
  if (streams) return _mm512_stream_ps(reinterpret_cast<float*>(target), (__m512)bits);
#elif defined(__AVX2__) && WIDTH % 16 == 0
  if (streams) return _mm256_stream_ps(reinterpret_cast<float*>(target), (__m256)bits);
#endif
  std::memcpy(target, &bits, sizeof bits);
}

template <bool kPrefetches, bool kStreams, bool kAdds>
void move(const Traffic traffic, int64_t first, int64_t last) {
  Bits seen[kChains] = {};
  for (int64_t begin = first; begin < last; begin += kStripRows) {
    const int64_t end = std::min(begin + kStripRows, last), stop = traffic.offsets[end];
#pragma GCC unroll 2
    for (int64_t entry = traffic.offsets[begin]; entry < stop; ++entry) {
      const uint32_t* source = traffic.x + int64_t{WIDTH} * traffic.columns[entry];
      const uint32_t* later = traffic.x + int64_t{WIDTH} * traffic.columns[entry + traffic.ahead];
#pragma GCC unroll 64
      for (int at = 0; at < WIDTH; at += kLanes) {
        if (kPrefetches && at % kLineWords == 0) __builtin_prefetch(later + at);
        seen[at / kLanes % kChains] |= load(source + at);
      }
    }
    const Bits all = seen[0] | seen[1] | seen[2] | seen[3];
    for (int64_t row = begin; row < end; ++row) {
      const int64_t own = int64_t{WIDTH} * traffic.targets[row];
      const int64_t later = int64_t{WIDTH} * traffic.targets[row + kStripRows];
      uint32_t* target = traffic.y + own;
#pragma GCC unroll 64
      for (int at = 0; at + kLanes <= WIDTH; at += kLanes) {
        if (kPrefetches && at % kLineWords == 0) {
          if (!kStreams) __builtin_prefetch(traffic.y + later + at, 1);
          if (kAdds) __builtin_prefetch(traffic.addend + later + at);
        }
        const Bits terms = kAdds ? load(traffic.addend + own + at) | load(target + at) : Bits{};
        store(target + at, all | terms, kStreams);
      }
      std::memcpy(target + WIDTH / kLanes * kLanes, &all, WIDTH % kLanes * 4);
    }
  }
  if (kStreams) std::atomic_thread_fence(std::memory_order_seq_cst);
}

// The first row of one of `parts` runs that move as many rows.
int64_t first_row(const Traffic& traffic, int64_t part, int64_t parts) {
  const int32_t* const offsets = traffic.offsets;
  const int64_t target = (offsets[traffic.rows] + traffic.rows) * part / parts;
  const auto is_before = [&](const int32_t& offset) {
    return offset + (&offset - offsets) < target;
  };
  return std::partition_point(offsets, offsets + traffic.rows, is_before) - offsets;
}

template <bool kPrefetches>
auto loop_for(const Traffic& traffic) {
  if (traffic.addend) return move<kPrefetches, false, true>;
  return traffic.streams ? move<kPrefetches, true, false> : move<kPrefetches, false, false>;
}

// As the kernels do for their outputs.
void ask_for_huge_pages(void* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace

extern "C" void move_rows(const Traffic& traffic) {
  const auto run = traffic.ahead ? loop_for<true>(traffic) : loop_for<false>(traffic);
  const int threads = traffic.threads;
  const int64_t words = (traffic.offsets[traffic.rows] + traffic.rows) * WIDTH;
  ask_for_huge_pages(traffic.y, traffic.rows * WIDTH * 4);
  const int64_t tasks = std::clamp<int64_t>(words / threads / kWordsPerTask, 1, kTasksPerThread);
  struct alignas(64) Queue {
    std::atomic<int64_t> next{0};
  };
  std::vector<Queue> queues(threads);
#pragma omp parallel num_threads(threads)
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (omp_get_thread_num() + turn) % threads;
    for (int64_t task; (task = queues[owner].next++) < tasks;) {
      const int64_t part = owner * tasks + task, parts = threads * tasks;
      run(traffic, first_row(traffic, part, parts), first_row(traffic, part + 1, parts));
    }
  }
}
