// Turning an edge list into a pattern: the range check, the search for self-loops, the stable sort
// by row and by column, and the plan of long rows. No torch, no CUDA headers.
#pragma once

#include <functional>

#include "common/params.h"

namespace gcnkern {

// One direction of the sorted list: entries by key, those of one key in the list's order.
struct Side {
  const void* keys;            // [entries], not yet checked
  const void* others;          // [entries] the edges' other ends, not yet checked
  int64_t rows;                // the number of keys
  int32_t* offsets = nullptr;  // [rows + 1], or null if this side is not wanted
  int32_t* columns = nullptr;  // [entries]
  int32_t* order = nullptr;    // [entries] each entry's place in the edge list
  // Called at most once, as only the back end knows the size. Otherwise the plan is empty.
  std::function<int32_t*(int64_t words)> allocate_plan = nullptr;
};

struct Preparation {
  Side by_row, by_column;  // by_row is always wanted; the keys of both are checked
  bool wide_indices;       // int64 rather than int32
  int64_t entries;
  bool trims;  // if not, a plan's length must follow from `entries` alone, for tracers
  bool waits;  // if not, the host must not wait for the device, which itself stops on a bad index
};

struct Findings {
  bool in_range;   // if not, the outputs are unset, and nothing beyond them was touched
  bool has_loops;  // true also where the back end could not look
};

// Two matrices whose bits are compared. Strides count elements, and lines are the long way.
struct Comparison {
  const void* data[2];
  int64_t line_stride[2], stride[2];
  int64_t lines, length, element_bytes;

  template <typename Word>
  GCNKERN_INLINE const Word& at(int matrix, int64_t line, int64_t index) const {
    return static_cast<const Word*>(
        data[matrix])[line * line_stride[matrix] + index * stride[matrix]];
  }
};

}  // namespace gcnkern
