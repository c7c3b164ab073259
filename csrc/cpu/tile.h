// A run of feature columns that is held in registers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

#define GCNKERN_UNROLL _Pragma("GCC unroll 16")
#define GCNKERN_INLINE_LAMBDA __attribute__((always_inline))

namespace gcnkern::cpu {
namespace {

// Hides how an address was made, or else the compiler adds up and spills one for each vector.
template <typename T>
GCNKERN_INLINE T* as_base(T* address) {
  asm("" : "+r"(address));
  return address;
}

// kVectors vectors of T, of which the last is partial if kCut.
template <typename T, int kVectors, bool kCut, typename Cut = Tail<typename Simd<T>::Acc>>
struct Tile {
  using Element = T;
  using Acc = typename Simd<T>::Acc;
  using Vec = typename Simd<T>::Vec;
  using Whole = Tile<T, kVectors, false>;
  static constexpr bool kIsCut = kCut;
  static constexpr int kCount = kVectors;
  static constexpr int kLanes = Simd<T>::kLanes;
  static constexpr int kWidth = kVectors * kLanes;
  static constexpr int kBytes = kWidth * sizeof(T);
  static constexpr bool kCanStream = kVectorBytes >= 32 && !kCut && sizeof(T) == sizeof(Acc);

  GCNKERN_INLINE explicit Tile(int64_t width) : tail(width - (kVectors - 1) * kLanes) {}

  static GCNKERN_INLINE auto id_of(int32_t edge) { return edge + Id<Vec>{}; }

  template <typename Source>
  GCNKERN_INLINE Vec load(const Source* row, int vector) const {
    const Source* source = row + vector * kLanes;
    return kCut && vector == kVectors - 1 ? Simd<Source>::load(source, tail)
                                          : Simd<Source>::load(source);
  }

  template <typename Target>
  GCNKERN_INLINE void store(Target* row, const Vec (&sums)[kVectors]) const {
    GCNKERN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kCut && v == kVectors - 1) {
        Simd<Target>::store(row + v * kLanes, sums[v], tail);
      } else {
        Simd<Target>::store(row + v * kLanes, sums[v]);
      }
    }
  }

  template <typename Target>
  static GCNKERN_INLINE void stream(Target* row, const Vec (&sums)[kVectors]) {
    GCNKERN_UNROLL
    for (int v = 0; v < kVectors; ++v) stream_vector(row + v * kLanes, (Floats)sums[v]);
  }

  // All of it: the hardware follows on from a row's start too late for a row that is in memory.
  template <typename Source>
  static GCNKERN_INLINE void prefetch(const Source* row) {
    prefetch_bytes<false>(row, kWidth * sizeof(Source));
  }

  static GCNKERN_INLINE void prefetch_for_writing(void* row) { prefetch_bytes<true>(row, kBytes); }

  Cut tail;
};

// Unless `kExact`, a width that fills its vectors shares the kernel of those that do not.
template <typename T, int kVectors, bool kExact = true, typename Body>
GCNKERN_INLINE void with_tile(int64_t width, const Body& body) {
#if defined(__AVX512F__)
  if constexpr (kExact && kVectors == 1 && std::is_same_v<T, float>) {
    if (width <= ShortTail::kLanes) return body(Tile<T, 1, true, ShortTail>(width));
  }
#endif
  if (width == kVectors * Simd<T>::kLanes) {
    body(Tile<T, kVectors, !kExact>(width));
  } else if (width > (kVectors - 1) * Simd<T>::kLanes) {
    body(Tile<T, kVectors, true>(width));
  } else if constexpr (kVectors > 1) {
    with_tile<T, kVectors - 1, kExact>(width, body);
  }
}

template <typename T, typename Op>
using Widest = Tile<T, Op::kIsTuned ? kMaxAccumulators : Op::kWidestVectors, false>;

template <typename Tile, typename Op>
constexpr bool kIsWidest = std::is_same_v<Tile, Widest<typename Tile::Element, Op>>;

// Covers the columns with as few tiles as possible, calling body(tile, columns) for each run of
// equal tiles. Only the widest tile has runs longer than one.
template <typename T, typename Op, typename Body>
GCNKERN_INLINE void for_each_run(Range columns, const Body& body) {
  constexpr int kWidest = Widest<T, Op>::kWidth;
  constexpr int kCutVectors = Op::kIsTuned ? 8 : Op::kCutVectors,
                kWidestCut = kCutVectors * Simd<T>::kLanes;
  const int64_t rest = columns.end - (columns.end - columns.begin) % kWidest;
  if (rest > columns.begin) body(Widest<T, Op>(kWidest), Range{columns.begin, rest});
  for (int64_t at = rest; at < columns.end; at += kWidestCut) {
    const int64_t width = columns.end - at < kWidestCut ? columns.end - at : kWidestCut;
    with_tile<T, kCutVectors, Op::kIsTuned>(width,
                                            [&](auto tile) { body(tile, Range{at, at + width}); });
  }
}

template <typename T>
struct Rows {
  GCNKERN_INLINE Rows(const Dense& dense, int64_t signal, int64_t column)
      : data(dense.data ? static_cast<T*>(dense.data) + signal * dense.batch_stride + column
                        : nullptr),
        stride(dense.row_stride) {}

  GCNKERN_INLINE T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

}  // namespace
}  // namespace gcnkern::cpu
