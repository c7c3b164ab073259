// The listed operations.
#include "common/operation_list.h"
#include "cuda/map_edges.cuh"
#include "cuda/reduce_rows.cuh"

namespace gcnkern::cuda {

void Engine::walk(const Walk& walk, const Signals& signals, Workspace& workspace) const {
  Operations::visit(walk, [&](auto op) {
    using Op = decltype(op);
    const auto run = [&](auto variant) {
      using T = typename decltype(variant)::Element;
      if constexpr (sizeof(T) == 2 && !Op::kTakesHalves) {
        return;
      } else if constexpr (Op::kMapsEdges) {
        map_edges<Op, T, variant.kSize>(context, walk, signals);
      } else {
        void* partials = nullptr;
        reduce_rows<Op, T, variant.kSize>(context, walk, signals, workspace, partials);
      }
    };
    int pack = pack_size(signals, {}, walk.head_width);
    for (size_t at = 0; at < kOperandCount<Op>; ++at) {
      const Holds holds = operand_of<Op>(at).holds;
      Signals stored = signals;
      if (holds == Holds::kWinners && stored.dtype != Dtype::kFloat64)
        stored.dtype = Dtype::kFloat32;
      if (holds == Holds::kNumber || holds == Holds::kHeads) continue;
      pack = std::min(pack, pack_size(stored, {walk.operands[at]}));
    }
    visit_variant<kHasWinners<Op> ? 4 : 8, Op::kIsTuned>(signals.dtype, pack, run);
  });
}

}  // namespace gcnkern::cuda
