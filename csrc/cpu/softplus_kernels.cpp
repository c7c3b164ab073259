// Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "cpu/exponential.h"
#include "cpu/softplus.h"
#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

// exp(-|z|), down into the subnormal numbers: a model may take the logarithm of its softplus.
GCNKERN_INLINE Floats decay(Floats z) {
  constexpr float kLift = 32, kDrop = 1.2664165549094176e-14;  // exp(-kLift)
  const Floats power = (Floats)((Words)z | 0x80000000);
  const auto is_tiny = power < -2 * kLift;
  return exponential_of(is_tiny ? power + kLift : power) * (is_tiny ? kDrop - Floats{} : 1);
}

// log(1 + t) for t in [0, 1], as the series of 2 atanh(t / (2 + t)).
GCNKERN_INLINE Floats log_of_one_plus(Floats t) {
  const Floats twice = t / multiply_add(t, 0.5f - Floats{}, 1 - Floats{});
  // A smaller square would add nothing, and might be subnormal and slow.
  const Floats half = 0.5f * (twice > 1e-6f ? twice : Floats{}), square = half * half;
  Floats sum{};
  GCNKERN_UNROLL
  for (int odd = 13; odd > 0; odd -= 2) sum = multiply_add(sum, square, 1.0f / odd - Floats{});
  return twice * sum;
}

template <typename T, bool kHasGrad>
void apply(const Softplus work, Range elements) {
  constexpr int kLanes = Simd<T>::kLanes;
  const float inverse = 1 / work.beta;
  const auto write = [&](int64_t at, auto... tail) GCNKERN_INLINE_LAMBDA {
    const Floats x = Simd<T>::load(static_cast<const T*>(work.x) + at, tail...);
    const Floats z = x * work.beta, t = decay(z);
    Floats y;
    if constexpr (kHasGrad) {
      const Floats grad = Simd<T>::load(static_cast<const T*>(work.grad) + at, tail...);
      y = z > work.threshold ? grad : grad * ((z < 0 ? t : 1) / (1 + t));
    } else {
      y = z > work.threshold ? x : ((z > 0 ? z : 0) + log_of_one_plus(t)) * inverse;
    }
    Simd<T>::store(static_cast<T*>(work.y) + at, y, tail...);
  };
  int64_t at = elements.begin;
  for (; at + kLanes <= elements.end; at += kLanes) write(at);
  if (at < elements.end) write(at, Tail<float>(elements.end - at));
}

template <typename T>
void apply_to(const Softplus& work, Range elements) {
  (work.grad ? apply<T, true> : apply<T, false>)(work, elements);
}

}  // namespace

namespace GCNKERN_ISA {
void softplus(const Softplus& work, Range elements) {
  (work.dtype == Dtype::kFloat32 ? apply_to<float> : apply_to<BFloat16>)(work, elements);
}
}  // namespace GCNKERN_ISA

}  // namespace gcnkern::cpu
