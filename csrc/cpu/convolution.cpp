#include "cpu/convolution.h"

#include "cpu/engine.h"
#include "cpu/tasks.h"

namespace gcnkern::cpu {
namespace {

Dense dense_of(float* data, int64_t width) { return {data, 0, width}; }

// The terms of `input` that the layer uses. Computes all but the last, which it leaves to `linear`.
Stack lazy_terms(const ThreadPool& pool, const Operator& op, const Convolution& layer, float* input,
                 int64_t width, Linear& linear, Workspace& workspace) {
  const Signals signals{Dtype::kFloat32, 1, width};
  const int64_t last = layer.first_order + layer.weights.size() - 1;
  std::vector<float*> terms{input};
  Step step{};
  for (int64_t order = 1; order <= last; ++order) {
    step.x = dense_of(terms[order - 1], width);
    step.q = dense_of(order > 1 ? terms[order - 2] : nullptr, width);
    step.alpha.constant = order > 1 ? 2 : 1;
    step.gamma.constant = -1;
    terms.push_back(nullptr);
    if (order == last) break;
    terms[order] = static_cast<float*>(workspace.allocate(op.csr.rows * row_bytes(signals)));
    step.y = dense_of(terms[order], width);
    Engine{pool}.spmm(op, signals, step, workspace);
  }
  const bool prefetch = should_prefetch(op.csr, signals);
  linear.make_last_term = [&op, step, width, prefetch](Range rows, float* target) {
    Step into_block = step;
    into_block.y = dense_of(target - rows.begin * width, width);
    selected_kernels().spmm(op, Dtype::kFloat32, into_block, {0, rows, {0, width}}, prefetch);
  };
  terms.erase(terms.begin(), terms.begin() + layer.first_order);
  return {terms, width};
}

// For a layer that narrows, so that the sparse products run at the output's width.
void project_first(const ThreadPool& pool, const Operator& op, const Convolution& layer,
                   const float* bias, float* y, Workspace& workspace) {
  const int64_t count = layer.weights.size(), rows = op.csr.cols, width = layer.outputs;
  const Signals signals{Dtype::kFloat32, 1, width};
  auto* const z = static_cast<float*>(workspace.allocate(count * rows * row_bytes(signals)));
  const Stack x{{layer.x}, layer.inputs}, terms = Stack::packed(z, count, rows, width);
  linear_forward(pool, {rows, x, terms, {layer.weights, layer.inputs}}, nullptr, workspace);
  const Dense input = dense_of(z, width), output = dense_of(y, width);
  if (count == 1) {
    const Step step{input, {}, {}, output, {1, nullptr}, {}, {}, bias, false};
    return Engine{pool}.spmm(op, signals, step, workspace);
  }
  const Recurrence sum{Form::kClenshaw, count, input, output, rows * width, nullptr, bias};
  Engine{pool}.recurrence(op, signals, sum, workspace);
}

}  // namespace

void convolve(const ThreadPool& pool, const Operator& op, const Convolution& layer,
              const float* bias, float* y, Workspace& workspace) {
  // At equal widths the order matters only to x's zeros, which a sparse product would fill in.
  const Linear projection{op.csr.cols, {{layer.x}, layer.inputs}, {{y}, layer.outputs}, {}};
  if (layer.outputs < layer.inputs || (layer.outputs == layer.inputs && skips_zeros(projection))) {
    return project_first(pool, op, layer, bias, y, workspace);
  }
  Linear linear{op.csr.rows, {}, {{y}, layer.outputs}, {layer.weights, layer.inputs}};
  linear.x = lazy_terms(pool, op, layer, layer.x, layer.inputs, linear, workspace);
  linear_forward(pool, linear, bias, workspace);
}

void convolve_backward(const ThreadPool& pool, const Operator& transposed, const Convolution& layer,
                       float* grad, const ConvolutionGradients& to, Workspace& workspace) {
  Linear linear{transposed.csr.rows, {{layer.x}, layer.inputs}, {}, {layer.weights, layer.inputs}};
  linear.y = lazy_terms(pool, transposed, layer, grad, layer.outputs, linear, workspace);
  const Stack to_x = to.x ? Stack{{to.x}, layer.inputs} : Stack{};
  linear_backward(pool, linear,
                  {to_x, {to.weights, layer.inputs}, to.bias, {{grad}, layer.outputs}}, workspace);
}

}  // namespace gcnkern::cpu
