// The fused step: the sparse product, with its other terms as the finish of each row.
#pragma once

#include "common/operations.h"
#include "cpu/reduce_rows.h"

namespace gcnkern::cpu {
namespace {

template <typename T>
class StepFinish {
 public:
  using Acc = typename Simd<T>::Acc;
  using Vec = typename Simd<T>::Vec;

  GCNKERN_INLINE StepFinish(const Operator& op, const Step& step, int64_t signal)
      : is_needed(op.diagonal || step.p.data || step.q.data || step.bias || step.mean ||
                  step.alpha.factor || step.alpha.constant != 1),
        mean_(step.mean),
        per_column_(step.per_column),
        is_q_apart_(step.q.data && step.q.data != step.y.data),
        diagonal_(static_cast<const Acc*>(op.diagonal)),
        bias_(static_cast<const Acc*>(step.bias)),
        x_(step.x, signal, 0),
        p_(step.p, signal, 0),
        q_(step.q, signal, 0),
        alpha_(factor_of(step.alpha)),
        beta_(factor_of(step.beta)),
        gamma_(factor_of(step.gamma)) {}

  template <typename Tile>
  GCNKERN_INLINE void operator()(const Tile& tile, int64_t row, int64_t feature, int64_t length,
                                 Total<Vec> (&totals)[Tile::kCount]) const {
    const auto add = [&](const auto* addend, const auto& factor) GCNKERN_INLINE_LAMBDA {
      addend = as_base(addend);
      GCNKERN_UNROLL
      for (int v = 0; v < Tile::kCount; ++v) {
        totals[v].sum = multiply_add(factor(v), tile.load(addend, v), totals[v].sum);
      }
    };
    const auto combine = [&](bool per_column) GCNKERN_INLINE_LAMBDA {
      const auto by_vector = [&](const Factor& factor) GCNKERN_INLINE_LAMBDA {
        return [&](int v) GCNKERN_INLINE_LAMBDA {
          if (!per_column || !factor.by_column) return factor.shared;
          return factor.shared * tile.load(factor.by_column + feature, v);
        };
      };
      GCNKERN_UNROLL
      for (int v = 0; v < Tile::kCount; ++v) totals[v].sum *= by_vector(alpha_)(v);
      if (p_.data) add(p_[row] + feature, by_vector(beta_));
      if (q_.data) add(q_[row] + feature, by_vector(gamma_));
    };

    if (__builtin_expect(mean_, false) && length > 0) {
      GCNKERN_UNROLL
      for (Total<Vec>& total : totals) total.sum /= Simd<T>::splat(length);
    }
    if (diagonal_) add(x_[row] + feature, [&](int) { return Simd<T>::splat(diagonal_[row]); });
    __builtin_expect(per_column_, false) ? combine(true) : combine(false);
    if (bias_) add(bias_ + feature, [](int) { return Simd<T>::splat(1); });
  }

  template <typename Tile>
  GCNKERN_INLINE void prefetch(const Tile&, int64_t row, int64_t feature) const {
    if (p_.data) Tile::prefetch(p_[row] + feature);
    if (is_q_apart_) Tile::prefetch(q_[row] + feature);
  }

  const bool is_needed;

 private:
  struct Factor {
    Vec shared;
    const Acc* by_column;
  };

  GCNKERN_INLINE Factor factor_of(Scalar scalar) const {
    if (!per_column_) return {Simd<T>::splat(value_of<Acc>(scalar)), nullptr};
    return {Simd<T>::splat(scalar.constant), static_cast<const Acc*>(scalar.factor)};
  }

  bool mean_, per_column_;
  bool is_q_apart_;  // from the output, which the walk fetches
  const Acc *diagonal_, *bias_;
  Rows<const T> x_, p_, q_;
  Factor alpha_, beta_, gamma_;
};

}  // namespace
}  // namespace gcnkern::cpu
