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

struct Engine {
  void spmm(const Operator&, const Signals&, const Step&, Workspace&) const;
  void recurrence(const Operator&, const Signals&, const Recurrence&, Workspace&) const;
  void walk(const Walk&, const Signals&, Workspace&) const;
  Findings prepare(const Preparation&, Workspace&) const;
  void normalize(const Normalization&, Workspace&) const;
  bool same(const Comparison&, Workspace&) const;

  // The parts of a recurrence. This runs all of it in one launch, or returns false.
  bool run_panels(const Operator&, const Signals&, const Recurrence&) const;
  // Takes each term of an adjoint in turn, for each filter. `partials` is null for the first.
  void collect(int64_t rows, const Signals&, const Recurrence&, int64_t term, int64_t filter,
               const Scratch&, Workspace&, void*& partials) const;
  void mix(int64_t rows, const Signals&, const Mixing&) const;

  Context context;
};

}  // namespace gcnkern::cuda
