// Copies features into rows that can be gathered 16 bytes at a time.
#pragma once

#include "cuda/kernels.h"

namespace gcnkern::cuda {

// Zeros fill the last pack of each row. `memory` is null at first, and later calls may share it.
Dense pad_rows(const Context&, const Signals&, int64_t rows, Dense from, Workspace&, void*& memory);

}  // namespace gcnkern::cuda
