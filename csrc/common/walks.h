// The two walks over a pattern, which each device has once, and the terms of their functors.
//
//   reduce_rows:  y[row]  = the Reducer's result over the Messages of the row's entries
//   map_edges:    y[edge] = the Score of the edge's entry
//
// A functor computes lanes of a type V: a vector of features on the CPU, and one feature on a GPU.
// It declares its operands, and the walk loads and stores them. operation_list.h has them all.
#pragma once

#include <cmath>
#include <iterator>
#include <type_traits>
#include <utility>

#include "common/params.h"

namespace gcnkern {

// What picks an operand's row. An entry's edge is its place in the edge list.
enum class By { kRow, kColumn, kEntry, kEdge };

enum class Holds {
  kFeatures,  // [batch, rows, width]
  kNumber,    // [rows] in the accumulation type. A Score is summed over batch and width to make it
  kHeads,     // [rows, heads] in that type. Each head has an equal run of the features, over which
              // and the batch a Score is summed
  kWinners,   // an edge for each feature, as wide as the accumulation type. A functor reads it as
              // the Mask of the lanes that its own edge won, and its Term must count in no others
};

struct Operand {
  const char* name;
  By by;
  Holds holds = Holds::kFeatures;
  bool is_optional = false;  // an input of features, which then are zero if it is absent
};

constexpr Operand optional(const char* name, By by) { return {name, by, Holds::kFeatures, true}; }

template <typename V>
using Mask = decltype(V{} < V{});

// Names an entry in each lane. The walk stores its edge, or in an empty row the number of entries.
template <typename V>
using Id = std::conditional_t<std::is_floating_point_v<V>, uint32_t, Mask<V>>;

template <typename V>
GCNKERN_INLINE auto first_lane(V lanes) {
  if constexpr (std::is_floating_point_v<V>) {
    return lanes;
  } else {
    return lanes[0];
  }
}

template <typename V>
using Lane = decltype(first_lane(V{}));

// Where a functor is at work.
template <typename V>
struct Site {
  int64_t row, column, entry, edge;
  int64_t feature;  // of the first lane
  V setting;

  GCNKERN_INLINE int64_t index(By by) const {
    return by == By::kRow ? row : by == By::kColumn ? column : by == By::kEntry ? entry : edge;
  }
};

// nvcc contracts this by itself. The CPU, whose compiler must not, specialises it.
template <typename V>
GCNKERN_INLINE V fused(V a, V b, V c) {
  return a * b + c;
}

// Only of numbers up to zero, and of NaN. The CPU specialises this too.
template <typename V>
GCNKERN_INLINE V exponential(V power) {
  return std::exp(power);
}

// What a Message or a Score gives. The factor stays apart, so that a sum rounds only once.
template <typename V>
struct Term {
  V value, factor = V{} + 1;
  Mask<V> counts = V{} == V{};  // a factor of zero would not silence an infinite value

  GCNKERN_INLINE V alone() const { return counts ? factor * value : V{}; }
  GCNKERN_INLINE V added_to(V sum) const { return counts ? fused(factor, value, sum) : sum; }
};

template <typename Function>
struct Operation {
  using Functor = Function;
  // Also compiles kernels for each exact width, which are faster but take several times as long.
  static constexpr bool kIsTuned = false;
  // If not, the vectors in the CPU's widest tile, and in the widest for what that leaves of a row.
  // Four leave registers for a second one in each state, and for those being worked on.
  static constexpr int kWidestVectors = 4, kCutVectors = 4;
  static constexpr bool kStraddles = false;  // the CPU's own: see `Straddling`
  static constexpr bool kTakesHalves = true;
  static constexpr bool kHasOrder = true;  // without it, no edge is known
  // Takes at most one argument, which follows the tensors in the schema.
  static double setting() { return 0; }
};

template <typename Message, template <typename> typename Reducer>
struct ReduceRows : Operation<Message> {
  template <typename V>
  using State = Reducer<V>;
  static constexpr bool kMapsEdges = false;
  static constexpr bool kIgnoresZeros = false;  // inputs that are all zero change no result
  static constexpr auto& kOutputs = Reducer<float>::kOutputs;
};

// A Score that is summed must give zero for features of zero, with which the CPU pads its vectors.
template <typename Score>
struct MapEdges : Operation<Score> {
  static constexpr bool kMapsEdges = true;
  static constexpr auto& kOutputs = Score::kOutputs;
};

template <typename Op>
constexpr size_t kInputCount = std::size(Op::Functor::kInputs);
template <typename Op>
constexpr size_t kOperandCount = kInputCount<Op> + std::size(Op::kOutputs);
template <typename Op>
using InputIndices = std::make_index_sequence<kInputCount<Op>>;

// The inputs, and then the outputs.
template <typename Op>
constexpr Operand operand_of(size_t at) {
  return at < kInputCount<Op> ? Op::Functor::kInputs[at] : Op::kOutputs[at - kInputCount<Op>];
}

template <typename Op, size_t kAt>
constexpr By kBy = operand_of<Op>(kAt).by;
template <typename Op, size_t kAt>
constexpr Holds kHolds = operand_of<Op>(kAt).holds;

template <typename Op, Holds kKind, size_t kAt = kOperandCount<Op> - 1>
constexpr bool kHas = kHolds<Op, kAt> == kKind || kHas<Op, kKind, kAt - 1>;
template <typename Op, Holds kKind>
constexpr bool kHas<Op, kKind, SIZE_MAX> = false;

template <typename Op>
constexpr bool kHasWinners = kHas<Op, Holds::kWinners>;
template <typename Op>
constexpr bool kSumsHeads = kHolds<Op, kInputCount<Op>> == Holds::kHeads;

// One call of an operation. The outputs after the first may be absent, all together.
struct Walk {
  const char* name;
  Csr csr;
  const int32_t* order;  // [entries] each one's edge
  Dense operands[8];
  double setting;
  int64_t heads = 1, head_width = 0;
  const int32_t* head_words = nullptr;  // the CPU's own: see `head_words_of`
};

template <typename... Ops>
struct OperationList {
  static_assert(((kOperandCount<Ops> <= std::extent_v<decltype(Walk::operands)>) && ...));

  template <typename Body>
  static void for_each(const Body& body) {
    (body(Ops{}), ...);
  }

  template <typename Body>
  static void visit(const Walk& walk, const Body& body) {
    ((__builtin_strcmp(walk.name, Ops::kName) == 0 ? body(Ops{}) : void()), ...);
  }
};

}  // namespace gcnkern
