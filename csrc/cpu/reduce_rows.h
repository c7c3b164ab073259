// The walk that reduces rows: a tile of each output row stays in registers across its entries.
#pragma once

#include <algorithm>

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
  template <bool kIsCareful = false, typename Loader>
  GCNKERN_INLINE Vec take(const Loader& tile, const Terms<Op, Tile>& terms, int64_t entry) {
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

// Alternate entries go to a second state, so that each waits for half as many additions. Those that
// the loop leaves over take one jump together, out of a straight line of code.
template <int kUnrolled, typename Loader, typename State, typename Take>
GCNKERN_INLINE void take_in_pairs(const Loader& loader, State& even, Range entries,
                                  const Take& take) {
  State odd = even;
  int64_t entry = entries.begin, left = entries.end - entry;
  for (; __builtin_expect(left >= kUnrolled, false); entry += kUnrolled, left -= kUnrolled) {
    asm("" : "+r"(left));  // or else the compiler works out the number of turns, for each row
    GCNKERN_UNROLL
    for (int at = 0; at < kUnrolled; ++at) take(loader, at % 2 ? odd : even, entry + at);
  }
  GCNKERN_UNROLL
  for (int at = 0; at < kUnrolled - 1; ++at) {
    if (left == at) break;
    take(loader, at % 2 ? odd : even, entry + at);
  }
  even.merge(odd);
}

// A Finish may change a row's states before their results are stored.
struct NoFinish {
  static constexpr bool is_needed = false;

  template <typename... Unused>
  GCNKERN_INLINE void operator()(const Unused&...) const {}
  template <typename... Unused>
  GCNKERN_INLINE void prefetch(const Unused&...) const {}
};

// No prefetch looks further than this.
constexpr int kMostEntriesAhead = 32;

// Kernels with no test for prefetching or for the finish pay where a row is little work or fills
// the registers, and each costs compile time.
template <typename Op, typename Tile>
constexpr bool kIsSpecialised = Op::kIsTuned && (std::is_same_v<typename Tile::Element, float>
                                                     ? Tile::kBytes <= 256 || kIsWidest<Tile, Op>
                                                     : Tile::kCount == 1);

// Computes one tile, or with `kRepeats` a run of equal ones. Each row takes them all in turn, so
// the inputs' rows are read whole while they are near, and the outputs are written in order. Only
// with `kIsFull` does it apply the finish, and make the outputs after the first.
template <typename Op, bool kPrefetch, bool kIsFull, bool kRepeats, typename Tile, typename Finish,
          size_t... kOut>
__attribute__((noinline)) void reduce_tiles(const Tile tile, const Walk& walk, const Finish& shared,
                                            const Block& block, Range run, bool prefetch,
                                            std::index_sequence<kOut...>) {
  using Vec = typename Tile::Vec;
  constexpr bool kCompares = Partial<Op, Tile>::State::kCompares;
  // So little arithmetic for each entry that the loop's own instructions and latency set the time.
  constexpr bool kIsNarrow =
      Op::kIsTuned && !kCompares && Tile::kCount <= 2 && Tile::kWidth < kPanelColumns;
  constexpr bool kIsUnrolled = std::is_same_v<typename Tile::Element, float>;
  // A masked load that straddles two cache lines is slow, but a whole 64 bytes nearly always would.
  constexpr bool kReadsOn = kIsUnrolled && Tile::kIsCut && kVectorBytes == 32;
  constexpr int kEntriesAhead = !Op::kIsTuned                    ? kUntunedAhead<Op, Tile>
                                : kRepeats || Tile::kBytes > 512 ? 16
                                : Tile::kBytes > 256             ? 24
                                                                 : 32;
  constexpr int kRowsAhead = std::clamp(2048 / Tile::kBytes, 2, kMostRowsAhead);
  static_assert(kEntriesAhead <= kMostEntriesAhead);
  const bool looks_ahead = kPrefetch && (kIsSpecialised<Op, Tile> || prefetch);
  const int64_t width = kRepeats ? run.end - run.begin : 1;
  const int32_t* offsets = walk.csr.offsets;
  const int64_t entries = walk.csr.entries;
  const Finish finish = shared;
  Terms<Op, Tile> terms(walk, block.signal, run.begin);
  struct Outputs : Access<Op, kInputCount<Op> + kOut, Tile>... {};
  const Outputs outputs{Access<Op, kInputCount<Op> + kOut, Tile>(walk, block.signal, run.begin)...};

  const Range rows = block.rows;
  const bool streams = kPrefetch && Tile::kCanStream && block.streams;
  const int32_t* const nodes = Op::kIsTuned ? block.nodes : nullptr;
  // An expanded x has only one row in memory.
  const int64_t inner_rows = walk.operands[1].row_stride ? block.inner_rows : 0;
  const auto node_of = [&](int64_t row) GCNKERN_INLINE_LAMBDA { return nodes ? nodes[row] : row; };
  int64_t end = offsets[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t begin = end;
    end = offsets[row + 1];
    for (int64_t shift = 0; shift < width; shift += Tile::kWidth) {
      const Site<Vec> at = terms.enter(tile, node_of(row), shift);
      if (looks_ahead) {
        const Access<Op, kInputCount<Op>, Tile>& y = outputs;
        const Site<Vec> later{node_of(row + kRowsAhead), 0, 0, 0, shift, at.setting};
        if (__builtin_expect(!streams, true)) Tile::prefetch_for_writing(y.address(later));
        if constexpr (kIsFull) finish.prefetch(tile, later.row, run.begin + shift);
      }
      const auto take = [&](const auto& loader, auto& state, int64_t entry) GCNKERN_INLINE_LAMBDA {
        if (looks_ahead) terms.prefetch(entry + kEntriesAhead);
        return state.take(loader, terms, entry);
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
        if (kReadsOn && __builtin_expect(row < inner_rows, true)) {
          take_in_pairs<8>(typename Tile::Whole(Tile::kWidth), partial, {begin, end}, take);
        } else {
          take_in_pairs<kIsUnrolled ? 8 : 2>(tile, partial, {begin, end}, take);
        }
      } else {
        Vec total{};
        for (int64_t entry = begin; entry < end; ++entry) total += take(tile, partial, entry);
        if (kCompares && __builtin_expect(any((Words)(total != total)), false)) start_over();
      }

      if constexpr (kIsFull) finish(tile, at.row, run.begin + shift, end - begin, partial.states);
      const auto store = [&](auto output) GCNKERN_INLINE_LAMBDA {
        const Access<Op, kInputCount<Op> + output, Tile>& target = outputs;
        Vec results[Tile::kCount];
        GCNKERN_UNROLL
        for (int v = 0; v < Tile::kCount; ++v) {
          results[v] = (Vec)partial.states[v].template result<output>(begin == end, at.setting);
        }
        auto* const address = as_base(target.address(at));
        __builtin_expect(streams, false) ? Tile::stream(address, results)
                                         : tile.store(address, results);
      };
      ((kIsFull || kOut == 0 ? store(std::integral_constant<size_t, kOut>{}) : void()), ...);
    }
  }
  if (streams) finish_streaming();
}

// Where the rows start from which a prefetch would read past the pattern.
inline int64_t end_of_prefetching(const Csr& csr, Range rows) {
  int64_t row = rows.end;
  while (row > rows.begin && csr.offsets[row] > csr.entries - kMostEntriesAhead) --row;
  return row;
}

template <typename Op, typename T, typename Finish = NoFinish>
void reduce_rows(const Walk& walk, Block block, bool prefetch, const Finish& finish = {}) {
  if (const int64_t end = prefetch ? end_of_prefetching(walk.csr, block.rows) : block.rows.end;
      end < block.rows.end) {
    Block last = block;
    last.rows.begin = block.rows.end = end;
    reduce_rows<Op, T>(walk, last, false, finish);
  }
  constexpr size_t kOutputs = std::size(Op::kOutputs);
  const bool is_full =
      finish.is_needed || (kOutputs > 1 && walk.operands[kInputCount<Op> + 1].data);
  for_each_run<T, Op>(block.columns, [&](auto tile, Range run) {
    using Tile = decltype(tile);
    constexpr bool kIsLean = kIsSpecialised<Op, Tile>, kMayRepeat = kIsWidest<Tile, Op>;
    const auto as = [&](auto prefetches, auto full) {
      const auto kernel = [&](auto repeats) {
        reduce_tiles<Op, prefetches, full, repeats>(tile, walk, finish, block, run, prefetch,
                                                    std::make_index_sequence<kOutputs>{});
      };
      run.end - run.begin > Tile::kWidth ? kernel(std::bool_constant<kMayRepeat>{})
                                         : kernel(std::bool_constant < kMayRepeat && !kIsLean > {});
    };
    const std::true_type yes;
    const std::bool_constant<!kIsLean> unless_specialised;
    const std::bool_constant<!kIsLean && kOutputs == 1> lean;
    if (is_full) return prefetch ? as(yes, yes) : as(unless_specialised, yes);
    prefetch ? as(yes, lean) : as(unless_specialised, lean);
  });
}

}  // namespace
}  // namespace gcnkern::cpu
