// Registers the CPU engine with torch, on torch's own thread pool.
#include "common/ops.h"
#include "common/preparation_ops.h"
#include "cpu/convolution_ops.h"
#include "cpu/dropout_ops.h"
#include "cpu/engine.h"
#include "cpu/linear_ops.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gcnkern::cpu {
namespace {

void run_on_torch_threads(int64_t workers, const std::function<void(int64_t)>& work) {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

struct Backend : Engine {
  explicit Backend(const Tensor&) : Engine(pool()) {}

  static ThreadPool pool() { return {torch::stable::get_num_threads(), run_on_torch_threads}; }

  // Faulting in a large fresh output 4 KB at a time costs several times the product itself.
  static void on_allocation([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHugePage = 2 << 20;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gcnkern, CPU, library) {
  Ops<Backend>::register_all(library);
  PreparationOps<Backend>::register_all(library);
  DropoutOps<Backend>::register_all(library);
  LinearOps<Backend>::register_all(library);
  ConvolutionOps<Backend>::register_all(library);
}

}  // namespace gcnkern::cpu
