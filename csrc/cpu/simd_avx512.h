// The AVX-512 primitives under simd.h.
#pragma once

namespace gcnkern::cpu {
namespace {

GCNKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
GCNKERN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}

GCNKERN_INLINE float sum_lanes(Floats value) { return _mm512_reduce_add_ps(value); }
GCNKERN_INLINE double sum_lanes(Doubles value) { return _mm512_reduce_add_pd(value); }

GCNKERN_INLINE __m256 in_eight(Floats value) {
  return _mm512_castps512_ps256(value) + _mm512_extractf32x8_ps(value, 1);
}

GCNKERN_INLINE Floats pick_words(const void* source, Words places) {
  const __m512 words = _mm512_maskz_loadu_ps((2u << places[15]) - 1, source);
  return _mm512_permutexvar_ps((__m512i)places, words);
}

GCNKERN_INLINE Words widen(Shorts bits) { return (Words)_mm512_cvtepu16_epi32((__m256i)bits); }
GCNKERN_INLINE Shorts narrow(Words bits) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)bits); }

GCNKERN_INLINE Floats from_half(Shorts bits) { return _mm512_cvtph_ps((__m256i)bits); }
GCNKERN_INLINE Shorts to_half(Floats value) {
  return (Shorts)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

template <typename Acc>
struct Tail {
  GCNKERN_INLINE explicit Tail(int lanes) : mask((1u << lanes) - 1) {}

  GCNKERN_INLINE Floats load(const void* source, Floats) const {
    return _mm512_maskz_loadu_ps(mask, source);
  }
  GCNKERN_INLINE Doubles load(const void* source, Doubles) const {
    return _mm512_maskz_loadu_pd(mask, source);
  }
  GCNKERN_INLINE Shorts load(const void* source, Shorts) const {
    return (Shorts)_mm256_maskz_loadu_epi16(mask, source);
  }
  GCNKERN_INLINE void store(void* target, Floats value) const {
    _mm512_mask_storeu_ps(target, mask, value);
  }
  GCNKERN_INLINE void store(void* target, Doubles value) const {
    _mm512_mask_storeu_pd(target, mask, value);
  }
  GCNKERN_INLINE void store(void* target, Shorts value) const {
    _mm256_mask_storeu_epi16(target, mask, (__m256i)value);
  }

  __mmask16 mask;
};

// Up to half a vector of floats. A full-width access would straddle two cache lines twice as
// often, and pays for both even where its mask covers one.
struct ShortTail {
  static constexpr int kLanes = 8;

  GCNKERN_INLINE explicit ShortTail(int lanes) : mask((1u << lanes) - 1) {}

  GCNKERN_INLINE Floats load(const void* source, Floats) const {
    return _mm512_zextps256_ps512(_mm256_maskz_loadu_ps(mask, source));
  }
  GCNKERN_INLINE void store(void* target, Floats value) const {
    _mm256_mask_storeu_ps(target, mask, _mm512_castps512_ps256(value));
  }

  __mmask8 mask;
};

}  // namespace
}  // namespace gcnkern::cpu
