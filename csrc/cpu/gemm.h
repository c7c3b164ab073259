// The dense product of a block that is small enough to stay in cache.
#pragma once

#include <algorithm>

#include "cpu/dense_kernels.h"
#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

constexpr int kLanes = Simd<float>::kLanes;
// As many sums as leave registers for a row of b and one element of a.
constexpr int kGemmVectors = kMaxAccumulators / 4;
constexpr int kGemmWidth = kGemmVectors * kLanes;
constexpr int gemm_rows(int vectors) { return vectors == kGemmVectors ? 6 : 8; }
// So much of a panel serves all the rows of a before the next is read.
constexpr int64_t kGemmDepth = 320;

// Fetches a Gemm's upcoming memory a little at each step, so that no step waits for it.
struct Lookahead {
  Lookahead(const Gemm& gemm, int64_t steps) {
    for (int i = 0; i < 2; ++i) {
      const Span span = gemm.upcoming[i];
      next[i] = reinterpret_cast<uintptr_t>(span.data ? span.data : gemm.c);
      stride[i] = std::min<int64_t>(span.bytes / steps + 1, kCacheLine);
    }
  }

  GCNKERN_INLINE void advance() {
    GCNKERN_UNROLL
    for (int i = 0; i < 2; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(next[i]), 0, 2);
      next[i] += stride[i];
    }
  }

  uintptr_t next[2];
  int64_t stride[2];
};

template <int kRows, typename Tile>
__attribute__((noinline)) void gemm_tile(const Tile tile, const Gemm& gemm, int64_t row,
                                         Lookahead& shared) {
  const int64_t a_stride = gemm.a_strides.row, c_stride = gemm.c_stride;
  const float* a = gemm.a + row * a_stride;
  const float* b = gemm.b.data;
  float* c = gemm.c + row * c_stride;

  Floats sums[kRows][Tile::kCount];
  GCNKERN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      sums[i][v] = gemm.start ? tile.load(gemm.start + (row + i) * gemm.start_stride, v) : Floats{};
    }
  }
  Lookahead lookahead = shared;
#pragma GCC unroll 2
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
    a += gemm.a_strides.column;
    b += gemm.b.row_stride;
  }
  shared = lookahead;
  GCNKERN_UNROLL
  for (int i = 0; i < kRows; ++i) tile.store(c + i * c_stride, sums[i]);
}

// Calls body(tile, part, where its depth starts) for parts of the product that are `depth` deep
// and one tile wide. Each adds to those before it.
template <int kVectors, typename Body>
GCNKERN_INLINE void for_each_part(const Gemm& whole, int64_t depth, const Body& body) {
  Gemm part = whole;
  for (int64_t done = 0; done < whole.depth; done += depth) {
    part.depth = std::min(depth, whole.depth - done);
    part.a = whole.a + done * whole.a_strides.column;
    part.start_stride = done ? whole.c_stride : whole.start_stride;
    for (int64_t first = 0; first < whole.width; first += kVectors * kLanes) {
      part.width = std::min<int64_t>(whole.width - first, kVectors * kLanes);
      part.b.data = whole.b.data + whole.b.offset(first) + done * whole.b.row_stride;
      part.c = whole.c + first;
      part.start = done ? part.c : whole.start ? whole.start + first : nullptr;
      with_tile<float, kVectors>(part.width, [&](auto tile) { body(tile, part, done); });
    }
  }
}

inline void gemm_block(const Gemm& whole) {
  const int64_t tiles = std::max<int64_t>(whole.width / kGemmWidth, 1);
  const int64_t rows = gemm_rows(whole.width >= kGemmWidth ? kGemmVectors : 1);
  Lookahead lookahead(whole, (whole.rows + rows - 1) / rows * tiles * whole.depth);
  const int64_t parts = (whole.depth - 1) / kGemmDepth + 1, depth = (whole.depth - 1) / parts + 1;
  for_each_part<kGemmVectors>(whole, depth, [&](auto tile, const Gemm& gemm, int64_t) {
    constexpr int kRows = gemm_rows(decltype(tile)::kCount);
    int64_t row = 0;
    for (; row + kRows <= gemm.rows; row += kRows) gemm_tile<kRows>(tile, gemm, row, lookahead);
    for (; row + 4 <= gemm.rows; row += 4) gemm_tile<4>(tile, gemm, row, lookahead);
    for (; row + 2 <= gemm.rows; row += 2) gemm_tile<2>(tile, gemm, row, lookahead);
    if (row < gemm.rows) gemm_tile<1>(tile, gemm, row, lookahead);
  });
}

}  // namespace
}  // namespace gcnkern::cpu
