// Runs a recurrence in shared memory where that suits, and else as a launch per order.
#include "cuda/collect.h"
#include "cuda/panel.h"
#include "cuda/step.h"

namespace gcnkern::cuda {

void recurrence(const Context& context, const Operator& op, const Signals& signals,
                const Recurrence& r, Workspace& workspace) {
  if (const auto panel = choose_panel(context, op.csr, signals, r)) {
    return run_panels(context, op, signals, r, *panel);
  }
  const auto buffer = [&](int index) {
    if (index >= scratch_count(r)) return Dense{};
    const int64_t elements = op.csr.rows * signals.width;
    return Dense{workspace.allocate(signals.batch * elements * element_size(signals.dtype)),
                 elements, signals.width};
  };
  const Scratch scratch{buffer(0), buffer(1)};
  Stepper stepper{context, op, signals, workspace};
  Collector collector(context, op.csr.rows, signals, r, workspace);
  for (int64_t order = 0; order < r.terms; ++order) {
    const Dense first_term = r.form == Form::kBasis && order == 1 ? r.output : Dense{};
    if (order > 0) stepper.run(step_at(r, order - 1, scratch, signals), first_term);
    if (r.form == Form::kAdjoint) collector.collect(order, scratch);
  }
}

}  // namespace gcnkern::cuda
