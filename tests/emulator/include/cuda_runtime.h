// Stands in for CUDA's keywords, built-in functions and launches.
#pragma once

#include <cstring>

#include "cuda_runtime_api.h"
#include "runtime.h"
#include "scheduler.h"

#define __global__
#define __host__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

// The launch fails. The threads go on, as others may on a GPU, so any stray write still shows.
#undef assert
#define assert(condition) ((condition) ? void() : emulator::fail_assertion())

// Aligned as on a GPU, so that UBSan stops the accesses that the hardware would.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
T __ldcs(const T* address) {
  emulator::count_streaming_load();
  return *address;
}

template <typename T>
void __stwb(T* address, T value) {
  *address = value;
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return emulator::exchange(emulator::Exchange::kBallot, line, mask, vote);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  __ballot_sync(mask, false, line);
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

template <typename T>
T emulated_shuffle(emulator::Exchange kind, int line, unsigned mask, T value, int lane, int width) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange(kind, line, mask, bits, lane, width);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  return emulated_shuffle(emulator::Exchange::kIndexed, line, mask, value, lane, width);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flips, int width = 32, int line = __builtin_LINE()) {
  return emulated_shuffle(emulator::Exchange::kButterfly, line, mask, value, flips, width);
}

template <typename... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  static_assert((sizeof(Params) + ...) <= 4096, "a kernel's parameters must fit in 4 KB");
  const auto call = [&] { kernel(args...); };
  const auto run = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), {run, &call});
}
