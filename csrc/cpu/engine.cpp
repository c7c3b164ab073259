// Runs the walks, the comparison and the elementwise kernels on the threads.
#include "cpu/engine.h"

#include <cstring>

#include "cpu/dropout.h"
#include "cpu/folding.h"
#include "cpu/schedule.h"
#include "cpu/softplus.h"
#include "cpu/tasks.h"

namespace gcnkern::cpu {

void Engine::spmm(const Operator& op, const Signals& signals, const Step& step,
                  Workspace& workspace) const {
  if (Folding::pays(signals)) {
    const Folding folding(pool, signals, workspace);
    const Spread y{step.y, op.csr.rows};
    Step folded = step;
    folded.x = folding.fold({step.x, op.csr.cols});
    folded.p = folding.fold({step.p, op.csr.rows});
    folded.q = folding.fold({step.q, op.csr.rows});
    folded.y = folding.allocate(y);
    folded.bias = folding.repeat_bias(step.bias);
    spmm(op, folding.folded_signals(), folded, workspace);
    return folding.unfold(folded.y, y);
  }

  const Kernels& kernels = kernels_for(signals);
  const Visit visit = visit_of(op, signals);
  const bool prefetch = should_prefetch(op.csr, signals) && !reads_in_order(op.csr, signals);
  const bool streams = step.y.data != step.q.data && should_stream(op.csr.rows, signals, step.y);
  for_each_block(pool, visit.op.csr, signals, [&](Block block) {
    block.streams = streams;
    kernels.spmm(visit.op, signals.dtype, step, visit.block(block), prefetch);
  });
}

// For each 32-bit word of a row of accumulators, the word of a row of heads that it takes. The last
// head runs on past the width, for any vector that ends there.
static std::vector<int32_t> head_words_of(const Walk& walk, const Signals& signals) {
  const int64_t words = accumulator_size(signals.dtype) / 4, overhang = 16;
  std::vector<int32_t> table((signals.width + overhang) * words);
  for (int64_t head = 0, at = 0; head < walk.heads; ++head) {
    const int64_t end = head + 1 < walk.heads ? at + walk.head_width * words : table.size();
    for (; at < end; ++at) table[at] = head * words + (at & (words - 1));
  }
  return table;
}

void Engine::walk(Walk walk, const Signals& signals, Workspace&) const {
  const auto head_words = walk.head_width ? head_words_of(walk, signals) : std::vector<int32_t>();
  walk.head_words = head_words.data();
  Csr gathered = walk.csr;  // as if all the rows that it fetches lay in one operand
  gathered.cols = 0;
  bool sums_signals = false, streams = false;
  Operations::visit(walk, [&](auto op) {
    const Dense* dense = walk.operands;
    for (const Operand& input : decltype(op)::Functor::kInputs) {
      if ((dense++)->row_stride == 0 || input.holds == Holds::kHeads || input.by == By::kRow)
        continue;
      gathered.cols += input.by == By::kColumn ? walk.csr.cols : walk.csr.entries;
    }
    sums_signals = op.kOutputs[0].holds != Holds::kFeatures;
    const int64_t rows = op.kMapsEdges ? walk.csr.entries : walk.csr.rows;
    streams = !sums_signals && should_stream(rows, signals, *dense);
  });
  const auto kernel = selected_kernels().walk;
  const bool prefetch = should_prefetch(gathered, signals);
  // One task then takes all the signals of its rows, in their order.
  const int64_t in_turn = sums_signals ? signals.batch : 1;
  const Signals joined{signals.dtype, signals.batch / in_turn, signals.width * in_turn};
  for_each_block(pool, walk.csr, joined, [&](const Block& block) {
    for (int64_t turn = 0; turn < in_turn; ++turn) {
      kernel(walk, signals, {block.signal + turn, block.rows, {0, signals.width}, streams},
             prefetch);
    }
  });
}

bool Engine::same(const Comparison& work, Workspace&) const {
  const int64_t workers = workers_for(pool, work.lines * work.length / 4);
  std::atomic<bool> differs = false;
  share_tasks(pool, workers, work.lines * workers, [&](int64_t task, int64_t) {
    const int64_t line = task % work.lines, part = task / work.lines;
    const int64_t begin = work.length * part / workers, end = work.length * (part + 1) / workers;
    with_word(work.element_bytes, [&](auto difference) {
      using Word = decltype(difference);
      const auto at = [&](int matrix, int64_t index) {
        return &work.at<Word>(matrix, line, index);
      };
      if (work.stride[0] == 1 && work.stride[1] == 1) {
        difference = std::memcmp(at(0, begin), at(1, begin), (end - begin) * sizeof(Word)) != 0;
      } else {
        for (int64_t index = begin; index < end; ++index)
          difference |= *at(0, index) ^ *at(1, index);
      }
      if (difference) differs = true;
    });
  });
  return !differs;
}

template <typename Work>
static void run_elementwise(const ThreadPool& pool, const Work& work,
                            void (*kernel)(const Work&, Range)) {
  // Less work does not repay waking a thread.
  constexpr int64_t kTasksPerWorker = 2;
  const int64_t tasks = ceil_div(work.size, kDropoutTask);
  const int64_t workers = std::min(pool.size, tasks / kTasksPerWorker);
  share_tasks(pool, workers, tasks, [&](int64_t task, int64_t) {
    kernel(work, {task * kDropoutTask, std::min((task + 1) * kDropoutTask, work.size)});
  });
}

void run_dropout(const ThreadPool& pool, const Dropout& dropout) {
  run_elementwise(pool, dropout, selected_kernels().dropout);
}

void run_softplus(const ThreadPool& pool, const Softplus& softplus) {
  run_elementwise(pool, softplus, selected_kernels().softplus);
}

}  // namespace gcnkern::cpu
