// Finds out what a device offers.
#include "cuda/launch.cuh"

namespace gcnkern::cuda {
namespace {

Device query_device(int index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "reading the device's limits");
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrL2CacheSize),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), attribute(cudaDevAttrMaxGridDimY),
          attribute(cudaDevAttrMaxGridDimZ)};
}

}  // namespace

Context make_context(int device_index, cudaStream_t stream) {
  // Torch's guard acts on torch's runtime, and binds no context on a thread new to CUDA.
  int current = -1;
  check(cudaGetDevice(&current), "reading the current device");
  if (current != device_index) check(cudaSetDevice(device_index), "selecting the device");

  thread_local int known_index = -1;
  thread_local Device known;
  if (known_index != device_index) {
    known = query_device(device_index);
    known_index = device_index;
  }
  return {known, Tuning(), stream};
}

}  // namespace gcnkern::cuda
