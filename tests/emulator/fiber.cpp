// swapcontext makes a system call, and the tests switch millions of times. So a ucontext only
// starts each fiber, and the compiler's own setjmp does the rest.
#include "fiber.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdlib>

// Null unless the process has AddressSanitizer.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 * 1024;

Fiber *left, *starting;

// The built-in longjmp may not share a function with its setjmp.
[[noreturn]] __attribute__((noinline)) void jump(void** saved) { __builtin_longjmp(saved, 1); }

}  // namespace

inline void Fiber::arrive() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &left->stack_, &left->stack_bytes_);
  }
}

__attribute__((noinline)) void Fiber::start() {
  static ucontext_t context;
  static size_t started = 0;
  // Stacks of one size would all have their tops in the same few sets of the cache.
  stack_bytes_ = kStackBytes + started++ % 32 * 7 * 64;
  getcontext(&context);
  context.uc_stack = {};
  stack_ = context.uc_stack.ss_sp = malloc(stack_bytes_);
  context.uc_stack.ss_size = stack_bytes_;
  const auto enter = [] {
    arrive();
    starting->main_();
  };
  makecontext(&context, enter, 0);
  starting = this;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, stack_, stack_bytes_);
  setcontext(&context);
  abort();
}

uint64_t Fiber::switch_to(Fiber& next) {
  if (__builtin_setjmp(saved_) == 0) {
    left = this;
    if (next.main_ && !next.stack_) next.start();
    if (__sanitizer_start_switch_fiber) {
      __sanitizer_start_switch_fiber(nullptr, next.stack_, next.stack_bytes_);
    }
    jump(next.saved_);
  }
  arrive();
  return message;
}

void Fiber::abandon() {
  free(const_cast<void*>(stack_));
  stack_ = nullptr;
}

}  // namespace emulator
