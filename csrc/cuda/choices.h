// Chooses each launch from the pattern's size, the width and the device. Never from a timing, and
// never from the plan's length, so that the order of every sum is the same on every run.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "cuda/kernels.h"

namespace gcnkern::cuda {

constexpr int kWarpLog2 = 5;
constexpr int kPackBytes = 16;
constexpr int kSectorBytes = 32;
// Loads that a lane issues before it uses the first.
constexpr int kInFlight = 4;

// Adjacent threads of a warp that share a piece of work: `splits` groups of `lanes`. The lanes of
// a group hold adjacent packs of a feature row; the groups share out the terms of a sum.
struct Team {
  int lanes_log2, splits_log2;

  GCNKERN_INLINE int lanes() const { return 1 << lanes_log2; }
  GCNKERN_INLINE int splits() const { return 1 << splits_log2; }
  GCNKERN_INLINE int size_log2() const { return lanes_log2 + splits_log2; }
  GCNKERN_INLINE int size() const { return 1 << size_log2(); }
  GCNKERN_INLINE Team whole_warp() const { return {lanes_log2, kWarpLog2 - lanes_log2}; }
};

// The most elements, within 16 bytes, that every access to these operands can move at once.
inline int pack_size(const Signals& signals, std::initializer_list<Dense> operands,
                     int64_t other_stride = 0) {
  const uint64_t size = element_size(signals.dtype);
  uint64_t bits = kPackBytes | (signals.width | other_stride) * size;
  for (const Dense& dense : operands) {
    bits |=
        reinterpret_cast<uintptr_t>(dense.data) | (dense.batch_stride | dense.row_stride) * size;
  }
  return static_cast<int>((bits & (~bits + 1)) / size);
}

inline int lanes_log2_covering(int64_t packs) {
  int lanes_log2 = 0;
  while (lanes_log2 < kWarpLog2 && (1 << lanes_log2) < packs) ++lanes_log2;
  return lanes_log2;
}

inline bool keeps_busy(const Context& context, int64_t threads) {
  return threads >= int64_t{context.device.multiprocessors} * context.tuning.busy_threads;
}

// Rows of this many entries or more are split, into segments of at least half as many. A power of
// two starts a length class, so the split rows come first in the plan.
inline uint32_t choose_split_row(const Context& context, int64_t entries) {
  const Tuning& tuning = context.tuning;
  const int64_t segments = std::min<int64_t>(
      int64_t{context.device.multiprocessors} * tuning.segments_per_multiprocessor,
      kMostSplitSegments / 2);
  int64_t split_row = 2 * kListedRow;
  while (split_row < tuning.min_split_row || split_row * segments < entries) split_row *= 2;
  return split_row;
}

// Starts a length class, so that the rows which reach it come first in the plan.
inline uint32_t long_row_near(int64_t entries) {
  return shortest_of_class(std::clamp<int64_t>(entries, kListedRow, kAlwaysLongRow));
}

// Whether to gather from a copy of x whose rows are whole packs of 16 bytes, where x allows only
// `pack` elements. The copy is a launch of its own, which a small graph would not repay.
inline bool pads_features(const Context& context, const Csr& csr, const Signals& signals,
                          int pack) {
  const int64_t size = element_size(signals.dtype);
  return pack * size < kPackBytes && signals.width * size > kPackBytes && csr.entries > 0 &&
         csr.entries >= csr.cols * context.tuning.min_padded_degree &&
         keeps_busy(context, csr.entries * signals.batch);
}

inline bool streams_entries(const Context& context, const Csr& csr, const Signals& signals) {
  const int64_t bytes = csr.entries * (sizeof(int32_t) + accumulator_size(signals.dtype));
  return bytes * 100 > int64_t{context.device.l2_bytes} * context.tuning.streamed_l2_percent;
}

struct StepChoice {
  Team team;
  int64_t tiles;      // of team.lanes() packs each, across the width
  uint32_t long_row;  // rows of this many entries or more are left to the plan's segments
};

// The widest tile of x that stays in L2: of 512, 256 and 128 bytes, 90,000 nodes get 256 under a
// budget of 25 MB. A tile that misses by far gains nothing from being narrow.
inline int tile_lanes_log2(const Context& context, const Csr& csr, int64_t packs, int pack_bytes) {
  const Tuning& tuning = context.tuning;
  const int widest = lanes_log2_covering(packs);
  if (csr.entries < csr.cols * tuning.min_tiled_degree) return widest;
  const int64_t budget = int64_t{context.device.l2_bytes} * tuning.l2_percent / 100;
  const auto footprint = [&](int lanes_log2) { return csr.cols * (pack_bytes << lanes_log2); };
  int lanes_log2 = widest;
  while (footprint(lanes_log2) > budget &&
         (pack_bytes << lanes_log2) >= 2 * tuning.min_tile_bytes) {
    --lanes_log2;
  }
  return footprint(lanes_log2) <= 2 * budget ? lanes_log2 : widest;
}

inline StepChoice choose_step(const Context& context, const Csr& csr, const Signals& signals,
                              int pack) {
  const Tuning& tuning = context.tuning;
  const int64_t packs = ceil_div(signals.width, pack);
  Team team{tile_lanes_log2(context, csr, packs, pack * element_size(signals.dtype)), 0};
  // 41 packs take three tiles of 16 lanes rather than two of 32.
  const int64_t lanes = ceil_div(packs, kWarpSize) * kWarpSize;
  if (team.lanes() == kWarpSize && packs > kWarpSize && lanes - packs >= kWarpSize / 2 &&
      packs * 100 < lanes * tuning.min_lane_percent) {
    --team.lanes_log2;
  }
  const int64_t tiles = ceil_div(packs, team.lanes());
  const auto busy = [&] {
    return keeps_busy(context, csr.rows * tiles * signals.batch * team.size());
  };
  while (team.size() < kWarpSize) {
    // A team narrower than kInFlight would read its indices a few bytes at a time.
    const int share = busy() && team.size() >= kInFlight ? tuning.entries_per_split : 1;
    if (csr.entries < csr.rows * 2 * team.splits() * share) break;
    ++team.splits_log2;
  }
  int64_t long_row = tuning.long_row_per_split * team.splits();
  if (busy()) long_row = std::max(long_row, tuning.long_row_per_mean * csr.entries / csr.rows);
  return {team, tiles, long_row_near(long_row)};
}

struct PanelChoice {
  int pack;
  int lanes_log2;
  int64_t tiles;
  int staged;  // the leading entries of each row that are copied to shared memory
  int threads;
  int shared_bytes;
};

// The last two terms, and for a filter the input, which every order adds again.
GCNKERN_INLINE int panel_buffers(Form form) { return form == Form::kFilter ? 3 : 2; }

// Absent when a chain of steps is the better way: the graph does not fit in shared memory, or
// there are too few columns to occupy the device with a block for each panel.
inline std::optional<PanelChoice> choose_panel(const Context& context, const Csr& csr,
                                               const Signals& signals, const Recurrence& r) {
  if (r.terms < 3 || r.form == Form::kAdjoint || r.has_ring()) return std::nullopt;
  const Tuning& tuning = context.tuning;
  const int64_t sum_bytes = accumulator_size(signals.dtype);
  const int64_t column_bytes = csr.rows * panel_buffers(r.form) * sum_bytes;
  const int64_t slot_bytes = csr.rows * (sum_bytes + sizeof(int32_t));
  const int64_t mean_degree = ceil_div(csr.entries, csr.rows);
  const auto fits = [&](int64_t columns) {
    return columns * column_bytes + mean_degree * slot_bytes <= context.device.shared_bytes;
  };
  const auto panels = [&](int64_t columns) {
    return signals.batch * ceil_div(signals.width, columns);
  };
  const auto occupies = [&](int64_t columns, int percent) {
    return panels(columns) * 100 >= int64_t{context.device.multiprocessors} * percent;
  };
  if (!fits(1) || !occupies(1, tuning.min_panel_percent)) return std::nullopt;

  const int widest_pack =
      std::min<int>(pack_size(signals, {r.input, r.output}, r.term_stride), kPackBytes / sum_bytes);
  int columns = 1;
  while (columns < std::min<int64_t>(signals.width, widest_pack * kWarpSize) && fits(2 * columns) &&
         occupies(2 * columns, tuning.wide_panel_percent)) {
    columns *= 2;
  }
  // A panel narrower than a pack wastes most of each memory sector. That is the price of filling
  // the device, but with more panels than multiprocessors, or with few launches to save, it buys
  // nothing.
  const bool narrow = columns < std::min<int64_t>(signals.width, kPackBytes / sum_bytes);
  if (narrow && panels(columns) > 2 * context.device.multiprocessors) return std::nullopt;
  if (narrow && r.terms < tuning.min_narrow_terms) return std::nullopt;
  if (panels(columns) > INT32_MAX) return std::nullopt;

  const int pack = std::min(columns, widest_pack);
  const int lanes_log2 = lanes_log2_covering(columns / pack);
  const int64_t spare_slots = (context.device.shared_bytes - columns * column_bytes) / slot_bytes;
  const int64_t staged = std::min(spare_slots, mean_degree + mean_degree / 2);
  // As many rounds over the cells as the largest block needs, but all equally full.
  const int64_t cell_warps = ceil_div(csr.rows << lanes_log2, kWarpSize);
  const int64_t warps = ceil_div(cell_warps, ceil_div(cell_warps, tuning.panel_warps));
  return PanelChoice{pack,
                     lanes_log2,
                     ceil_div(signals.width, columns),
                     static_cast<int>(staged),
                     static_cast<int>(warps * kWarpSize),
                     static_cast<int>(columns * column_bytes + staged * slot_bytes)};
}

struct SampleChoice {
  Team team;         // its groups split the batch
  int entries_log2;  // that one team computes
};

// A team is one thread, or at least kInFlight. Over winners a thread's loads wait for one another,
// so two threads' work gets idle lanes rather than one thread.
inline SampleChoice choose_sample(const Context& context, const Csr& csr, const Signals& signals,
                                  int pack, bool over_winners) {
  Team team{lanes_log2_covering(signals.width / pack), 0};
  while (team.size() < kWarpSize && 2 * team.splits() <= signals.batch) ++team.splits_log2;
  if (over_winners && team.size() == 2) ++team.lanes_log2;
  if (team.size() < kInFlight) return {{0, 0}, 0};
  int entries_log2 = team.size_log2();
  while ((1 << entries_log2) > kInFlight &&
         !keeps_busy(context, csr.entries << (team.size_log2() - entries_log2))) {
    --entries_log2;
  }
  return {team, entries_log2};
}

}  // namespace gcnkern::cuda
