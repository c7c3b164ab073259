#include "cpu/linear.h"

#include "cpu/linear_blocks.h"

namespace gcnkern::cpu {
namespace {

// Multiples of the kernel's 6 and 8 rows, and for the weight's gradient also of a word of marks.
constexpr int64_t kForwardRows = 96, kBackwardRows = 192;
constexpr int64_t kProductsPerThread = 1 << 18;
// Rows are cut into chunks by their number alone, so that sums do not depend on the threads.
constexpr int64_t kMostChunks = 64, kFewestChunkRows = 384, kFewestTaskRows = 48;
constexpr int64_t kMostPartialSums = 1 << 20, kLongChunkRows = 4096;
// Further threads take slices of x's columns, in multiples of every panel's width.
constexpr int64_t kSliceColumns = 128;
// A block's rows are packed if they are wide, and so many rows of the result use them.
constexpr int64_t kFewestPackedColumns = 128, kFewestUsesOfPacking = 32;
constexpr float kOne = 1;

int64_t weight_size(const Linear& linear) {
  return linear.x.joined_width() * linear.y.joined_width();
}

int64_t workers_for(const ThreadPool& pool, int64_t products) {
  return std::clamp<int64_t>(products / kProductsPerThread, 1, pool.size);
}

int64_t chunks_of(const Linear& linear) {
  int64_t chunks = linear.rows >= 2 * kFewestTaskRows ? 2 : 1;
  while (chunks < kMostChunks && 2 * chunks * kFewestChunkRows <= linear.rows) {
    // A long running sum loses digits, so its parts may take up to a quarter of x's memory.
    const bool is_long = linear.rows > chunks * kLongChunkRows;
    const int64_t spare = is_long ? linear.rows * linear.x.joined_width() / 4 : 0;
    if (2 * chunks * weight_size(linear) > std::max(kMostPartialSums, spare)) break;
    chunks *= 2;
  }
  return chunks;
}

// The weight as the right-hand side of a product from one stack to the other.
struct PackedWeight {
  PackedWeight(const ThreadPool& pool, const Linear& linear, bool is_forward, double share,
               Workspace& workspace)
      : from(is_forward ? linear.x : linear.y),
        to(is_forward ? linear.y : linear.x),
        packing(to.width, repays_skipping(share, to.width)),
        piece_size(packing.size(from.width, to.width)),
        data(allocate<float>(workspace, from.count() * to.count() * piece_size)) {
    const Pieces<const float>& weight = linear.weight;
    const Strides strides = is_forward ? Strides{weight.column_stride, weight.row_stride}
                                       : Strides{weight.row_stride, weight.column_stride};
    const int64_t bands = divide_up(to.width, kSliceColumns);
    const auto pack_band = [&](int64_t task, int64_t) {
      const int64_t source = task / bands / to.count(), target = task / bands % to.count();
      const int64_t first = task % bands * kSliceColumns;
      const float* piece =
          weight.data[is_forward ? target * from.count() + source : source * to.count() + target];
      if (!dense().copy({from.width, std::min(kSliceColumns, to.width - first), Dtype::kFloat32,
                         piece + first * strides.column, strides, Dtype::kFloat32,
                         panels<void>(source, target, first), linear.rounds})) {
        is_finite = false;
      }
    };
    share_tasks(pool, workers_for(pool, 16 * weight_size(linear)),
                from.count() * to.count() * bands, pack_band);
  }

  template <typename Element>
  Panels<Element> panels(int64_t source, int64_t target, int64_t first_column) const {
    float* piece = data + (source * to.count() + target) * piece_size;
    return packing.of<Element>(piece + first_column * from.width, from.width);
  }

  const Stack &from, &to;
  const Packing packing;
  const int64_t piece_size;
  float* const data;
  std::atomic<bool> is_finite{true};
};

// to = from weight + bias, in the columns that `to` has. `share` is that of from's nonzeros.
void multiply(const Slab& from, const PackedWeight& weight, const float* bias, const Slab& to,
              double share, Scratch& scratch) {
  const bool skips = weight.is_finite && repays_skipping(share, to.stack.width);
  for (int64_t source = 0; source < from.stack.count(); ++source) {
    Gemm gemm{from.height(), from.width(), to.width(), from.of(source), {from.stack.width, 1}};
    if (skips && from.stack.terms[source]) scratch.mark(gemm, share);
    for (int64_t target = 0; target < to.stack.count(); ++target) {
      const float* shift = bias ? bias + target * to.stack.width : nullptr;
      gemm.b = weight.panels<const float>(source, target, to.columns.begin);
      gemm.c = to.of(target);
      gemm.c_stride = to.stack.width;
      gemm.start = source > 0 ? gemm.c : shift;
      gemm.start_stride = source > 0 ? gemm.c_stride : 0;
      gemm.upcoming[0] = target == 0 ? from.following(source) : Span{};
      gemm.upcoming[1] = source == 0 ? to.following(target) : Span{};
      dense().gemm(gemm);
    }
  }
  to.store();
}

// sums (+)= left^T right, as a piece for each pair of terms, by left's term and then by right's.
// `share` is that of left's nonzeros.
void add_outer_products(const Slab& left, const Slab& right, double share, float* sums,
                        bool is_first, Scratch& scratch) {
  const int64_t height = left.stack.width, width = right.stack.width;
  const bool skips = repays_skipping(share, width);
  const Packing packing(width, skips);
  for (int64_t column = 0; column < right.stack.count(); ++column) {
    Panels<const float> b{right.of(column), width};
    bool is_finite = false;
    if (skips ||
        (width >= kFewestPackedColumns && left.stack.joined_width() >= kFewestUsesOfPacking)) {
      is_finite = dense().copy({right.height(),
                                right.width(),
                                Dtype::kFloat32,
                                b.data,
                                {width, 1},
                                Dtype::kFloat32,
                                packing.of<void>(scratch.panels, right.height())});
      b = packing.of<const float>(scratch.panels, right.height());
    }
    for (int64_t row = 0; row < left.stack.count(); ++row) {
      Gemm gemm{left.width(), left.height(), right.width(), left.of(row), {1, height}, b};
      if (skips && is_finite && left.stack.terms[row]) scratch.mark(gemm, share);
      gemm.c = sums + ((row * right.stack.count() + column) * height + left.columns.begin) * width +
               right.columns.begin;
      gemm.start = is_first ? nullptr : gemm.c;
      gemm.c_stride = gemm.start_stride = width;
      if (column == 0) gemm.upcoming[0] = left.following(row);
      if (row == 0) gemm.upcoming[1] = right.following(column);
      dense().gemm(gemm);
    }
  }
}

// sums (+)= the sum of `rows` rows. Without `adds`, the sums may be the first of these.
void add_rows(const float* source, int64_t stride, int64_t rows, int64_t width, float* sums,
              bool adds) {
  dense().gemm({1, rows, width, &kOne, {0, 0}, {source, stride}, adds ? sums : nullptr, 0, sums});
}

// Adds up the chunks' sums of each piece, in their order.
void join_chunks(const ThreadPool& pool, const Linear& linear, bool is_x_left, float* sums,
                 int64_t chunks, const Pieces<float>& to) {
  constexpr int64_t kRows = 16;
  const Stack &left = is_x_left ? linear.x : linear.y, &right = is_x_left ? linear.y : linear.x;
  const Strides strides = is_x_left ? Strides{to.column_stride, to.row_stride}
                                    : Strides{to.row_stride, to.column_stride};
  const int64_t weights = weight_size(linear), bands = divide_up(left.width, kRows);
  const auto join_band = [&](int64_t task, int64_t) {
    const int64_t piece = task / bands, row = piece / right.count(), column = piece % right.count();
    const int64_t first = task % bands * kRows, rows = std::min(kRows, left.width - first);
    float* band = sums + (piece * left.width + first) * right.width;
    add_rows(band, weights, chunks, rows * right.width, band, false);
    if (linear.rounds) round_to_bfloat16(band, rows * right.width, band);
    float* target = to.data[is_x_left ? column * left.count() + row : piece] + first * strides.row;
    constexpr Dtype kFloat = Dtype::kFloat32;
    dense().copy(
        strides.column == 1
            ? Copy{rows, right.width, kFloat, band, {right.width, 1}, kFloat, {target, strides.row}}
            : Copy{right.width,
                   rows,
                   kFloat,
                   band,
                   {1, right.width},
                   kFloat,
                   {target, strides.column}});
  };
  share_tasks(pool, workers_for(pool, 16 * chunks * weights), to.data.size() * bands, join_band);
}

// The left side of the weight's gradient has its zeros skipped, and the right side fills vectors.
bool prefers_x_left(const Linear& linear, double x_share, double y_share) {
  const int64_t inputs = linear.x.width, outputs = linear.y.width, lanes = dense().lanes;
  const bool skips_x = repays_skipping(x_share, outputs),
             skips_y = repays_skipping(y_share, inputs);
  if (skips_x || skips_y) return skips_x && !(skips_y && y_share < x_share);
  return inputs * divide_up(outputs, lanes) < outputs * divide_up(inputs, lanes);
}

}  // namespace

bool skips_zeros(const Linear& linear) {
  return repays_skipping(nonzero_share(linear.x, linear.rows), linear.y.width);
}

bool outruns_blas(const Linear& linear) {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd") && weight_size(linear) <= 1 << 18) return true;
#endif
  return repays_skipping(2 * nonzero_share(linear.x, linear.rows), linear.y.width);
}

void linear_forward(const ThreadPool& pool, const Linear& linear, const float* bias,
                    Workspace& workspace) {
  const Stack &x = linear.x, &y = linear.y;
  const double share = nonzero_share(x, linear.rows);
  const PackedWeight weight(pool, linear, true, share, workspace);
  std::vector<float> rounded(bias && linear.rounds ? y.width : 0);
  if (!rounded.empty()) {
    round_to_bfloat16(bias, y.width, rounded.data());
    bias = rounded.data();
  }
  const int64_t turns = std::clamp<int64_t>(linear.rows / (2 * kForwardRows * pool.size), 1, 16);
  const int64_t chunks = std::clamp<int64_t>(linear.rows / kFewestTaskRows, 1, turns * pool.size);
  const int64_t workers = std::min(workers_for(pool, linear.rows * weight_size(linear)), chunks);
  std::vector<Scratch> scratches =
      Scratch::make(linear, std::min(kForwardRows, linear.rows), workers, false, workspace);
  share_tasks(pool, workers, chunks, [&](int64_t chunk, int64_t worker) {
    Scratch& scratch = scratches[worker];
    for_each_block(linear.rows, chunk, chunks, kForwardRows, [&](Range rows, bool) {
      const Slab from = Slab::read(linear, x, rows, {0, x.width}, scratch.x);
      if (linear.rounded_x) {
        dense().copy({1,
                      from.height() * x.width,
                      Dtype::kFloat32,
                      from.of(0),
                      {0, 1},
                      Dtype::kBFloat16,
                      {static_cast<uint16_t*>(linear.rounded_x) + rows.begin * x.width, 0}});
      }
      const Slab to = Slab::to_write(linear, y, rows, {0, y.width}, scratch.y);
      multiply(from, weight, bias, to, share, scratch);
    });
  });
}

void linear_backward(const ThreadPool& pool, const Linear& linear, const LinearGradients& to,
                     Workspace& workspace) {
  const Stack &x = linear.x, &y = linear.y, &summed = to.summed_for_bias;
  const int64_t chunks = chunks_of(linear), weights = weight_size(linear);
  const int64_t biases = summed.joined_width();
  const double y_share = nonzero_share(y, linear.rows);
  std::optional<PackedWeight> weight;
  if (to.x.count()) weight.emplace(pool, linear, false, y_share, workspace);
  float* weight_sums =
      to.weight.data.empty() ? nullptr : allocate<float>(workspace, chunks * weights);
  float* bias_sums = to.bias ? allocate<float>(workspace, chunks * biases) : nullptr;
  const double x_share = weight_sums ? nonzero_share(x, linear.rows) : 1;
  const bool is_x_left = prefers_x_left(linear, x_share, y_share);

  const int64_t wanted = workers_for(pool, linear.rows * weights);
  const int64_t bands = linear.make_last_term ? 1 : divide_up(x.width, kSliceColumns);
  const int64_t slices = std::min(bands, wanted > chunks ? divide_up(2 * wanted, chunks) : 1);
  const int64_t workers = std::min(wanted, chunks * slices);
  std::vector<Scratch> scratches =
      Scratch::make(linear, std::min(kBackwardRows, linear.rows), workers, true, workspace);
  share_tasks(pool, workers, chunks * slices, [&](int64_t task, int64_t worker) {
    const int64_t chunk = task / slices, slice = task % slices;
    const auto edge = [&](int64_t at) { return bands * at / slices * kSliceColumns; };
    const Range columns{edge(slice), slice + 1 < slices ? edge(slice + 1) : x.width};
    Scratch& scratch = scratches[worker];
    for_each_block(linear.rows, chunk, chunks, kBackwardRows, [&](Range rows, bool is_first) {
      const Slab grad = Slab::read(linear, y, rows, {0, y.width}, scratch.y);
      if (weight) {
        const Slab to_x = Slab::to_write(linear, to.x, rows, columns, scratch.x);
        multiply(grad, *weight, nullptr, to_x, y_share, scratch);
      }
      if (weight_sums) {
        const Slab input = Slab::read(linear, x, rows, columns, scratch.x);
        add_outer_products(is_x_left ? input : grad, is_x_left ? grad : input,
                           is_x_left ? x_share : y_share, weight_sums + chunk * weights, is_first,
                           scratch);
      }
      for (int64_t term = 0; bias_sums && slice == 0 && term < summed.count(); ++term) {
        const float* source =
            linear.rounds ? grad.of(term) : summed.terms[term] + rows.begin * summed.width;
        add_rows(source, summed.width, grad.height(), summed.width,
                 bias_sums + chunk * biases + term * summed.width, !is_first);
      }
    });
  });
  if (weight_sums) join_chunks(pool, linear, is_x_left, weight_sums, chunks, to.weight);
  if (bias_sums) add_rows(bias_sums, biases, chunks, biases, to.bias, false);
  if (bias_sums && linear.rounds) round_to_bfloat16(to.bias, biases, to.bias);
}

}  // namespace gcnkern::cpu
