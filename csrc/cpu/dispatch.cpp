// Chooses the instruction set at run time.
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace gcnkern::cpu {

namespace sets {
extern const Kernels avx512, avx2, neon, baseline;
}

namespace {

std::vector<const Kernels*> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("bmi2");
  std::vector<const Kernels*> found;
  if (has_avx512) found.push_back(&sets::avx512);
  if (has_avx2) found.push_back(&sets::avx2);
  found.push_back(&sets::baseline);
  return found;
#elif defined(__aarch64__)
  return {&sets::neon};
#else
  return {&sets::baseline};
#endif
}

const std::vector<const Kernels*> supported = detect();
std::atomic<const Kernels*> selection{supported.front()};

}  // namespace

const Kernels& selected_kernels() { return *selection.load(); }

const Kernels& kernels_for([[maybe_unused]] const Signals& signals) {
  const Kernels& selected = selected_kernels();
#if defined(__x86_64__)
  const bool is_narrow = signals.dtype == Dtype::kFloat32 && signals.width < 16;
  if (is_narrow && &selected == &sets::avx512) return sets::avx2;
#endif
  return selected;
}

}  // namespace gcnkern::cpu

#define GCNKERN_EXPORT extern "C" __attribute__((visibility("default")))

// Space-separated names of the sets that this CPU runs, best first.
GCNKERN_EXPORT const char* gcnkern_cpu_supported() {
  static const std::string names = [] {
    std::string joined;
    for (const auto* set : gcnkern::cpu::supported) {
      joined += (joined.empty() ? "" : " ") + std::string(set->name);
    }
    return joined;
  }();
  return names.c_str();
}

GCNKERN_EXPORT const char* gcnkern_cpu_selected() { return gcnkern::cpu::selected_kernels().name; }

// Returns 0 on success.
GCNKERN_EXPORT int gcnkern_cpu_select(const char* name) {
  for (const auto* set : gcnkern::cpu::supported) {
    if (std::strcmp(set->name, name) != 0) continue;
    gcnkern::cpu::selection = set;
    return 0;
  }
  return 1;
}
