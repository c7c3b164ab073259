// The fused sparse step, for callers that run several on one operator.
#pragma once

#include "cuda/kernels.h"

namespace gcnkern::cuda {

// The steps share their scratch memory.
struct Stepper {
  // Also copies step.x to `x_copy` if that is present, which needs a square operator.
  void run(Step step, Dense x_copy = {});

  const Context& context;
  const Operator& op;
  const Signals& signals;
  Workspace& workspace;
  void *partials = nullptr, *padded = nullptr;
};

}  // namespace gcnkern::cuda
