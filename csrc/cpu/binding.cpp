// Registers the CPU engine with torch, on torch's own thread pool, and the ops that only it has.
#include "common/ops.h"
#include "common/preparation_ops.h"
#include "cpu/batch_norm.h"
#include "cpu/convolution.h"
#include "cpu/dropout.h"
#include "cpu/engine.h"
#include "cpu/schedule.h"
#include "cpu/softplus.h"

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

Dtype single_or_bfloat16(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  STD_TORCH_CHECK(type == ScalarType::Float || type == ScalarType::BFloat16, "gcnkern: ", name,
                  " must be Float or BFloat16, got ", type);
  return feature_dtype(tensor);
}

Tensor elementwise_softplus(Tensor x, OptionalTensor grad, double beta, double threshold) {
  Call args(x);
  const Dtype dtype = single_or_bfloat16(x, "x");
  STD_TORCH_CHECK(!grad || shape_of(*grad) == shape_of(x), "gcnkern: grad has the wrong shape");
  Tensor y = args.empty(shape_of(x));
  run_softplus(args.backend.pool,
               {dtype, x.numel(), args.contiguous(x, "x", x.scalar_type()),
                grad ? args.contiguous(*grad, "grad", x.scalar_type()) : nullptr,
                y.mutable_data_ptr(), static_cast<float>(beta), static_cast<float>(threshold)});
  return y;
}

Batch batch_of(Call& args, const Tensor& x) {
  STD_TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "gcnkern: x must be a non-empty matrix");
  return {single_or_bfloat16(x, "x"), x.size(0), x.size(1),
          args.contiguous(x, "x", x.scalar_type())};
}

const float* per_feature(Call& args, const OptionalTensor& tensor, const char* name, int64_t size) {
  return static_cast<const float*>(args.weights(tensor, name, size));
}

BatchNorm norm_of(Call& args, int64_t width, const Tensor& mean, const Tensor& variance,
                  const OptionalTensor& weight, const OptionalTensor& bias, double eps) {
  return {per_feature(args, mean, "mean", width), per_feature(args, variance, "variance", width),
          per_feature(args, weight, "weight", width), per_feature(args, bias, "bias", width), eps};
}

std::tuple<Tensor, Tensor> moments(Tensor x, OptionalTensor running_mean,
                                   OptionalTensor running_variance, double momentum) {
  Call args(x);
  const Batch batch = batch_of(args, x);
  const auto updated = [&](const OptionalTensor& average) -> float* {
    if (!per_feature(args, average, "a running moment", batch.width)) return nullptr;
    STD_TORCH_CHECK(average->is_contiguous(), "gcnkern: a running moment must be contiguous");
    return written(*average);
  };
  Tensor mean = args.empty({batch.width}, ScalarType::Float);
  Tensor variance = args.empty({batch.width}, ScalarType::Float);
  batch_moments(args.backend.pool, batch, written(mean), written(variance),
                {updated(running_mean), updated(running_variance), momentum});
  return {mean, variance};
}

Tensor standardize(Tensor x, Tensor mean, Tensor variance, OptionalTensor weight,
                   OptionalTensor bias, double eps) {
  Call args(x);
  const Batch batch = batch_of(args, x);
  const BatchNorm norm = norm_of(args, batch.width, mean, variance, weight, bias, eps);
  Tensor y = args.empty(shape_of(x));
  batch_norm_forward(args.backend.pool, batch, norm, y.mutable_data_ptr());
  return y;
}

// The gradients of x, weight and bias. The first is empty unless it is wanted.
std::tuple<Tensor, Tensor, Tensor> standardize_backward(Tensor grad, Tensor x, Tensor mean,
                                                        Tensor variance, OptionalTensor weight,
                                                        double eps, bool training, bool to_x) {
  Call args(x);
  Batch batch = batch_of(args, x);
  STD_TORCH_CHECK(shape_of(grad) == shape_of(x), "gcnkern: grad has the wrong shape");
  batch.grad = args.contiguous(grad, "grad", x.scalar_type());
  const BatchNorm norm = norm_of(args, batch.width, mean, variance, weight, std::nullopt, eps);
  std::tuple results{args.empty(to_x ? shape_of(x) : Shape{0}),
                     args.empty({batch.width}, ScalarType::Float),
                     args.empty({batch.width}, ScalarType::Float)};
  const auto& [x_gradient, weight_gradient, bias_gradient] = results;
  batch_norm_backward(args.backend.pool, batch, norm, training,
                      {to_x ? x_gradient.mutable_data_ptr() : nullptr, written(weight_gradient),
                       written(bias_gradient)});
  return results;
}

// A side that is read may be copied first. One that is written is fresh, and so is not.
void point_at(Stack& stack, Call& args, const Linear& linear, const Tensor& tensor,
              const char* name) {
  STD_TORCH_CHECK(!linear.rounds || stack.count() == 1, "gcnkern: a stack of terms must be Float");
  const Dtype dtype = linear.rounds ? single_or_bfloat16(tensor, name) : Dtype::kFloat32;
  const void* data =
      args.contiguous(tensor, name, linear.rounds ? tensor.scalar_type() : ScalarType::Float);
  stack = Stack::packed(static_cast<float*>(const_cast<void*>(data)), stack.count(), linear.rows,
                        stack.width);
  stack.dtype = dtype;
}

// Sets only the sizes, and gives y's shape. Zero terms stand for no dimension of terms.
Linear linear_of(const Tensor& x, const Tensor& weight, int64_t x_terms, int64_t y_terms,
                 bool transposed, Shape& y_shape) {
  y_shape = shape_of(x);
  STD_TORCH_CHECK(
      x.dim() >= 2 && x.numel() > 0 && x_terms >= 0 && (x_terms == 0 || y_shape[0] == x_terms),
      "gcnkern: x must be a non-empty stack of ", x_terms, " terms");
  const Stack in{std::vector<float*>(std::max<int64_t>(x_terms, 1)), y_shape.back()};
  const int64_t terms = std::max<int64_t>(y_terms, 1);
  STD_TORCH_CHECK(weight.dim() == 2 && weight.numel() > 0 && y_terms >= 0 &&
                      weight.size(transposed) % terms == 0 &&
                      weight.size(!transposed) == in.joined_width(),
                  "gcnkern: weight must be a matrix of ", terms, " terms and ", in.joined_width(),
                  transposed ? " rows" : " columns");
  const Stack out{std::vector<float*>(terms), weight.size(transposed) / terms};
  if (x_terms > 0) y_shape.erase(y_shape.begin());
  if (y_terms > 0) y_shape.insert(y_shape.begin(), y_terms);
  y_shape.back() = out.width;
  return {x.numel() / in.joined_width(), in, out, {}};
}

void read_weight(Call& args, Linear& linear, const Tensor& weight, bool transposed) {
  const float* data = floats(args, weight, "weight");
  linear.weight = Pieces<const float>::of_matrix(data, linear.x, linear.y, transposed);
}

bool dense_outruns_blas(Tensor x, int64_t outputs) {
  STD_TORCH_CHECK(x.dim() >= 2 && x.numel() > 0, "gcnkern: x must be non-empty rows");
  const int64_t inputs = x.size(x.dim() - 1);
  Linear linear{x.numel() / inputs, {{nullptr}, inputs}, {{nullptr}, outputs}, {}};
  Call args(x);
  if (!x.is_contiguous()) return false;
  point_at(linear.x, args, linear, x, "x");
  return outruns_blas(linear);
}

void multiply(Call& args, Linear& linear, const Tensor& x, const OptionalTensor& bias,
              const Tensor& y) {
  point_at(linear.x, args, linear, x, "x");
  point_at(linear.y, args, linear, y, "y");
  const float* shift = per_feature(args, bias, "bias", linear.y.joined_width());
  linear_forward(args.backend.pool, linear, shift, args);
}

Tensor dense_forward(Tensor x, Tensor weight, OptionalTensor bias, int64_t x_terms, int64_t y_terms,
                     bool transposed) {
  Call args(x);
  Shape shape;
  Linear linear = linear_of(x, weight, x_terms, y_terms, transposed, shape);
  read_weight(args, linear, weight, transposed);
  Tensor y = args.empty(shape, ScalarType::Float);
  multiply(args, linear, x, bias, y);
  return y;
}

ScalarType rounded_type(bool widens) { return widens ? ScalarType::Float : ScalarType::BFloat16; }

// Returns the product, and x in bfloat16 if that is to be kept.
std::tuple<Tensor, Tensor> dense_rounded(Tensor x, Tensor weight, OptionalTensor bias,
                                         bool transposed, bool widens, bool keeps) {
  Call args(x);
  Shape shape;
  Linear linear = linear_of(x, weight, 0, 0, transposed, shape);
  read_weight(args, linear, weight, transposed);
  Tensor y = args.empty(shape, rounded_type(widens));
  Tensor kept = args.empty(keeps ? shape_of(x) : Shape{0}, ScalarType::BFloat16);
  linear.rounds = true;
  linear.rounded_x = keeps ? kept.mutable_data_ptr() : nullptr;
  multiply(args, linear, x, bias, y);
  return {y, kept};
}

// The gradients of x, weight and bias. One that is not wanted comes back empty. The product
// rounds if x is in bfloat16, and then `widens` gives x a gradient in float32.
std::tuple<Tensor, Tensor, Tensor> dense_backward(Tensor grad, Tensor x, Tensor weight,
                                                  int64_t x_terms, int64_t y_terms, bool transposed,
                                                  bool widens, bool to_x, bool to_weight,
                                                  bool to_bias) {
  Call args(x);
  Shape shape;
  Linear linear = linear_of(x, weight, x_terms, y_terms, transposed, shape);
  STD_TORCH_CHECK(shape_of(grad) == shape, "gcnkern: grad has the wrong shape");
  linear.rounds = x.scalar_type() == ScalarType::BFloat16;
  point_at(linear.x, args, linear, x, "x");
  point_at(linear.y, args, linear, grad, "grad");
  if (to_x) read_weight(args, linear, weight, transposed);
  std::tuple results{
      args.empty(to_x ? shape_of(x) : Shape{0}, rounded_type(widens || !linear.rounds)),
      args.empty(to_weight ? shape_of(weight) : Shape{0}, ScalarType::Float),
      args.empty({to_bias ? linear.y.joined_width() : 0}, ScalarType::Float)};
  const auto& [x_gradient, weight_gradient, bias_gradient] = results;
  LinearGradients to{};
  if (to_x) point_at(to.x = linear.x, args, linear, x_gradient, "the gradient");
  if (to_weight) {
    to.weight = Pieces<float>::of_matrix(written(weight_gradient), linear.x, linear.y, transposed);
  }
  if (to_bias) to.bias = written(bias_gradient);
  to.summed_for_bias = linear.y;
  linear_backward(args.backend.pool, linear, to, args);
  return results;
}

Convolution convolution_of(Call& args, const Tensor& x, const Tensors& weights, int64_t first) {
  const Signals signals = signals_of(x);
  STD_TORCH_CHECK(x.numel() > 0, "gcnkern: x must not be empty");
  STD_TORCH_CHECK(first == 0 ? weights.size() >= 2 : first == 1 && weights.size() == 1,
                  "gcnkern: a layer has order 1 alone, or at least two orders from 0");
  const Shape shape = shape_of(weights[0]);
  const int64_t outputs = shape.empty() ? 0 : shape[0];
  Convolution layer{first, {}, signals.width, outputs, floats(args, x, "x"), signals.batch};
  for (const Tensor& weight : weights) {
    STD_TORCH_CHECK(layer.outputs > 0 && shape_of(weight) == (Shape{layer.outputs, layer.inputs}),
                    "gcnkern: the weights must be equal matrices of ", layer.inputs, " columns");
    layer.weights.push_back(floats(args, weight, "each weight"));
  }
  return layer;
}

Shape output_shape(const Tensor& x, const Convolution& layer) {
  Shape shape = shape_of(x);
  shape.back() = layer.outputs;
  return shape;
}

Tensor csr_convolve(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                    OptionalTensor diagonal, Tensor x, Tensors weights, OptionalTensor bias,
                    int64_t first) {
  Call args(x);
  const Convolution layer = convolution_of(args, x, weights, first);
  const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
  const auto* shift = static_cast<const float*>(args.weights(bias, "bias", layer.outputs));
  Tensor y = args.empty(output_shape(x, layer));
  convolve(args.backend.pool, op, layer, shift, written(y), args);
  return y;
}

Tensors csr_convolve_backward(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                              OptionalTensor diagonal, Tensor grad, Tensor x, Tensors weights,
                              int64_t first, bool to_x, bool to_weights, bool to_bias) {
  Call args(x);
  const Convolution layer = convolution_of(args, x, weights, first);
  const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
  STD_TORCH_CHECK(shape_of(grad) == output_shape(x, layer), "gcnkern: grad has the wrong shape");
  Tensors results;
  const auto output = [&](const Shape& shape) {
    return written(results.emplace_back(args.empty(shape)));
  };
  ConvolutionGradients to{};
  if (to_x) to.x = output(shape_of(x));
  while (to_weights && to.weights.size() < weights.size()) {
    to.weights.push_back(output({layer.outputs, layer.inputs}));
  }
  if (to_bias) to.bias = output({layer.outputs});
  convolve_backward(args.backend.pool, op, layer, floats(args, grad, "grad"), to, args);
  return results;
}

// The plan for features like x, which is empty if no order serves them better.
Tensor csr_schedule(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                    OptionalTensor diagonal, Tensor x, bool searches) {
  const Signals signals = signals_of(x);
  Call args(x);
  const Csr csr = args.csr(offsets, columns, plan, x.size(x.dim() - 2));
  const Operator op = args.sparse(csr, values, diagonal);
  if (schedule_size(csr, signals.dtype) > kMaxIndex) return args.empty({0}, ScalarType::Int);
  const RowOrder order = choose_order(csr, signals.width * x.element_size(), searches);
  if (order.nodes.empty()) return args.empty({0}, ScalarType::Int);
  Tensor schedule = args.empty({schedule_size(csr, signals.dtype)}, ScalarType::Int);
  write_schedule(op, signals.dtype, order, static_cast<int32_t*>(schedule.mutable_data_ptr()));
  return schedule;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gcnkern, CPU, library) {
  Ops<Backend>::register_all(library);
  PreparationOps<Backend>::register_all(library);
  library.impl("keyed_dropout", TORCH_BOX(&keyed_dropout));
  library.impl("keyed_dropout_", TORCH_BOX(&keyed_dropout_));
  library.impl("elementwise_softplus", TORCH_BOX(&elementwise_softplus));
  library.impl("batch_moments", TORCH_BOX(&moments));
  library.impl("standardize", TORCH_BOX(&standardize));
  library.impl("standardize_backward", TORCH_BOX(&standardize_backward));
  library.impl("dense_outruns_blas", TORCH_BOX(&dense_outruns_blas));
  library.impl("dense_forward", TORCH_BOX(&dense_forward));
  library.impl("dense_rounded", TORCH_BOX(&dense_rounded));
  library.impl("dense_backward", TORCH_BOX(&dense_backward));
  library.impl("csr_schedule", TORCH_BOX(&csr_schedule));
  library.impl("csr_convolve", TORCH_BOX(&csr_convolve));
  library.impl("csr_convolve_backward", TORCH_BOX(&csr_convolve_backward));
}

}  // namespace gcnkern::cpu
