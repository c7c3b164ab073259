// Plain descriptions of the work that the CPU and CUDA kernels do. No torch, no CUDA headers.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__)
#define GCNKERN_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker never picks a copy compiled for another instruction set.
#define GCNKERN_INLINE inline __attribute__((always_inline))
#endif

namespace gcnkern {

// How features are stored. Weights, coefficients, biases and sums are in the accumulation type:
// double for kFloat64 and float for the rest.
enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16 };

GCNKERN_INLINE constexpr int64_t element_size(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

GCNKERN_INLINE constexpr int64_t accumulator_size(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : 4;
}

GCNKERN_INLINE constexpr int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// Calls body with an unsigned integer of that many bytes.
template <typename Body>
void with_word(int64_t bytes, const Body& body) {
  if (bytes <= 2) return bytes == 1 ? body(uint8_t{}) : body(uint16_t{});
  bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
}

// A sparsity pattern. Columns may repeat within a row and need not be sorted.
struct Csr {
  const int32_t* offsets;  // [rows + 1]
  const int32_t* columns;  // [entries]
  const int32_t* plan;     // [plan_size] how CUDA splits long rows; an empty plan is always valid
  int64_t plan_size;
  int64_t rows;
  int64_t cols;
  int64_t entries;
};

// A + diag(d).
struct Operator {
  Csr csr;
  const void* values;    // [entries]
  const void* diagonal;  // [rows] or null; only on a square pattern
};

// What all dense operands of one call share: each is [batch, nodes, width].
struct Signals {
  Dtype dtype;
  int64_t batch;
  int64_t width;
};

// One dense operand. Strides count elements and may be zero on inputs; columns are adjacent.
// Only element alignment is promised. Null data means that the operand is absent.
struct Dense {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
};

GCNKERN_INLINE Dense advanced(Dense dense, int64_t elements, Dtype dtype) {
  if (dense.data) dense.data = static_cast<char*>(dense.data) + elements * element_size(dtype);
  return dense;
}

// constant * *factor. The factor lies in device memory, so a learned one needs no host read.
struct Scalar {
  double constant;
  const void* factor = nullptr;  // null means 1
};

template <typename Acc>
GCNKERN_INLINE Acc value_of(Scalar scalar) {
  const Acc constant = static_cast<Acc>(scalar.constant);
  return scalar.factor ? constant * *static_cast<const Acc*>(scalar.factor) : constant;
}

// y = alpha * (A + diag(d)) x + beta * p + gamma * q + bias. y may be q itself, but never x.
struct Step {
  Dense x, p, q, y;
  Scalar alpha, beta, gamma;
  const void* bias;  // [width] or null
  bool mean;         // each row's sum of A x is first divided by its number of entries, if any
  bool per_column = false;  // each factor that is present is [width], one for each column
};

// total += coefficients * term, and for each column the dot product of term and partner.
struct Collection {
  Dense term, partner, total;  // the total may be absent
  const void* coefficients;    // one, or [width] if per_column
  bool per_column;
  bool starts;  // total holds nothing yet, and counts as zero
};

// Operands that lie evenly spaced in memory, each with its own row or column of a matrix.
struct MixedSide {
  Dense first;
  int64_t count, stride;
  int64_t coefficient_stride;
};

// to[j] += the sum over i of the coefficient (i, j) times from[i].
struct Mixing {
  MixedSide from, to;
  const void* coefficients;
  bool starts;  // `to` holds nothing yet, and counts as zero
};

// Uninitialised scratch memory on the call's device, valid for the work that the call enqueues.
class Workspace {
 public:
  virtual void* allocate(int64_t bytes) = 0;

 protected:
  ~Workspace() = default;
};

}  // namespace gcnkern
