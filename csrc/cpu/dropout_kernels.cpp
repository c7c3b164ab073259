// Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "cpu/dropout.h"
#include "cpu/dropout_philox.h"
#include "cpu/kernels.h"

namespace gcnkern::cpu {
namespace {

constexpr int kCounters = kVectorBytes / 4;
// The elements that one vector of counters decides.
constexpr int64_t kGroup = 128 * kCounters;
static_assert(kDropoutTask % kGroup == 0);

// Compares the group's numbers with p, a binary digit at a time, until p or the ties run out. That
// is exact for any p, and takes one random bit an element at p = 0.5 and about twelve at worst.
template <typename Meanwhile>
GCNKERN_INLINE Bits kept_in_group(int64_t start, uint64_t key, double p,
                                  const Meanwhile& meanwhile) {
  const uint64_t first = start / 128;
  Words counters{};
  for (int lane = 0; lane < kCounters; ++lane) counters[lane] = lane;
  counters += static_cast<uint32_t>(first);
  const Words none{}, upper = none + static_cast<uint32_t>(first >> 32);
  Bits kept{{~none, ~none, ~none, ~none}}, tied = kept;
  for (uint32_t digit = 0; p > 0; ++digit) {
    meanwhile(digit);
    const Bits random = philox({{counters, upper, none + digit, none}}, key);
    const uint32_t is_set = p >= 0.5;
    p = 2 * p - is_set;
    const Words of_p = none - is_set;
    for (int at = 0; at < 4; ++at) {
      const Words decided = tied.word[at] & (random.word[at] ^ of_p);
      kept.word[at] &= ~(decided & of_p);
      tied.word[at] ^= decided;
    }
    if (!any(tied.word[0] | tied.word[1] | tied.word[2] | tied.word[3])) break;
  }
  return kept;
}

// `value` in the lanes whose bit is set, counting from bit `first`, and zero in the others.
GCNKERN_INLINE Floats where_set(uint32_t bits, int first, Floats value) {
#if defined(__AVX512F__)
  return _mm512_maskz_mov_ps(bits >> first, value);
#else
  Words own{};
  for (int lane = 0; lane < kCounters; ++lane) own[lane] = 1u << (first + lane);
  return (own & bits) == own ? value : Floats{};
#endif
}

GCNKERN_INLINE Doubles where_set(uint32_t bits, int first, Doubles value) {
#if defined(__AVX512F__)
  return _mm512_maskz_mov_pd(bits >> first, value);
#else
  Words own{};
  for (int lane = 0; lane < kCounters; ++lane) own[lane] = 1u << (first + lane / 2);
  return (Doubles)((Words)value & (Words)((own & bits) == own));
#endif
}

// An output that will not stay in the cache is written past it, which spares reading it first.
template <typename T>
bool streams(const Dropout& dropout) {
  constexpr int64_t kFewestBytes = 16 << 20;
  return sizeof(T) >= 4 && dropout.size >= kFewestBytes / int64_t{sizeof(T)} &&
         dropout.y != dropout.x && reinterpret_cast<uintptr_t>(dropout.y) % kCacheLine == 0;
}

template <typename T, bool kGated>
void drop_range(const Dropout& dropout, Range range) {
  using S = Simd<T>;
  using Acc = typename S::Acc;
  using Vec = typename S::Vec;
  const T* x = static_cast<const T*>(dropout.x);
  const T* gate = static_cast<const T*>(dropout.gate);
  T* y = static_cast<T*>(dropout.y);
  const Vec scale = S::splat(dropout.p < 1 ? 1 / static_cast<Acc>(1 - dropout.p) : 0);
  const bool is_streamed = streams<T>(dropout);
  // A dropped element is multiplied by zero, as in torch, so that NaN and infinity give NaN.
  const auto drop = [&](int64_t at, Vec factor, auto... tail) __attribute__((always_inline)) {
    Vec value = S::load(x + at, tail...);
    if constexpr (kGated) value = S::load(gate + at, tail...) <= 0 ? Vec{} : value;
    if (sizeof...(tail) == 0 && is_streamed) return stream_vector(y + at, (Floats)(value * factor));
    S::store(y + at, value * factor, tail...);
  };
  for (int64_t start = range.begin; start < range.end; start += kGroup) {
    // The group's memory arrives while its digits are drawn.
    const auto fetch = [&](uint32_t digit) __attribute__((always_inline)) {
      constexpr int64_t kShare = kGroup / 8;
      if (digit >= 8) return;
      const int64_t at = start + digit * kShare;
      prefetch_bytes<false>(x + at, kShare * sizeof(T));
      if (kGated && gate != x) prefetch_bytes<false>(gate + at, kShare * sizeof(T));
      if (!is_streamed) prefetch_bytes<true>(y + at, kShare * sizeof(T));
    };
    const Bits kept = kept_in_group(start, dropout.key, dropout.p, fetch);
    const auto word_at = [&](uint64_t index) { return kept.word[index / 32 % 4][index / 128]; };
    const int64_t count = std::min(kGroup, range.end - start);
    int64_t done = 0;
    for (; done + 32 <= count; done += 32) {
      const uint32_t bits = word_at(done);
#pragma GCC unroll 16
      for (int bit = 0; bit < 32; bit += S::kLanes) {
        drop(start + done + bit, where_set(bits, bit, scale));
      }
    }
    for (; done < count; done += S::kLanes) {
      const Tail<Acc> tail(std::min<int64_t>(S::kLanes, count - done));
      drop(start + done, where_set(word_at(done) >> done % 32, 0, scale), tail);
    }
  }
  if (is_streamed) finish_streaming();
}

}  // namespace

namespace GCNKERN_ISA {
void dropout(const Dropout& dropout, Range range) {
  with_storage_type(dropout.dtype, [&](auto zero) {
    using T = decltype(zero);
    (dropout.gate ? drop_range<T, true> : drop_range<T, false>)(dropout, range);
  });
}
}  // namespace GCNKERN_ISA

}  // namespace gcnkern::cpu
