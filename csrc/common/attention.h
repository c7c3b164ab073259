// The operations of attention and of messages with edge features.
#pragma once

#include <limits>

#include "common/operations.h"

namespace gcnkern {

// There are many of these, so they compile few tiles.
template <typename Base>
struct Lean : Base {
  static constexpr int kCutVectors = 2;
};

template <Holds kWeights>
struct EdgeWeighted : Weighted {
  static constexpr Operand kInputs[] = {{"weight", By::kEdge, kWeights}, {"x", By::kColumn}};
};

template <Holds kDots>
struct EdgeDot : Dot {
  static constexpr Operand kOutputs[] = {{"dots", By::kEdge, kDots}};
};

struct HeadProduct : ReduceRows<EdgeWeighted<Holds::kHeads>, Total> {
  static constexpr int kWidestVectors = 8;
  static constexpr char kName[] = "csr_head_spmm";
};

struct HeadSample : MapEdges<EdgeDot<Holds::kHeads>> {
  static constexpr char kName[] = "csr_head_sddmm";
};

struct FeatureProduct : Lean<ReduceRows<EdgeWeighted<Holds::kFeatures>, Total>> {
  static constexpr int kWidestVectors = 8;
  static constexpr char kName[] = "csr_feature_spmm";
};

struct FeatureSample : Lean<MapEdges<EdgeDot<Holds::kFeatures>>> {
  static constexpr char kName[] = "csr_feature_sddmm";
};

// The next four are the derivatives of one sum over edges and features, by each of its operands:
//
//   weight[edge, head] * scale[row] * leaky_relu(left[row] + right[column] + addend[edge])
//
// A weight or a scale that a layer lacks is a row of ones, with a stride of zero.

// A slope of zero is a ReLU, which also silences an infinite value.
template <typename V>
GCNKERN_INLINE V leaked(V value, V gate, V slope) {
  return gate <= 0 ? (slope == 0 ? V{} : value * slope) : value;
}

template <By kBy, Holds kFactor>
struct Leaky {
  static constexpr Operand kInputs[] = {{"factor", kBy, kFactor},
                                        optional("left", By::kRow),
                                        {"right", By::kColumn},
                                        optional("addend", By::kEdge)};
  static constexpr Operand kOutputs[] = {{"scores", By::kEdge, Holds::kHeads}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>& at, V factor, V left, V right, V addend) {
    const V sum = left + right + addend;
    return {leaked(sum, sum, at.setting), factor};
  }
};

// For the transposed pattern, where the scale is by column.
struct Gated {
  static constexpr Operand kInputs[] = {{"weight", By::kEdge, Holds::kHeads},
                                        {"scale", By::kColumn},
                                        {"left", By::kRow},
                                        optional("right", By::kColumn),
                                        optional("addend", By::kEdge)};
  static constexpr Operand kOutputs[] = {{"terms", By::kEdge}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>& at, V weight, V scale, V left, V right,
                                   V addend) {
    return {leaked(scale, left + right + addend, at.setting), weight};
  }
};

template <typename Base>
struct Sloped : Lean<Base> {
  static constexpr int kWidestVectors = 8;
  static double setting(double slope) { return slope; }
};

struct LeakyProduct : Sloped<ReduceRows<Leaky<By::kEdge, Holds::kHeads>, Total>> {
  static constexpr char kName[] = "csr_leaky_spmm";
};

struct LeakySample : Sloped<MapEdges<Leaky<By::kRow, Holds::kFeatures>>> {
  static constexpr char kName[] = "csr_leaky_sddmm";
};

struct GatedProduct : Sloped<ReduceRows<Gated, Total>> {
  static constexpr char kName[] = "csr_gated_spmm";
};

struct GatedSample : Sloped<MapEdges<Gated>> {
  static constexpr char kName[] = "csr_gated_sddmm";
};

// The softmax takes its heads as features. One walk finds each row's peak and sum, and another
// writes the shares. That one takes the transposed pattern, which can follow the edge list.

struct Scores {
  static constexpr Operand kInputs[] = {{"scores", By::kEdge}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V score) {
    return {score};
  }
};

// The largest score, and the sum of exp(score - peak). The peak starts finite, so that a score of
// -inf adds nothing even to a row of them.
template <typename V>
struct Powers {
  static constexpr Operand kOutputs[] = {{"peaks", By::kRow}, {"scales", By::kRow}};
  static constexpr bool kCompares = false;
  static constexpr auto kLowest = std::numeric_limits<Lane<V>>::lowest();

  static GCNKERN_INLINE Powers start(Id<V>) { return {V{} + kLowest, V{}}; }

  GCNKERN_INLINE void take(const Term<V>& term, Id<V>, V) {
    merge({term.counts ? term.value : V{} - __builtin_inff(), V{} + 1});
  }

  GCNKERN_INLINE void merge(const Powers& other) {
    const Mask<V> rises = other.peak > peak;
    const V lower = rises ? peak : other.peak;
    peak = rises ? other.peak : peak;
    sum = fused(exponential(lower - peak), rises ? sum : other.sum, rises ? other.sum : sum);
  }

  // An infinite peak makes its whole row NaN, as in torch.
  template <size_t kOutput>
  GCNKERN_INLINE V result(bool, V) const {
    return kOutput == 0 ? peak : sum == 0 ? V{} : 1 / sum + (peak - peak);
  }

  V peak, sum;
};

struct Share {
  static constexpr Operand kInputs[] = {
      {"scores", By::kEdge}, {"peaks", By::kColumn}, {"scales", By::kColumn}};
  static constexpr Operand kOutputs[] = {{"shares", By::kEdge}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V score, V peak, V scale) {
    return {exponential(score - peak), scale};
  }
};

// `means` has each row's sum of share * change.
struct ShareChange : Share {
  static constexpr Operand kInputs[] = {
      {"shares", By::kEdge}, {"changes", By::kEdge}, {"means", By::kColumn}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V share, V change, V mean) {
    return {change - mean, share};
  }
};

// A half type could hold neither a hub's sum nor its shares well enough for the gradient.
template <typename Base>
struct OfSoftmax : Lean<Base> {
  static constexpr bool kTakesHalves = false;
};

struct SoftmaxSums : OfSoftmax<ReduceRows<Scores, Powers>> {
  static constexpr char kName[] = "csr_softmax_sums";
};

struct SoftmaxShares : OfSoftmax<MapEdges<Share>> {
  static constexpr char kName[] = "csr_softmax_shares";
};

struct SoftmaxChanges : OfSoftmax<MapEdges<ShareChange>> {
  static constexpr char kName[] = "csr_softmax_changes";
};

}  // namespace gcnkern
