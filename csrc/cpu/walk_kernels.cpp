// The listed operations. Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "common/operation_list.h"
#include "cpu/map_edges.h"
#include "cpu/reduce_rows.h"

namespace gcnkern::cpu::GCNKERN_ISA {

void walk(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  Operations::visit(walk, [&](auto op) {
    using Op = decltype(op);
    with_storage_type(signals.dtype, [&](auto zero) {
      if constexpr (sizeof(zero) == 2 && !Op::kTakesHalves) {
        return;
      } else if constexpr (Op::kMapsEdges) {
        map_edges<Op, decltype(zero)>(walk, signals, block, prefetch);
      } else {
        reduce_rows<Op, decltype(zero)>(walk, block, prefetch);
      }
    });
  });
}

}  // namespace gcnkern::cpu::GCNKERN_ISA
