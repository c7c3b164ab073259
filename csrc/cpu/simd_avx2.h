// The AVX2 primitives under simd.h.
#pragma once

#include "cpu/partial_access.h"

namespace gcnkern::cpu {
namespace {

GCNKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
GCNKERN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}

GCNKERN_INLINE float sum_lanes(Floats value) {
  __m128 sum = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}
GCNKERN_INLINE double sum_lanes(Doubles value) {
  const __m128d sum = _mm256_castpd256_pd128(value) + _mm256_extractf128_pd(value, 1);
  return sum[0] + sum[1];
}

GCNKERN_INLINE __m256 in_eight(Floats value) { return value; }

// The words at these places, which are all below the number of lanes, and at most the last.
GCNKERN_INLINE Floats pick_words(const void* source, Words places) {
  const auto mask = (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} <= places[7]);
  const __m256 words = _mm256_maskload_ps(static_cast<const float*>(source), mask);
  return _mm256_permutevar8x32_ps(words, (__m256i)places);
}

GCNKERN_INLINE Words widen(Shorts bits) { return (Words)_mm256_cvtepu16_epi32((__m128i)bits); }
GCNKERN_INLINE Shorts narrow(Words bits) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                  _mm256_extracti128_si256((__m256i)bits, 1));
}

GCNKERN_INLINE Floats from_half(Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
GCNKERN_INLINE Shorts to_half(Floats value) {
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// Stores go in pieces, because a masked store takes dozens of cycles on AMD before Zen 5.
template <typename Acc>
struct Tail {
  static constexpr Words kWordIndices{0, 1, 2, 3, 4, 5, 6, 7};

  GCNKERN_INLINE explicit Tail(int count)
      : lanes(count),
        mask((__m256i)(kWordIndices < words())),
        last_four((__m256i)(kWordIndices + (words() - 4))) {}

  GCNKERN_INLINE uint32_t words() const { return lanes * sizeof(Acc) / 4; }

  GCNKERN_INLINE Floats load(const void* source, Floats) const {
    return _mm256_maskload_ps(static_cast<const float*>(source), mask);
  }
  GCNKERN_INLINE Doubles load(const void* source, Doubles) const {
    return _mm256_maskload_pd(static_cast<const double*>(source), mask);
  }
  GCNKERN_INLINE Shorts load(const void* source, Shorts) const {
    return (Shorts)read_up_to_16(source, 2 * lanes);
  }
  template <typename Stored>
  GCNKERN_INLINE void store(void* target, Stored value) const {
    const __m128 head = _mm256_castps256_ps128((__m256)value);
    if (words() < 4) return write_first(target, head, 4 * words());
    // The first four words and the last four, which overlap.
    const __m256 shifted = _mm256_permutevar8x32_ps((__m256)value, last_four);
    _mm_storeu_ps(static_cast<float*>(target), head);
    _mm_storeu_ps(static_cast<float*>(target) + words() - 4, _mm256_castps256_ps128(shifted));
  }
  GCNKERN_INLINE void store(void* target, Shorts value) const {
    write_first(target, value, 2 * lanes);
  }

  int lanes;
  __m256i mask, last_four;
};

}  // namespace
}  // namespace gcnkern::cpu
