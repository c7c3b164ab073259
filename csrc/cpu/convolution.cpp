#include "cpu/convolution.h"

#include <utility>

#include "cpu/engine.h"
#include "cpu/signal_groups.h"
#include "cpu/tasks.h"

namespace gcnkern::cpu {
namespace {

Dense dense_of(float* data, const Operator& op, int64_t width) {
  return {data, op.csr.rows * width, width};
}

float* allocate_floats(Workspace& workspace, int64_t count) {
  return static_cast<float*>(workspace.allocate(count * sizeof(float)));
}

// The terms of `input` that the layer uses. Computes all but the last, which it leaves to `linear`.
Stack lazy_terms(const ThreadPool& pool, const Operator& op, const Convolution& layer, float* input,
                 int64_t width, Linear& linear, Workspace& workspace) {
  const Signals signals{Dtype::kFloat32, layer.batch, width};
  const int64_t last = layer.first_order + layer.weights.size() - 1;
  std::vector<float*> terms{input};
  Step step{};
  for (int64_t order = 1; order <= last; ++order) {
    step.x = dense_of(terms[order - 1], op, width);
    step.q = dense_of(order > 1 ? terms[order - 2] : nullptr, op, width);
    step.alpha.constant = order > 1 ? 2 : 1;
    step.gamma.constant = -1;
    terms.push_back(nullptr);
    if (order == last) break;
    terms[order] = allocate_floats(workspace, linear.rows * width);
    step.y = dense_of(terms[order], op, width);
    Engine{pool}.spmm(op, signals, step, workspace);
  }
  const bool prefetch = should_prefetch(op.csr, signals);
  const auto kernel = kernels_for(signals).spmm;
  linear.make_last_term = [&op, step, width, prefetch, kernel](Range rows, float* target) {
    const int64_t nodes = op.csr.rows;
    Step into_block = step;
    into_block.y = dense_of(target - rows.begin * width, op, width);
    for (int64_t signal = rows.begin / nodes; signal * nodes < rows.end; ++signal) {
      const int64_t first = signal * nodes;
      const Range own{std::max<int64_t>(rows.begin - first, 0), std::min(rows.end - first, nodes)};
      kernel(op, Dtype::kFloat32, into_block, {signal, own, {0, width}}, prefetch);
    }
  };
  terms.erase(terms.begin(), terms.begin() + layer.first_order);
  return {terms, width};
}

// For a layer that narrows, so that the sparse products run at the output's width.
void project_first(const ThreadPool& pool, const Operator& op, const Convolution& layer,
                   const float* bias, float* y, Workspace& workspace) {
  const int64_t count = layer.weights.size(), rows = layer.batch * op.csr.cols;
  const int64_t width = layer.outputs;
  const Signals signals{Dtype::kFloat32, layer.batch, width};
  float* const z = allocate_floats(workspace, count * rows * width);
  const Stack x{{layer.x}, layer.inputs}, terms = Stack::packed(z, count, rows, width);
  linear_forward(pool, {rows, x, terms, {layer.weights, layer.inputs}}, nullptr, workspace);
  const Dense input = dense_of(z, op, width), output = dense_of(y, op, width);
  if (count == 1) {
    const Step step{input, {}, {}, output, {1, nullptr}, {}, {}, bias, false};
    return Engine{pool}.spmm(op, signals, step, workspace);
  }
  const Recurrence sum{Form::kClenshaw, count, input, output, rows * width, nullptr, bias};
  Engine{pool}.recurrence(op, signals, sum, workspace);
}

void forward(const ThreadPool& pool, const Operator& op, const Convolution& layer,
             const float* bias, float* y, Workspace& workspace) {
  const Stack x{{layer.x}, layer.inputs};
  Linear linear{layer.batch * op.csr.rows, x, {{y}, layer.outputs}, {layer.weights, layer.inputs}};
  // At equal widths the order matters only to x's zeros, which a sparse product would fill in.
  if (layer.outputs < layer.inputs || (layer.outputs == layer.inputs && skips_zeros(linear))) {
    return project_first(pool, op, layer, bias, y, workspace);
  }
  linear.x = lazy_terms(pool, op, layer, layer.x, layer.inputs, linear, workspace);
  linear_forward(pool, linear, bias, workspace);
}

void backward(const ThreadPool& pool, const Operator& transposed, const Convolution& layer,
              float* grad, const ConvolutionGradients& to, Workspace& workspace) {
  const Stack x{{layer.x}, layer.inputs};
  Linear linear{layer.batch * transposed.csr.rows, x, {}, {layer.weights, layer.inputs}};
  linear.y = lazy_terms(pool, transposed, layer, grad, layer.outputs, linear, workspace);
  const Stack to_x = to.x ? Stack{{to.x}, layer.inputs} : Stack{};
  const Pieces<float> to_weights{to.weights, layer.inputs};
  const Stack summed{{grad}, layer.outputs};
  linear_backward(pool, linear, {to_x, to_weights, to.bias, summed}, workspace);
}

Convolution part_of(Convolution layer, Range signals, int64_t nodes) {
  layer.x += signals.begin * nodes * layer.inputs;
  layer.batch = signals.end - signals.begin;
  return layer;
}

void add_to(float* sums, const float* addends, int64_t count) {
  for (int64_t at = 0; at < count; ++at) sums[at] += addends[at];
}

}  // namespace

void convolve(const ThreadPool& pool, const Operator& op, const Convolution& layer,
              const float* bias, float* y, Workspace& workspace) {
  const int64_t nodes = op.csr.rows;
  const SignalGroups groups(layer.batch, nodes);
  if (groups.is_one()) return forward(pool, op, layer, bias, y, workspace);
  groups.for_each(pool, workspace, [&](Range signals, int64_t, auto& threads, Workspace& own) {
    float* const target = y + signals.begin * nodes * layer.outputs;
    forward(threads, op, part_of(layer, signals, nodes), bias, target, own);
  });
}

void convolve_backward(const ThreadPool& pool, const Operator& transposed, const Convolution& layer,
                       float* grad, const ConvolutionGradients& to, Workspace& workspace) {
  const int64_t nodes = transposed.csr.rows;
  const SignalGroups groups(layer.batch, nodes);
  if (groups.is_one()) return backward(pool, transposed, layer, grad, to, workspace);

  // Each chunk sums the parameters' gradients over its groups: the weights', and then the bias's.
  const int64_t piece = layer.inputs * layer.outputs, weights = to.weights.size() * piece;
  const int64_t size = weights + (to.bias ? layer.outputs : 0);
  float* const sums = allocate_floats(workspace, groups.chunks() * size);
  std::vector<char> is_started(groups.chunks());
  const auto run = [&](Range signals, int64_t chunk, const ThreadPool& threads, Workspace& own) {
    float *const total = sums + chunk * size, *const spare = allocate_floats(own, size);
    float* const found = std::exchange(is_started[chunk], true) ? spare : total;
    const int64_t first = signals.begin * nodes;
    const ConvolutionGradients part{to.x ? to.x + first * layer.inputs : nullptr,
                                    Stack::packed(found, to.weights.size(), 1, piece).terms,
                                    to.bias ? found + weights : nullptr};
    backward(threads, transposed, part_of(layer, signals, nodes), grad + first * layer.outputs,
             part, own);
    if (found == spare) add_to(total, spare, size);
  };
  groups.for_each(pool, workspace, run);
  for (int64_t chunk = 1; chunk < groups.chunks(); ++chunk) add_to(sums, sums + chunk * size, size);
  for (size_t k = 0; k < to.weights.size(); ++k)
    std::copy_n(sums + k * piece, piece, to.weights[k]);
  if (to.bias) std::copy_n(sums + weights, layer.outputs, to.bias);
}

}  // namespace gcnkern::cpu
