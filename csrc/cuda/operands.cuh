// Moves an operation's operands between memory and a thread's registers, for both walks.
#pragma once

#include "common/walks.h"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {

template <typename Op, size_t kAt, typename T>
using Stored = std::conditional_t<
    kHolds<Op, kAt> == Holds::kFeatures, T,
    std::conditional_t<kHolds<Op, kAt> != Holds::kWinners, Accumulator<T>,
                       std::conditional_t<std::is_same_v<T, double>, int64_t, int32_t>>>;

// A first input with a number for each entry is the pattern's weights, and moves with its columns.
template <typename Op>
constexpr bool kHasWeights = kBy<Op, 0> == By::kEntry && kHolds<Op, 0> == Holds::kNumber;

// A Walk, as a kernel takes it.
template <typename Op, typename T>
struct Operands {
  using Acc = Accumulator<T>;

  explicit Operands(const Walk& walk)
      : csr(walk.csr), order(walk.order), setting(walk.setting), head_width(walk.head_width) {
    std::copy_n(walk.operands, kOperandCount<Op>, dense);
  }

  template <size_t kAt>
  GCNKERN_DEVICE Stored<Op, kAt, T>* address(uint32_t index, Place place) const {
    using S = Stored<Op, kAt, T>;
    if (kHolds<Op, kAt> == Holds::kNumber) return static_cast<S*>(dense[kAt].data) + index;
    if (kHolds<Op, kAt> == Holds::kHeads) place = {0, place.head, true};
    return address_in<S>(dense[kAt], index, place);
  }

  // A pack lies within one head.
  GCNKERN_DEVICE Place with_head(Place place) const {
    if (kHas<Op, Holds::kHeads>) place.head = place.column / head_width;
    return place;
  }

  GCNKERN_DEVICE const Acc* weights() const { return static_cast<const Acc*>(dense[0].data); }

  Csr csr;
  const int32_t* order;
  Acc setting;
  int64_t head_width;
  Dense dense[kOperandCount<Op>];
};

// One input's pack at one entry, as it lay in memory.
template <typename Op, size_t kAt, typename T, int kSize>
struct Input {
  using Acc = Accumulator<T>;
  static constexpr int kCount =
      kHolds<Op, kAt> == Holds::kNumber || kHolds<Op, kAt> == Holds::kHeads ? 1 : kSize;

  // Returns whether the later inputs are wanted: most packs of a row's own winners hold no win.
  GCNKERN_DEVICE bool load(const Operands<Op, T>& s, const Site<Acc>& at, Place place, Acc weight,
                           bool wanted) {
    const auto* address = s.template address<kAt>(at.index(kBy<Op, kAt>), place);
    if constexpr (kAt == 0 && kHasWeights<Op>) {
      bits = to_bits<Acc, 1>({weight});
    } else if (wanted) {
      bits = load_constant<kCount>(address);
    }
    bool wins = kHolds<Op, kAt> != Holds::kWinners || kBy<Op, kAt> != By::kRow;
#pragma unroll
    for (int i = 0; i < kCount; ++i) wins |= lane(at, i) != 0;
    return wanted & wins;
  }

  GCNKERN_DEVICE auto lane(const Site<Acc>& at, int i) const {
    const auto element = from_bits<Stored<Op, kAt, T>, kCount>(bits).at[i % kCount];
    if constexpr (kHolds<Op, kAt> == Holds::kWinners) {
      return element == static_cast<decltype(element)>(at.edge);
    } else {
      return widen(element);
    }
  }

  Bits<Stored<Op, kAt, T>, kCount> bits{};
};

// All the inputs at one entry. `load` only requests them, so that more can be in flight.
template <typename Op, typename T, int kSize, typename = InputIndices<Op>>
struct Terms;

template <typename Op, typename T, int kSize, size_t... kAt>
struct Terms<Op, T, kSize, std::index_sequence<kAt...>> : Input<Op, kAt, T, kSize>... {
  using Acc = Accumulator<T>;

  GCNKERN_DEVICE void load(const Operands<Op, T>& s, uint32_t row, uint32_t column, uint32_t entry,
                           Place place, Acc weight, bool wanted = true) {
    const uint32_t edge = Op::kHasOrder && wanted ? __ldg(s.order + entry) : 0;
    at = {row, column, entry, edge, place.column, s.setting};
    ((wanted = Input<Op, kAt, T, kSize>::load(s, at, place, weight, wanted)), ...);
  }

  GCNKERN_DEVICE Term<Acc> term(int i) const {
    Site<Acc> own = at;
    own.feature += i;
    return Op::Functor::of(own, Input<Op, kAt, T, kSize>::lane(at, i)...);
  }

  Site<Acc> at;
};

}  // namespace gcnkern::cuda
