// The walk that reduces rows: a tile of each output row stays in registers across its entries.
#pragma once

#include "cpu/operands.h"

namespace gcnkern::cpu {
namespace {

// One running sum of a million equal terms is off by a hundredth, so longer rows go in runs.
constexpr int64_t kLongestRun = 1024;

// A Reducer for each vector of a tile.
template <typename Op, typename Tile>
struct Partial {
  using Vec = typename Tile::Vec;
  using State = typename Op::template State<Vec>;

  GCNKERN_INLINE explicit Partial(int32_t first_edge) {
    GCNKERN_UNROLL
    for (State& state : states) state = State::start(Tile::id_of(first_edge));
  }

  // Unless `kIsCareful`, comparisons miss NaN, and this returns the sum of the messages to show it.
  template <bool kIsCareful = false>
  GCNKERN_INLINE Vec take(const Tile& tile, const Terms<Op, Tile>& terms, int64_t entry) {
    const Site<Vec> at = terms.site(entry);
    Vec sum = -Vec{};
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      if constexpr (State::kCompares && !kIsCareful) {
        sum += states[v].take_number(terms.term(tile, at, v), Tile::id_of(at.edge), at.setting);
      } else {
        states[v].take(terms.term(tile, at, v), Tile::id_of(at.edge), at.setting);
      }
    }
    return sum;
  }

  GCNKERN_INLINE void merge(const Partial& other) {
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) states[v].merge(other.states[v]);
  }

  State states[Tile::kCount];
};

// For the rare rows: a sum that is long, or comparisons that have met NaN.
template <typename Op, typename Tile>
__attribute__((noinline)) Partial<Op, Tile> reduce_carefully(const Tile tile, const Walk& walk,
                                                             int64_t signal, int64_t row,
                                                             int64_t feature) {
  constexpr int kEntriesAhead = 16;
  constexpr int64_t kRun = Partial<Op, Tile>::State::kCompares ? INT32_MAX : kLongestRun;
  const int64_t begin = walk.csr.offsets[row], end = walk.csr.offsets[row + 1];
  Terms<Op, Tile> terms(walk, signal, feature);
  terms.enter(tile, row, 0);
  Partial<Op, Tile> whole(terms.site(begin).edge);
  for (int64_t entry = begin; entry < end;) {
    Partial<Op, Tile> run(terms.site(entry).edge);
    for (const int64_t stop = end - entry > kRun ? entry + kRun : end; entry < stop; ++entry) {
      if (entry + kEntriesAhead < end) terms.prefetch(entry + kEntriesAhead);
      run.template take<true>(tile, terms, entry);
    }
    whole.merge(run);
  }
  return whole;
}

// A Finish may change a row's states before their results are stored.
struct NoFinish {
  static constexpr bool is_needed = false;

  template <typename... Unused>
  GCNKERN_INLINE void operator()(const Unused&...) const {}
};

// Computes a run of equal tiles. Each row takes them all in turn, so the inputs' rows are read
// whole while they are near, and the outputs are written in order. Only with `kIsFull` does it
// apply the finish, and make the outputs after the first.
template <typename Op, bool kPrefetch, bool kIsFull, typename Tile, typename Finish, size_t... kOut>
__attribute__((noinline)) void reduce_tiles(const Tile tile, const Walk& walk, const Finish& shared,
                                            const Block& block, Range run, bool prefetch,
                                            std::index_sequence<kOut...>) {
  using Vec = typename Tile::Vec;
  constexpr bool kCompares = Partial<Op, Tile>::State::kCompares;
  // So little arithmetic for each entry that the loop's own instructions and latency set the time.
  constexpr bool kIsNarrow =
      Op::kIsTuned && !kCompares && Tile::kCount <= 2 && Tile::kWidth < kPanelColumns;
  constexpr int kEntriesAhead = !Op::kIsTuned         ? kUntunedAhead<Op, Tile>
                                : Tile::kBytes <= 128 ? 24
                                : Tile::kBytes <= 256 ? 16
                                                      : 4;
  constexpr int kRowsAhead = 2;
  const int64_t width = kIsWidest<Tile, Op> ? run.end - run.begin : 1;
  const int32_t* offsets = walk.csr.offsets;
  const int64_t entries = walk.csr.entries;
  const int64_t prefetch_limit = prefetch ? entries - kEntriesAhead : -1;
  const Finish finish = shared;
  Terms<Op, Tile> terms(walk, block.signal, run.begin);
  struct Outputs : Access<Op, kInputCount<Op> + kOut, Tile>... {};
  const Outputs outputs{Access<Op, kInputCount<Op> + kOut, Tile>(walk, block.signal, run.begin)...};

  const Range rows = block.rows;
  const bool streams = kPrefetch && Op::kIsTuned && Tile::kCanStream && block.streams;
  const int64_t write_limit = prefetch && !streams ? rows.end : 0;
  int64_t end = offsets[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t begin = end;
    end = offsets[row + 1];
    const bool looks_ahead = kPrefetch && end <= prefetch_limit;
    for (int64_t shift = 0; shift < width; shift += Tile::kWidth) {
      const Site<Vec> at = terms.enter(tile, row, shift);
      const auto take = [&](Partial<Op, Tile>& partial, int64_t entry) GCNKERN_INLINE_LAMBDA {
        if (looks_ahead) terms.prefetch(entry + kEntriesAhead);
        return partial.take(tile, terms, entry);
      };

      Partial<Op, Tile> partial(begin < end ? terms.site(begin).edge : entries);
      const auto start_over = [&]() GCNKERN_INLINE_LAMBDA {
        const auto whole = reduce_carefully<Op>(tile, walk, block.signal, row, run.begin + shift);
        GCNKERN_UNROLL
        for (int v = 0; v < Tile::kCount; ++v) partial.states[v] = whole.states[v];
      };
      if (!kCompares && __builtin_expect(end - begin > kLongestRun, false)) {
        start_over();
      } else if constexpr (kIsNarrow) {
        // Alternate entries go to a second state, so that each waits for half as many additions.
        Partial<Op, Tile> others = partial;
        int64_t second = begin + 1;
        for (; second < end; second += 2) {
          take(partial, second - 1);
          take(others, second);
        }
        if (second == end) take(partial, end - 1);
        partial.merge(others);
      } else {
        if (kPrefetch && Op::kIsTuned && row + kRowsAhead < write_limit) {
          const Access<Op, kInputCount<Op>, Tile>& y = outputs;
          Tile::prefetch_for_writing(y.address({row + kRowsAhead, 0, 0, 0, shift, at.setting}));
        }
        Vec total{};
        for (int64_t entry = begin; entry < end; ++entry) total += take(partial, entry);
        if (kCompares && __builtin_expect(any((Words)(total != total)), false)) start_over();
      }

      if constexpr (kIsFull) finish(tile, row, run.begin + shift, end - begin, partial.states);
      const auto store = [&](auto output) GCNKERN_INLINE_LAMBDA {
        const Access<Op, kInputCount<Op> + output, Tile>& target = outputs;
        Vec results[Tile::kCount];
        GCNKERN_UNROLL
        for (int v = 0; v < Tile::kCount; ++v) {
          results[v] = (Vec)partial.states[v].template result<output>(begin == end, at.setting);
        }
        streams ? Tile::stream(target.address(at), results)
                : tile.store(target.address(at), results);
      };
      ((kIsFull || kOut == 0 ? store(std::integral_constant<size_t, kOut>{}) : void()), ...);
    }
  }
  if (streams) finish_streaming();
}

template <typename Op, typename T, typename Finish = NoFinish>
void reduce_rows(const Walk& walk, const Block& block, bool prefetch, const Finish& finish = {}) {
  constexpr size_t kOutputs = std::size(Op::kOutputs);
  const bool is_full =
      finish.is_needed || (kOutputs > 1 && walk.operands[kInputCount<Op> + 1].data);
  for_each_run<T, Op>(block.columns, [&](auto tile, Range run) {
    using Tile = decltype(tile);
    // Kernels with no test for prefetching or for the finish pay where a row is little work or
    // fills the registers, and each costs compile time.
    constexpr bool kIsSpecialised =
        Op::kIsTuned &&
        (std::is_same_v<T, float> ? Tile::kBytes <= 256 || kIsWidest<Tile, Op> : Tile::kCount == 1);
    const auto as = [&](auto prefetches, auto full) {
      reduce_tiles<Op, prefetches, full>(tile, walk, finish, block, run, prefetch,
                                         std::make_index_sequence<kOutputs>{});
    };
    const std::true_type yes;
    const std::bool_constant<!kIsSpecialised> unless_specialised;
    const std::bool_constant<!kIsSpecialised && kOutputs == 1> lean;
    if (is_full) return prefetch ? as(yes, yes) : as(unless_specialised, yes);
    prefetch ? as(yes, lean) : as(unless_specialised, lean);
  });
}

}  // namespace
}  // namespace gcnkern::cpu
