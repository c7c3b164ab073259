// The emulated device: its limits, its one stream, and a record of its launches and waits.
#pragma once

#include <vector>

#include "cuda_runtime_api.h"
#include "scheduler.h"

namespace emulator {

struct Limits {
  int multiprocessors, l2_bytes, shared_bytes, grid_y, grid_z;
};

// library.py reads these two.
struct Launch {
  const void* kernel;  // null for a copy
  dim3 grid;
  unsigned threads;
  size_t shared_bytes;
};

struct Counts {
  int launches;
  int waits;            // of the host, for the stream
  int streaming_loads;  // which asked to be evicted first
};

// Forgets the record and all opt-ins, and returns the index of a device that is not yet
// current.
int install_device(const Limits&);
const std::vector<Launch>& launches();
Counts counts();
void count_streaming_load();

// Not the default stream, so that a launch which forgets to name it is caught.
cudaStream_t stream();
void check_stream(cudaStream_t);

void fail_assertion();

cudaError_t allow_shared_bytes(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, Body);

}  // namespace emulator
