// Weighted sums of a few signals, between a bank's terms and its filters. Compiled once per
// instruction set, with GCNKERN_ISA naming it.
#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

// Makes kOutputs sums at once, from `output` on, so that each load serves them all.
template <int kOutputs, typename Tile, typename T = typename Tile::Element>
GCNKERN_INLINE void mix_tile(const Tile& tile, const Mixing& work, int64_t output, const T* from,
                             T* to) {
  using Vec = typename Tile::Vec;
  const auto* coefficients = static_cast<const typename Tile::Acc*>(work.coefficients) +
                             output * work.to.coefficient_stride;
  to += output * work.to.stride;
  Vec sums[kOutputs][Tile::kCount];
  GCNKERN_UNROLL
  for (int j = 0; j < kOutputs; ++j) {
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      sums[j][v] = work.starts ? Vec{} : tile.load(to + j * work.to.stride, v);
    }
  }
  for (int64_t i = 0; i < work.from.count; ++i) {
    GCNKERN_UNROLL
    for (int j = 0; j < kOutputs; ++j) {
      const Vec factor = Simd<T>::splat(coefficients[j * work.to.coefficient_stride]);
      GCNKERN_UNROLL
      for (int v = 0; v < Tile::kCount; ++v) {
        sums[j][v] = multiply_add(factor, tile.load(from, v), sums[j][v]);
      }
    }
    from += work.from.stride;
    coefficients += work.from.coefficient_stride;
  }
  GCNKERN_UNROLL
  for (int j = 0; j < kOutputs; ++j) tile.store(to + j * work.to.stride, sums[j]);
}

template <typename T>
void mix_block(const Mixing& shared, const Block& block) {
  using Wide = Tile<T, 4, false>;
  using Cut = Tile<T, 1, true>;
  const Mixing work = shared;
  const Rows<const T> from(work.from.first, block.signal, block.columns.begin);
  const Rows<T> to(work.to.first, block.signal, block.columns.begin);
  const int64_t width = block.columns.end - block.columns.begin;
  // Adjacent rows are one long run, which fills the vectors however narrow they are.
  const bool is_one_run = from.stride == width && to.stride == width;
  const int64_t rows = is_one_run ? block.rows.end - block.rows.begin : 1, length = rows * width;
  for (int64_t row = block.rows.begin; row < block.rows.end; row += rows) {
    const auto mix_at = [&](const auto& tile, int64_t at) GCNKERN_INLINE_LAMBDA {
      int64_t output = 0;
      for (; output + 2 <= work.to.count; output += 2) {
        mix_tile<2>(tile, work, output, from[row] + at, to[row] + at);
      }
      if (output < work.to.count) mix_tile<1>(tile, work, output, from[row] + at, to[row] + at);
    };
    int64_t at = 0;
    for (; at + Wide::kWidth <= length; at += Wide::kWidth) mix_at(Wide(Wide::kWidth), at);
    for (; at < length; at += Cut::kWidth) {
      mix_at(Cut(length - at < Cut::kWidth ? length - at : Cut::kWidth), at);
    }
  }
}

}  // namespace

namespace GCNKERN_ISA {
void mix(const Mixing& work, Dtype dtype, const Block& block) {
  with_storage_type(dtype, [&](auto zero) { mix_block<decltype(zero)>(work, block); });
}
}  // namespace GCNKERN_ISA

}  // namespace gcnkern::cpu
