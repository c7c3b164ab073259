// The fused step: the sparse product, with its other terms as the finish of each row.
#include "common/operations.h"
#include "cuda/pad.h"
#include "cuda/reduce_rows.cuh"
#include "cuda/step.h"

namespace gcnkern::cuda {
namespace {

// A Scalar rounded on the host, as most GPUs convert doubles slowly. The ragged kernels have no
// registers to spare for a factor on each column.
template <typename Acc, bool kRagged>
struct Factor {
  Factor(Scalar scalar, bool per_column) : constant(scalar.constant) {
    (per_column ? by_column : learned) = static_cast<const Acc*>(scalar.factor);
  }

  // sum += this * scale * term, for a pack that starts at `column`.
  template <int kSize>
  GCNKERN_DEVICE void add(Pack<Acc, kSize>& sum, Acc scale, const Pack<Acc, kSize>& term,
                          int64_t column) const {
    if (!kRagged && by_column) return add_scaled(sum, constant * scale, by_column + column, term);
    add_scaled(sum, (learned ? constant * __ldg(learned) : constant) * scale, term);
  }

  Acc constant;
  const Acc *learned = nullptr, *by_column = nullptr;
};

// With kRagged, x is a padded copy, and the other operands move an element at a time.
template <typename T, int kSize, bool kRagged>
struct StepFinish {
  using Acc = Accumulator<T>;
  // Allows 64 registers, or 80 for ragged packs. Left to itself, or with fewer, ptxas saves some by
  // waiting for each gather in turn.
  static constexpr int kResidentBlocks = kRagged ? 3 : 4;

  StepFinish(const Operator& op, const Step& step, Dense copy, int64_t width)
      : x(view_of<T>(step.x)),
        p(view_of<T>(step.p)),
        q(view_of<T>(step.q)),
        y(view_of<T>(step.y)),
        x_copy(view_of<T>(copy)),
        alpha(step.alpha, step.per_column),
        beta(step.beta, step.per_column),
        gamma(step.gamma, step.per_column),
        diagonal(static_cast<const Acc*>(op.diagonal)),
        bias(static_cast<const Acc*>(step.bias)),
        width(width),
        mean(step.mean) {}

  // Every term but alpha * A x. Runs once for each output pack, so it also makes the copy of x.
  GCNKERN_DEVICE Sum<T, kSize> prepare(uint32_t row, Place place) const {
    const auto at = [&](const View<T>& view) { return view.at(place.batch, row, place.column); };
    const int64_t left = kRagged ? width - place.column : kSize;
    Bits<T, kSize> own{}, first{}, second{};
    const Acc weight = diagonal ? __ldg(diagonal + row) : 0;
    if (diagonal || x_copy.data) own = load_constant<kSize>(at(x));
    if (p.data) first = kRagged ? load_ragged<kSize>(at(p), left) : load_constant<kSize>(at(p));
    if (q.data) second = kRagged ? load_ragged<kSize>(at(q), left) : load<kSize>(at(q));

    Sum<T, kSize> terms{};
    if (bias) add_bias(terms, bias + place.column, left);
    if (diagonal) alpha.add(terms, weight, unpack<T, kSize>(own), place.column);
    if (p.data) beta.add(terms, 1, unpack<T, kSize>(first), place.column);
    if (q.data) gamma.add(terms, 1, unpack<T, kSize>(second), place.column);
    if (x_copy.data) store(x_copy, row, place, own);
    return terms;
  }

  GCNKERN_DEVICE void write(const Operands<Product, T>& s, uint32_t row, Place place,
                            Sum<T, kSize> terms, const Partial<Product, T, kSize>& totals,
                            bool) const {
    Sum<T, kSize> product;
    memcpy(&product, &totals, sizeof(product));
    if (const uint32_t length = mean ? s.matrix.length(row) : 0) {
#pragma unroll
      for (Acc& sum : product.at) sum /= static_cast<Acc>(length);
    }
    alpha.add(terms, 1, product, place.column);
    store(y, row, place, repack<T>(terms));
  }

  GCNKERN_DEVICE void store(const View<T>& view, uint32_t row, Place place,
                            Bits<T, kSize> bits) const {
    T* const address = view.at(place.batch, row, place.column);
    kRagged ? store_ragged<T, kSize>(address, width - place.column, bits)
            : store_bits<T, kSize>(address, bits);
  }

  View<T> x, p, q, y, x_copy;
  Factor<Acc, kRagged> alpha, beta, gamma;
  const Acc *diagonal, *bias;
  int64_t width;
  bool mean;
};

}  // namespace

void Stepper::run(Step step, Dense x_copy) {
  const auto launch_as = [&](auto variant, auto ragged) {
    using T = typename decltype(variant)::Element;
    const StepFinish<T, variant.kSize, ragged> finish(op, step, x_copy, signals.width);
    reduce_rows<Product, T, variant.kSize>(context, Product::walk_of(op, step), signals, workspace,
                                           partials, finish);
  };
  const int pack = pack_size(signals, {step.x, step.p, step.q, step.y, x_copy});
  if (!step.per_column && pads_features(context, op.csr, signals, pack)) {
    step.x = pad_rows(context, signals, op.csr.cols, step.x, workspace, padded);
    visit_type(signals.dtype, [&](auto variant) { launch_as(variant, std::true_type{}); });
  } else {
    visit_variant(signals.dtype, pack,
                  [&](auto variant) { launch_as(variant, std::false_type{}); });
  }
}

void spmm(const Context& context, const Operator& op, const Signals& signals, const Step& step,
          Workspace& workspace) {
  Stepper{context, op, signals, workspace}.run(step);
}

}  // namespace gcnkern::cuda
