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

void* scheduler_saved[5];
const void* scheduler_stack;
size_t scheduler_stack_bytes;
void (*starting_main)();

// The built-in longjmp may not share a function with its setjmp.
[[noreturn]] __attribute__((noinline)) void jump(void** saved) { __builtin_longjmp(saved, 1); }

void leave_for(const void* stack, size_t bytes) {
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, stack, bytes);
}

void arrive(const void** stack_left, size_t* bytes) {
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, stack_left, bytes);
}

void arrive_on_fiber() { arrive(&scheduler_stack, &scheduler_stack_bytes); }

void enter() {
  arrive_on_fiber();
  starting_main();
}

}  // namespace

__attribute__((noinline)) void Fiber::start(void (*main)()) {
  static ucontext_t context;
  stack_ = malloc(kStackBytes);
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stack_;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, enter, 0);
  starting_main = main;
  leave_for(stack_, kStackBytes);
  setcontext(&context);
  abort();
}

void Fiber::resume(void (*main)()) {
  if (__builtin_setjmp(scheduler_saved) == 0) {
    if (!stack_) start(main);
    leave_for(stack_, kStackBytes);
    jump(saved_);
  }
  arrive(nullptr, nullptr);
}

void Fiber::abandon() {
  free(stack_);
  stack_ = nullptr;
}

void Fiber::suspend() {
  if (__builtin_setjmp(saved_) == 0) {
    leave_for(scheduler_stack, scheduler_stack_bytes);
    jump(scheduler_saved);
  }
  arrive_on_fiber();
}

}  // namespace emulator
