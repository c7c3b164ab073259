// The dense product where a is mostly zeros, as after a ReLU and dropout or in a bag of words.
#pragma once

#include "cpu/gemm.h"

namespace gcnkern::cpu {
namespace {

// Enough sums to hide a multiplication's delay, while a word's rows of b fit in L1.
constexpr int kSkippingVectors = 8;
constexpr int kSkippingWidth = kSkippingVectors * kLanes;
constexpr int kLinesAhead = 2;  // fetched for each row of a tile

GCNKERN_INLINE int64_t words_per_row(const Gemm& gemm) {
  return (gemm.depth + kMarksPerWord - 1) / kMarksPerWord;
}

GCNKERN_INLINE uint64_t nonzero_lanes(Floats value) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(value, Floats{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(value != 0));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint64_t{value[lane] != 0} << lane;
  return bits;
#endif
}

inline void mark_along_rows(const Gemm& gemm, uint64_t* words) {
  const int64_t depth = gemm.depth;
  const Tail<float> tail(depth % kLanes);
  for (int64_t row = 0; row < gemm.rows; ++row) {
    const float* a = gemm.a + row * gemm.a_strides.row;
    int64_t left = depth;
    for (; left >= kMarksPerWord; left -= kMarksPerWord, a += kMarksPerWord) {
      prefetch_bytes<false>(a + 8 * kMarksPerWord, kMarksPerWord * sizeof(float));
      uint64_t word = 0;
      GCNKERN_UNROLL
      for (int at = 0; at < kMarksPerWord; at += kLanes) {
        word |= nonzero_lanes(Simd<float>::load(a + at)) << at;
      }
      *words++ = word;
    }
    if (left == 0) continue;
    uint64_t word = 0;
    int at = 0;
    for (; at + kLanes <= left; at += kLanes)
      word |= nonzero_lanes(Simd<float>::load(a + at)) << at;
    if (at < left) word |= nonzero_lanes(Simd<float>::load(a + at, tail)) << at;
    *words++ = word;
  }
}

// Here a is a transposed view, so a vector holds one element of several rows. Each lane gathers
// half a word.
template <typename Tile>
GCNKERN_INLINE void mark_tile(const Tile tile, const Gemm& gemm, Range rows, Range depths,
                              uint64_t* words) {
  const int64_t stride = gemm.a_strides.column, count = depths.end - depths.begin;
  const float* a = gemm.a + rows.begin + depths.end * stride;
  const float* ahead = a + rows.begin * (count - 1);
  Words halves[Tile::kCount] = {};
  for (int64_t left = count; left > 0; --left, ahead += Tile::kWidth) {
    prefetch_bytes<false>(ahead, Tile::kBytes);
    a -= stride;
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      halves[v] += halves[v] - (Words)(tile.load(a, v) != 0);
    }
  }
  uint32_t found[Tile::kWidth];
  std::memcpy(found, halves, sizeof found);
  const int64_t per_row = words_per_row(gemm), shift = depths.begin % kMarksPerWord;
  uint64_t* word = words + rows.begin * per_row + depths.begin / kMarksPerWord;
  for (int64_t at = 0; at < rows.end - rows.begin; ++at, word += per_row) {
    *word = (shift ? *word : 0) | uint64_t{found[at]} << shift;
  }
}

inline void mark_across_rows(const Gemm& gemm, uint64_t* words) {
  for (int64_t done = 0; done < gemm.depth; done += kMarksPerWord / 2) {
    const Range depths{done, std::min(done + kMarksPerWord / 2, gemm.depth)};
    for (int64_t row = 0; row < gemm.rows; row += 4 * kLanes) {
      const Range rows{row, std::min<int64_t>(row + 4 * kLanes, gemm.rows)};
      with_tile<float, 4>(rows.end - row,
                          [&](auto tile) { mark_tile(tile, gemm, rows, depths, words); });
    }
  }
}

// `marks` are those of the first row.
template <bool kIsOneWord, typename Tile>
__attribute__((noinline)) void skipping_tile(const Tile tile, const Gemm& gemm,
                                             const uint64_t* marks, int64_t marks_stride,
                                             Lookahead& shared) {
  const int64_t words = kIsOneWord ? 1 : words_per_row(gemm);
  const int64_t a_step = gemm.a_strides.column, b_step = gemm.b.row_stride;
  const float *a = gemm.a, *const b = gemm.b.data, *start = gemm.start;
  float* c = gemm.c;
  for (int64_t left = gemm.rows; left > 0; --left) {
    Floats sums[Tile::kCount] = {};
    if (start) {
      GCNKERN_UNROLL
      for (int v = 0; v < Tile::kCount; ++v) sums[v] = tile.load(start, v);
      start += gemm.start_stride;
    }
    for (int line = 0; line < kLinesAhead; ++line) shared.advance();
    for (int64_t at = 0; at < words; ++at) {
      for (uint64_t word = marks[at]; word; word &= word - 1) {
        const int64_t depth = at * kMarksPerWord + static_cast<unsigned>(__builtin_ctzll(word));
        const Floats factor = Simd<float>::splat(a[depth * a_step]);
        GCNKERN_UNROLL
        for (int v = 0; v < Tile::kCount; ++v) {
          sums[v] = multiply_add(factor, tile.load(b + depth * b_step, v), sums[v]);
        }
      }
    }
    tile.store(c, sums);
    a += gemm.a_strides.row;
    c += gemm.c_stride;
    marks += marks_stride;
  }
}

inline void gemm_skipping(const Gemm& whole) {
  const int64_t words = words_per_row(whole), at_once = whole.nonzeros.are_few ? words : 1;
  const int64_t tiles = (whole.width + kSkippingWidth - 1) / kSkippingWidth;
  Lookahead lookahead(whole, kLinesAhead * whole.rows * tiles * words / at_once);
  const auto run = [&](auto tile, const Gemm& part, int64_t done) {
    using Tile = decltype(tile);
    (at_once == 1 ? skipping_tile<true, Tile>
                  : skipping_tile<false, Tile>)(tile, part,
                                                whole.nonzeros.words + done / kMarksPerWord, words,
                                                lookahead);
  };
  for_each_part<kSkippingVectors>(whole, at_once * kMarksPerWord, run);
}

}  // namespace
}  // namespace gcnkern::cpu
