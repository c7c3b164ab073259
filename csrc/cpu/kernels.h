// The single-threaded CPU kernels, of which there is one set per instruction set.
#pragma once

#include "common/walks.h"

namespace gcnkern::cpu {

// Cutting the columns at multiples of this leaves the order of every sum as it is.
constexpr int64_t kPanelColumns = 32;

// A step reads this far past the end of a block's nodes.
constexpr int kMostRowsAhead = 16;

// The lanes of a vector that may run past the end of a row.
constexpr int kLastRows = 8;

struct Range {
  int64_t begin, end;
};

// The part of a product that one kernel call computes.
struct Block {
  int64_t signal;  // index along the batch
  Range rows;
  Range columns;
  bool streams = false;  // the output is aligned to cache lines, and may be written past the cache
  // Of a step or a collection: where each row lies in some of its operands, if not at its number.
  const int32_t* nodes = nullptr;
  // Of a step: no row before this one reads any of x's last kLastRows, so a vector that runs on
  // past the end of a row of x stays within x.
  int64_t inner_rows = 0;
};

struct ColumnPass;
struct DenseKernels;
struct Dropout;
struct Softplus;

struct Kernels {
  const char* name;
  // The order of each sum follows from the row and the columns, never from the range of rows.
  void (*spmm)(const Operator&, Dtype, const Step&, const Block&, bool prefetch);
  // A Score that is summed adds to its output, unless the signal is the first.
  void (*walk)(const Walk&, const Signals&, const Block&, bool prefetch);
  // Writes the block's dot products to `dots`, which is [width] in the accumulation type.
  void (*collect)(const Collection&, Dtype, const Block&, void* dots);
  void (*mix)(const Mixing&, Dtype, const Block&);
  const DenseKernels& dense;
  void (*dropout)(const Dropout&, Range elements);
  void (*softplus)(const Softplus&, Range elements);
  void (*column_pass)(const ColumnPass&, Range rows);
};

// The best set that this CPU runs, unless gcnkern_cpu_select chose another.
const Kernels& selected_kernels();

// For a step. Rows that fill no vector of AVX-512 run faster on AVX2, to the same bits.
const Kernels& kernels_for(const Signals&);

}  // namespace gcnkern::cpu
