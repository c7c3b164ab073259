// The listed operations. Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "common/operation_list.h"
#include "cpu/map_edges.h"
#include "cpu/reduce_rows.h"

namespace gcnkern::cpu::GCNKERN_ISA {

template <typename Op, typename T>
static void run(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  if constexpr (Op::kMapsEdges) {
    map_edges<Op, T>(walk, signals, block, prefetch);
  } else {
    reduce_rows<Op, T>(walk, block, prefetch);
  }
}

template <typename Op, typename T>
static void walk_as(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  if constexpr (kHas<Op, Holds::kHeads> && !kSumsHeads<Op>) {
    // Only float32 repays the compile time of a second set of kernels.
    using Aligned = std::conditional_t<std::is_same_v<T, float>, Op, Straddling<Op>>;
    const bool straddles = walk.heads > 1 && walk.head_width % Simd<T>::kLanes != 0;
    (straddles ? run<Straddling<Op>, T> : run<Aligned, T>)(walk, signals, block, prefetch);
  } else {
    run<Op, T>(walk, signals, block, prefetch);
  }
}

void walk(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  Operations::visit(walk, [&](auto op) {
    using Op = decltype(op);
    with_storage_type(signals.dtype, [&](auto zero) {
      if constexpr (sizeof(zero) > 2 || Op::kTakesHalves) {
        walk_as<Op, decltype(zero)>(walk, signals, block, prefetch);
      }
    });
  });
}

}  // namespace gcnkern::cpu::GCNKERN_ISA
