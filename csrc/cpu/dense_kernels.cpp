// Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "cpu/dense_kernels.h"

#include "cpu/gemm.h"
#include "cpu/gemm_skipping.h"

namespace gcnkern::cpu {
namespace {

void gemm(const Gemm& gemm) { (gemm.nonzeros.words ? gemm_skipping : gemm_block)(gemm); }

// As from_bfloat16(to_bfloat16(value)), without moving any bits between lanes.
GCNKERN_INLINE Floats rounded(Floats value) {
  const Words bits = (Words)value, is_nan = (Words)(value != value);
  return (Floats)(((bits + 0x7fff + ((bits >> 16) & 1)) | is_nan) & 0xffff0000);
}

// These columns of the target, which lie in one panel. `from` starts at the column `origin`.
template <typename From, typename To>
GCNKERN_INLINE bool copy_columns(const Copy copy, Range columns, int64_t origin) {
  To* const panel = static_cast<To*>(copy.to.data) + copy.to.offset(columns.begin);
  const int64_t whole = columns.end - columns.end % kLanes;
  const Tail<float> rest(columns.end - whole);
  Words is_nonfinite{};
  for (int64_t row = 0; row < copy.rows; ++row) {
    const From* from = static_cast<const From*>(copy.from) + row * copy.from_strides.row;
    To* to = panel + row * copy.to.row_stride;
    const auto move = [&](int64_t at, auto... tail) GCNKERN_INLINE_LAMBDA {
      Floats value = Simd<From>::load(from + (at - origin), tail...);
      if (copy.rounds) value = rounded(value);
      is_nonfinite |= (Words)(value - value);
      Simd<To>::store(to + (at - columns.begin), value, tail...);
    };
    for (int64_t at = columns.begin; at < whole; at += kLanes) move(at);
    if (whole < columns.end) move(whole, rest);
  }
  return !any(is_nonfinite);
}

template <typename From, typename To>
bool copy_rows(const Copy& copy) {
  bool is_finite = true;
  for (int64_t first = 0; first < copy.columns; first += copy.to.width) {
    const Range columns{first, first + std::min(copy.to.width, copy.columns - first)};
    is_finite &= copy_columns<From, To>(copy, columns, 0);
  }
  return is_finite;
}

// The lanes of both in turn, from `kFirst` on.
template <int kFirst, size_t... kLane>
GCNKERN_INLINE Floats interleaved(Floats even, Floats odd, std::index_sequence<kLane...>) {
  return Floats{(kLane % 2 ? odd : even)[kFirst + kLane / 2]...};
}

GCNKERN_INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr auto kEach = std::make_index_sequence<kLanes>();
  constexpr int kHalf = kLanes / 2;
  GCNKERN_UNROLL
  for (int done = 1; done < kLanes; done *= 2) {
    Floats next[kLanes];
    GCNKERN_UNROLL
    for (int v = 0; v < kHalf; ++v) {
      next[2 * v] = interleaved<0>(square[v], square[kHalf + v], kEach);
      next[2 * v + 1] = interleaved<kHalf>(square[v], square[kHalf + v], kEach);
    }
    GCNKERN_UNROLL
    for (int v = 0; v < kLanes; ++v) square[v] = next[v];
  }
}

// A square at a time, which is turned in the registers. Its columns are adjacent in `from`.
bool copy_transposed(const Copy& copy) {
  bool is_finite = true;
  for (int64_t first = 0; first < copy.columns; first += kLanes) {
    const Range columns{first, std::min(first + kLanes, copy.columns)};
    for (int64_t row = 0; row < copy.rows; row += kLanes) {
      Copy part = copy;
      part.rows = std::min<int64_t>(copy.rows - row, kLanes);
      const Tail<float> height(part.rows);
      Floats square[kLanes];
      GCNKERN_UNROLL
      for (int v = 0; v < kLanes; ++v) {
        const int64_t column = std::min(first + v, columns.end - 1);
        const float* from =
            static_cast<const float*>(copy.from) + column * copy.from_strides.column;
        square[v] = part.rows == kLanes ? Simd<float>::load(from + row)
                                        : Simd<float>::load(from + row, height);
      }
      transpose(square);
      part.from = square;
      part.from_strides = {kLanes, 1};
      part.to.data = static_cast<float*>(copy.to.data) + row * copy.to.row_stride;
      is_finite &= copy_columns<float, float>(part, columns, first);
    }
  }
  return is_finite;
}

bool copy(const Copy& copy) {
  if (copy.from_type == Dtype::kBFloat16) return copy_rows<BFloat16, float>(copy);
  if (copy.to_type == Dtype::kBFloat16) return copy_rows<float, BFloat16>(copy);
  return copy.from_strides.column == 1 ? copy_rows<float, float>(copy) : copy_transposed(copy);
}

void mark_nonzeros(const Gemm& gemm, uint64_t* words) {
  (gemm.a_strides.column == 1 ? mark_along_rows : mark_across_rows)(gemm, words);
}

}  // namespace

namespace GCNKERN_ISA {
extern const DenseKernels dense{kLanes, kGemmWidth, kSkippingWidth, gemm, copy, mark_nonzeros};
}  // namespace GCNKERN_ISA

}  // namespace gcnkern::cpu
