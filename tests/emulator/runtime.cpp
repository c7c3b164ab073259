#include "runtime.h"

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <map>

// Null unless the process has AddressSanitizer.
#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

namespace gcnkern::cuda {

// What the kernels declare `extern __shared__`. All but a launch's own share is poisoned.
uint4 shared_memory[256 * 1024 / sizeof(uint4)];

}  // namespace gcnkern::cuda

namespace emulator {
namespace {

constexpr size_t kSharedBytesWithoutOptIn = 48 * 1024;

Limits limits;
int installed_device = 0, current_device = 0;
std::vector<Launch> record;
std::map<const void*, size_t> opted_in;
int waited = 0, streamed = 0;
bool assertion_failed = false;

// A copy's bytes reach the host only once it waits, so that a missing wait is caught.
struct Copy {
  void* to;
  std::vector<char> bytes;
};
std::vector<Copy> copies_under_way;

bool within(unsigned value, unsigned highest) { return value >= 1 && value <= highest; }

}  // namespace

int install_device(const Limits& new_limits) {
  limits = new_limits;
  record.clear();
  opted_in.clear();
  copies_under_way.clear();
  waited = streamed = 0;
  return ++installed_device;
}

const std::vector<Launch>& launches() { return record; }

Counts counts() { return {static_cast<int>(record.size()), waited, streamed}; }

void count_streaming_load() { ++streamed; }

void fail_assertion() { assertion_failed = true; }

cudaStream_t stream() { return reinterpret_cast<cudaStream_t>(&limits); }

void check_stream(cudaStream_t given) {
  if (given != stream()) fault("work was queued on another stream than the caller's");
  if (current_device != installed_device) fault("work was queued on another device");
}

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  if (bytes > limits.shared_bytes) return cudaErrorInvalidValue;
  opted_in[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, Body body) {
  using gcnkern::cuda::shared_memory;
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t shared_bytes = config.dynamicSmemBytes;
  check_stream(config.stream);
  if (block.y != 1 || block.z != 1) fault("only blocks of one dimension are emulated");
  if (!within(grid.x, INT32_MAX) || !within(grid.y, limits.grid_y) ||
      !within(grid.z, limits.grid_z) || !within(block.x, 1024)) {
    return cudaErrorInvalidConfiguration;
  }
  if (shared_bytes > opted_in.emplace(kernel, kSharedBytesWithoutOptIn).first->second) {
    return cudaErrorInvalidValue;
  }
  record.push_back({kernel, grid, block.x, shared_bytes});

  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(shared_memory, sizeof(shared_memory));
    __asan_unpoison_memory_region(shared_memory, shared_bytes);
  }
  std::vector<unsigned> blocks(grid.x * grid.y * grid.z);
  arrange(blocks.data(), blocks.size());
  blockDim = block;
  gridDim = grid;
  assertion_failed = false;
  for (unsigned index : blocks) {
    blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
    memset(shared_memory, 0xff, shared_bytes);  // NaN in every type, and -1 as an index
    run_block(body);
  }
  return assertion_failed ? cudaErrorAssert : cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorAssert) return "device-side assert triggered";
  return status == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

cudaError_t cudaGetDevice(int* index) {
  *index = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  emulator::current_device = index;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  emulator::check_stream(stream);
  emulator::record.push_back({});
  const char* const first = static_cast<const char*>(from);
  emulator::copies_under_way.push_back({to, {first, first + bytes}});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  emulator::check_stream(stream);
  for (const auto& [to, bytes] : emulator::copies_under_way) memcpy(to, bytes.data(), bytes.size());
  emulator::copies_under_way.clear();
  ++emulator::waited;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int index) {
  if (index != emulator::installed_device) return cudaErrorInvalidValue;
  const emulator::Limits& limits = emulator::limits;
  const int by_attribute[] = {limits.multiprocessors, limits.l2_bytes, limits.shared_bytes,
                              limits.grid_y, limits.grid_z};
  *value = by_attribute[name];
  return cudaSuccess;
}
