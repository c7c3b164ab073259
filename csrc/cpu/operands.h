// Moves an operation's operands between memory and a tile's registers, for both walks.
#pragma once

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

namespace cpu {
namespace {

// One operand, from the feature `first` on, which a Site here counts from. Winners move as the bits
// of accumulators.
template <typename Op, size_t kAt, typename Tile>
class Access {
 public:
  using Vec = typename Tile::Vec;
  static constexpr bool kIsNumber = kHolds<Op, kAt> == Holds::kNumber;
  using Stored = std::conditional_t<kHolds<Op, kAt> == Holds::kFeatures, typename Tile::Element,
                                    typename Tile::Acc>;

  GCNKERN_INLINE Access(const Walk& walk, int64_t signal, int64_t first)
      : rows_(walk.operands[kAt], signal, kIsNumber ? 0 : first) {}

  GCNKERN_INLINE Stored* address(const Site<Vec>& at) const {
    const int64_t index = at.index(kBy<Op, kAt>);
    if (kIsNumber) return rows_.data + index;
    return kIsGathered ? tile_ + index * rows_.stride : rows_[index] + at.feature;
  }

  // An input by row stays in registers across the row's entries.
  GCNKERN_INLINE void enter(const Tile& tile, const Site<Vec>& at) {
    tile_ = rows_.data + at.feature;
    // Or else the compiler adds the shift again for each entry.
    if (kIsGathered && kIsWidest<Tile, Op::kIsTuned>) asm("" : "+r"(tile_));
    GCNKERN_UNROLL
    for (int v = 0; kIsHeld && v < Tile::kCount; ++v) held_[v] = read(tile, at, v);
  }

  GCNKERN_INLINE void prefetch(const Site<Vec>& at) const {
    if (kIsGathered) Tile::prefetch(address(at));
  }

  GCNKERN_INLINE auto load(const Tile& tile, const Site<Vec>& at, int v) const {
    const Vec lanes = kIsHeld ? held_[v] : read(tile, at, v);
    if constexpr (kHolds<Op, kAt> == Holds::kWinners) {
      return (Id<Vec>)lanes == Tile::id_of(at.edge);
    } else {
      return lanes;
    }
  }

 private:
  static constexpr bool kIsHeld = kBy<Op, kAt> == By::kRow;
  static constexpr bool kIsGathered = kAt < kInputCount<Op> && !kIsHeld && !kIsNumber;

  GCNKERN_INLINE Vec read(const Tile& tile, const Site<Vec>& at, int v) const {
    return kIsNumber ? *(const typename Tile::Acc*)address(at) - Vec{} : tile.load(address(at), v);
  }

  Rows<Stored> rows_;
  Stored* tile_ = nullptr;
  Vec held_[kIsHeld ? Tile::kCount : 1];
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

  GCNKERN_INLINE Term<Vec> term(const Tile& tile, const Site<Vec>& at, int v) const {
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
