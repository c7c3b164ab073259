// A stack of its own for one emulated thread.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // `main` starts on the first resume, and must never return.
  void resume(void (*main)());
  // Called on the fiber; goes back to whoever resumed it.
  void suspend();
  // The next resume starts afresh.
  void abandon();

 private:
  [[noreturn]] void start(void (*main)());

  void* stack_ = nullptr;
  void* saved_[5];
};

}  // namespace emulator
