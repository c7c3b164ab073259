// The CUDA kernels as a back end for the op bodies in csrc/common.
#pragma once

#include "common/ops.h"
#include "common/preparation_ops.h"
#include "cuda/kernels.h"

namespace gcnkern {

// A Scope is constructed from a tensor, makes its device current for as long as it lives, and
// offers device_index() and stream().
//
// Temporaries are freed while their kernels are still queued. That is safe because torch's
// allocator hands a block out again only on the stream it was allocated on, which is this one.
template <typename Scope>
struct CudaBackend : private Scope, cuda::Engine {
  explicit CudaBackend(const Tensor& anchor)
      : Scope(anchor), cuda::Engine{cuda::make_context(this->device_index(), this->stream())} {}

  static constexpr int64_t kHeapScratchBelow = 0;

  static void on_allocation(void*, int64_t) {}

  static void register_all(Library& library) {
    Ops<CudaBackend>::register_all(library);
    PreparationOps<CudaBackend>::register_all(library);
  }
};

}  // namespace gcnkern
