// Moves an operation's operands between memory and a tile's registers, for both walks.
#pragma once

#include "cpu/exponential.h"
#include "cpu/tile.h"

namespace gcnkern {

template <>
GCNKERN_INLINE cpu::Floats fused(cpu::Floats a, cpu::Floats b, cpu::Floats c) {
  return cpu::multiply_add(a, b, c);
}

template <>
GCNKERN_INLINE cpu::Doubles fused(cpu::Doubles a, cpu::Doubles b, cpu::Doubles c) {
  return cpu::multiply_add(a, b, c);
}

template <>
GCNKERN_INLINE cpu::Floats exponential(cpu::Floats power) {
  return cpu::exponential_of(power);
}

template <>
GCNKERN_INLINE cpu::Doubles exponential(cpu::Doubles power) {
  return cpu::exponential_of(power);
}

namespace cpu {
namespace {

// How many entries ahead an untuned operation prefetches. A narrow tile is soon through an entry.
template <typename Op, typename Tile>
constexpr int kUntunedAhead = kBy<Op, 0> != By::kEdge ? 12
                              : Tile::kCount <= 2     ? 32
                                                      : 20;

// One operand, from the feature `first` on, which a Site here counts from. Winners move as the bits
// of accumulators.
template <typename Op, size_t kAt, typename Tile, bool = kHolds<Op, kAt> == Holds::kHeads>
class Access {
 public:
  using Vec = typename Tile::Vec;
  static constexpr bool kIsNumber = kHolds<Op, kAt> == Holds::kNumber;
  using Stored = std::conditional_t<kHolds<Op, kAt> == Holds::kFeatures, typename Tile::Element,
                                    typename Tile::Acc>;

  GCNKERN_INLINE Access(const Walk& walk, int64_t signal, int64_t first)
      : rows_(walk.operands[kAt], signal, kIsNumber ? 0 : first),
        row_bytes_(rows_.stride ? walk.heads * walk.head_width * sizeof(Stored) : 0) {}

  GCNKERN_INLINE Stored* address(const Site<Vec>& at) const {
    const int64_t index = at.index(kBy<Op, kAt>);
    if (kIsNumber) return rows_.data + index;
    return kIsGathered ? tile_ + index * rows_.stride : rows_[index] + at.feature;
  }

  // An input by row stays in registers across the row's entries.
  GCNKERN_INLINE void enter(const Tile& tile, const Site<Vec>& at) {
    tile_ = rows_.data + at.feature;
    // Or else the compiler adds the shift again for each entry.
    if (kIsGathered && kIsWidest<Tile, Op>) asm("" : "+r"(tile_));
    GCNKERN_UNROLL
    for (int v = 0; kIsHeld && v < Tile::kCount; ++v) held_[v] = read(tile, at, v);
  }

  GCNKERN_INLINE void prefetch(const Site<Vec>& at) const {
    if (!kIsGathered || kBy<Op, kAt> == By::kRow) return;
    if (kMayRepeat && rows_.stride == 0) return;
    if constexpr (kSumsHeads<Op>) {
      prefetch_bytes<false>(address(at),
                            row_bytes_ < kMostPrefetched ? row_bytes_ : kMostPrefetched);
    } else {
      Tile::prefetch(address(at));
      // Edges are far apart, and a masked load waits even for a line that it leaves out.
      if (kBy<Op, kAt> == By::kEdge && Tile::kCount <= 2) {
        __builtin_prefetch(address(at) + Tile::kWidth - 1);
      }
    }
  }

  template <typename Loader>
  GCNKERN_INLINE auto load(const Loader& tile, const Site<Vec>& at, int64_t v) const {
    const Vec lanes = kIsHeld ? held_[v] : read(tile, at, v);
    if constexpr (kHolds<Op, kAt> == Holds::kWinners) {
      return (Id<Vec>)lanes == Tile::id_of(at.edge);
    } else {
      return lanes;
    }
  }

 private:
  static constexpr int64_t kMostPrefetched = 16 * kCacheLine;
  static constexpr bool kIsHeld = kBy<Op, kAt> == By::kRow && !kSumsHeads<Op>;
  static constexpr bool kMayRepeat = kInputCount<Op> > 3;  // one row, as an absent input does
  static constexpr bool kIsGathered = kAt < kInputCount<Op> && !kIsHeld && !kIsNumber;

  template <typename Loader>
  GCNKERN_INLINE Vec read(const Loader& tile, const Site<Vec>& at, int64_t v) const {
    return kIsNumber ? *(const typename Tile::Acc*)address(at) - Vec{} : tile.load(address(at), v);
  }

  Rows<Stored> rows_;
  int64_t row_bytes_;  // with heads
  Stored* tile_ = nullptr;
  Vec held_[kIsHeld ? Tile::kCount : 1];
};

// For calls in which a vector may hold features of several heads, which takes more registers.
template <typename Op>
struct Straddling : Op {
  static constexpr bool kStraddles = true;
  static constexpr int kWidestVectors = 4, kCutVectors = 2;
};

// An input that gives each lane the number of its head.
template <typename Op, size_t kAt, typename Tile>
class Access<Op, kAt, Tile, true> {
 public:
  using Vec = typename Tile::Vec;
  static constexpr int kWordsInLane = sizeof(typename Tile::Acc) / 4;

  GCNKERN_INLINE Access(const Walk& walk, int64_t, int64_t first)
      : rows_(walk.operands[kAt], 0, 0), table_(walk.head_words + first * kWordsInLane) {}

  GCNKERN_INLINE void enter(const Tile&, const Site<Vec>& at) {
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      const int32_t* words = table_ + (at.feature + v * Tile::kLanes) * kWordsInLane;
      first_[v] = *words / kWordsInLane;
      if (!Op::kStraddles) continue;
      places_[v] = (Words)Simd<float>::load(reinterpret_cast<const float*>(words)) - *words;
    }
  }

  GCNKERN_INLINE void prefetch(const Site<Vec>& at) const {
    __builtin_prefetch(address(at, 0));
    if (Op::kStraddles) __builtin_prefetch(address(at, Tile::kCount - 1) + Tile::kLanes - 1);
  }

  GCNKERN_INLINE Vec load(const Tile&, const Site<Vec>& at, int v) const {
    if constexpr (Op::kStraddles) return (Vec)pick_words(address(at, v), places_[v]);
    return *address(at, v) - Vec{};
  }

 private:
  GCNKERN_INLINE auto* address(const Site<Vec>& at, int v) const {
    auto* row = rows_[at.index(kBy<Op, kAt>)];
    asm("" : "+r"(row));  // or else the compiler adds up each vector's address by itself
    return row + first_[v];
  }

  Rows<const typename Tile::Acc> rows_;
  const int32_t* table_;
  size_t first_[Tile::kCount];
  Words places_[Tile::kCount];
};

// Gives the terms of one row's entries, over one tile of the features.
template <typename Op, typename Tile, typename = InputIndices<Op>>
class Terms;

template <typename Op, typename Tile, size_t... kAt>
class Terms<Op, Tile, std::index_sequence<kAt...>> : Access<Op, kAt, Tile>... {
 public:
  using Vec = typename Tile::Vec;

  GCNKERN_INLINE Terms(const Walk& walk, int64_t signal, int64_t first)
      : Access<Op, kAt, Tile>(walk, signal, first)...,
        columns_(walk.csr.columns),
        order_(walk.order),
        setting_(static_cast<typename Tile::Acc>(walk.setting) - Vec{}),
        first_(first) {}

  GCNKERN_INLINE Site<Vec> enter(const Tile& tile, int64_t row, int64_t shift) {
    const Site<Vec> at{row_ = row, 0, 0, 0, shift_ = shift, setting_};
    (Access<Op, kAt, Tile>::enter(tile, at), ...);
    return at;
  }

  GCNKERN_INLINE Site<Vec> site(int64_t entry) const {
    return {row_, columns_[entry], entry, Op::kHasOrder ? order_[entry] : 0, shift_, setting_};
  }

  GCNKERN_INLINE void prefetch(int64_t entry) const {
    (Access<Op, kAt, Tile>::prefetch(site(entry)), ...);
  }

  template <typename Loader>
  GCNKERN_INLINE Term<Vec> term(const Loader& tile, const Site<Vec>& at, int64_t v) const {
    Site<Vec> own = at;
    own.feature += first_ + v * Tile::kLanes;
    return Op::Functor::of(own, Access<Op, kAt, Tile>::load(tile, at, v)...);
  }

 private:
  const int32_t *columns_, *order_;
  Vec setting_;
  int64_t first_, row_ = 0, shift_ = 0;
};

}  // namespace
}  // namespace cpu
}  // namespace gcnkern
