// The messages, reducers and scores, and the operations that are made of them.
#pragma once

#include "common/walks.h"

namespace gcnkern {

// A Message or a Score makes a Term of its inputs.

struct Weighted {
  static constexpr Operand kInputs[] = {{"values", By::kEntry, Holds::kNumber}, {"x", By::kColumn}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V weight, V x) {
    return {x, weight};
  }
};

struct WeightedWhereWon {
  static constexpr Operand kInputs[] = {{"values", By::kEntry, Holds::kNumber},
                                        {"winners", By::kColumn, Holds::kWinners},
                                        {"x", By::kColumn}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V weight, Mask<V> won, V x) {
    return {x, weight, won};
  }
};

struct Dot {
  static constexpr Operand kInputs[] = {{"left", By::kRow}, {"right", By::kColumn}};
  static constexpr Operand kOutputs[] = {{"dots", By::kEdge, Holds::kNumber}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, V left, V right) {
    return {right, left};
  }
};

struct DotWhereWon : Dot {
  static constexpr Operand kInputs[] = {
      {"winners", By::kRow, Holds::kWinners}, {"left", By::kRow}, {"right", By::kColumn}};

  template <typename V>
  static GCNKERN_INLINE Term<V> of(const Site<V>&, Mask<V> won, V left, V right) {
    return {right, left, won};
  }
};

// A Reducer is the partial result of some of a row's entries. It starts knowing the first of them,
// takes them in rising order, and merges with that of any others.

template <typename V>
struct Total {
  static constexpr Operand kOutputs[] = {{"y", By::kRow}};
  static constexpr bool kCompares = false;

  static GCNKERN_INLINE Total start(Id<V>) { return {V{}}; }
  GCNKERN_INLINE void take(const Term<V>& term, Id<V>, V) { sum = term.added_to(sum); }
  GCNKERN_INLINE void merge(const Total& other) { sum += other.sum; }

  template <size_t kOutput>
  GCNKERN_INLINE V result(bool, V) const {
    return sum;
  }

  V sum;
};

// The largest message and its winner: the first NaN, or else the first of the equal extremes. With
// a sign of -1 it is the smallest, as the negated maximum of the negated messages, which is exact.
template <typename V>
struct Extreme {
  static constexpr Operand kOutputs[] = {{"y", By::kRow}, {"winners", By::kRow, Holds::kWinners}};
  // Nothing rounds, and `take_number` is a faster `take` that returns the message, and misses NaN.
  static constexpr bool kCompares = true;

  static GCNKERN_INLINE Extreme start(Id<V> first) { return {V{} - __builtin_inff(), first}; }

  GCNKERN_INLINE void take(const Term<V>& term, Id<V> id, V sign) {
    const V message = signed_value(term, sign);
    replace(beats(message, best), message, id);
  }

  GCNKERN_INLINE V take_number(const Term<V>& term, Id<V> id, V sign) {
    const V message = signed_value(term, sign);
    replace(message > best, message, id);
    return message;
  }

  GCNKERN_INLINE void merge(const Extreme& other) {
    const Mask<V> wins = other.winner < winner ? !beats(best, other.best) : beats(other.best, best);
    replace(wins, other.best, other.winner);
  }

  template <size_t kOutput>
  GCNKERN_INLINE auto result(bool is_empty, V sign) const {
    if constexpr (kOutput == 0) return is_empty ? V{} : sign * best;
    if constexpr (kOutput == 1) return winner;
  }

  V best;
  Id<V> winner;

 private:
  static GCNKERN_INLINE V signed_value(const Term<V>& term, V sign) {
    return term.counts ? sign * term.factor * term.value : start(Id<V>{}).best;
  }

  static GCNKERN_INLINE Mask<V> beats(V a, V b) { return (!(a <= b)) & (b == b); }  // NaN beats all

  GCNKERN_INLINE void replace(Mask<V> wins, V message, Id<V> id) {
    best = wins ? message : best;
    winner = wins ? id : winner;
  }
};

// A Step, whose other terms are each device's own finish. Its ops are in common/ops.h.
struct Product : ReduceRows<Weighted, Total> {
  static constexpr bool kIsTuned = true, kIgnoresZeros = true, kHasOrder = false;

  static GCNKERN_INLINE Walk walk_of(const Operator& op, const Step& step) {
    return {"", op.csr, nullptr, {{const_cast<void*>(op.values), 0, 1}, step.x, step.y}, 0};
  }
};

struct SampledProduct : MapEdges<Dot> {
  static constexpr char kName[] = "csr_sddmm";
  static constexpr bool kIsTuned = true;
};

struct Extremum : ReduceRows<Weighted, Extreme> {
  static constexpr char kName[] = "csr_extremum";
  static double setting(bool smallest) { return smallest ? -1 : 1; }
};

// On the transposed pattern, an extremum's gradient to x.
struct WinnerProduct : ReduceRows<WeightedWhereWon, Total> {
  static constexpr char kName[] = "csr_winner_spmm";
};

// An extremum's gradient to the weights.
struct WinnerSample : MapEdges<DotWhereWon> {
  static constexpr char kName[] = "csr_winner_sddmm";
};

}  // namespace gcnkern
