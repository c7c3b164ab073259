// Takes a term's part in both gradients of a filter, while the term is still in cache.
#pragma once

#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

template <typename Tile>
__attribute__((noinline)) void collect_tile(const Tile tile, const Collection& work,
                                            const Block& block, int64_t first, void* dots) {
  using T = typename Tile::Element;
  using Acc = typename Tile::Acc;
  using Vec = typename Tile::Vec;
  const Rows<const T> term(work.term, block.signal, first);
  const Rows<const T> partner(work.partner, block.signal, first);
  const Rows<T> total(work.total, block.signal, first);
  const Acc* coefficients = static_cast<const Acc*>(work.coefficients);
  const bool starts = work.starts || !total.data;
  const int32_t* const places = block.nodes;  // of the term's rows
  constexpr int kRowsAhead = 12;

  Vec factors[Tile::kCount], sums[Tile::kCount] = {};
  for (int v = 0; v < Tile::kCount; ++v) {
    factors[v] =
        work.per_column ? tile.load(coefficients + first, v) : Simd<T>::splat(*coefficients);
  }
  for (int64_t row = block.rows.begin, end = block.rows.end; row < end; ++row) {
    if (places && row + kRowsAhead < end) Tile::prefetch(term[places[row + kRowsAhead]]);
    Tile::prefetch(partner[row + kRowsAhead]);
    Tile::prefetch_for_writing(total[row + kRowsAhead]);
    const T* const source = term[places ? places[row] : row];
    Vec totals[Tile::kCount];
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      const Vec value = tile.load(source, v);
      sums[v] = multiply_add(value, tile.load(partner[row], v), sums[v]);
      totals[v] = multiply_add(factors[v], value, starts ? Vec{} : tile.load(total[row], v));
    }
    if (total.data) tile.store(total[row], totals);
  }
  const int64_t left = block.columns.end - first;
  std::memcpy(static_cast<Acc*>(dots) + first, sums,
              (left < Tile::kWidth ? left : Tile::kWidth) * sizeof(Acc));
}

template <typename T>
void collect_block(const Collection& work, const Block& block, void* dots) {
  // Four vectors leave registers for their factors and their sums.
  constexpr int kVectors = 4, kWidth = kVectors * Simd<T>::kLanes;
  for (int64_t first = block.columns.begin; first < block.columns.end; first += kWidth) {
    const int64_t left = block.columns.end - first;
    with_tile<T, kVectors>(left < kWidth ? left : kWidth,
                           [&](auto tile) { collect_tile(tile, work, block, first, dots); });
  }
}

}  // namespace
}  // namespace gcnkern::cpu
