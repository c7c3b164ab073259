#include "cpu/schedule.h"

#include <cstring>

#include "cpu/tasks.h"

namespace gcnkern::cpu {
namespace {

// Up to this width, a mispredicted end of a row costs more than its cache misses.
constexpr int64_t kNarrowBytes = 64;
// Longer windows have fewer changes of length, but scatter the rows further.
constexpr int64_t kLengthWindow = 512, kNeighbourWindow = 128;
// The rows that the model of a cache holds: those of 64 floats that fit in a small L2.
constexpr int64_t kCachedRows = 1600;
// A row that is written out of order costs about as much as fetching this, or else a whole row.
constexpr double kScatterBytes = 450;

// Where the parts of a plan start. The first two words are the misses saved and the inner rows.
struct Layout {
  Layout(const Csr& csr, Dtype dtype)
      : columns(values + csr.entries * accumulator_size(dtype) / 4),
        offsets(columns + csr.entries),
        nodes(offsets + csr.rows + 1),
        size(nodes + csr.rows + kMostRowsAhead) {}

  const int64_t values = 16, columns, offsets, nodes, size;
};

struct Schedule {
  Visit visit;
  float misses_saved = 0;
};

// A plan of another size is empty, or CUDA's.
Schedule schedule_of(const Operator& op, Dtype dtype) {
  const Layout at(op.csr, dtype);
  const int32_t* const plan = op.csr.plan;
  if (op.csr.plan_size != at.size) return {{op}};
  const Csr csr{plan + at.offsets, plan + at.columns, nullptr,       0,
                op.csr.rows,       op.csr.cols,       op.csr.entries};
  Schedule schedule{{{csr, plan + at.values, op.diagonal}, plan + at.nodes, plan[1]}};
  std::memcpy(&schedule.misses_saved, plan, sizeof(float));
  return schedule;
}

RowOrder search_for_neighbours(const Csr& csr) {
  const double given = misses_per_row(csr, given_order(csr.rows), kCachedRows);
  // An order must save a third of the misses, and none can save a row's first.
  const double least_saved = given / 3;
  RowOrder best;
  if (given - 1 < least_saved) return best;
  for (const auto search : {breadth_first_order, community_order}) {
    Nodes nodes = search(csr);
    const double saved = given - misses_per_row(csr, nodes, kCachedRows);
    if (saved > std::max<double>(least_saved, best.misses_saved)) {
      best = {std::move(nodes), static_cast<float>(saved)};
    }
  }
  return best;
}

// Puts the rows that are not inner at the end, and counts the others.
int32_t move_outer_rows_back(const Csr& csr, Nodes& nodes) {
  const auto is_inner = [&](int32_t node) {
    return std::all_of(csr.columns + csr.offsets[node], csr.columns + csr.offsets[node + 1],
                       [&](int32_t column) { return column < csr.cols - kLastRows; });
  };
  return std::stable_partition(nodes.begin(), nodes.end(), is_inner) - nodes.begin();
}

}  // namespace

RowOrder choose_order(const Csr& csr, int64_t row_bytes, bool searches) {
  RowOrder order;
  if (searches && csr.rows == csr.cols && csr.rows > kCachedRows)
    order = search_for_neighbours(csr);
  if (!order.nodes.empty()) {
    sort_by_length(csr, order.nodes, kNeighbourWindow);
  } else if (row_bytes <= kNarrowBytes) {
    sort_by_length(csr, order.nodes = given_order(csr.rows), kLengthWindow);
    order.inner_rows = move_outer_rows_back(csr, order.nodes);
  }
  return order;
}

int64_t schedule_size(const Csr& csr, Dtype dtype) { return Layout(csr, dtype).size; }

void write_schedule(const Operator& op, Dtype dtype, const RowOrder& order, int32_t* plan) {
  const Layout at(op.csr, dtype);
  const int64_t bytes = accumulator_size(dtype);
  std::fill_n(plan, at.values, 0);
  std::memcpy(plan, &order.misses_saved, sizeof(float));
  plan[1] = order.inner_rows;
  std::fill_n(std::copy(order.nodes.begin(), order.nodes.end(), plan + at.nodes), kMostRowsAhead,
              0);
  int32_t* offset = plan + at.offsets;
  *offset = 0;
  for (const int32_t node : order.nodes) {
    const int32_t begin = op.csr.offsets[node], length = op.csr.offsets[node + 1] - begin;
    std::copy_n(op.csr.columns + begin, length, plan + at.columns + *offset);
    std::copy_n(static_cast<const char*>(op.values) + begin * bytes, length * bytes,
                reinterpret_cast<char*>(plan + at.values) + *offset * bytes);
    offset[1] = offset[0] + length;
    ++offset;
  }
}

Visit visit_of(const Operator& op, const Signals& signals) {
  const auto [visit, saved] = schedule_of(op, signals.dtype);
  const int64_t bytes = row_bytes(signals);
  const bool misses = op.csr.cols * bytes > kCoreCacheBytes;
  const double cost = std::max(kScatterBytes / bytes, 1.0);
  const bool pays = saved > 0 ? misses && saved >= cost : bytes <= kNarrowBytes;
  return pays ? visit : Visit{op};
}

std::optional<Renumbered> renumbered(const ThreadPool& pool, const Operator& op, Dtype dtype,
                                     Workspace& workspace) {
  const Schedule schedule = schedule_of(op, dtype);
  if (schedule.misses_saved == 0) return std::nullopt;
  const Csr& csr = schedule.visit.op.csr;
  const int32_t* const nodes = schedule.visit.nodes;
  auto* const places = static_cast<int32_t*>(workspace.allocate(csr.rows * sizeof(int32_t)));
  auto* const columns = static_cast<int32_t*>(workspace.allocate(csr.entries * sizeof(int32_t)));
  for (int64_t row = 0; row < csr.rows; ++row) places[nodes[row]] = row;
  share_evenly(pool, csr.entries, workers_for(pool, csr.entries), [&](Range part, int64_t) {
    for (int64_t at = part.begin; at < part.end; ++at) columns[at] = places[csr.columns[at]];
  });
  Renumbered result{schedule.visit.op, nodes, places};
  result.op.csr.columns = columns;
  if (!op.diagonal) return result;
  with_word(accumulator_size(dtype), [&](auto word) {
    using Word = decltype(word);
    auto* const diagonal = static_cast<Word*>(workspace.allocate(csr.rows * sizeof word));
    for (int64_t row = 0; row < csr.rows; ++row) {
      diagonal[row] = static_cast<const Word*>(op.diagonal)[nodes[row]];
    }
    result.op.diagonal = diagonal;
  });
  return result;
}

}  // namespace gcnkern::cpu
