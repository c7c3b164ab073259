// A whole layer in float32: y = sum of T_k(A) x weight_k^T, plus bias, over some orders k.
//
// The last sparse product goes a block of rows at a time into the dense one, and is never stored.
// A batch goes a few signals at a time, so that their terms are used while they are in cache.
#pragma once

#include "cpu/linear.h"

namespace gcnkern::cpu {

// Either the orders from 0 up, at least two, or order 1 alone. No size is zero.
struct Convolution {
  int64_t first_order;
  std::vector<const float*> weights;  // each packed as [outputs, inputs]
  int64_t inputs, outputs;
  float* x;  // packed, as are y and the gradients
  int64_t batch;
};

void convolve(const ThreadPool&, const Operator&, const Convolution&, const float* bias, float* y,
              Workspace&);

// Any may be absent.
struct ConvolutionGradients {
  float* x;
  std::vector<float*> weights;
  float* bias;
};

// Takes the transposed operator, which is square. Its sparse products have the output's width.
void convolve_backward(const ThreadPool&, const Operator& transposed, const Convolution&,
                       float* grad, const ConvolutionGradients&, Workspace&);

}  // namespace gcnkern::cpu
