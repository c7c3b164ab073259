// Vectors of sums, and their conversion from and to each storage type.
//
// Simd<T> loads and stores one vector of accumulators as T, whole or cut to a Tail. A cut load
// gives zeros past the tail, and neither touches memory there. Everything has internal linkage,
// because this file is compiled once per instruction set.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/params.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gcnkern::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
constexpr int kMaxAccumulators = 16;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
constexpr int kMaxAccumulators = 8;
#else
constexpr int kVectorBytes = 16;
constexpr int kMaxAccumulators = 8;
#endif

constexpr int kCacheLine = 64;

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using DoubleWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

}  // namespace
}  // namespace gcnkern::cpu

#if defined(__AVX512F__)
#include "cpu/simd_avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd_avx2.h"
#else
#include "cpu/simd_128.h"
#endif

namespace gcnkern::cpu {
namespace {

GCNKERN_INLINE float sum_lanes(float lane) { return lane; }
GCNKERN_INLINE double sum_lanes(double lane) { return lane; }

// The lanes' sum for each of several vectors.
template <typename Vec, typename Acc, int kCount>
GCNKERN_INLINE void sum_each(const Vec (&vectors)[kCount], Acc (&sums)[kCount]) {
  for (int v = 0; v < kCount; ++v) sums[v] = sum_lanes(vectors[v]);
}

#if defined(__AVX2__)
GCNKERN_INLINE void sum_each(const Floats (&vectors)[4], float (&sums)[4]) {
  // What hadd computes, which on AMD takes twice as long.
  const auto pairs = [](__m256 a, __m256 b) __attribute__((always_inline)) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  const __m256 all = pairs(pairs(in_eight(vectors[0]), in_eight(vectors[1])),
                           pairs(in_eight(vectors[2]), in_eight(vectors[3])));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}
#endif

GCNKERN_INLINE bool any(Words bits) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits);
#elif defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
#else
  return ((Pair)bits)[0] | ((Pair)bits)[1];
#endif
}

GCNKERN_INLINE Floats from_bfloat16(Shorts bits) { return (Floats)(widen(bits) << 16); }

// Rounds to nearest, ties to even. The carry would turn some NaNs into other numbers.
GCNKERN_INLINE Shorts to_bfloat16(Floats value) {
  const Words bits = (Words)value;
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(value == value ? rounded : Words{} + 0x7fc0);
}

template <typename T>
struct Simd {
  using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Vec = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;
  using Stored = std::conditional_t<std::is_same_v<T, Acc>, Vec, Shorts>;
  static constexpr int kLanes = kVectorBytes / sizeof(Acc);

  static GCNKERN_INLINE Vec decode(Stored stored) {
    if constexpr (std::is_same_v<T, Acc>) return stored;
    if constexpr (std::is_same_v<T, Half>) return from_half(stored);
    if constexpr (std::is_same_v<T, BFloat16>) return from_bfloat16(stored);
  }

  static GCNKERN_INLINE Stored encode(Vec value) {
    if constexpr (std::is_same_v<T, Acc>) return value;
    if constexpr (std::is_same_v<T, Half>) return to_half(value);
    if constexpr (std::is_same_v<T, BFloat16>) return to_bfloat16(value);
  }

  // Subtracting zero is exact for every value, so this compiles to a plain broadcast.
  static GCNKERN_INLINE Vec splat(Acc value) { return value - Vec{}; }

  static GCNKERN_INLINE Vec load(const T* source) {
    Stored stored;
    std::memcpy(&stored, source, sizeof stored);
    return decode(stored);
  }

  template <typename Cut>
  static GCNKERN_INLINE Vec load(const T* source, const Cut& tail) {
    return decode(tail.load(source, Stored{}));
  }

  static GCNKERN_INLINE void store(T* target, Vec value) {
    const Stored stored = encode(value);
    std::memcpy(target, &stored, sizeof stored);
  }

  template <typename Cut>
  static GCNKERN_INLINE void store(T* target, Vec value, const Cut& tail) {
    tail.store(target, encode(value));
  }
};

template <typename Body>
void with_storage_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kFloat16:
      return body(Half{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
  }
}

// A streaming store spares reading the line that it fills. The target is aligned to the vector.
GCNKERN_INLINE void stream_vector(void* target, Floats value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(target), value);
#elif defined(__AVX2__)
  _mm256_stream_ps(static_cast<float*>(target), value);
#elif defined(__x86_64__)
  _mm_stream_ps(static_cast<float*>(target), value);
#else
  std::memcpy(target, &value, sizeof value);
#endif
}

// Other threads see streaming stores only after this.
GCNKERN_INLINE void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

template <bool kForWriting>
GCNKERN_INLINE void prefetch_bytes(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at, kForWriting);
  }
}

}  // namespace
}  // namespace gcnkern::cpu
