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
  static constexpr int kCount = 1, kLanes = 1, kWidth = 1, kBytes = sizeof(T);
  static constexpr bool kCanStream = false;

  static GCNKERN_INLINE T load(const T* row, int) { return *row; }
  static GCNKERN_INLINE void prefetch(const T*) {}
};

// A tile of whole rows, which it reads a vector at a time from any feature on.
template <typename T>
struct HeadTile : Tile<T, 1, true> {
  using Cut = Tile<T, 1, true>;
  using Cut::kLanes;

  GCNKERN_INLINE HeadTile(int64_t run, bool cuts) : Cut(run % kLanes), is_cut(cuts) {}

  GCNKERN_INLINE auto load(const T* row, int64_t feature) const {
    return is_cut ? Cut::load(row + feature, 0) : Simd<T>::load(row + feature);
  }

  bool is_cut;
};

// Sums a Score over each head at one entry. Four heads go together, to share the sums of lanes.
template <typename Op, typename T>
class HeadSums {
 public:
  using Tile = HeadTile<T>;
  using Acc = typename Tile::Acc;
  using Vec = typename Tile::Vec;

  GCNKERN_INLINE HeadSums(const Walk& walk, int64_t signal, int64_t)
      : rows_(walk.operands[kInputCount<Op>], 0, 0),
        heads_(walk.heads),
        width_(walk.head_width),
        whole_(width_, false),
        cut_(width_ == 1 ? heads_ : width_, true),
        adds_(signal > 0) {}

  GCNKERN_INLINE Acc* address(const Site<Vec>& at) const { return rows_[at.edge]; }

  GCNKERN_INLINE void write(const Terms<Op, Tile>& terms, const Site<Vec>& at) const {
    if (width_ == 1) return write_lanes(terms, at);
    int64_t head = 0;
    if (width_ == Tile::kLanes) {  // so little work for each head that a loop would double it
      for (; head + 4 <= heads_; head += 4) write<4>(terms, at, head, Tile::kLanes);
    }
    for (; head + 4 <= heads_; head += 4) write<4>(terms, at, head, width_);
    for (; head < heads_; ++head) write<1>(terms, at, head, width_);
  }

 private:
  // With one feature in each head, a vector holds as many heads as lanes.
  GCNKERN_INLINE void write_lanes(const Terms<Op, Tile>& terms, const Site<Vec>& at) const {
    Acc* const target = address(at);
    int64_t head = 0;
    for (; head + Tile::kLanes <= heads_; head += Tile::kLanes) {
      const Vec before = adds_ ? Simd<Acc>::load(target + head) : Vec{};
      Simd<Acc>::store(target + head, terms.term(whole_, at, head).added_to(before));
    }
    if (head == heads_) return;
    const Vec before = adds_ ? Simd<Acc>::load(target + head, cut_.tail) : Vec{};
    Simd<Acc>::store(target + head, terms.term(cut_, at, head).added_to(before), cut_.tail);
  }

  template <int kHeads>
  GCNKERN_INLINE void write(const Terms<Op, Tile>& terms, const Site<Vec>& at, int64_t head,
                            int64_t width) const {
    Vec lanes[kHeads] = {};
    int64_t done = 0;
    const auto add = [&](const Tile& tile) GCNKERN_INLINE_LAMBDA {
      GCNKERN_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        lanes[h] = terms.term(tile, at, (head + h) * width + done).added_to(lanes[h]);
      }
    };
    for (; done + Tile::kLanes <= width; done += Tile::kLanes) add(whole_);
    if (done < width) add(cut_);
    Acc sums[kHeads];
    sum_each(lanes, sums);
    Acc* const target = address(at) + head;
    for (int h = 0; adds_ && h < kHeads; ++h) sums[h] += target[h];
    std::memcpy(target, sums, sizeof sums);
  }

  Rows<Acc> rows_;
  int64_t heads_, width_;
  Tile whole_, cut_;
  bool adds_;
};

// A sum is added to the output, unless this is the first tile to reach it.
template <typename Op, bool kRepeats = false, typename Tile>
__attribute__((noinline)) void map_tiles(const Tile tile, const Walk& walk, const Block& block,
                                         Range run, bool prefetch) {
  using Vec = typename Tile::Vec;
  constexpr int kEntriesAhead = kSumsHeads<Op> ? 8 : kUntunedAhead<Op, Tile>;
  const int32_t* offsets = walk.csr.offsets;
  const int64_t prefetch_limit = prefetch ? walk.csr.entries - kEntriesAhead : -1;
  const int64_t width = kRepeats ? run.end - run.begin : 1;
  const bool starts = block.signal == 0 && run.begin == 0;
  Terms<Op, Tile> terms(walk, block.signal, run.begin);
  using Output = std::conditional_t<kSumsHeads<Op>, HeadSums<Op, typename Tile::Element>,
                                    Access<Op, kInputCount<Op>, Tile>>;
  const Output output(walk, block.signal, run.begin);
  constexpr bool kSums = kHolds<Op, kInputCount<Op>> == Holds::kNumber;
  const bool streams = Tile::kCanStream && Tile::kBytes >= kCacheLine && block.streams;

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
        if (__builtin_expect(looks_ahead, false)) {
          terms.prefetch(entry + kEntriesAhead);
          const auto* ahead = output.address(terms.site(entry + kEntriesAhead));
          if (!kSums && !streams) prefetch_bytes<true>(ahead, Tile::kWidth * sizeof *ahead);
        }
        const Site<Vec> at = terms.site(entry);
        [[maybe_unused]] auto* const target = output.address(at);
        if constexpr (kSumsHeads<Op>) {
          output.write(terms, at);
        } else if constexpr (kSums) {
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
          streams ? Tile::stream(target, scores) : tile.store(target, scores);
        }
      }
    }
  }
  if (!kSums && streams) finish_streaming();
}

template <typename Op, typename T>
void map_edges(const Walk& walk, const Signals& signals, const Block& block, bool prefetch) {
  constexpr bool kSums = kHolds<Op, kInputCount<Op>> == Holds::kNumber;
  if constexpr (kSums && !kHasWinners<Op> && std::is_floating_point_v<T>) {
    if (signals.batch * signals.width == 1) {
      return map_tiles<Op>(OneLane<T>{}, walk, block, {0, 1}, false);
    }
  }
  if constexpr (kSumsHeads<Op>) {
    map_tiles<Op>(HeadTile<T>(0, false), walk, block, block.columns, prefetch);
  } else {
    for_each_run<T, Op>(block.columns, [&](auto tile, Range run) {
      constexpr bool kMayRepeat = kIsWidest<decltype(tile), Op>;
      if (run.end - run.begin > tile.kWidth) {
        return map_tiles<Op, kMayRepeat>(tile, walk, block, run, prefetch);
      }
      map_tiles<Op, kMayRepeat && !Op::kIsTuned>(tile, walk, block, run, prefetch);
    });
  }
}

}  // namespace
}  // namespace gcnkern::cpu
