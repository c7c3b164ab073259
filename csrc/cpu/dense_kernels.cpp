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

// `load(source, tail...)` gives one vector of a row.
template <typename From, typename To, typename Load>
GCNKERN_INLINE bool copy_with(const Copy copy, Range columns, const Load& load) {
  To* const panel = static_cast<To*>(copy.to.data) + copy.to.offset(columns.begin);
  const int64_t whole = columns.end - columns.end % kLanes;
  const Tail<float> rest(columns.end - whole);
  Words is_nonfinite{};
  for (int64_t row = 0; row < copy.rows; ++row) {
    const From* from = static_cast<const From*>(copy.from) + row * copy.from_strides.row;
    To* to = panel + row * copy.to.row_stride;
    const auto move = [&](int64_t at, auto... tail) GCNKERN_INLINE_LAMBDA {
      Floats value = load(from, at, tail...);
      if (copy.rounds) value = rounded(value);
      is_nonfinite |= (Words)(value - value);
      Simd<To>::store(to + (at - columns.begin), value, tail...);
    };
    for (int64_t at = columns.begin; at < whole; at += kLanes) move(at);
    if (whole < columns.end) move(whole, rest);
  }
  return !any(is_nonfinite);
}

template <typename From, typename To, typename Load>
GCNKERN_INLINE bool copy_in_bands(const Copy& copy, int64_t band, const Load& load) {
  bool is_finite = true;
  for (int64_t first = 0; first < copy.columns; first += band) {
    const Range columns{first, first + std::min(band, copy.columns - first)};
    is_finite &= copy_with<From, To>(copy, columns, load);
  }
  return is_finite;
}

template <typename From, typename To>
bool copy_rows(const Copy& copy) {
  const auto load = [](const From* row, int64_t at, auto... tail)
                        GCNKERN_INLINE_LAMBDA { return Simd<From>::load(row + at, tail...); };
  return copy_in_bands<From, To>(copy, copy.to.width, load);
}

template <size_t... kLane>
GCNKERN_INLINE Floats gather(const float* first, int64_t stride, std::index_sequence<kLane...>) {
  return Floats{first[kLane * stride]...};
}

// A vector's columns at a time, so that the lines which they read stay in the cache.
bool copy_transposed(const Copy& copy) {
  const int64_t stride = copy.from_strides.column, end = copy.columns;
  const auto load = [=](const float* row, int64_t at, auto... tail) GCNKERN_INLINE_LAMBDA {
    if (sizeof...(tail) == 0) {
      return gather(row + at * stride, stride, std::make_index_sequence<kLanes>());
    }
    Floats value{};
    for (int64_t lane = 0; at + lane < end; ++lane) value[lane] = row[(at + lane) * stride];
    return value;
  };
  return copy_in_bands<float, float>(copy, kLanes, load);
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
