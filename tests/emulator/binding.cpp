// Stands in for csrc/cuda/binding.cpp: the same op bodies and back end, on the emulated device.
#include <cstring>
#include <mutex>
#include <optional>
#include <string>
#include <typeinfo>

#include "cuda/backend.h"
#include "runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace gcnkern {
namespace {

using torch::stable::detail::StableLibrary;

// The emulator's state is global, so ops take turns.
std::mutex turn;
int installed_device;
std::optional<StableLibrary> registration;

class EmulatedScope {
 public:
  explicit EmulatedScope(const Tensor&) : lock_(turn) {}

  int32_t device_index() const { return installed_device; }
  cudaStream_t stream() const { return emulator::stream(); }

 private:
  std::lock_guard<std::mutex> lock_;
};

}  // namespace

template <>
void CudaBackend<EmulatedScope>::on_allocation(void* data, int64_t bytes) {
  if (bytes > 0) memset(data, 0xff, bytes);  // NaN in every type, and -1 as an index
}

// Torch runs an op's latest kernel, and goes back to the one before when that is removed.
EXPORTED void emulated_begin(const emulator::Limits* limits, unsigned thread_order) {
  const std::lock_guard lock(turn);
  installed_device = emulator::install_device(*limits);
  emulator::set_order(thread_order);
  registration.emplace(StableLibrary::Kind::IMPL, "gcnkern", "CPU", __FILE__, __LINE__);
  CudaBackend<EmulatedScope>::register_all(*registration);
}

// A line for each listed operation: its op, its mangled type, whether it takes the half types, and
// each input's `By` and `Holds` as two digits.
EXPORTED const char* emulated_operations() {
  static std::string lines;
  lines.clear();
  Operations::for_each([](auto op) {
    lines += std::string(op.kName) + ' ' + typeid(op).name() + (op.kTakesHalves ? " 1" : " 0");
    for (const Operand& input : decltype(op)::Functor::kInputs) {
      lines += ' ' + std::to_string(int(input.by)) + std::to_string(int(input.holds));
    }
    lines += '\n';
  });
  return lines.c_str();
}

EXPORTED void emulated_end() {
  const std::lock_guard lock(turn);
  registration.reset();
}

EXPORTED void emulated_counts(emulator::Counts* counts) {
  const std::lock_guard lock(turn);
  *counts = emulator::counts();
}

EXPORTED void emulated_launch(int index, emulator::Launch* launch) {
  const std::lock_guard lock(turn);
  *launch = emulator::launches()[index];
}

}  // namespace gcnkern
