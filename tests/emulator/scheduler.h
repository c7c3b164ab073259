// Runs the threads of one block, and throws when they break CUDA's rules.
#pragma once

#include "cuda_runtime_api.h"

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Body {
  void (*run)(const void* closure);
  const void* closure;
};

// Orders blocks, warps and lanes from now on: 0 ascends, 1 descends, and others seed a shuffle.
void set_order(unsigned order);
// Fills `indices` with 0 to count - 1, in that order.
void arrange(unsigned* indices, unsigned count);

// Runs blockDim.x threads. Each warp goes as far as it can before the next one moves, and so does
// each lane, which is the timing that exposes a missing barrier.
void run_block(Body body);

enum class Exchange { kBallot, kIndexed, kButterfly };

// These two are for the running thread. `line` tells one call in the source from another.
void barrier(int line);
uint64_t exchange(Exchange kind, int line, unsigned mask, uint64_t value, int operand = 0,
                  int width = 32);

[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

}  // namespace emulator
