// exp for vectors, to within two units in the last place.
#pragma once

#include <limits>

#include "common/walks.h"
#include "cpu/simd.h"

namespace gcnkern::cpu {
namespace {

// Taylor's series from its term of order kOrder, whose coefficient is 1 / `factorial`.
template <int kOrder, int kLast, typename V>
GCNKERN_INLINE V series(V x, double factorial) {
  const V coefficient = static_cast<Lane<V>>(1 / factorial) - V{};
  if constexpr (kOrder == kLast) {
    return coefficient;
  } else {
    return multiply_add(series<kOrder + 1, kLast>(x, factorial * (kOrder + 1)), x, coefficient);
  }
}

// 2^n exp(rest), where power = n ln 2 + rest. What would be subnormal, and slow, is zero.
template <typename V>
GCNKERN_INLINE V exponential_of(V power) {
  using Acc = Lane<V>;
  using Limits = std::numeric_limits<Acc>;
  constexpr int kFractionBits = Limits::digits - 1;
  constexpr long double kLog2 = 0.693147180559945309417232121458176568L;
  // In two parts, of which the first is so short that its product with n is exact.
  constexpr Acc kHigh = 0.693359375, kLow = -2.1219444005469058277e-4, kInverse = 1 / kLog2;
  constexpr Acc kLeast = (Limits::min_exponent - 1) * kLog2;
  // Adding this rounds to an integer, and leaves that in the last bits as a biased exponent.
  constexpr Acc kRounder = Acc(int64_t{3} << (kFractionBits - 1)) + (Limits::max_exponent - 1);
  const V biased = multiply_add(power, kInverse - V{}, kRounder - V{}), n = biased - kRounder;
  const V rest = multiply_add(n, -kLow - V{}, multiply_add(n, -kHigh - V{}, power));
  using Bits = std::conditional_t<sizeof(Acc) == 4, Words, DoubleWords>;
  const V scale = (V)((Bits)biased << kFractionBits);
  return power < kLeast ? V{} : series<0, sizeof(Acc) == 4 ? 7 : 13>(rest, 1) * scale;
}

}  // namespace
}  // namespace gcnkern::cpu
