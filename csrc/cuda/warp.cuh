// A thread's place in its team, and joins across threads, each in a fixed order.
//
// Every shuffle and vote names the whole warp, so all 32 threads must reach each one: a thread with
// nothing to do runs along with an empty range or a clamped address, and skips only its store.
#pragma once

#include "cuda/pack.cuh"

namespace gcnkern::cuda {

constexpr unsigned kWholeWarp = 0xffffffffu;

extern __shared__ uint4 shared_memory[];

GCNKERN_DEVICE uint32_t warp_lane() { return threadIdx.x % kWarpSize; }
GCNKERN_DEVICE uint32_t warp_index() { return threadIdx.x / kWarpSize; }
GCNKERN_DEVICE uint32_t block_warps() { return blockDim.x / kWarpSize; }
GCNKERN_DEVICE uint32_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
GCNKERN_DEVICE uint32_t grid_threads() { return gridDim.x * blockDim.x; }

GCNKERN_DEVICE int member_of(Team team) { return threadIdx.x & (team.size() - 1); }
GCNKERN_DEVICE int lane_of(Team team) { return threadIdx.x & (team.lanes() - 1); }
GCNKERN_DEVICE int split_of(Team team) { return member_of(team) >> team.lanes_log2; }

// The pack of a feature row that a thread works on.
struct Place {
  int64_t batch, column;
  bool inside;  // if not, the tile overhangs the width, and `column` repeats the last pack
  int64_t head = 0;
};

template <typename T>
GCNKERN_DEVICE T* address_in(const Dense& dense, uint32_t row, Place place) {
  return static_cast<T*>(dense.data) +
         (place.batch * dense.batch_stride + row * dense.row_stride + place.column);
}

template <int kSize>
GCNKERN_DEVICE Place place_of(Team team, int64_t batch, int64_t tile, int64_t width) {
  const int64_t column = ((tile << team.lanes_log2) + lane_of(team)) * kSize;
  return {batch, column < width ? column : width - kSize, column < width};
}

// Joins the values of threads from `distance` up to `size` apart, which are powers of two.
template <typename V, typename Join>
GCNKERN_DEVICE V join_threads(V value, int size, const Join& join, int distance = 1) {
#pragma unroll 1
  for (; distance < size; distance *= 2) {
    V other;
    uint32_t words[sizeof(V) / sizeof(uint32_t)];
    memcpy(words, &value, sizeof(V));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(kWholeWarp, word, distance);
    memcpy(&other, words, sizeof(V));
    value = join(value, other);
  }
  return value;
}

// Merges the groups of each team.
template <typename Partial>
GCNKERN_DEVICE void join_splits(Partial& partial, Team team) {
  const auto join = [](Partial own, const Partial& other) { return merge(own, other), own; };
  partial = join_threads(partial, team.size(), join, team.lanes());
}

// The whole block must call this together. It takes a V of shared memory for each warp.
template <typename V, typename Join>
GCNKERN_DEVICE V join_block(V value, const Join& join) {
  V* const by_warp = reinterpret_cast<V*>(shared_memory);
  value = join_threads(value, kWarpSize, join);
  __syncthreads();  // earlier uses of shared memory are over
  if (warp_lane() == 0) by_warp[warp_index()] = value;
  __syncthreads();  // every warp's value is stored
  value = by_warp[0];
#pragma unroll 4
  for (uint32_t warp = 1; warp < block_warps(); ++warp) value = join(value, by_warp[warp]);
  __syncthreads();  // shared memory is free again
  return value;
}

// The whole block must call this together, with teams of whole warps whose groups are joined. It
// merges the warps in their order, and calls use(the result) once for each pack inside the width.
template <typename Partial, typename Use>
GCNKERN_DEVICE void join_warps(Partial partial, Team team, Place place, const Use& use) {
  auto* const by_warp = reinterpret_cast<Partial*>(shared_memory);
  if (split_of(team) == 0) by_warp[warp_index() * team.lanes() + lane_of(team)] = partial;
  __syncthreads();  // every warp's part is stored
  if (threadIdx.x < static_cast<uint32_t>(team.lanes()) && place.inside) {
#pragma unroll 1
    for (uint32_t other = 1; other < block_warps(); ++other) {
      merge(partial, by_warp[other * team.lanes() + threadIdx.x]);
    }
    use(partial);
  }
  __syncthreads();  // the parts are read, and may be overwritten
}

GCNKERN_DEVICE uint32_t sum_of_earlier_lanes(uint32_t value) {
  uint32_t earlier = 0;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t other_half = __shfl_xor_sync(kWholeWarp, value, distance);
    if (warp_lane() & distance) earlier += other_half;
    value += other_half;
  }
  return earlier;
}

}  // namespace gcnkern::cuda
