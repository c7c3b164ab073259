// The 128-bit primitives under simd.h: NEON on Arm, and the compiler's portable vectors elsewhere.
#pragma once

#include "cpu/partial_access.h"

namespace gcnkern::cpu {
namespace {

GCNKERN_INLINE float sum_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
GCNKERN_INLINE double sum_lanes(Doubles v) { return v[0] + v[1]; }

GCNKERN_INLINE Floats pick_words(const void* source, Words places) {
  const auto at = [&](int lane) -> uint32_t {
    return read_word<uint32_t>(static_cast<const char*>(source) + 4 * places[lane]);
  };
  return (Floats)Words{at(0), at(1), at(2), at(3)};
}

#if defined(__aarch64__)

GCNKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GCNKERN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }

GCNKERN_INLINE Words widen(Shorts bits) { return vmovl_u16(bits); }
GCNKERN_INLINE Shorts narrow(Words bits) { return vmovn_u32(bits); }

GCNKERN_INLINE Floats from_half(Shorts bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
GCNKERN_INLINE Shorts to_half(Floats value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

#else

GCNKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
GCNKERN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

GCNKERN_INLINE Words widen(Shorts bits) { return __builtin_convertvector(bits, Words); }
GCNKERN_INLINE Shorts narrow(Words bits) { return __builtin_convertvector(bits, Shorts); }

using Ints = int32_t __attribute__((vector_size(kVectorBytes)));

constexpr int32_t kExponentGap = (127 - 15) << 23;  // between the two formats' biases

GCNKERN_INLINE Floats from_half(Shorts stored) {
  const Words bits = widen(stored);
  const Ints magnitude = (Ints)(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + kExponentGap;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints finite = magnitude < 0x400 ? subnormal : normal;
  const Ints value = magnitude < 0x7c00 ? finite : normal + kExponentGap;
  return (Floats)((Words)value | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
GCNKERN_INLINE Shorts to_half(Floats value) {
  const Words bits = (Words)value & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  const Words normal = (bits - kExponentGap + 0xfff + ((bits >> 13) & 1)) >> 13;
  // A float's last place at one half is a subnormal half's, so the addition does the rounding.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)(Floats{} + 0.5f);
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words special = value == value ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return narrow((magnitude < 0x1p16f ? finite : special) | ((Words)value >> 16 & 0x8000));
}

#endif

template <typename Acc>
struct Tail {
  GCNKERN_INLINE explicit Tail(int count) : lanes(count) {}

  template <typename Stored>
  GCNKERN_INLINE Stored load(const void* source, Stored) const {
    return (Stored)read_up_to_16(source, lanes * sizeof(Acc));
  }
  GCNKERN_INLINE Shorts load(const void* source, Shorts) const {
    return (Shorts)read_up_to_8(static_cast<const char*>(source), 2 * lanes);
  }
  template <typename Stored>
  GCNKERN_INLINE void store(void* target, Stored value) const {
    write_first(target, value, lanes * sizeof value[0]);
  }

  int lanes;
};

}  // namespace
}  // namespace gcnkern::cpu
