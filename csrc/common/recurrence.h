// The polynomial recurrences, each as a chain of fused steps that any back end can run.
//
// P_k is Chebyshev's T_k = 2 L T_{k-1} - T_{k-2}, or the monomial L^k. Other bases are converted to
// Chebyshev's. Monomials are not, as T_k grows on a directed graph where L^k does not.
#pragma once

#include <algorithm>
#include <optional>

#include "common/params.h"

namespace gcnkern {

enum class Form {
  kBasis,     // output[k] = P_k input
  kFilter,    // output = sum of coefficients[k] * P_k input
  kClenshaw,  // output = sum of P_k input[k], plus bias
  kAdjoint,   // kFilter's output, and dots[k] = <P_k input, partner>: both gradients of a filter
  kSplit,     // output[f] = sum of coefficients[k][f] * P_k input: a bank of filters
  kMerge,     // output = sum of coefficients[k][f] * P_k input[f]: a bank's adjoint
};

// A bank keeps this many terms or addends in a ring, so that one pass over its filters' signals
// serves them all. A pass for each term would cost more than the products.
constexpr int64_t kRingSize = 8;

struct Recurrence {
  Form form;
  int64_t terms;  // at least 2
  Dense input;
  Dense output;
  int64_t term_stride;  // between the signals of whichever operand is a stack; else 0
  const void* coefficients = nullptr;  // [terms, filters], except in kBasis and kClenshaw
  const void* bias = nullptr;          // [width] or null, kClenshaw only
  bool monomial = false;
  bool per_column = false;  // the coefficients and the dots are [terms, width]
  Dense partner{};          // kAdjoint only
  void* dots = nullptr;     // [terms, filters] in the accumulation type, kAdjoint only
  int64_t filters = 1;      // with more, kAdjoint has a partner for each, and no output

  bool has_ring() const { return form == Form::kSplit || form == Form::kMerge; }
  int64_t inputs() const {
    return form == Form::kClenshaw ? terms : form == Form::kMerge ? filters : 1;
  }
  int64_t outputs() const {
    return form == Form::kBasis ? terms : form == Form::kSplit ? filters : 1;
  }
};

// Operands of the input's shape, where the recurrence needs them.
struct Scratch {
  Dense odd, even, ring{};
  int64_t ring_stride = 0;

  GCNKERN_INLINE Dense in_ring(int64_t order, Dtype dtype) const {
    return advanced(ring, order % kRingSize * ring_stride, dtype);
  }

  // One signal's part, to serve whichever signal a step names.
  Scratch slot(int64_t signal, Dtype dtype) const {
    const auto part = [&](const Dense& all) {
      return Dense{advanced(all, signal * all.batch_stride, dtype).data, 0, all.row_stride};
    };
    return {part(odd), part(even), part(ring), ring_stride};
  }
};

inline Scratch allocate_scratch(const Recurrence& r, int64_t rows, const Signals& signals,
                                Workspace& workspace) {
  const bool keeps_terms = r.form == Form::kBasis || r.form == Form::kSplit;
  const int count = keeps_terms ? 0 : (r.form == Form::kAdjoint) + (r.terms > 2);
  const int64_t elements = signals.batch * rows * signals.width;
  const auto buffer = [&](bool is_needed, int64_t size) {
    if (!is_needed) return Dense{};
    return Dense{workspace.allocate(size * element_size(signals.dtype)), rows * signals.width,
                 signals.width};
  };
  // Whole pages apart, the ring's signals would evict one another from the cache.
  const int64_t stride = ceil_div(elements, 1024) * 1024 + 64;
  return {buffer(count > 0, elements), buffer(count > 1, elements),
          buffer(r.has_ring(), std::min(r.terms, kRingSize) * stride), stride};
}

// The factor on L P_{k-1} in P_k.
GCNKERN_INLINE int growth(bool monomial, int64_t k) { return monomial || k == 1 ? 1 : 2; }

GCNKERN_INLINE const void* coefficients_of(const Recurrence& r, int64_t k, const Signals& signals) {
  if (!r.coefficients) return nullptr;
  const int64_t count = r.per_column ? signals.width : r.filters;
  return static_cast<const char*>(r.coefficients) + k * count * accumulator_size(signals.dtype);
}

// Where P_k input lies. Outside a basis or a ring it overwrites the term from two orders back.
GCNKERN_INLINE Dense term_at(const Recurrence& r, int64_t k, const Scratch& scratch, Dtype dtype) {
  if (k == 0) return r.input;
  if (r.form == Form::kBasis) return advanced(r.output, k * r.term_stride, dtype);
  if (r.form == Form::kSplit) return scratch.in_ring(k, dtype);
  return k % 2 ? scratch.odd : scratch.even;
}

// No step writes the first term of a basis or a ring: the back end copies the input there.
GCNKERN_INLINE Dense copy_of_input(const Recurrence& r, const Scratch& scratch) {
  return r.form == Form::kBasis ? r.output : r.form == Form::kSplit ? scratch.ring : Dense{};
}

GCNKERN_INLINE Step term_step(const Recurrence& r, int64_t k, const Scratch& scratch, Dtype dtype) {
  Step step{};
  step.y = term_at(r, k, scratch, dtype);
  step.x = term_at(r, k - 1, scratch, dtype);
  step.alpha = {1.0 * growth(r.monomial, k), nullptr};
  if (k >= 2 && !r.monomial) {
    step.q = term_at(r, k - 2, scratch, dtype);
    step.gamma = {-1.0, nullptr};
  }
  return step;
}

// Clenshaw's b_k = z_k + 2 L b_{k+1} - b_{k+2}, with 1 for 2 at k = 0, or Horner's b_k = z_k +
// L b_{k+1}. The last b is the last addend and is never stored; each other b_k overwrites b_{k+2},
// so two buffers serve any number of terms.
GCNKERN_INLINE Step clenshaw_step(const Recurrence& r, int64_t k, const Scratch& scratch,
                                  const Signals& signals) {
  const int64_t last = r.terms - 1;
  const bool is_mixed = r.form == Form::kMerge;
  const Dense last_input =
      is_mixed ? scratch.ring : advanced(r.input, last * r.term_stride, signals.dtype);
  const void* last_factor = is_mixed ? nullptr : coefficients_of(r, last, signals);
  Step step{};
  step.y = k % 2 == 0 ? r.output : scratch.odd;
  step.x = k + 1 == last ? last_input : k % 2 == 0 ? scratch.odd : r.output;
  step.alpha = {1.0 * growth(r.monomial, k + 1), k + 1 == last ? last_factor : nullptr};
  step.p = is_mixed ? scratch.in_ring(last - k, signals.dtype)
                    : advanced(r.input, k * r.term_stride, signals.dtype);
  step.beta = {1.0, is_mixed ? nullptr : coefficients_of(r, k, signals)};
  if (k + 2 <= last && !r.monomial) {
    step.q = k + 2 == last ? last_input : step.y;
    step.gamma = {-1.0, k + 2 == last ? last_factor : nullptr};
  }
  step.bias = k == 0 ? r.bias : nullptr;
  step.per_column = r.per_column;
  return step;
}

// Step `index` of terms - 1. In kAdjoint, the back end collects each term once it is made.
GCNKERN_INLINE Step step_at(const Recurrence& r, int64_t index, const Scratch& scratch,
                            const Signals& signals) {
  return r.form == Form::kBasis || r.form == Form::kAdjoint || r.form == Form::kSplit
             ? term_step(r, index + 1, scratch, signals.dtype)
             : clenshaw_step(r, r.terms - 2 - index, scratch, signals);
}

GCNKERN_INLINE Collection collection_at(const Recurrence& r, int64_t k, int64_t filter,
                                        const Scratch& scratch, const Signals& signals) {
  const Dense term = term_at(r, k, scratch, signals.dtype);
  const Dense partner = advanced(r.partner, filter * r.term_stride, signals.dtype);
  return {term, partner, r.output, coefficients_of(r, k, signals), r.per_column, k == 0};
}

// What a bank does once `steps` steps have run. kSplit empties a full ring into its outputs, and
// kMerge fills an empty one with its next addends.
inline std::optional<Mixing> mixing_after(const Recurrence& r, int64_t steps,
                                          const Scratch& scratch, const Signals& signals) {
  const int64_t used = steps + 1;
  const bool wraps = used % kRingSize == 0, is_last = used == r.terms;
  if (r.form == Form::kSplit && (wraps || is_last)) {
    const int64_t first = steps - steps % kRingSize;
    return Mixing{{scratch.ring, used - first, scratch.ring_stride, r.filters},
                  {r.output, r.filters, r.term_stride, 1},
                  coefficients_of(r, first, signals),
                  first == 0};
  }
  if (r.form == Form::kMerge && (steps == 0 || wraps) && !is_last) {
    const int64_t left = r.terms - (wraps ? used : 0);
    return Mixing{{r.input, r.filters, r.term_stride, 1},
                  {scratch.ring, std::min(left, kRingSize), scratch.ring_stride, -r.filters},
                  coefficients_of(r, left - 1, signals),
                  true};
  }
  return std::nullopt;
}

}  // namespace gcnkern
