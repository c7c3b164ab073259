#include "cuda/pad.h"

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {
namespace {

template <typename T>
struct PadParams {
  View<T> from, to;
  int64_t batch, width;
  uint32_t rows;
  Team team;
};

// A team for each row. Grid: x is the rows, and y takes turns over the batch.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads) pad_kernel(const PadParams<T> s) {
  constexpr int kSize = kWidestPack<T>;
  const int lanes_log2 = s.team.lanes_log2;
  const uint32_t row = blockIdx.x * (blockDim.x >> lanes_log2) + (threadIdx.x >> lanes_log2);
  if (row >= s.rows) return;
#pragma unroll 1
  for (int64_t batch = blockIdx.y; batch < s.batch; batch += gridDim.y) {
#pragma unroll 1
    for (int64_t column = lane_of(s.team) * kSize; column < s.width;
         column += kSize << lanes_log2) {
      store_bits<T, kSize>(s.to.at(batch, row, column),
                           load_ragged<kSize>(s.from.at(batch, row, column), s.width - column));
    }
  }
}

}  // namespace

Dense pad_rows(const Context& context, const Signals& signals, int64_t rows, Dense from,
               Workspace& workspace, void*& memory) {
  // Each row starts a sector, so that it takes no more of them than it must.
  const int64_t size = element_size(signals.dtype);
  const int64_t stride = ceil_div(signals.width * size, kSectorBytes) * kSectorBytes / size;
  if (!memory) memory = workspace.allocate(signals.batch * rows * stride * size);
  const Dense to{memory, rows * stride, stride};
  visit_type(signals.dtype, [&](auto variant) {
    using T = typename decltype(variant)::Element;
    const Team team{lanes_log2_covering(ceil_div(signals.width, kWidestPack<T>)), 0};
    const dim3 blocks(ceil_div(rows, kMaxBlockThreads / team.size()),
                      std::min<int64_t>(signals.batch, context.device.grid_y));
    launch(context, "padding the features", pad_kernel<T>, {blocks, kMaxBlockThreads},
           PadParams<T>{view_of<T>(from), view_of<T>(to), signals.batch, signals.width,
                        static_cast<uint32_t>(rows), team});
  });
  return to;
}

}  // namespace gcnkern::cuda
