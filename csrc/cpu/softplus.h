// Softplus and its gradient, on packed arrays of float32 or bfloat16.
#pragma once

#include "cpu/threads.h"

namespace gcnkern::cpu {

// y = log(1 + exp(beta x)) / beta, or x where beta x exceeds the threshold.
struct Softplus {
  Dtype dtype;
  int64_t size;
  const void* x;
  const void* grad;  // if given, y is this times the derivative
  void* y;
  float beta, threshold;
};

void run_softplus(const ThreadPool&, const Softplus&);

}  // namespace gcnkern::cpu
