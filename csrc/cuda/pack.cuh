// Packs: a few adjacent elements that move in one access and are summed in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <numeric>
#include <type_traits>

#include "cuda/choices.h"

#define GCNKERN_DEVICE __device__ __forceinline__

namespace gcnkern::cuda {

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T, int kSize>
struct alignas(std::gcd(sizeof(T) * kSize, kPackBytes)) Pack {
  T at[kSize];
};

template <typename T>
constexpr int kWidestPack = kPackBytes / sizeof(T);

template <typename T, int kSize>
using Sum = Pack<Accumulator<T>, kSize>;

// Explicit, because a build may switch the half types' conversion operators off.
GCNKERN_DEVICE float widen(float value) { return value; }
GCNKERN_DEVICE double widen(double value) { return value; }
GCNKERN_DEVICE float widen(__half value) { return __half2float(value); }
GCNKERN_DEVICE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
GCNKERN_DEVICE T narrow(Accumulator<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// A pack as it lies in memory: the built-in type that moves it in one instruction.
template <typename T, int kSize, int kBytes = sizeof(T) * kSize>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <typename T, int kSize>
GCNKERN_DEVICE Pack<T, kSize> from_bits(Bits<T, kSize> bits) {
  Pack<T, kSize> pack;
  memcpy(static_cast<void*>(&pack), &bits, sizeof(bits));
  return pack;
}

template <typename T, int kSize>
GCNKERN_DEVICE Bits<T, kSize> to_bits(const Pack<T, kSize>& pack) {
  Bits<T, kSize> bits;
  memcpy(&bits, &pack, sizeof(bits));
  return bits;
}

template <int kSize, typename T>
GCNKERN_DEVICE Bits<T, kSize> load(const T* address) {
  return *reinterpret_cast<const Bits<T, kSize>*>(address);
}

// Only for memory that the running kernel does not write.
template <int kSize, typename T>
GCNKERN_DEVICE Bits<T, kSize> load_constant(const T* address) {
  return __ldg(reinterpret_cast<const Bits<T, kSize>*>(address));
}

// A ragged pack is not aligned, and ends early if fewer than kSize elements are `left` in its row.
template <int kSize, typename T>
GCNKERN_DEVICE Bits<T, kSize> load_ragged(const T* address, int64_t left) {
  Pack<T, kSize> pack{};
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < left) pack.at[i] = address[i];
  }
  return to_bits(pack);
}

template <typename T, int kSize>
GCNKERN_DEVICE void store_ragged(T* address, int64_t left, Bits<T, kSize> bits) {
  const auto pack = from_bits<T, kSize>(bits);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < left) address[i] = pack.at[i];
  }
}

template <typename T, int kSize>
GCNKERN_DEVICE Sum<T, kSize> unpack(Bits<T, kSize> bits) {
  const auto pack = from_bits<T, kSize>(bits);
  Sum<T, kSize> sum;
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum.at[i] = widen(pack.at[i]);
  return sum;
}

template <typename T, int kSize>
GCNKERN_DEVICE void store_bits(T* address, Bits<T, kSize> bits) {
  *reinterpret_cast<Bits<T, kSize>*>(address) = bits;
}

template <typename T, int kSize>
GCNKERN_DEVICE Bits<T, kSize> repack(const Sum<T, kSize>& sum) {
  Pack<T, kSize> pack;
#pragma unroll
  for (int i = 0; i < kSize; ++i) pack.at[i] = narrow<T>(sum.at[i]);
  return to_bits(pack);
}

// Of sums, or of a Reducer's states.
template <typename State, int kSize>
GCNKERN_DEVICE void merge(Pack<State, kSize>& partial, const Pack<State, kSize>& other) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if constexpr (std::is_floating_point_v<State>) {
      partial.at[i] += other.at[i];
    } else {
      partial.at[i].merge(other.at[i]);
    }
  }
}

template <typename Acc, int kSize>
GCNKERN_DEVICE void add_scaled(Pack<Acc, kSize>& sum, Acc scale, const Pack<Acc, kSize>& term) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum.at[i] += scale * term.at[i];
}

template <typename Acc, int kSize>
GCNKERN_DEVICE void add_product(Pack<Acc, kSize>& sum, const Pack<Acc, kSize>& left,
                                const Pack<Acc, kSize>& right) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum.at[i] += left.at[i] * right.at[i];
}

// A number for each column, times `scale`. They are only promised an element's alignment.
template <int kSize, typename Acc>
GCNKERN_DEVICE Pack<Acc, kSize> load_each(const Acc* numbers, Acc scale = 1, int64_t left = kSize) {
  Pack<Acc, kSize> pack;
#pragma unroll
  for (int i = 0; i < kSize; ++i) pack.at[i] = i < left ? scale * __ldg(numbers + i) : 0;
  return pack;
}

GCNKERN_DEVICE uint32_t length_of(const Csr& csr, uint32_t row) {
  return __ldg(csr.offsets + row + 1) - __ldg(csr.offsets + row);
}

// Of the segment's whole row, and zero for a plan's padding.
GCNKERN_DEVICE uint32_t length_of(const Csr& csr, const Segment& segment) {
  const bool is_whole = segment.parts == 1 || segment.end == 0;
  return is_whole ? segment.end - segment.begin : length_of(csr, segment.row);
}

template <typename T, int kPackSize>
struct Variant {
  using Element = T;
  static constexpr int kSize = kPackSize;
};

template <typename T, int kSize, bool kEvery, typename Visitor>
void visit_pack(int pack, const Visitor& visitor) {
  if constexpr (kSize > 1) {
    if (pack < kSize) return visit_pack<T, kEvery ? kSize / 2 : 1, kEvery>(pack, visitor);
  }
  visitor(Variant<T, kSize>{});
}

// Calls visitor(Variant<element type, its widest pack>{}).
template <typename Visitor>
void visit_type(Dtype dtype, const Visitor& visitor) {
  switch (dtype) {
    case Dtype::kFloat32:
      return visitor(Variant<float, 4>{});
    case Dtype::kFloat64:
      return visitor(Variant<double, 2>{});
    case Dtype::kFloat16:
      return visitor(Variant<__half, 8>{});
    case Dtype::kBFloat16:
      return visitor(Variant<__nv_bfloat16, 8>{});
  }
}

// Calls visitor(Variant<element type, pack>{}), compiling no pack above kWidest, and unless
// kEvery, none between that and a single element.
template <int kWidest = 8, bool kEvery = true, typename Visitor>
void visit_variant(Dtype dtype, int pack, const Visitor& visitor) {
  visit_type(dtype, [&](auto widest) {
    using V = decltype(widest);
    visit_pack<typename V::Element, std::min(V::kSize, kWidest), kEvery>(pack, visitor);
  });
}

}  // namespace gcnkern::cuda
