// What the CUDA kernels offer the binding. Calls throw on failure. Only prepare and same wait.
#pragma once

#include <cuda_runtime_api.h>

#include "common/normalization.h"
#include "common/preparation.h"
#include "common/recurrence.h"
#include "common/walks.h"
#include "cuda/tuning.h"

namespace gcnkern::cuda {

struct Device {
  int multiprocessors;
  int l2_bytes;
  int shared_bytes;  // the most that one block may opt in to
  int grid_y, grid_z;
};

struct Context {
  Device device;
  Tuning tuning;
  cudaStream_t stream;
};

// Also makes `device_index` current in this library's own copy of the CUDA runtime.
Context make_context(int device_index, cudaStream_t stream);

void spmm(const Context&, const Operator&, const Signals&, const Step&, Workspace&);
void recurrence(const Context&, const Operator&, const Signals&, const Recurrence&, Workspace&);
void walk(const Context&, const Walk&, const Signals&, Workspace&);
Findings prepare(const Context&, const Preparation&, Workspace&);
void normalize(const Context&, const Normalization&, Workspace&);
bool same(const Context&, const Comparison&, Workspace&);

}  // namespace gcnkern::cuda
