// Registers the CPU engine with torch, on torch's own thread pool, and the ops that only it has.
#include "common/ops.h"
#include "common/preparation_ops.h"
#include "cpu/convolution.h"
#include "cpu/dropout.h"
#include "cpu/engine.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gcnkern::cpu {
namespace {

void run_on_torch_threads(int64_t workers, const std::function<void(int64_t)>& work) {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

struct Backend : Engine {
  explicit Backend(const Tensor&)
      : Engine{{torch::stable::get_num_threads(), run_on_torch_threads}} {}

  // In bytes. Making a tensor for so little takes as long as using it.
  static constexpr int64_t kHeapScratchBelow = 1 << 16;

  // Faulting in a large fresh output 4 KB at a time costs several times the product itself.
  static void on_allocation([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHugePage = 2 << 20;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }
};

using Call = Arguments<Backend>;

float* floats(Call& args, const Tensor& tensor, const char* name) {
  return static_cast<float*>(const_cast<void*>(args.contiguous(tensor, name, ScalarType::Float)));
}

float* written(const Tensor& tensor) { return static_cast<float*>(tensor.mutable_data_ptr()); }

Dropout dropout_of(Call& args, const Tensor& x, const Tensor& key, double p) {
  STD_TORCH_CHECK(p >= 0 && p <= 1, "gcnkern: p must be between 0 and 1, got ", p);
  const auto bits = *static_cast<const uint64_t*>(args.vector(key, "key", ScalarType::Long, 1));
  const Dtype dtype = feature_dtype(x);
  return {dtype, x.numel(), args.contiguous(x, "x", x.scalar_type()), nullptr, nullptr, bits, p};
}

Tensor keyed_dropout(Tensor x, OptionalTensor gate, Tensor key, double p, bool relu) {
  Call args(x);
  Dropout dropout = dropout_of(args, x, key, p);
  if (gate) {
    STD_TORCH_CHECK(shape_of(*gate) == shape_of(x), "gcnkern: gate has the wrong shape");
    dropout.gate = args.contiguous(*gate, "gate", x.scalar_type());
  } else if (relu) {
    dropout.gate = dropout.x;
  }
  Tensor y = args.empty(shape_of(x));
  dropout.y = y.mutable_data_ptr();
  run_dropout(args.backend.pool, dropout);
  return y;
}

void keyed_dropout_(Tensor x, Tensor key, double p) {
  STD_TORCH_CHECK(x.is_contiguous(), "gcnkern: x must be contiguous");
  Call args(x);
  void* y = x.mutable_data_ptr();
  Dropout dropout = dropout_of(args, x, key, p);
  dropout.y = y;
  run_dropout(args.backend.pool, dropout);
}

Stack like(const Stack& stack, int64_t rows, void* data) {
  return Stack::packed(static_cast<float*>(data), stack.count(), rows, stack.width);
}

// Leaves y's data unset, and gives its shape. Zero terms stand for no dimension of terms.
Linear linear_of(Call& args, const Tensor& x, const Tensor& weight, int64_t x_terms,
                 int64_t y_terms, Shape& y_shape) {
  y_shape = shape_of(x);
  STD_TORCH_CHECK(
      x.dim() >= 2 && x.numel() > 0 && x_terms >= 0 && (x_terms == 0 || y_shape[0] == x_terms),
      "gcnkern: x must be a non-empty stack of ", x_terms, " terms");
  const int64_t in_terms = std::max<int64_t>(x_terms, 1),
                rows = x.numel() / in_terms / y_shape.back();
  const Stack in = Stack::packed(floats(args, x, "x"), in_terms, rows, y_shape.back());
  const int64_t terms = std::max<int64_t>(y_terms, 1);
  STD_TORCH_CHECK(weight.dim() == 2 && weight.numel() > 0 && y_terms >= 0 &&
                      weight.size(0) % terms == 0 && weight.size(1) == in.joined_width(),
                  "gcnkern: weight must be a matrix of ", terms, " terms and ", in.joined_width(),
                  " columns");
  const Stack out{std::vector<float*>(terms), weight.size(0) / terms};
  if (x_terms > 0) y_shape.erase(y_shape.begin());
  if (y_terms > 0) y_shape.insert(y_shape.begin(), y_terms);
  y_shape.back() = out.width;
  return {rows, in, out, Pieces<const float>::of_matrix(floats(args, weight, "weight"), in, out)};
}

Tensor dense_forward(Tensor x, Tensor weight, OptionalTensor bias, int64_t x_terms,
                     int64_t y_terms) {
  Call args(x);
  Shape shape;
  Linear linear = linear_of(args, x, weight, x_terms, y_terms, shape);
  Tensor y = args.empty(shape);
  linear.y = like(linear.y, linear.rows, y.mutable_data_ptr());
  const void* shift = args.weights(bias, "bias", linear.y.joined_width());
  linear_forward(args.backend.pool, linear, static_cast<const float*>(shift), args);
  return y;
}

// The gradients of x, weight and bias. One that is not wanted comes back empty.
std::tuple<Tensor, Tensor, Tensor> dense_backward(Tensor grad, Tensor x, Tensor weight,
                                                  int64_t x_terms, int64_t y_terms, bool to_x,
                                                  bool to_weight, bool to_bias) {
  Call args(x);
  Shape shape;
  Linear linear = linear_of(args, x, weight, x_terms, y_terms, shape);
  STD_TORCH_CHECK(shape_of(grad) == shape, "gcnkern: grad has the wrong shape");
  linear.y = like(linear.y, linear.rows, floats(args, grad, "grad"));
  std::tuple results{args.empty(to_x ? shape_of(x) : Shape{0}),
                     args.empty(to_weight ? shape_of(weight) : Shape{0}),
                     args.empty({to_bias ? linear.y.joined_width() : 0})};
  const auto& [x_gradient, weight_gradient, bias_gradient] = results;
  LinearGradients to{};
  if (to_x) to.x = like(linear.x, linear.rows, x_gradient.mutable_data_ptr());
  if (to_weight) to.weight = Pieces<float>::of_matrix(written(weight_gradient), linear.x, linear.y);
  if (to_bias) to.bias = written(bias_gradient);
  to.summed_for_bias = linear.y;
  linear_backward(args.backend.pool, linear, to, args);
  return results;
}

Convolution convolution_of(Call& args, const Tensor& x, const Tensors& weights, int64_t first) {
  STD_TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "gcnkern: x must be a non-empty matrix");
  STD_TORCH_CHECK(first == 0 ? weights.size() >= 2 : first == 1 && weights.size() == 1,
                  "gcnkern: a layer has order 1 alone, or at least two orders from 0");
  const Shape shape = shape_of(weights[0]);
  Convolution layer{first, {}, x.size(1), shape.empty() ? 0 : shape[0], floats(args, x, "x")};
  for (const Tensor& weight : weights) {
    STD_TORCH_CHECK(layer.outputs > 0 && shape_of(weight) == (Shape{layer.outputs, layer.inputs}),
                    "gcnkern: the weights must be equal matrices of ", layer.inputs, " columns");
    layer.weights.push_back(floats(args, weight, "each weight"));
  }
  return layer;
}

Tensor csr_convolve(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                    OptionalTensor diagonal, Tensor x, Tensors weights, OptionalTensor bias,
                    int64_t first) {
  Call args(x);
  const Convolution layer = convolution_of(args, x, weights, first);
  const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
  const auto* shift = static_cast<const float*>(args.weights(bias, "bias", layer.outputs));
  Tensor y = args.empty({op.csr.rows, layer.outputs});
  convolve(args.backend.pool, op, layer, shift, written(y), args);
  return y;
}

Tensors csr_convolve_backward(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                              OptionalTensor diagonal, Tensor grad, Tensor x, Tensors weights,
                              int64_t first, bool to_x, bool to_weights, bool to_bias) {
  Call args(x);
  const Convolution layer = convolution_of(args, x, weights, first);
  const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
  STD_TORCH_CHECK(shape_of(grad) == (Shape{op.csr.rows, layer.outputs}),
                  "gcnkern: grad has the wrong shape");
  Tensors results;
  const auto output = [&](const Shape& shape) {
    return written(results.emplace_back(args.empty(shape)));
  };
  ConvolutionGradients to{};
  if (to_x) to.x = output({op.csr.rows, layer.inputs});
  while (to_weights && to.weights.size() < weights.size()) {
    to.weights.push_back(output({layer.outputs, layer.inputs}));
  }
  if (to_bias) to.bias = output({layer.outputs});
  convolve_backward(args.backend.pool, op, layer, floats(args, grad, "grad"), to, args);
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gcnkern, CPU, library) {
  Ops<Backend>::register_all(library);
  PreparationOps<Backend>::register_all(library);
  library.impl("keyed_dropout", TORCH_BOX(&keyed_dropout));
  library.impl("keyed_dropout_", TORCH_BOX(&keyed_dropout_));
  library.impl("dense_forward", TORCH_BOX(&dense_forward));
  library.impl("dense_backward", TORCH_BOX(&dense_backward));
  library.impl("csr_convolve", TORCH_BOX(&csr_convolve));
  library.impl("csr_convolve_backward", TORCH_BOX(&csr_convolve_backward));
}

}  // namespace gcnkern::cpu
