// The fused step, and chains of them: the sparse product, with its other terms as each row's
// finish.
#include "common/operations.h"
#include "cuda/reduce_rows.cuh"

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
    if (!kRagged && by_column) {
      return add_product(sum, load_each<kSize>(by_column + column, constant * scale), term);
    }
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

  // Every term but alpha * A x. Runs once for each output pack, so it also makes the copy of x.
  GCNKERN_DEVICE Sum<T, kSize> prepare(uint32_t row, Place place) const {
    const auto at = [&](const Dense& dense) { return address_in<T>(dense, row, place); };
    const int64_t left = kRagged ? width - place.column : kSize;
    Bits<T, kSize> own{}, first{}, second{};
    const Acc weight = diagonal ? __ldg(diagonal + row) : 0;
    if (diagonal || x_copy.data) own = load_constant<kSize>(at(x));
    if (p.data) first = kRagged ? load_ragged<kSize>(at(p), left) : load_constant<kSize>(at(p));
    if (q.data) second = kRagged ? load_ragged<kSize>(at(q), left) : load<kSize>(at(q));

    Sum<T, kSize> terms{};
    if (bias) merge(terms, load_each<kSize>(bias + place.column, Acc(1), left));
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
    if (const uint32_t length = mean ? length_of(s.csr, row) : 0) {
#pragma unroll
      for (Acc& sum : product.at) sum /= static_cast<Acc>(length);
    }
    alpha.add(terms, 1, product, place.column);
    store(y, row, place, repack<T>(terms));
  }

  GCNKERN_DEVICE void store(const Dense& dense, uint32_t row, Place place,
                            Bits<T, kSize> bits) const {
    T* const address = address_in<T>(dense, row, place);
    kRagged ? store_ragged<T, kSize>(address, width - place.column, bits)
            : store_bits<T, kSize>(address, bits);
  }

  Dense x, p, q, y, x_copy;
  Factor<Acc, kRagged> alpha, beta, gamma;
  const Acc *diagonal, *bias;
  int64_t width;
  bool mean;
};

// Copies features into rows of whole packs, filled with zeros. A team for each row. Grid: x is the
// rows, and y takes turns over the batch.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    pad_kernel(const Dense from, const Dense to, const Signals signals, uint32_t rows, Team team) {
  constexpr int kSize = kWidestPack<T>;
  const uint32_t row =
      blockIdx.x * (blockDim.x >> team.lanes_log2) + (threadIdx.x >> team.lanes_log2);
  if (row >= rows) return;
#pragma unroll 1
  for (Place at{blockIdx.y, 0, true}; at.batch < signals.batch; at.batch += gridDim.y) {
#pragma unroll 1
    for (at.column = lane_of(team) * kSize; at.column < signals.width;
         at.column += kSize << team.lanes_log2) {
      const auto bits = load_ragged<kSize>(address_in<T>(from, row, at), signals.width - at.column);
      store_bits<T, kSize>(address_in<T>(to, row, at), bits);
    }
  }
}

// Runs steps on one operator, which share their scratch memory.
struct Stepper {
  // Also copies step.x to `x_copy` if that is present, which needs a square operator.
  void run(Step step, Dense x_copy = {}) {
    const auto launch_as = [&](auto variant, auto ragged) {
      using T = typename decltype(variant)::Element;
      using Acc = Accumulator<T>;
      if constexpr (ragged) step.x = pad<T>(step.x);
      const auto factor = [&](Scalar scalar) {
        return Factor<Acc, ragged>(scalar, step.per_column);
      };
      const StepFinish<T, variant.kSize, ragged> finish{step.x,
                                                        step.p,
                                                        step.q,
                                                        step.y,
                                                        x_copy,
                                                        factor(step.alpha),
                                                        factor(step.beta),
                                                        factor(step.gamma),
                                                        static_cast<const Acc*>(op.diagonal),
                                                        static_cast<const Acc*>(step.bias),
                                                        signals.width,
                                                        step.mean};
      reduce_rows<Product, T, variant.kSize>(context, Product::walk_of(op, step), signals,
                                             workspace, partials, finish);
    };
    const int pack = pack_size(signals, {step.x, step.p, step.q, step.y, x_copy});
    if (!step.per_column && pads_features(context, op.csr, signals, pack)) {
      visit_type(signals.dtype, [&](auto variant) { launch_as(variant, std::true_type{}); });
    } else {
      visit_variant(signals.dtype, pack,
                    [&](auto variant) { launch_as(variant, std::false_type{}); });
    }
  }

  // Each row starts a sector, so that it takes no more of them than it must.
  template <typename T>
  Dense pad(Dense x) {
    const int64_t rows = op.csr.cols, sector = kSectorBytes / sizeof(T);
    const int64_t stride = ceil_div(signals.width, sector) * sector;
    if (!padded) padded = workspace.allocate(signals.batch * rows * stride * sizeof(T));
    const Dense copy{padded, rows * stride, stride};
    const Team team{lanes_log2_covering(ceil_div(signals.width, kWidestPack<T>)), 0};
    const dim3 blocks(ceil_div(rows, kMaxBlockThreads / team.size()),
                      std::min<int64_t>(signals.batch, context.device.grid_y));
    launch(context, "padding the features", pad_kernel<T>, {blocks, kMaxBlockThreads}, x, copy,
           signals, rows, team);
    return copy;
  }

  const Context& context;
  const Operator& op;
  const Signals& signals;
  Workspace& workspace;
  void *partials = nullptr, *padded = nullptr;
};

}  // namespace

void Engine::spmm(const Operator& op, const Signals& signals, const Step& step,
                  Workspace& workspace) const {
  Stepper{context, op, signals, workspace}.run(step);
}

void Engine::recurrence(const Operator& op, const Signals& signals, const Recurrence& r,
                        Workspace& workspace) const {
  if (run_panels(op, signals, r)) return;
  const Scratch scratch = allocate_scratch(r, op.csr.rows, signals, workspace);
  Stepper stepper{context, op, signals, workspace};
  void* partials = nullptr;
  for (int64_t order = 0; order < r.terms; ++order) {
    const Dense first_term = order == 1 ? copy_of_input(r, scratch) : Dense{};
    if (order > 0) stepper.run(step_at(r, order - 1, scratch, signals), first_term);
    if (const auto mixing = mixing_after(r, order, scratch, signals)) {
      mix(op.csr.rows, signals, *mixing);
    }
    for (int64_t filter = 0; r.form == Form::kAdjoint && filter < r.filters; ++filter) {
      collect(op.csr.rows, signals, r, order, filter, scratch, workspace, partials);
    }
  }
}

}  // namespace gcnkern::cuda
