// The native ops, written once for any back end. Their schemas are in gcnkern/_backend/kernels.py.
//
// A Backend is constructed from a tensor on its device, and lives for one call. It offers
// on_allocation(data, bytes), kHeapScratchBelow and the methods of cpu/engine.h. A pattern may have
// no entries, rows or columns, but no product, recurrence or walk is called for an empty output or
// with no features.
#pragma once

#include "common/arguments.h"
#include "common/recurrence.h"
#include "common/walk_op.h"

namespace gcnkern {

template <typename Backend>
struct Ops {
  static Tensor spmm(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                     OptionalTensor diagonal, Tensor x, OptionalTensor p, OptionalTensor q,
                     OptionalTensor bias, double alpha, double beta, double gamma, bool mean) {
    return product(offsets, columns, plan, values, diagonal, std::nullopt, x, p, q, bias, alpha,
                   beta, gamma, mean);
  }

  // `y` may be a strided view, which must not overlap x.
  static void spmm_into(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                        OptionalTensor diagonal, Tensor y, Tensor x, OptionalTensor p,
                        OptionalTensor q, OptionalTensor bias, double alpha, double beta,
                        double gamma, bool mean) {
    STD_TORCH_CHECK(y.dim() >= 2 && (y.numel() == 0 || strided_view(y, 0)),
                    "gcnkern: y must have adjacent columns and evenly spaced signals");
    product(offsets, columns, plan, values, diagonal, y, x, p, q, bias, alpha, beta, gamma, mean);
  }

  // [terms, ..., nodes, width], or [..., nodes, terms, width] when interleaved.
  static Tensor basis(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                      OptionalTensor diagonal, Tensor x, int64_t terms, bool interleaved) {
    const Signals signals = signals_of(x);
    Arguments<Backend> args(x);
    const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
    Shape shape = shape_of(x);
    shape.insert(interleaved ? shape.end() - 1 : shape.begin(), checked(terms));
    Tensor y = args.empty(shape);
    const int64_t row_stride = interleaved ? terms * signals.width : signals.width;
    const Dense output{y.mutable_data_ptr(), op.csr.rows * row_stride, row_stride};
    const int64_t term_stride = interleaved ? signals.width : x.numel();
    const Recurrence recurrence{Form::kBasis, terms, args.dense(x), output, term_stride};
    if (y.numel() > 0) args.backend.recurrence(op, signals, recurrence, args);
    return y;
  }

  // The coefficients are [terms], or [terms, width]. A bank's are [terms, outputs, inputs], with
  // one output or one input; those are then the first dimensions of the result and of x.
  static Tensor filter(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                       OptionalTensor diagonal, Tensor x, Tensor coefficients, bool monomial) {
    const Signals signals = signals_of(x, coefficients.dim() == 3);
    Arguments<Backend> args(x);
    Recurrence recurrence = filter_of(args, x, coefficients, monomial);
    Tensor y = args.empty(filtered_shape(x, coefficients));
    recurrence.output = {y.mutable_data_ptr(), x.size(x.dim() - 2) * signals.width, signals.width};
    const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
    if (y.numel() > 0) args.backend.recurrence(op, signals, recurrence, args);
    return y;
  }

  // The filter of x, and in the shape of the coefficients, each term's dot product with `partner`.
  // A bank must have one input. It has a partner for each output, and gives an empty filter.
  static std::tuple<Tensor, Tensor> adjoint(Tensor offsets, Tensor columns, Tensor plan,
                                            Tensor values, OptionalTensor diagonal, Tensor x,
                                            Tensor partner, Tensor coefficients, bool monomial) {
    const Signals signals = signals_of(x);
    Arguments<Backend> args(x);
    Recurrence recurrence = filter_of(args, x, coefficients, monomial);
    STD_TORCH_CHECK(recurrence.form != Form::kMerge, "gcnkern: the bank must have one input");
    const bool is_bank = coefficients.dim() == 3;
    Tensor y = args.empty(is_bank ? Shape{0} : shape_of(x));
    const Operator op = args.square(offsets, columns, plan, values, diagonal, x);
    Tensor dots = args.empty(shape_of(coefficients), args.accumulation_type());
    recurrence.form = Form::kAdjoint;
    recurrence.output = is_bank ? Dense{} : args.dense(y);
    recurrence.partner = args.dense(partner, "partner", filtered_shape(x, coefficients));
    // One stride walks all leading dimensions of the partners, of which the filters are the first.
    recurrence.term_stride = is_bank ? signals.batch * recurrence.partner.batch_stride : 0;
    recurrence.dots = dots.mutable_data_ptr();
    if (x.numel() > 0) {
      args.backend.recurrence(op, signals, recurrence, args);
    } else {
      torch::stable::zero_(dots);
    }
    return {y, dots};
  }

  // z is [terms, ..., nodes, width].
  static Tensor clenshaw(Tensor offsets, Tensor columns, Tensor plan, Tensor values,
                         OptionalTensor diagonal, Tensor z, OptionalTensor bias) {
    const Signals signals = signals_of(z, 1);
    Arguments<Backend> args(z);
    Shape shape = shape_of(z);
    const int64_t terms = checked(shape[0]);
    const Operator op = args.square(offsets, columns, plan, values, diagonal, z);
    shape.erase(shape.begin());
    Tensor y = args.empty(shape);
    const void* bias_data = args.weights(bias, "bias", signals.width);
    if (y.numel() == 0) return y;
    const Tensor input = args.walkable(z, 1);
    const Recurrence recurrence{Form::kClenshaw, terms,           *strided_view(input, 1),
                                args.dense(y),   input.stride(0), nullptr,
                                bias_data};
    args.backend.recurrence(op, signals, recurrence, args);
    return y;
  }

  static void register_all(Library& library) {
    library.impl("csr_spmm", TORCH_BOX(&spmm));
    library.impl("csr_spmm_into", TORCH_BOX(&spmm_into));
    library.impl("csr_basis", TORCH_BOX(&basis));
    library.impl("csr_filter", TORCH_BOX(&filter));
    library.impl("csr_adjoint", TORCH_BOX(&adjoint));
    library.impl("csr_clenshaw", TORCH_BOX(&clenshaw));
    Operations::for_each(
        [&](auto op) { library.impl(op.kName, WalkOp<Backend, decltype(op)>::run); });
  }

 private:
  static Tensor product(const Tensor& offsets, const Tensor& columns, const Tensor& plan,
                        const Tensor& values, const OptionalTensor& diagonal,
                        const OptionalTensor& out, const Tensor& x, const OptionalTensor& p,
                        const OptionalTensor& q, const OptionalTensor& bias, double alpha,
                        double beta, double gamma, bool mean) {
    const Signals signals = signals_of(x);
    Arguments<Backend> args(x);
    Shape shape = shape_of(x);
    int64_t& nodes = shape[shape.size() - 2];
    const Operator op = args.sparse(args.csr(offsets, columns, plan, nodes), values, diagonal);
    nodes = op.csr.rows;
    Tensor y = out ? *out : args.empty(shape);
    const Dense output = out ? args.dense(out, "y", shape) : args.dense(y);
    const Dense first = args.dense(p, "p", shape), second = args.dense(q, "q", shape);
    const void* shift = args.weights(bias, "bias", signals.width);
    const Step step{args.dense(x), first, second, output, {alpha}, {beta}, {gamma}, shift, mean};
    if (y.numel() > 0) args.backend.spmm(op, signals, step, args);
    return y;
  }

  static Shape filtered_shape(const Tensor& x, const Tensor& coefficients) {
    Shape shape = shape_of(x);
    if (coefficients.dim() == 3) shape[0] = coefficients.size(1);
    return shape;
  }

  // All but the output, which must be contiguous.
  static Recurrence filter_of(Arguments<Backend>& args, const Tensor& x, const Tensor& coefficients,
                              bool monomial) {
    const Shape shape = shape_of(coefficients);
    const int64_t width = x.size(x.dim() - 1);
    const bool is_bank = shape.size() == 3 && x.dim() > 2 && shape[2] == x.size(0) &&
                         std::min(shape[1], shape[2]) == 1;
    STD_TORCH_CHECK(shape.size() == 1 || (shape.size() == 2 && shape[1] == width) || is_bank,
                    "gcnkern: coefficients must be a vector, have ", width,
                    " columns, or be a bank that fits x");
    const void* data = args.contiguous(coefficients, "coefficients", args.accumulation_type());
    const bool per_column = shape.size() == 2 && width > 1;
    const Tensor input = args.walkable(x, is_bank);
    Recurrence recurrence{Form::kFilter,
                          checked(shape[0]),
                          strided_view(input, is_bank).value_or(Dense{}),
                          {},
                          0,
                          data,
                          nullptr,
                          monomial,
                          per_column};
    if (is_bank && shape[1] != shape[2]) {
      recurrence.filters = shape[1] * shape[2];
      recurrence.form = shape[1] > 1 ? Form::kSplit : Form::kMerge;
      recurrence.term_stride = shape[1] > 1 ? x.numel() : input.stride(0);
    }
    return recurrence;
  }

  static int64_t checked(int64_t terms) {
    STD_TORCH_CHECK(terms >= 2, "gcnkern: a recurrence needs at least 2 terms, got ", terms);
    return terms;
  }
};

}  // namespace gcnkern
