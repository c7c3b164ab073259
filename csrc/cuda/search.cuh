// Finds the rows of a run of entries that one warp works on.
#pragma once

#include "cuda/warp.cuh"

namespace gcnkern::cuda {

// The row of an entry that the whole warp shares. Its 32 probes a round need 4 rounds for a
// million rows, where bisection needs 20.
GCNKERN_DEVICE uint32_t search_together(const int32_t* offsets, uint32_t rows, int32_t entry) {
  uint32_t low = 0, high = rows;
  while (high - low > 1) {
    const uint32_t stride = (high - low + kWarpSize - 1) / kWarpSize;
    const uint32_t probe = low + threadIdx.x % kWarpSize * stride;
    const bool reached = probe < high && __ldg(offsets + probe) <= entry;
    low += (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
    high = min(high, low + stride);
  }
  return low;
}

// The whole warp must call this together, with the same `first` and no entry before it. An entry's
// row is usually not far after the first one's.
GCNKERN_DEVICE uint32_t row_of_entry(const int32_t* offsets, uint32_t rows, int32_t first,
                                     int32_t entry) {
  uint32_t low = search_together(offsets, rows, first);
  const auto reached = [&](uint32_t row) { return row < rows && __ldg(offsets + row) <= entry; };
  uint32_t stride = 1;
  for (; reached(low + stride); stride *= 2) low += stride;
  for (stride /= 2; stride > 0; stride /= 2) {
    if (reached(low + stride)) low += stride;
  }
  return low;
}

}  // namespace gcnkern::cuda
