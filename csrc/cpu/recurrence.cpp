// Runs a recurrence's steps on the threads, with chances to stop between them.
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/engine.h"
#include "cpu/folding.h"
#include "cpu/tasks.h"

namespace gcnkern::cpu {
namespace {

// A thread's work between two chances to stop: 10 ms from its cache, or 100 ms from memory.
constexpr int64_t kWorkPerRound = 1 << 24;
// Few enough to stay in cache, and enough that one thread joins their dots in no time.
constexpr int64_t kStripRows = 128;
// Beyond a core's own cache, narrower rows cost more than the sharing that they save.
constexpr int64_t kMostPanelBytes = 512 << 10;

void copy_block(const Dense& from, const Dense& to, const Block& block, Dtype dtype) {
  const auto at = [&](const Dense& dense, int64_t row) {
    const int64_t offset = block.signal * dense.batch_stride + row * dense.row_stride;
    return advanced(dense, offset + block.columns.begin, dtype).data;
  };
  const int64_t width = block.columns.end - block.columns.begin;
  const int64_t bytes = width * element_size(dtype);
  if (from.row_stride == width && to.row_stride == width) {
    const int64_t first = block.rows.begin;
    std::memcpy(at(to, first), at(from, first), (block.rows.end - first) * bytes);
    return;
  }
  for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
    std::memcpy(at(to, row), at(from, row), bytes);
  }
}

void run_step(const Kernels& kernels, const Operator& op, const Signals& signals,
              const Recurrence& recurrence, int64_t index, const Scratch& scratch,
              const Block& block) {
  if (index == 0 && recurrence.form == Form::kBasis) {
    copy_block(recurrence.input, recurrence.output, block, signals.dtype);
  }
  kernels.spmm(op, signals.dtype, step_at(recurrence, index, scratch, signals), block,
               should_prefetch(op.csr, signals));
}

int64_t per_round(int64_t work) { return std::max<int64_t>(kWorkPerRound / work, 1); }

// Adds up the rows of `partials`, and unless the dots are per column, its columns too.
template <typename Acc>
void join_dots(const Acc* partials, int64_t parts, int64_t width, const Recurrence& recurrence,
               int64_t term) {
  std::vector<double> sums(width);
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t column = 0; column < width; ++column) sums[column] += *partials++;
  }
  Acc* dots = static_cast<Acc*>(recurrence.dots);
  if (recurrence.per_column) {
    std::copy(sums.begin(), sums.end(), dots + term * width);
  } else {
    dots[term] = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
}

// Makes and collects each term a strip at a time. The strips, and so the order of the dots' sums,
// follow from the shapes alone.
template <typename Acc>
bool run_adjoint(const ThreadPool& pool, const Operator& op, const Signals& signals,
                 const Recurrence& recurrence, Workspace& workspace) {
  const Kernels& kernels = selected_kernels();
  const int64_t rows = op.csr.rows, strips = ceil_div(rows, kStripRows);
  const int64_t parts = signals.batch * strips, work = work_of(op.csr, signals);
  const int64_t round_steps = per_round(ceil_div(work, workers_for(pool, work)));
  const Scratch scratch = allocate_scratch(recurrence, rows, signals, workspace);
  auto* partials = static_cast<Acc*>(workspace.allocate(parts * signals.width * sizeof(Acc)));
  for (int64_t term = 0; term < recurrence.terms; ++term) {
    if (term > 0 && term % round_steps == 0 && interrupted()) return false;
    const Collection collection = collection_at(recurrence, term, scratch, signals);
    for_each_block(pool, op.csr, signals, [&](Block block) {
      // A task takes the strips that start among its rows.
      const int64_t end = ceil_div(block.rows.end, kStripRows);
      for (int64_t strip = ceil_div(block.rows.begin, kStripRows); strip < end; ++strip) {
        block.rows = {strip * kStripRows, std::min((strip + 1) * kStripRows, rows)};
        if (term > 0) run_step(kernels, op, signals, recurrence, term - 1, scratch, block);
        kernels.collect(collection, signals.dtype, block,
                        partials + (block.signal * strips + strip) * signals.width);
      }
    });
    join_dots(partials, parts, signals.width, recurrence, term);
  }
  return true;
}

// False if it was interrupted.
bool run_recurrence(const ThreadPool& pool, const Operator& op, const Signals& signals,
                    const Recurrence& recurrence, Workspace& workspace) {
  if (recurrence.form == Form::kAdjoint) {
    const auto run = signals.dtype == Dtype::kFloat64 ? run_adjoint<double> : run_adjoint<float>;
    return run(pool, op, signals, recurrence, workspace);
  }
  const Kernels& kernels = selected_kernels();
  const int64_t steps = recurrence.terms - 1, step_work = work_of(op.csr, signals);

  // With signals enough to balance, each runs all its orders while it is in one core's cache.
  const int64_t workers = workers_for(pool, step_work * steps);
  if (signals.batch % workers == 0 || signals.batch >= 4 * workers) {
    const Signals for_workers{signals.dtype, workers, signals.width};
    const Dense slots = allocate_scratch(recurrence, op.csr.rows, for_workers, workspace).odd;
    // A round gives each worker some whole signals, or some steps of one.
    const int64_t round_signals = workers * per_round(step_work / signals.batch * steps);
    const int64_t round_steps = per_round(step_work / signals.batch);
    for (int64_t first = 0; first < signals.batch; first += round_signals) {
      const int64_t count = std::min(round_signals, signals.batch - first);
      for (int64_t begin = 0; begin < steps; begin += round_steps) {
        if (first + begin > 0 && interrupted()) return false;
        share_tasks(pool, workers, count, [&](int64_t task, int64_t worker) {
          const int64_t slot = round_steps < steps ? task : worker;
          void* const own = advanced(slots, slot * slots.batch_stride, signals.dtype).data;
          const Scratch scratch{{own, 0, signals.width}, {}};
          const Block block{first + task, {0, op.csr.rows}, {0, signals.width}};
          for (int64_t index = begin; index < std::min(begin + round_steps, steps); ++index) {
            run_step(kernels, op, signals, recurrence, index, scratch, block);
          }
        });
      }
    }
    return true;
  }

  const Scratch scratch = allocate_scratch(recurrence, op.csr.rows, signals, workspace);
  const int64_t round_steps = per_round(ceil_div(step_work, workers_for(pool, step_work)));
  for (int64_t index = 0; index < steps; ++index) {
    if (index > 0 && index % round_steps == 0 && interrupted()) return false;
    for_each_block(pool, op.csr, signals, [&](const Block& block) {
      run_step(kernels, op, signals, recurrence, index, scratch, block);
    });
  }
  return true;
}

// Threads that share out rows read what the others wrote in every step, which is several times
// slower between cores that share no cache. With columns of its own, a thread needs no one else.
bool takes_panels(const ThreadPool& pool, const Csr& csr, const Signals& signals,
                  const Recurrence& recurrence) {
  return pool.size > 1 && signals.batch == 1 && signals.width % (kPanelColumns * pool.size) == 0 &&
         csr.rows * row_bytes(signals) <= pool.size * kMostPanelBytes && recurrence.terms > 3 &&
         recurrence.form != Form::kAdjoint && !recurrence.bias && !recurrence.per_column;
}

}  // namespace

void Engine::recurrence(const Operator& op, const Signals& signals, const Recurrence& recurrence,
                        Workspace& workspace) const {
  if (Folding::pays(signals) && !recurrence.per_column) {
    const Folding folding(pool, signals, workspace);
    const auto spread = [&](const Dense& dense, Form stacked_in) {
      const int64_t terms = recurrence.form == stacked_in ? recurrence.terms : 1;
      return Spread{dense, op.csr.rows, terms, recurrence.term_stride};
    };
    const Spread output = spread(recurrence.output, Form::kBasis);
    Recurrence folded = recurrence;
    folded.input = folding.fold(spread(recurrence.input, Form::kClenshaw));
    folded.partner = folding.fold({recurrence.partner, op.csr.rows});
    folded.output = folding.allocate(output);
    if (recurrence.form != Form::kFilter) folded.term_stride = folding.term_stride(op.csr.rows);
    folded.bias = folding.repeat_bias(recurrence.bias);
    if (!run_recurrence(pool, op, folding.folded_signals(), folded, workspace)) return;
    return folding.unfold(folded.output, output);
  }

  if (takes_panels(pool, op.csr, signals, recurrence)) {
    const Signals panels{signals.dtype, pool.size, signals.width / pool.size};
    Recurrence by_panel = recurrence;
    by_panel.input.batch_stride = by_panel.output.batch_stride = panels.width;
    run_recurrence(pool, op, panels, by_panel, workspace);
    return;
  }
  run_recurrence(pool, op, signals, recurrence, workspace);
}

}  // namespace gcnkern::cpu
