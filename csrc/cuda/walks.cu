// The listed operations.
#include "common/operations.h"
#include "cuda/map_edges.cuh"
#include "cuda/reduce_rows.cuh"

namespace gcnkern::cuda {
namespace {

template <typename Op>
int pack_size_of(const Walk& walk, const Signals& signals) {
  const Dtype of_winners = signals.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  int pack = kPackBytes;
  for (size_t at = 0; at < kOperandCount<Op>; ++at) {
    const Holds holds = operand_of<Op>(at).holds;
    if (holds == Holds::kNumber) continue;
    const Dtype dtype = holds == Holds::kWinners ? of_winners : signals.dtype;
    pack = std::min(pack, pack_size({dtype, signals.batch, signals.width}, {walk.operands[at]}));
  }
  return pack;
}

}  // namespace

void walk(const Context& context, const Walk& walk, const Signals& signals, Workspace& workspace) {
  Operations::visit(walk, [&](auto op) {
    using Op = decltype(op);
    const auto run = [&](auto variant) {
      using T = typename decltype(variant)::Element;
      if constexpr (Op::kMapsEdges) {
        map_edges<Op, T, variant.kSize>(context, walk, signals);
      } else {
        void* partials = nullptr;
        reduce_rows<Op, T, variant.kSize>(context, walk, signals, workspace, partials);
      }
    };
    const int pack = pack_size_of<Op>(walk, signals);
    visit_variant<kHasWinners<Op> ? 4 : 8, Op::kIsTuned>(signals.dtype, pack, run);
  });
}

}  // namespace gcnkern::cuda
