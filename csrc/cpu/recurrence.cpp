// Runs a recurrence's steps on the threads, with chances to stop between them.
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/engine.h"
#include "cpu/folding.h"
#include "cpu/schedule.h"
#include "cpu/tasks.h"

namespace gcnkern::cpu {
namespace {

// A thread's work between two chances to stop: 10 ms from its cache, or 100 ms from memory.
constexpr int64_t kWorkPerRound = 1 << 24;
// Few enough to stay in cache, and enough that one thread joins their dots in no time.
constexpr int64_t kStripRows = 128;
// Beyond a core's own cache, narrower rows cost more than the sharing that they save.
constexpr int64_t kMostPanelBytes = 512 << 10;
// Fewer steps do not repay moving the input to new numbers, and the output back.
constexpr int64_t kFewestStepsToRenumber = 5;

// Each row of `to` takes that of `from`, or else the one that the block's nodes name.
void copy_block(const Dense& from, const Dense& to, const Block& block, Dtype dtype) {
  constexpr int64_t kRowsAhead = 12, kMostPrefetched = 256;
  const auto at = [&](const Dense& dense, int64_t row) {
    const int64_t offset = block.signal * dense.batch_stride + row * dense.row_stride;
    return static_cast<char*>(advanced(dense, offset + block.columns.begin, dtype).data);
  };
  const auto source = [&](int64_t row) { return at(from, block.nodes ? block.nodes[row] : row); };
  const int64_t width = block.columns.end - block.columns.begin;
  const int64_t bytes = width * element_size(dtype), first = block.rows.begin;
  if (!block.nodes && from.row_stride == width && to.row_stride == width) {
    std::memcpy(at(to, first), at(from, first), (block.rows.end - first) * bytes);
    return;
  }
  for (int64_t row = first; row < block.rows.end; ++row) {
    if (block.nodes && row + kRowsAhead < block.rows.end) {
      const char* const later = source(row + kRowsAhead);
      for (int64_t line = 0; line < std::min(bytes, kMostPrefetched); line += 64) {
        __builtin_prefetch(later + line);
      }
    }
    std::memcpy(at(to, row), source(row), bytes);
  }
}

void run_step(const Visit& visit, const Signals& signals, const Recurrence& recurrence,
              int64_t index, const Scratch& scratch, const Block& block) {
  if (const Dense copy = copy_of_input(recurrence, scratch); index == 0 && copy.data) {
    copy_block(recurrence.input, copy, block, signals.dtype);
  }
  kernels_for(signals).spmm(visit.op, signals.dtype, step_at(recurrence, index, scratch, signals),
                            visit.block(block), should_prefetch(visit.op.csr, signals));
}

int64_t per_round(int64_t work) { return std::max<int64_t>(kWorkPerRound / work, 1); }

// Adds up the rows of `partials`, and unless the dots are per column, its columns too.
template <typename Acc>
void join_dots(const Acc* partials, int64_t parts, int64_t width, const Recurrence& recurrence,
               int64_t index) {
  std::vector<double> sums(width);
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t column = 0; column < width; ++column) sums[column] += *partials++;
  }
  Acc* dots = static_cast<Acc*>(recurrence.dots);
  if (recurrence.per_column) {
    std::copy(sums.begin(), sums.end(), dots + index * width);
  } else {
    dots[index] = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
}

// Makes and collects each term a strip at a time. The strips, and so the order of the dots' sums,
// follow from the shapes alone. If the terms are in new numbers, `places` has each node's.
template <typename Acc>
bool run_adjoint(const ThreadPool& pool, const Visit& visit, const Signals& signals,
                 const Recurrence& recurrence, const int32_t* places, Workspace& workspace) {
  const Operator& op = visit.op;
  const Kernels& kernels = selected_kernels();
  const int64_t rows = op.csr.rows, strips = ceil_div(rows, kStripRows);
  const int64_t parts = signals.batch * strips, work = work_of(op.csr, signals);
  const int64_t round_steps = per_round(ceil_div(work, workers_for(pool, work)));
  const Scratch scratch = allocate_scratch(recurrence, rows, signals, workspace);
  const int64_t filters = recurrence.filters, sums = parts * signals.width;
  auto* partials = static_cast<Acc*>(workspace.allocate(2 * filters * sums * sizeof(Acc)));
  for (int64_t term = 1; term < recurrence.terms; ++term) {
    if (term > 1 && (term - 1) % round_steps == 0 && interrupted()) return false;
    // Two terms are at hand, so the partner and the output are fetched once for both.
    const bool collects = term % 2 == 1 || term + 1 == recurrence.terms;
    // In any other order, no strip is ready before the whole term is.
    const bool by_strips = collects && !visit.nodes && !places;
    const auto make = [&](const Block& block) {
      run_step(visit, signals, recurrence, term - 1, scratch, block);
    };
    if (!by_strips) for_each_block(pool, op.csr, signals, make);
    if (!collects) continue;
    const int64_t first = term - term % 2, dots = (term + 1 - first) * filters;
    for_each_block(pool, op.csr, signals, [&](Block block) {
      block.nodes = places;
      // A task takes the strips that start among its rows.
      const int64_t end = ceil_div(block.rows.end, kStripRows);
      for (int64_t strip = ceil_div(block.rows.begin, kStripRows); strip < end; ++strip) {
        block.rows = {strip * kStripRows, std::min((strip + 1) * kStripRows, rows)};
        if (by_strips) make(block);
        for (int64_t dot = 0; dot < dots; ++dot) {
          kernels.collect(
              collection_at(recurrence, first + dot / filters, dot % filters, scratch, signals),
              signals.dtype, block,
              partials + dot * sums + (block.signal * strips + strip) * signals.width);
        }
      }
    });
    for (int64_t dot = 0; dot < dots; ++dot) {
      join_dots(partials + dot * sums, parts, signals.width, recurrence, first * filters + dot);
    }
  }
  return true;
}

// False if it was interrupted.
bool run_recurrence(const ThreadPool& pool, const Operator& planned, const Signals& signals,
                    const Recurrence& recurrence, Workspace& workspace,
                    const int32_t* places = nullptr) {
  const Visit visit = visit_of(planned, signals);
  const Operator& op = visit.op;
  if (recurrence.form == Form::kAdjoint) {
    const auto run = signals.dtype == Dtype::kFloat64 ? run_adjoint<double> : run_adjoint<float>;
    return run(pool, visit, signals, recurrence, places, workspace);
  }
  const Kernels& kernels = selected_kernels();
  const int64_t steps = recurrence.terms - 1, step_work = work_of(op.csr, signals);
  // A step, with what a bank mixes around it. `share` runs one pass on all the blocks.
  const auto advance = [&](int64_t index, const Scratch& scratch, const auto& share) {
    const auto mix_after = [&](int64_t done) {
      if (const auto mixing = mixing_after(recurrence, done, scratch, signals)) {
        share([&](const Block& block) { kernels.mix(*mixing, signals.dtype, block); });
      }
    };
    if (index == 0) mix_after(0);
    share([&](const Block& block) { run_step(visit, signals, recurrence, index, scratch, block); });
    mix_after(index + 1);
  };

  // With signals enough to balance, each runs all its orders while it is in one core's cache.
  const int64_t workers = workers_for(pool, step_work * steps);
  if (signals.batch % workers == 0 || signals.batch >= 4 * workers) {
    const Signals for_workers{signals.dtype, workers, signals.width};
    const Scratch slots = allocate_scratch(recurrence, op.csr.rows, for_workers, workspace);
    // A round gives each worker some whole signals, or some steps of one.
    const int64_t round_signals = workers * per_round(step_work / signals.batch * steps);
    const int64_t round_steps = per_round(step_work / signals.batch);
    for (int64_t first = 0; first < signals.batch; first += round_signals) {
      const int64_t count = std::min(round_signals, signals.batch - first);
      for (int64_t begin = 0; begin < steps; begin += round_steps) {
        if (first + begin > 0 && interrupted()) return false;
        share_tasks(pool, workers, count, [&](int64_t task, int64_t worker) {
          const Scratch scratch = slots.slot(round_steps < steps ? task : worker, signals.dtype);
          const Block block{first + task, {0, op.csr.rows}, {0, signals.width}};
          for (int64_t index = begin; index < std::min(begin + round_steps, steps); ++index) {
            advance(index, scratch, [&](const auto& pass) { pass(block); });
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
    advance(index, scratch, [&](const auto& pass) { for_each_block(pool, op.csr, signals, pass); });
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

// In new numbers, the rows that a step writes lie together as well as those that it reads.
void run_renumbered(const ThreadPool& pool, const Renumbered& graph, const Signals& signals,
                    const Recurrence& given, Workspace& workspace) {
  const Csr& csr = graph.op.csr;
  const int64_t elements = signals.batch * csr.rows * signals.width;
  const auto gather = [&](const Dense& from, int64_t stride, const Dense& to, int64_t count,
                          const int32_t* nodes) {
    for (int64_t index = 0; index < count; ++index) {
      for_each_block(pool, csr, signals, [&](Block block) {
        block.nodes = nodes;
        copy_block(advanced(from, index * stride, signals.dtype),
                   advanced(to, index * elements, signals.dtype), block, signals.dtype);
      });
    }
  };
  const auto spare = [&](int64_t count) {
    return Dense{workspace.allocate(count * elements * element_size(signals.dtype)),
                 csr.rows * signals.width, signals.width};
  };
  // An adjoint collects in the given numbers. A filter's output is free until the end.
  const bool collects = given.form == Form::kAdjoint;
  Recurrence moved = given;
  moved.input = collects || given.inputs() > 1 ? spare(given.inputs()) : given.output;
  moved.output = collects ? given.output : spare(given.outputs());
  if (given.has_ring()) moved.term_stride = elements;
  gather(given.input, given.term_stride, moved.input, given.inputs(), graph.nodes);
  if (run_recurrence(pool, graph.op, signals, moved, workspace, graph.places) && !collects) {
    gather(moved.output, elements, given.output, given.outputs(), graph.places);
  }
}

}  // namespace

void Engine::recurrence(const Operator& op, const Signals& signals, const Recurrence& recurrence,
                        Workspace& workspace) const {
  if (Folding::pays(signals) && !recurrence.per_column) {
    const Folding folding(pool, signals, workspace);
    const auto spread = [&](const Dense& dense, int64_t count) {
      return Spread{dense, op.csr.rows, count, recurrence.term_stride};
    };
    const Spread output = spread(recurrence.output, recurrence.outputs());
    Recurrence folded = recurrence;
    folded.input = folding.fold(spread(recurrence.input, recurrence.inputs()));
    folded.partner = folding.fold(spread(recurrence.partner, recurrence.filters));
    if (output.dense.data) folded.output = folding.allocate(output);
    if (recurrence.form != Form::kFilter) folded.term_stride = folding.term_stride(op.csr.rows);
    folded.bias = folding.repeat_bias(recurrence.bias);
    const bool is_done = run_recurrence(pool, op, folding.folded_signals(), folded, workspace);
    if (is_done && output.dense.data) folding.unfold(folded.output, output);
    return;
  }

  if (takes_panels(pool, op.csr, signals, recurrence)) {
    const Signals panels{signals.dtype, pool.size, signals.width / pool.size};
    Recurrence by_panel = recurrence;
    by_panel.input.batch_stride = by_panel.output.batch_stride = panels.width;
    run_recurrence(pool, op, panels, by_panel, workspace);
    return;
  }

  const bool is_filter = recurrence.form != Form::kBasis && recurrence.form != Form::kClenshaw;
  if (is_filter && recurrence.terms > kFewestStepsToRenumber &&
      op.csr.rows * row_bytes(signals) >= kCoreCacheBytes) {
    if (const auto graph = renumbered(pool, op, signals.dtype, workspace)) {
      return run_renumbered(pool, *graph, signals, recurrence, workspace);
    }
  }
  run_recurrence(pool, op, signals, recurrence, workspace);
}

}  // namespace gcnkern::cpu
