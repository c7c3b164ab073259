// Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "cpu/batch_norm.h"
#include "cpu/tile.h"

namespace gcnkern::cpu {
namespace {

// So many rows are summed in float32, and their sums in float64.
constexpr int64_t kSummedRows = 32;
constexpr int kSummedVectors = 4;
// A larger output would not stay in the cache, so it is written past it.
constexpr int64_t kFewestStreamed = 4 << 20;
constexpr int kLanes = Simd<float>::kLanes;

// Squares are taken about the block's own first row, so that a large mean cancels nothing.
template <bool kHasGrad, typename Tile>
GCNKERN_INLINE void sum_tile(const Tile tile, const ColumnPass& pass, Range rows, Range columns) {
  using T = typename Tile::Element;
  const int64_t width = pass.batch.width, count = rows.end - rows.begin;
  const T* x = static_cast<const T*>(pass.batch.x) + columns.begin;
  const T* grad = kHasGrad ? static_cast<const T*>(pass.batch.grad) + columns.begin : nullptr;
  Floats centers[Tile::kCount], firsts[Tile::kCount] = {}, seconds[Tile::kCount] = {};
  GCNKERN_UNROLL
  for (int v = 0; v < Tile::kCount; ++v) {
    const Floats given = tile.load(pass.center + columns.begin, v);
    const Floats own = kHasGrad ? given : tile.load(x + rows.begin * width, v);
    centers[v] = own - own == 0 ? own : given;
  }
  // The hardware does not foresee a walk down the columns, so the next block is fetched in order.
  int64_t ahead = rows.end * width + columns.begin * (count - 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, ahead += Tile::kWidth) {
    prefetch_bytes<false>(x + ahead, Tile::kBytes);
    if (kHasGrad) prefetch_bytes<false>(grad + ahead, Tile::kBytes);
    GCNKERN_UNROLL
    for (int v = 0; v < Tile::kCount; ++v) {
      const Floats distance = tile.load(x + row * width, v) - centers[v];
      const Floats factor = kHasGrad ? tile.load(grad + row * width, v) : distance;
      firsts[v] += factor;
      seconds[v] = multiply_add(factor, distance, seconds[v]);
    }
  }
  float center[Tile::kWidth], first[Tile::kWidth], second[Tile::kWidth];
  std::memcpy(center, centers, sizeof center);
  std::memcpy(first, firsts, sizeof first);
  std::memcpy(second, seconds, sizeof second);
  double* sums = pass.sums + columns.begin;
  for (int64_t at = 0; at < columns.end - columns.begin; ++at) {
    const double shift = double{center[at]} - pass.center[columns.begin + at];
    const double moved = first[at] + static_cast<double>(count) * shift;
    sums[at] += kHasGrad ? first[at] : moved;
    sums[width + at] += kHasGrad ? second[at] : second[at] + shift * (first[at] + moved);
  }
}

template <typename T, bool kHasGrad>
void sum_columns(const ColumnPass& pass, Range rows) {
  constexpr int64_t kWidth = kSummedVectors * kLanes;
  for (int64_t row = rows.begin; row < rows.end; row += kSummedRows) {
    const Range block{row, std::min(row + kSummedRows, rows.end)};
    for (int64_t first = 0; first < pass.batch.width; first += kWidth) {
      const Range columns{first, std::min(first + kWidth, pass.batch.width)};
      with_tile<T, kSummedVectors>(
          columns.end - first, [&](auto tile) { sum_tile<kHasGrad>(tile, pass, block, columns); });
    }
  }
}

template <typename T, bool kHasGrad>
void write_rows(const ColumnPass pass, Range rows) {
  using F = Simd<float>;
  const int64_t width = pass.batch.width, whole = width - width % kLanes;
  const T* x = static_cast<const T*>(pass.batch.x);
  const T* grad = static_cast<const T*>(pass.batch.grad);
  T* y = static_cast<T*>(pass.y);
  const Tail<float> rest(width - whole);
  const bool is_streamed = std::is_same_v<T, float> && whole == width &&
                           pass.batch.rows * width >= kFewestStreamed &&
                           reinterpret_cast<uintptr_t>(y) % kCacheLine == 0;
  for (int64_t start = rows.begin * width; start < rows.end * width; start += width) {
    const auto write = [&](int64_t at, auto... tail) GCNKERN_INLINE_LAMBDA {
      Floats sum = F::load(pass.offset + at, tail...);
      if constexpr (kHasGrad) {
        sum = multiply_add(Simd<T>::load(grad + start + at, tail...),
                           F::load(pass.gain + at, tail...), sum);
      }
      const Floats distance =
          Simd<T>::load(x + start + at, tail...) - F::load(pass.center + at, tail...);
      sum = multiply_add(distance, F::load(pass.slope + at, tail...), sum);
      if (is_streamed) return stream_vector(y + start + at, sum);
      Simd<T>::store(y + start + at, sum, tail...);
    };
    for (int64_t at = 0; at < whole; at += kLanes) write(at);
    if (whole < width) write(whole, rest);
  }
  if (is_streamed) finish_streaming();
}

template <typename T>
void pass_over(const ColumnPass& pass, Range rows) {
  if (pass.sums)
    return (pass.batch.grad ? sum_columns<T, true> : sum_columns<T, false>)(pass, rows);
  (pass.batch.grad ? write_rows<T, true> : write_rows<T, false>)(pass, rows);
}

}  // namespace

namespace GCNKERN_ISA {
void column_pass(const ColumnPass& pass, Range rows) {
  (pass.batch.dtype == Dtype::kFloat32 ? pass_over<float> : pass_over<BFloat16>)(pass, rows);
}
}  // namespace GCNKERN_ISA

}  // namespace gcnkern::cpu
