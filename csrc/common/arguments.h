// Turns an op's tensors into kernel parameters, checking shapes, dtypes and devices.
// Index contents are not checked here: a Graph validates them once, when it is built.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <forward_list>
#include <limits>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "common/params.h"

namespace gcnkern {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Library = torch::stable::detail::StableLibrary;
using Shape = std::vector<int64_t>;

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

inline Dtype feature_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    default:
      throw std::runtime_error("gcnkern: features must be float16, bfloat16, float32 or float64");
  }
}

// The features of shape [..., nodes, width] that start at dimension `first`.
inline Signals signals_of(const Tensor& tensor, int64_t first = 0) {
  const auto sizes = tensor.sizes();
  const int64_t dims = sizes.size();
  STD_TORCH_CHECK(dims >= first + 2, "gcnkern: features need at least ", first + 2,
                  " dimensions, got ", dims);
  Signals signals{feature_dtype(tensor), 1, sizes[dims - 1]};
  for (int64_t dim = first; dim < dims - 2; ++dim) signals.batch *= sizes[dim];
  return signals;
}

// Absent when the columns are not adjacent or no single stride walks the batch dimensions.
inline std::optional<Dense> strided_view(const Tensor& tensor, int64_t first) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const int64_t dims = sizes.size();
  if (sizes[dims - 1] > 1 && strides[dims - 1] != 1) return std::nullopt;
  int64_t batch = 1, batch_stride = 0;
  for (int64_t dim = dims - 3; dim >= first; --dim) {
    if (sizes[dim] == 1) continue;
    if (batch == 1) batch_stride = strides[dim];
    if (strides[dim] != batch * batch_stride) return std::nullopt;
    batch *= sizes[dim];
  }
  return Dense{const_cast<void*>(tensor.const_data_ptr()), batch_stride, strides[dims - 2]};
}

// The state of one op call: its back end, and the temporaries that must outlive its kernels.
template <typename Backend>
class Arguments final : public Workspace {
 public:
  explicit Arguments(const Tensor& anchor)
      : backend(anchor), type_(anchor.scalar_type()), device_(device_of(anchor)) {}

  ScalarType accumulation_type() const {
    return type_ == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  Tensor empty(const Shape& shape, ScalarType type) const {
    Shape strides(shape.size(), 1);
    int64_t elements = 1;
    for (size_t dim = shape.size(); dim-- > 0;) {
      strides[dim] = elements;
      STD_TORCH_CHECK(
          !__builtin_mul_overflow(elements, std::max<int64_t>(shape[dim], 1), &elements),
          "gcnkern: a tensor would have more than 2^63 elements");
    }
    using torch::stable::detail::from, torch::stable::detail::to;
    AtenTensorHandle handle = nullptr;
    const auto status =
        aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(),
                                 to<int32_t>(from(type)), device_.first, device_.second, &handle);
    // Batch-size finders look for these words, which compiled code shows them as they are.
    STD_TORCH_CHECK(status == AOTI_TORCH_SUCCESS,
                    "gcnkern: ", device_.first == aoti_torch_device_type_cpu() ? "" : "CUDA ",
                    "out of memory. A tensor needs ", elements, " elements");
    Tensor tensor(handle);
    Backend::on_allocation(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
    return tensor;
  }

  Tensor empty(const Shape& shape) const { return empty(shape, type_); }

  void* allocate(int64_t bytes) override {
    if (bytes < Backend::kHeapScratchBelow) {
      char* data = scratch_.emplace_front(new char[bytes + kCacheLine]).get();
      return data + -reinterpret_cast<uintptr_t>(data) % kCacheLine;
    }
    return temporaries_.emplace_back(empty({bytes}, ScalarType::Byte)).mutable_data_ptr();
  }

  const void* contiguous(const Tensor& tensor, const char* name, ScalarType type) {
    check(tensor, name, type);
    return (tensor.is_contiguous() ? tensor : packed(tensor)).const_data_ptr();
  }

  const void* vector(const Tensor& tensor, const char* name, ScalarType type, int64_t size) {
    STD_TORCH_CHECK(tensor.dim() == 1 && tensor.numel() == size, "gcnkern: ", name,
                    " must be a vector of ", size, " elements, got ", tensor.numel(), " in ",
                    tensor.dim(), " dimensions");
    return contiguous(tensor, name, type);
  }

  const int32_t* indices(const Tensor& tensor, const char* name, int64_t size) {
    STD_TORCH_CHECK(size <= kMaxIndex + 1, "gcnkern: ", name, " is too long: ", size);
    return static_cast<const int32_t*>(vector(tensor, name, ScalarType::Int, size));
  }

  const void* weights(const OptionalTensor& tensor, const char* name, int64_t size) {
    return tensor ? vector(*tensor, name, accumulation_type(), size) : nullptr;
  }

  Csr csr(const Tensor& offsets, const Tensor& columns, const Tensor& plan, int64_t cols) {
    const int64_t rows = offsets.numel() - 1, entries = columns.numel(), plan_size = plan.numel();
    STD_TORCH_CHECK(rows >= 0, "gcnkern: offsets must not be empty");
    return {indices(offsets, "offsets", rows + 1),
            indices(columns, "columns", entries),
            indices(plan, "plan", plan_size),
            plan_size,
            rows,
            cols,
            entries};
  }

  Operator sparse(const Csr& csr, const Tensor& values, const OptionalTensor& diagonal) {
    STD_TORCH_CHECK(!diagonal || csr.rows == csr.cols, "gcnkern: a diagonal needs a square matrix");
    return {csr, vector(values, "values", accumulation_type(), csr.entries),
            weights(diagonal, "diagonal", csr.rows)};
  }

  Operator square(const Tensor& offsets, const Tensor& columns, const Tensor& plan,
                  const Tensor& values, const OptionalTensor& diagonal, const Tensor& x) {
    const Csr pattern = csr(offsets, columns, plan, x.size(x.dim() - 2));
    STD_TORCH_CHECK(pattern.rows == pattern.cols, "gcnkern: the operator has ", pattern.rows,
                    " rows but the features have ", pattern.cols);
    return sparse(pattern, values, diagonal);
  }

  // `tensor` itself if the kernels can walk it from dimension `first` on, else a packed copy.
  Tensor walkable(const Tensor& tensor, int64_t first) {
    return strided_view(tensor, first) ? tensor : packed(tensor);
  }

  Dense dense(const Tensor& tensor) {
    return strided_view(walkable(tensor, 0), 0).value_or(Dense{});
  }

  Dense dense(const Tensor& tensor, const char* name, const Shape& shape, ScalarType type) {
    check(tensor, name, type);
    const auto sizes = tensor.sizes();
    STD_TORCH_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end()),
                    "gcnkern: ", name, " has the wrong shape");
    return dense(tensor);
  }

  Dense dense(const OptionalTensor& tensor, const char* name, const Shape& shape) {
    return tensor ? dense(*tensor, name, shape, type_) : Dense{};
  }

  const Backend backend;

 private:
  static std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
    int32_t type = 0;
    aoti_torch_get_device_type(tensor.get(), &type);
    return {type, tensor.get_device_index()};
  }

  void check(const Tensor& tensor, const char* name, ScalarType type) const {
    STD_TORCH_CHECK(device_of(tensor) == device_, "gcnkern: ", name, " is on another device");
    STD_TORCH_CHECK(tensor.scalar_type() == type, "gcnkern: ", name, " must be ", type, ", got ",
                    tensor.scalar_type());
  }

  const Tensor& packed(const Tensor& tensor) {
    Tensor& copy = temporaries_.emplace_back(empty(shape_of(tensor), tensor.scalar_type()));
    torch::stable::copy_(copy, tensor);
    return copy;
  }

  static constexpr uintptr_t kCacheLine = 64;

  ScalarType type_;
  std::pair<int32_t, int32_t> device_;
  std::vector<Tensor> temporaries_;
  std::forward_list<std::unique_ptr<char[]>> scratch_;
};

}  // namespace gcnkern
