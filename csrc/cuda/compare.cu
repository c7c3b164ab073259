// Compares two matrices' bits. Each block leaves a verdict, and the host reads them all.
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {
namespace {

template <typename Word>
__global__ void __launch_bounds__(kMaxBlockThreads)
    compare_kernel(const Comparison work, uint32_t* verdicts) {
  uint32_t differs = 0;
  for (int64_t index = grid_thread(); index < work.length; index += grid_threads()) {
    for (int64_t line = 0; line < work.lines; ++line) {
      differs |= work.at<Word>(0, line, index) != work.at<Word>(1, line, index);
    }
  }
  differs = join_block(differs, [](uint32_t a, uint32_t b) { return a | b; });
  if (threadIdx.x == 0) verdicts[blockIdx.x] = differs;
}

}  // namespace

bool Engine::same(const Comparison& work, Workspace& workspace) const {
  const int blocks = std::min<int64_t>(ceil_div(work.length, 4 * kMaxBlockThreads),
                                       8 * context.device.multiprocessors);
  std::vector<uint32_t> verdicts(blocks);
  auto* const on_device = static_cast<uint32_t*>(workspace.allocate(blocks * sizeof(uint32_t)));
  const Grid grid{dim3(blocks), kMaxBlockThreads, kMaxBlockWarps * sizeof(uint32_t)};
  with_word(work.element_bytes, [&](auto word) {
    launch(context, "comparing two tensors", compare_kernel<decltype(word)>, grid, work, on_device);
  });
  read_back(context, verdicts.data(), on_device, blocks * sizeof(uint32_t));
  return std::count(verdicts.begin(), verdicts.end(), 0u) == blocks;
}

}  // namespace gcnkern::cuda
