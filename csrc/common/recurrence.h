// The polynomial recurrences, each as a chain of fused steps that any back end can run.
//
// P_k is Chebyshev's T_k = 2 L T_{k-1} - T_{k-2}, or the monomial L^k. Other bases are converted to
// Chebyshev's. Monomials are not, as T_k grows on a directed graph where L^k does not.
#pragma once

#include "common/params.h"

namespace gcnkern {

enum class Form {
  kBasis,     // output[k] = P_k input
  kFilter,    // output = sum of coefficients[k] * P_k input
  kClenshaw,  // output = sum of P_k input[k], plus bias
  kAdjoint,   // kFilter's output, and dots[k] = <P_k input, partner>: both gradients of a filter
};

struct Recurrence {
  Form form;
  int64_t terms;  // at least 2
  Dense input;
  Dense output;
  int64_t term_stride;  // between the terms of kBasis's output or kClenshaw's input; else 0
  const void* coefficients = nullptr;  // [terms], kFilter and kAdjoint only
  const void* bias = nullptr;          // [width] or null, kClenshaw only
  bool monomial = false;
  bool per_column = false;  // the coefficients and the dots are [terms, width]
  Dense partner{};          // kAdjoint only
  void* dots = nullptr;     // [terms] in the accumulation type, kAdjoint only
};

// Operands of the input's shape, where the recurrence needs them.
struct Scratch {
  Dense odd, even;
};

inline Scratch allocate_scratch(const Recurrence& r, int64_t rows, const Signals& signals,
                                Workspace& workspace) {
  const int count = r.form == Form::kBasis ? 0 : (r.form == Form::kAdjoint) + (r.terms > 2);
  const int64_t elements = rows * signals.width,
                bytes = signals.batch * elements * element_size(signals.dtype);
  const auto buffer = [&] { return Dense{workspace.allocate(bytes), elements, signals.width}; };
  return {count > 0 ? buffer() : Dense{}, count > 1 ? buffer() : Dense{}};
}

// The factor on L P_{k-1} in P_k.
GCNKERN_INLINE int growth(bool monomial, int64_t k) { return monomial || k == 1 ? 1 : 2; }

GCNKERN_INLINE const void* coefficients_of(const Recurrence& r, int64_t k, const Signals& signals) {
  if (!r.coefficients) return nullptr;
  const int64_t stride = (r.per_column ? signals.width : 1) * accumulator_size(signals.dtype);
  return static_cast<const char*>(r.coefficients) + k * stride;
}

// Where P_k input lies. Outside a basis it overwrites the term from two orders back.
GCNKERN_INLINE Dense term_at(const Recurrence& r, int64_t k, const Scratch& scratch, Dtype dtype) {
  if (k == 0) return r.input;
  if (r.form == Form::kBasis) return advanced(r.output, k * r.term_stride, dtype);
  return k % 2 ? scratch.odd : scratch.even;
}

// No step writes a basis's first term: the back end copies the input there.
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
GCNKERN_INLINE Step clenshaw_step(const Recurrence& r, int64_t k, Dense scratch,
                                  const Signals& signals) {
  const int64_t last = r.terms - 1;
  const Dense last_input = advanced(r.input, last * r.term_stride, signals.dtype);
  const void* last_factor = coefficients_of(r, last, signals);
  Step step{};
  step.y = k % 2 == 0 ? r.output : scratch;
  step.x = k + 1 == last ? last_input : k % 2 == 0 ? scratch : r.output;
  step.alpha = {1.0 * growth(r.monomial, k + 1), k + 1 == last ? last_factor : nullptr};
  step.p = advanced(r.input, k * r.term_stride, signals.dtype);
  step.beta = {1.0, coefficients_of(r, k, signals)};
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
  return r.form == Form::kBasis || r.form == Form::kAdjoint
             ? term_step(r, index + 1, scratch, signals.dtype)
             : clenshaw_step(r, r.terms - 2 - index, scratch.odd, signals);
}

GCNKERN_INLINE Collection collection_at(const Recurrence& r, int64_t k, const Scratch& scratch,
                                        const Signals& signals) {
  return {term_at(r, k, scratch, signals.dtype), r.partner,    r.output,
          coefficients_of(r, k, signals),        r.per_column, k == 0};
}

}  // namespace gcnkern
