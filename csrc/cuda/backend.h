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
class CudaBackend {
 public:
  explicit CudaBackend(const Tensor& anchor)
      : scope_(anchor), context_(cuda::make_context(scope_.device_index(), scope_.stream())) {}

  static void on_allocation(void*, int64_t) {}

  void spmm(const Operator& op, const Signals& signals, const Step& step, Workspace& workspace) {
    cuda::spmm(context_, op, signals, step, workspace);
  }

  void recurrence(const Operator& op, const Signals& signals, const Recurrence& recurrence,
                  Workspace& workspace) {
    cuda::recurrence(context_, op, signals, recurrence, workspace);
  }

  void walk(const Walk& walk, const Signals& signals, Workspace& workspace) {
    cuda::walk(context_, walk, signals, workspace);
  }

  Findings prepare(const Preparation& work, Workspace& workspace) {
    return cuda::prepare(context_, work, workspace);
  }

  void normalize(const Normalization& work, Workspace& workspace) {
    cuda::normalize(context_, work, workspace);
  }

  bool same(const Comparison& work, Workspace& workspace) {
    return cuda::same(context_, work, workspace);
  }

  static void register_all(torch::stable::detail::StableLibrary& library) {
    Ops<CudaBackend>::register_all(library);
    PreparationOps<CudaBackend>::register_all(library);
  }

 private:
  Scope scope_;
  cuda::Context context_;
};

}  // namespace gcnkern
