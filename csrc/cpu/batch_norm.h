// Batch norm of a packed [rows, width] matrix in float32 or bfloat16. No size is zero.
#pragma once

#include "cpu/threads.h"

namespace gcnkern::cpu {

struct Batch {
  Dtype dtype;
  int64_t rows, width;
  const void* x;
  const void* grad = nullptr;  // like x
};

// One kernel's pass over some rows, with d = x - center. The vectors are [width].
struct ColumnPass {
  Batch batch;
  const float* center;
  // Either it adds to these two vectors the sums of f and f d, where f is grad if given, or else d.
  double* sums = nullptr;
  // Or it writes y = d slope + offset + grad gain.
  void* y = nullptr;
  const float *slope = nullptr, *offset = nullptr, *gain = nullptr;
};

// y = (x - mean) / sqrt(variance + eps) weight + bias
struct BatchNorm {
  const float *mean, *variance;
  const float *weight, *bias;  // either may be null
  double eps;
};

// Averages over the batches so far. Either may be null.
struct RunningMoments {
  float *mean, *variance;
  double momentum;
};

// The variance is the batch's own, and the running one takes the unbiased estimate.
void batch_moments(const ThreadPool&, const Batch&, float* mean, float* variance,
                   const RunningMoments&);

void batch_norm_forward(const ThreadPool&, const Batch&, const BatchNorm&, void* y);

struct BatchNormGradients {
  void* x;  // may be null
  float *weight, *bias;
};

// In training the moments are those of x, and so depend on it.
void batch_norm_backward(const ThreadPool&, const Batch&, const BatchNorm&, bool training,
                         const BatchNormGradients&);

}  // namespace gcnkern::cpu
