// A stack of its own for one emulated thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

class Fiber {
 public:
  // With no `main`, it stands for the stack of whoever switches away from it. `main` starts on the
  // first switch to the fiber, and must never return.
  explicit Fiber(void (*main)() = nullptr) : main_(main) {}

  // Called on this fiber. Returns `message` once another has switched back.
  uint64_t switch_to(Fiber& next);
  // The next switch to it starts afresh.
  void abandon();

  uint64_t message = 0;

 private:
  [[noreturn]] void start();
  static void arrive();

  void* saved_[5];
  void (*main_)();
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
