// The walk that maps edges: a tile of each row's own inputs stays in registers across its entries.
#pragma once

#include "cpu/operands.h"

namespace gcnkern::cpu {
namespace {

// A tile for a width of one. The normalisers scale each weight by a product of two scalars.
template <typename T>
struct OneLane {
  using Element = T;
  using Acc = T;
  using Vec = T;
  static constexpr int kCount = 1, kLanes = 1, kWidth = 1;

  static GCNKERN_INLINE T load(const T* row, int) { return *row; }
  static GCNKERN_INLINE void prefetch(const T*) {}
};

// A sum is added to the output, unless this is the first tile to reach it.
template <typename Op, bool kRepeats = false, typename Tile>
__attribute__((noinline)) void map_tiles(const Tile tile, const Walk& walk, const Block& block,
                                         Range run, bool prefetch) {
  using Vec = typename Tile::Vec;
  constexpr int kEntriesAhead = 12;
  const int32_t* offsets = walk.csr.offsets;
  const int64_t prefetch_limit = prefetch ? walk.csr.entries - kEntriesAhead : -1;
  const int64_t width = kRepeats ? run.end - run.begin : 1;
  const bool starts = block.signal == 0 && run.begin == 0;
  Terms<Op, Tile> terms(walk, block.signal, run.begin);
  const Access<Op, kInputCount<Op>, Tile> output(walk, block.signal, run.begin);

  const Range rows = block.rows;
  int64_t end = offsets[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t begin = end;
    end = offsets[row + 1];
    const bool looks_ahead = end <= prefetch_limit;
    for (int64_t shift = 0; shift < width; shift += Tile::kWidth) {
      const bool overwrites = starts && shift == 0;
      terms.enter(tile, row, shift);
      for (int64_t entry = begin; entry < end; ++entry) {
        if (__builtin_expect(looks_ahead, false)) terms.prefetch(entry + kEntriesAhead);
        const Site<Vec> at = terms.site(entry);
        auto* const target = output.address(at);
        if constexpr (kHolds<Op, kInputCount<Op>> == Holds::kNumber) {
          // Over winners the sum starts from +0, so that no edge gets a gradient of -0.
          Vec sum = kHasWinners<Op> ? Vec{} : terms.term(tile, at, 0).alone();
          GCNKERN_UNROLL
          for (int v = !kHasWinners<Op>; v < Tile::kCount; ++v) {
            sum = terms.term(tile, at, v).added_to(sum);
          }
          *target = overwrites ? sum_lanes(sum) : *target + sum_lanes(sum);
        } else {
          Vec scores[Tile::kCount];
          GCNKERN_UNROLL
          for (int v = 0; v < Tile::kCount; ++v) scores[v] = terms.term(tile, at, v).alone();
          tile.store(target, scores);
        }
      }
    }
  }
}

template <typename Op, typename T>
void map_edges(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  constexpr bool kSums = kHolds<Op, kInputCount<Op>> == Holds::kNumber;
  if constexpr (kSums && !kHasWinners<Op> && std::is_floating_point_v<T>) {
    if (signals.batch * signals.width == 1) {
      return map_tiles<Op>(OneLane<T>{}, walk, block, {0, 1}, false);
    }
  }
  for_each_run<T, Op::kIsTuned>(block.columns, [&](auto tile, Range run) {
    if (run.end - run.begin <= tile.kWidth) return map_tiles<Op>(tile, walk, block, run, prefetch);
    map_tiles<Op, kIsWidest<decltype(tile), Op::kIsTuned>>(tile, walk, block, run, prefetch);
  });
}

}  // namespace
}  // namespace gcnkern::cpu
