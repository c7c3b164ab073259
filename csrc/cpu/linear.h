// A layer's dense product, for many rows and a weight matrix that fits in the cache.
// Both sides may be stacks of Chebyshev terms, which a BLAS could take only one at a time.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

// Each term is packed as [rows, width]. Row r of the matrix it stands for is their rows r, joined.
struct Stack {
  std::vector<float*> terms;
  int64_t width;
  Dtype dtype = Dtype::kFloat32;  // or bfloat16, to which the one term then points

  static Stack packed(float* data, int64_t count, int64_t rows, int64_t width) {
    Stack stack{std::vector<float*>(count), width};
    for (int64_t term = 0; term < count; ++term) stack.terms[term] = data + term * rows * width;
    return stack;
  }

  int64_t count() const { return terms.size(); }
  int64_t joined_width() const { return count() * width; }
};

// A matrix of [y.joined_width(), x.joined_width()], as a piece for each pair of terms.
template <typename Float>
struct Pieces {
  std::vector<Float*> data;               // by y's term, and then by x's
  int64_t row_stride, column_stride = 1;  // one of them is 1

  static Pieces of_matrix(Float* matrix, const Stack& x, const Stack& y, bool is_transposed) {
    Pieces pieces = is_transposed ? Pieces{{}, 1, y.joined_width()} : Pieces{{}, x.joined_width()};
    for (int64_t out = 0; out < y.count(); ++out) {
      for (int64_t in = 0; in < x.count(); ++in) {
        pieces.data.push_back(matrix + out * y.width * pieces.row_stride +
                              in * x.width * pieces.column_stride);
      }
    }
    return pieces;
  }
};

// y = x weight^T + bias. No size is zero.
struct Linear {
  int64_t rows;
  Stack x, y;
  Pieces<const float> weight;
  // If set, the last term of the side that is read is null and never stored: this computes a few
  // rows of it just before they are multiplied.
  std::function<void(Range rows, float* target)> make_last_term = nullptr;
  // As under autocast, every operand and result has only the numbers of bfloat16. Only then may a
  // side be stored in that type. Each has one term.
  bool rounds = false;
  void* rounded_x = nullptr;  // if set, the forward product writes x there in bfloat16
};

// Whether x has so many zeros that the forward product leaves them out. This and the next read
// only x and the sizes.
bool skips_zeros(const Linear&);

// Whether even a large weight gains. A BLAS is near the peak there, but it multiplies every zero,
// and MKL does not use its best kernels on AMD's processors.
bool outruns_blas(const Linear&);

// `bias` is [y.joined_width()] or null.
void linear_forward(const ThreadPool&, const Linear&, const float* bias, Workspace&);

// Given the gradient of y in y's place. Any output may be empty.
struct LinearGradients {
  Stack x;
  Pieces<float> weight;
  float* bias;
  Stack summed_for_bias;  // which gives it [joined_width()]
};

void linear_backward(const ThreadPool&, const Linear&, const LinearGradients&, Workspace&);

}  // namespace gcnkern::cpu
