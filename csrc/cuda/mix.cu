// Weighted sums of a few signals, between a bank's terms and its filters.
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {
namespace {

// A team for each row. Grid: x is the rows, and y takes turns over the batch. A thread reads its
// inputs again for each output, which then come from the cache. Unless it is allowed 64 registers,
// ptxas spills some.
template <typename T, int kSize>
__global__ void __launch_bounds__(kMaxBlockThreads, 4)
    mix_kernel(const Mixing work, const Signals signals, uint32_t rows, Team team) {
  const auto* coefficients = static_cast<const Accumulator<T>*>(work.coefficients);
  const uint32_t row =
      blockIdx.x * (blockDim.x >> team.lanes_log2) + (threadIdx.x >> team.lanes_log2);
  if (row >= rows) return;
#pragma unroll 1
  for (Place at{blockIdx.y, 0, true}; at.batch < signals.batch; at.batch += gridDim.y) {
#pragma unroll 1
    for (at.column = lane_of(team) * kSize; at.column < signals.width;
         at.column += kSize << team.lanes_log2) {
      const T* const from = address_in<T>(work.from.first, row, at);
#pragma unroll 1
      for (int64_t output = 0; output < work.to.count; ++output) {
        T* const to = address_in<T>(work.to.first, row, at) + output * work.to.stride;
        const auto* factors = coefficients + output * work.to.coefficient_stride;
        Sum<T, kSize> sum{};
        if (!work.starts) sum = unpack<T, kSize>(load<kSize>(to));
#pragma unroll kInFlight
        for (int64_t input = 0; input < work.from.count; ++input) {
          add_scaled(sum, __ldg(factors + input * work.from.coefficient_stride),
                     unpack<T, kSize>(load_constant<kSize>(from + input * work.from.stride)));
        }
        store_bits<T, kSize>(to, repack<T>(sum));
      }
    }
  }
}

}  // namespace

void Engine::mix(int64_t rows, const Signals& signals, const Mixing& work) const {
  const int pack =
      pack_size(signals, {work.from.first, work.to.first}, work.from.stride | work.to.stride);
  visit_variant(signals.dtype, pack, [&](auto variant) {
    using T = typename decltype(variant)::Element;
    constexpr int kSize = decltype(variant)::kSize;
    const Team team{lanes_log2_covering(signals.width / kSize), 0};
    const dim3 blocks(ceil_div(rows, kMaxBlockThreads / team.size()),
                      std::min<int64_t>(signals.batch, context.device.grid_y));
    launch(context, "mixing a bank's signals", mix_kernel<T, kSize>, {blocks, kMaxBlockThreads},
           work, signals, rows, team);
  });
}

}  // namespace gcnkern::cuda
