// The single-threaded kernels of the dense product.
#pragma once

#include "cpu/kernels.h"

namespace gcnkern::cpu {

// The steps from an element to the one below it, and to the one on its right.
struct Strides {
  int64_t row, column;
};

// A matrix whose columns are cut into panels, each a whole number of a kernel's tiles wide.
template <typename Element>
struct Panels {
  Element* data;
  int64_t row_stride;
  int64_t width = INT64_MAX, panel_stride = 0;  // one panel by default

  int64_t offset(int64_t column) const { return column / width * panel_stride + column % width; }
};

// Between float32 and bfloat16, or from float32 to itself. It may work in place.
struct Copy {
  int64_t rows, columns;
  Dtype from_type;
  const void* from;
  Strides from_strides;  // one of them is 1
  Dtype to_type;
  Panels<void> to;
  bool rounds = false;  // to the numbers that bfloat16 has
};

constexpr int64_t kMarksPerWord = 64;

// A bit for each element of a matrix, set unless it is zero. Each row starts a new word.
struct Marks {
  const uint64_t* words;
  bool are_few;
};

struct Span {
  const void* data;
  int64_t bytes;
};

// c = start + a b, where a is [rows, depth] and b is [depth, width]. No size is zero.
struct Gemm {
  int64_t rows, depth, width;
  const float* a;
  Strides a_strides;
  Panels<const float> b = {};
  const float* start = nullptr;  // null for zeros; may be c itself
  int64_t start_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  Span upcoming[2] = {};  // what the caller will use next, to be fetched meanwhile
  // If given, a's zeros are skipped. For a finite b, that leaves each sum as it is.
  Marks nonzeros = {};
};

struct DenseKernels {
  int64_t lanes, tile_width, skipping_tile_width;
  void (*gemm)(const Gemm&);
  // Returns whether all that it wrote is finite.
  bool (*copy)(const Copy&);
  // Marks a Gemm's a, of whose strides one is 1.
  void (*mark_nonzeros)(const Gemm&, uint64_t* words);
};

}  // namespace gcnkern::cpu
