// All orders of a recurrence in one launch. Feature columns are independent, so a block takes a
// panel of them for every node into shared memory, and needs only a barrier between orders.
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {
namespace {

template <typename T>
struct PanelParams : Recurrence {
  Csr csr;
  const Accumulator<T>* values;
  const Accumulator<T>* diagonal;
  Plan plan;
  int64_t width;
  uint32_t rows, tiles, staged, long_row;
  Team team;
};

// One thread's view of its block's panel. A cell is one pack of one node.
template <typename T, int kSize>
class Panel {
 public:
  using Acc = Accumulator<T>;
  using Cell = Sum<T, kSize>;

  GCNKERN_DEVICE explicit Panel(const PanelParams<T>& params)
      : s_(params),
        place_(place_of<kSize>(s_.team, blockIdx.x / s_.tiles, blockIdx.x % s_.tiles, s_.width)) {
    const uint32_t cells = s_.rows << s_.team.lanes_log2;
    Cell* const base = reinterpret_cast<Cell*>(shared_memory);
    latest_ = base;
    older_ = base + cells;
    input_ = base + 2 * cells;
    staged_values_ = reinterpret_cast<Acc*>(base + panel_buffers(s_.form) * cells);
    staged_columns_ = reinterpret_cast<int32_t*>(staged_values_ + s_.staged * s_.rows);
  }

  // Stored slot by slot, so that threads on adjacent rows read adjacent banks.
  GCNKERN_DEVICE void stage_entries() {
    for (uint32_t row = threadIdx.x; row < s_.rows; row += blockDim.x) {
      const uint32_t begin = offset(row), count = min(offset(row + 1) - begin, s_.staged);
#pragma unroll kInFlight
      for (uint32_t slot = 0; slot < count; ++slot) {
        staged_values_[slot * s_.rows + row] = __ldg(s_.values + begin + slot);
        staged_columns_[slot * s_.rows + row] = __ldg(s_.csr.columns + begin + slot);
      }
    }
  }

  // T_0 for a basis; otherwise Clenshaw's last b, which is the last addend.
  GCNKERN_DEVICE void load_first_term() {
    const int64_t term = s_.form == Form::kClenshaw ? s_.terms - 1 : 0;
    for (uint32_t row = first_row(); row < s_.rows; row += rows_per_round()) {
      const auto bits = load_constant<kSize>(address(s_.input, term, row));
      Cell value = unpack<T, kSize>(bits);
      if (s_.form == Form::kBasis && place_.inside) {
        store_bits<T, kSize>(address(s_.output, 0, row), bits);
      }
      if (s_.form == Form::kFilter) {
        input_[cell(row)] = value;
        value = addend(s_.terms - 1, row);
      }
      latest_[cell(row)] = value;
      older_[cell(row)] = {};
    }
  }

  // Each new cell replaces the one from two orders back, which only its own thread reads.
  GCNKERN_DEVICE void advance(int64_t order) {
    const int64_t term = s_.form == Form::kBasis ? order : s_.terms - 1 - order;
    run_long_rows(term);
    run_short_rows(term);
    Cell* const written = older_;
    older_ = latest_;
    latest_ = written;
  }

 private:
  GCNKERN_DEVICE uint32_t first_row() const { return threadIdx.x >> s_.team.lanes_log2; }
  GCNKERN_DEVICE uint32_t rows_per_round() const { return blockDim.x >> s_.team.lanes_log2; }
  GCNKERN_DEVICE uint32_t offset(uint32_t row) const { return __ldg(s_.csr.offsets + row); }

  GCNKERN_DEVICE uint32_t cell(uint32_t row) const {
    return (row << s_.team.lanes_log2) + lane_of(s_.team);
  }

  GCNKERN_DEVICE T* address(const Dense& dense, int64_t term, uint32_t row) const {
    return address_in<T>(dense, row, place_) + term * s_.term_stride;
  }

  GCNKERN_DEVICE Cell addend(int64_t term, uint32_t row) const {
    if (s_.form == Form::kClenshaw) {
      return unpack<T, kSize>(load_constant<kSize>(address(s_.input, term, row)));
    }
    const Acc* coefficients = static_cast<const Acc*>(s_.coefficients);
    Cell value{};
    if (s_.per_column) {
      add_product(value, load_each<kSize>(coefficients + term * s_.width + place_.column),
                  input_[cell(row)]);
    } else if (s_.form == Form::kFilter) {
      add_scaled(value, __ldg(coefficients + term), input_[cell(row)]);
    }
    return value;
  }

  GCNKERN_DEVICE void add_unstaged(Cell& product, uint32_t begin, uint32_t end,
                                   uint32_t stride) const {
#pragma unroll 2
    for (uint32_t entry = begin; entry < end; entry += stride) {
      const uint32_t column = __ldg(s_.csr.columns + entry);
      add_scaled(product, __ldg(s_.values + entry), latest_[cell(column)]);
    }
  }

  GCNKERN_DEVICE void finish(int64_t term, uint32_t row, Cell product, Cell value) const {
    const bool basis = s_.form == Form::kBasis;
    if (s_.diagonal) add_scaled(product, __ldg(s_.diagonal + row), latest_[cell(row)]);
    if (!s_.monomial) add_scaled(value, Acc(-1), older_[cell(row)]);
    add_scaled(value, Acc(growth(s_.monomial, basis ? term : term + 1)), product);
    older_[cell(row)] = value;
    if (!place_.inside || !(basis || term == 0)) return;
    const Acc* bias = static_cast<const Acc*>(s_.bias);
    if (bias) merge(value, load_each<kSize>(bias + place_.column));
    store_bits<T, kSize>(address(s_.output, term, row), repack<T>(value));
  }

  GCNKERN_DEVICE void run_short_rows(int64_t term) const {
#pragma unroll 1
    for (uint32_t row = first_row(); row < s_.rows; row += rows_per_round()) {
      const uint32_t begin = offset(row), end = offset(row + 1);
      if (end - begin >= s_.long_row) continue;
      const Cell value = addend(term, row);
      const uint32_t count = min(end - begin, s_.staged);
      Cell product{};
#pragma unroll kInFlight
      for (uint32_t slot = 0; slot < count; ++slot) {
        const uint32_t entry = slot * s_.rows + row;
        add_scaled(product, staged_values_[entry], latest_[cell(staged_columns_[entry])]);
      }
      add_unstaged(product, begin + count, end, 1);
      finish(term, row, product, value);
    }
  }

  // A warp for each, so that one thread does not keep the block waiting at the barrier.
  GCNKERN_DEVICE void run_long_rows(int64_t term) const {
    const Team team = s_.team.whole_warp();
#pragma unroll 1
    for (uint32_t index = threadIdx.x / kWarpSize; index < s_.plan.size;
         index += blockDim.x / kWarpSize) {
      const Segment segment = s_.plan.segments[index];
      if (length_of(s_.csr, segment) < s_.long_row) break;
      if (segment.parts == 0) continue;
      const uint32_t row = segment.row;
      Cell product{};
      add_unstaged(product, offset(row) + split_of(team), offset(row + 1), team.splits());
      join_splits(product, team);
      if (split_of(team) == 0) finish(term, row, product, addend(term, row));
    }
  }

  const PanelParams<T>& s_;
  Place place_;
  Cell *latest_, *older_, *input_;
  Acc* staged_values_;
  int32_t* staged_columns_;
};

template <typename T, int kSize>
__global__ void __launch_bounds__(kMaxPanelWarps* kWarpSize, 1)
    panel_kernel(const PanelParams<T> params) {
  Panel<T, kSize> panel(params);
  panel.stage_entries();
  panel.load_first_term();
#pragma unroll 1
  for (int64_t order = 1; order < params.terms; ++order) {
    __syncthreads();  // the previous order is complete
    panel.advance(order);
  }
}

}  // namespace

bool Engine::run_panels(const Operator& op, const Signals& signals, const Recurrence& r) const {
  const auto choice = choose_panel(context, op.csr, signals, r);
  if (!choice) return false;
  const Plan plan = plan_of(op.csr);
  const Team team{choice->lanes_log2, 0};
  const uint32_t rows = op.csr.rows, tiles = choice->tiles, staged = choice->staged;
  const uint32_t long_row = plan.size > 0 ? long_row_near(staged + 1) : UINT32_MAX;
  visit_variant<kPackBytes / sizeof(float)>(signals.dtype, choice->pack, [&](auto variant) {
    using T = typename decltype(variant)::Element;
    const auto* values = static_cast<const Accumulator<T>*>(op.values);
    const auto* diagonal = static_cast<const Accumulator<T>*>(op.diagonal);
    const PanelParams<T> params{r,    op.csr, values, diagonal, plan, signals.width,
                                rows, tiles,  staged, long_row, team};
    launch(context, "launching the recurrence", panel_kernel<T, variant.kSize>,
           {dim3(signals.batch * tiles), choice->threads, choice->shared_bytes}, params);
  });
  return true;
}

}  // namespace gcnkern::cuda
