// Checks an edge list, and sorts it stably by counting.
#include <utility>

#include "cpu/engine.h"

namespace gcnkern::cpu {
namespace {

constexpr int64_t kEntriesPerThread = 1 << 15;

enum Flag : unsigned { kOutOfRange = 1, kHasLoops = 2, kRowsDescend = 4, kColumnsDescend = 8 };

// Flags come from sign bits, since the baseline's vectors cannot compare 64-bit integers.
template <typename Index>
unsigned survey(const Preparation& work, Range part) {
  using Word = std::make_unsigned_t<Index>;
  const Word* rows = static_cast<const Word*>(work.by_row.keys);
  const Word* columns = static_cast<const Word*>(work.by_column.keys);
  const Word last_row = work.by_row.rows - 1, last_column = work.by_column.rows - 1;
  Word outside = 0, loop = 0, rows_descend = 0, columns_descend = 0;
  for (int64_t edge = part.begin; edge < part.end; ++edge) {
    const Word row = rows[edge], column = columns[edge];
    outside |= row | column | (last_row - row) | (last_column - column);
    loop |= (row ^ column) - 1;
  }
  for (int64_t edge = std::max<int64_t>(part.begin, 1); edge < part.end; ++edge) {
    rows_descend |= rows[edge] - rows[edge - 1];
    columns_descend |= columns[edge] - columns[edge - 1];
  }
  const auto flag = [](Word bits, Flag which) { return static_cast<Index>(bits) < 0 ? which : 0u; };
  return flag(outside, kOutOfRange) | flag(loop, kHasLoops) | flag(rows_descend, kRowsDescend) |
         flag(columns_descend, kColumnsDescend);
}

template <typename Index>
void copy_sorted(const ThreadPool& pool, const Side& side, int64_t entries, int64_t parts) {
  const Index* keys = static_cast<const Index*>(side.keys);
  const Index* others = static_cast<const Index*>(side.others);
  std::fill_n(side.offsets, side.rows + 1, 0);
  share_evenly(pool, entries, parts, [&](Range part, int64_t) {
    for (int64_t edge = part.begin; edge < part.end; ++edge) {
      side.columns[edge] = static_cast<int32_t>(others[edge]);
      side.order[edge] = static_cast<int32_t>(edge);
    }
    // A row's last edge leaves its end. The part that has that edge is the only one to write it.
    int64_t end = part.end;
    while (end > part.begin && part.end < entries && keys[end - 1] == keys[part.end]) --end;
    for (int64_t edge = part.begin; edge < end; ++edge) side.offsets[keys[edge] + 1] = edge + 1;
  });
  int32_t end = 0;
  for (int64_t row = 1; row <= side.rows; ++row) {
    side.offsets[row] = end = std::max(end, side.offsets[row]);
  }
}

// Each part of the list counts its own rows, so that the parts can be placed independently.
template <typename Index>
void sort_by_counting(const ThreadPool& pool, const Side& side, int64_t entries, int64_t parts,
                      Workspace& workspace) {
  const Index* keys = static_cast<const Index*>(side.keys);
  const Index* others = static_cast<const Index*>(side.others);
  const int64_t rows = side.rows;
  // No more counters than entries, however many threads there are.
  parts = std::clamp<int64_t>(entries / rows, 1, parts);
  // The last part's cursors end as the rows' ends, so they live in the offsets.
  auto* const spare = static_cast<int32_t*>(
      parts > 1 ? workspace.allocate((parts - 1) * rows * sizeof(int32_t)) : nullptr);
  const auto counters = [&](int64_t part) {
    return part + 1 == parts ? side.offsets + 1 : spare + part * rows;
  };

  share_evenly(pool, entries, parts, [&](Range part, int64_t index) {
    int32_t* counts = counters(index);
    std::fill_n(counts, rows, 0);
    for (int64_t edge = part.begin; edge < part.end; ++edge) ++counts[keys[edge]];
  });

  int32_t placed = side.offsets[0] = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t part = 0; part + 1 < parts; ++part) {
      placed += std::exchange(spare[part * rows + row], placed);
    }
    placed += std::exchange(side.offsets[row + 1], placed);
  }

  share_evenly(pool, entries, parts, [&](Range part, int64_t index) {
    int32_t* next_slot = counters(index);
    for (int64_t edge = part.begin; edge < part.end; ++edge) {
      const int32_t slot = next_slot[keys[edge]]++;
      side.columns[slot] = static_cast<int32_t>(others[edge]);
      side.order[slot] = static_cast<int32_t>(edge);
    }
  });
}

template <typename Index>
Findings prepare_as(const ThreadPool& pool, const Preparation& work, Workspace& workspace) {
  const int64_t parts = std::clamp<int64_t>(work.entries / kEntriesPerThread, 1, pool.size);
  std::atomic<unsigned> flags = 0;
  share_evenly(pool, work.entries, parts,
               [&](Range part, int64_t) { flags |= survey<Index>(work, part); });
  if (flags & kOutOfRange) return {false, true};

  const auto sort = [&](const Side& side, Flag descends) {
    if (flags & descends)
      return sort_by_counting<Index>(pool, side, work.entries, parts, workspace);
    copy_sorted<Index>(pool, side, work.entries, parts);
  };
  sort(work.by_row, kRowsDescend);
  if (work.by_column.offsets) sort(work.by_column, kColumnsDescend);
  return {true, (flags & kHasLoops) != 0};
}

}  // namespace

Findings Engine::prepare(const Preparation& work, Workspace& workspace) const {
  return work.wide_indices ? prepare_as<int64_t>(pool, work, workspace)
                           : prepare_as<int32_t>(pool, work, workspace);
}

}  // namespace gcnkern::cpu
