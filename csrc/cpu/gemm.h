// The dense product of a block that is small enough to stay in cache.
#pragma once

#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

// As many sums as leave registers for a row of b and one element of a.
constexpr int kGemmVectors = kMaxAccumulators / 4;
constexpr int kGemmWidth = kGemmVectors * Simd<float>::kLanes;
constexpr int gemm_rows(int vectors) { return vectors == kGemmVectors ? 6 : 8; }

// Fetches a Gemm's upcoming memory a little at each step, so that no step waits for it.
struct Lookahead {
  uintptr_t next[2];
  int64_t stride[2];

  GCNKERN_INLINE void advance() {
    GCNKERN_UNROLL
    for (int i = 0; i < 2; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(next[i]), 0, 2);
      next[i] += stride[i];
    }
  }
};

template <int kRows, typename Tile>
__attribute__((noinline)) void gemm_tile(const Tile tile, const Gemm& gemm, int64_t row,
                                         int64_t first, Lookahead& shared) {
  const int64_t a_stride = gemm.a_row_stride, c_stride = gemm.c_stride;
  const float* a = gemm.a + row * a_stride;
  const float* b = gemm.b + first;
  float* c = gemm.c + row * c_stride + first;

  Floats sums[kRows][Tile::kCount];
  GCNKERN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      sums[i][v] =
          gemm.start ? tile.load(gemm.start + (row + i) * gemm.start_stride + first, v) : Floats{};
    }
  }
  Lookahead lookahead = shared;
  for (int64_t left = gemm.depth; left > 0; --left) {
    lookahead.advance();
    Floats held[Tile::kCount];
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) held[v] = tile.load(b, v);
    GCNKERN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = Simd<float>::splat(a[i * a_stride]);
      GCNKERN_UNROLL
      for (int v = 0; v < Tile::kCount; ++v) sums[i][v] = multiply_add(factor, held[v], sums[i][v]);
    }
    a += gemm.a_depth_stride;
    b += gemm.b_stride;
  }
  shared = lookahead;
  GCNKERN_UNROLL
  for (int i = 0; i < kRows; ++i) tile.store(c + i * c_stride, sums[i]);
}

inline Lookahead lookahead_of(const Gemm& gemm) {
  const int64_t tiles = gemm.width > kGemmWidth ? gemm.width / kGemmWidth : 1;
  const int64_t rows = gemm_rows(gemm.width >= kGemmWidth ? kGemmVectors : 1);
  const int64_t steps = (gemm.rows + rows - 1) / rows * tiles * gemm.depth;
  Lookahead lookahead;
  for (int i = 0; i < 2; ++i) {
    const Span span = gemm.upcoming[i];
    const int64_t stride = span.size * static_cast<int64_t>(sizeof(float)) / steps + 1;
    lookahead.next[i] = reinterpret_cast<uintptr_t>(span.data ? span.data : gemm.c);
    lookahead.stride[i] = stride < kCacheLine ? stride : kCacheLine;
  }
  return lookahead;
}

inline void gemm_block(const Gemm& gemm) {
  Lookahead lookahead = lookahead_of(gemm);
  for (int64_t first = 0; first < gemm.width; first += kGemmWidth) {
    const int64_t width = gemm.width - first < kGemmWidth ? gemm.width - first : kGemmWidth;
    with_tile<float, kGemmVectors>(width, [&](auto tile) {
      constexpr int kRows = gemm_rows(decltype(tile)::kCount);
      int64_t row = 0;
      for (; row + kRows <= gemm.rows; row += kRows) {
        gemm_tile<kRows>(tile, gemm, row, first, lookahead);
      }
      for (; row + 4 <= gemm.rows; row += 4) gemm_tile<4>(tile, gemm, row, first, lookahead);
      for (; row < gemm.rows; ++row) gemm_tile<1>(tile, gemm, row, first, lookahead);
    });
  }
}

}  // namespace
}  // namespace gcnkern::cpu
