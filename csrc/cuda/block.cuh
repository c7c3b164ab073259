// Joins a value across adjacent threads or a whole block, in a fixed order.
#pragma once

#include "cuda/warp.cuh"

namespace gcnkern::cuda {

// The whole warp must call this together. `size` is a power of two.
template <typename V, typename Join>
GCNKERN_DEVICE V join_threads(V value, int size, const Join& join) {
#pragma unroll 1
  for (int distance = 1; distance < size; distance *= 2) {
    value = join(value, shuffle_xor(value, distance));
  }
  return value;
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

}  // namespace gcnkern::cuda
