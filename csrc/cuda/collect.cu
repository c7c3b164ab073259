// total += coefficient * term, and the dot products of term and partner, in one pass over them.
//
// Each block leaves a partial sum for each of its columns. A second kernel adds those in a fixed
// order, for several terms at once.
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace gcnkern::cuda {
namespace {

// Bounds the partial sums' memory, whatever the number of terms.
constexpr int64_t kTermsPerJoin = 16;
constexpr int kBlocksPerMultiprocessor = 4;

// Grid: x takes turns over the rows, y over the feature tiles, and z over the batch. `partials` is
// [gridDim.z, gridDim.x, width].
template <typename T, int kSize>
__global__ void __launch_bounds__(kMaxBlockThreads)
    collect_kernel(const Collection work, const Signals signals, uint32_t rows, int64_t tiles,
                   Team team, Accumulator<T>* partials) {
  using Cell = Sum<T, kSize>;
  const auto* coefficients = static_cast<const Accumulator<T>*>(work.coefficients);
#pragma unroll 1
  for (int64_t tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
    Place place = place_of<kSize>(team, blockIdx.z, tile, signals.width);
    Cell factors, dots{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      factors.at[i] = __ldg(coefficients + (work.per_column ? place.column + i : 0));
    }
#pragma unroll 1
    for (; place.inside && place.batch < signals.batch; place.batch += gridDim.z) {
#pragma unroll 1
      for (uint32_t row = grid_thread() >> team.lanes_log2; row < rows;
           row += grid_threads() >> team.lanes_log2) {
        const auto at = [&](const Dense& dense) { return address_in<T>(dense, row, place); };
        Bits<T, kSize> earlier{};
        if (work.total.data && !work.starts) earlier = load<kSize>(at(work.total));
        const Cell term = unpack<T, kSize>(load_constant<kSize>(at(work.term)));
        add_product(dots, term, unpack<T, kSize>(load_constant<kSize>(at(work.partner))));
        Cell total = unpack<T, kSize>(earlier);
        add_product(total, factors, term);
        if (work.total.data) store_bits<T, kSize>(at(work.total), repack<T>(total));
      }
    }

    join_splits(dots, team);
    join_warps(dots, team, place, [&](const Cell& sums) {
      const int64_t part = blockIdx.z * gridDim.x + blockIdx.x;
      *reinterpret_cast<Cell*>(partials + part * signals.width + place.column) = sums;
    });
  }
}

// `partials` is [terms, parts, columns] and `dots` is [terms, columns]. A block for each dot.
template <typename Acc>
__global__ void __launch_bounds__(kMaxBlockThreads)
    dots_kernel(const Acc* partials, int64_t terms, int64_t parts, int64_t columns, Acc* dots) {
#pragma unroll 1
  for (int64_t term = blockIdx.y; term < terms; term += gridDim.y) {
    const Acc* const own = partials + term * parts * columns + blockIdx.x;
    Acc sum = 0;
#pragma unroll kInFlight
    for (int64_t part = threadIdx.x; part < parts; part += blockDim.x) sum += own[part * columns];
    sum = join_block(sum, [](Acc a, Acc b) { return a + b; });
    if (threadIdx.x == 0) dots[term * columns + blockIdx.x] = sum;
  }
}

// Enough blocks to fill the device, and no more: each costs a row of partial sums.
dim3 blocks_for(const Device& device, int64_t rows, int64_t batch, int64_t tiles, Team team) {
  const int64_t y = std::min<int64_t>(tiles, device.grid_y);
  const int64_t parts = ceil_div(device.multiprocessors * kBlocksPerMultiprocessor, y);
  const int64_t x = std::min(ceil_div(rows, kMaxBlockThreads / team.lanes()), parts);
  return dim3(x, y, std::min<int64_t>({batch, parts / x, device.grid_z}));
}

}  // namespace

void Engine::collect(int64_t rows, const Signals& signals, const Recurrence& r, int64_t term,
                     int64_t filter, const Scratch& scratch, Workspace& workspace,
                     void*& memory) const {
  const Collection work = collection_at(r, term, filter, scratch, signals);
  const int64_t index = term * r.filters + filter, count = r.terms * r.filters;
  // The same for all terms, and so is the grid.
  const int pack =
      pack_size(signals, {r.input, r.partner, r.output, scratch.odd, scratch.even}, r.term_stride);
  visit_variant(signals.dtype, pack, [&](auto variant) {
    using T = typename decltype(variant)::Element;
    using Acc = Accumulator<T>;
    constexpr int kSize = decltype(variant)::kSize;
    const int64_t width = signals.width, slot = index % kTermsPerJoin;
    const Team team = Team{lanes_log2_covering(width / kSize), 0}.whole_warp();
    const int64_t tiles = ceil_div(width / kSize, team.lanes());
    const dim3 blocks = blocks_for(context.device, rows, signals.batch, tiles, team);
    const int64_t sums = int64_t{blocks.x} * blocks.z * width;
    if (!memory) memory = workspace.allocate(std::min(count, kTermsPerJoin) * sums * sizeof(Acc));
    Acc* const partials = static_cast<Acc*>(memory);
    const int shared_bytes = kMaxBlockThreads / team.splits() * sizeof(Sum<T, kSize>);
    launch(context, "collecting a term", collect_kernel<T, kSize>,
           {blocks, kMaxBlockThreads, shared_bytes}, work, signals, rows, tiles, team,
           partials + slot * sums);

    if (slot + 1 < kTermsPerJoin && index + 1 < count) return;
    const int64_t columns = r.per_column ? width : 1;
    const dim3 grid(columns, std::min<int64_t>(slot + 1, context.device.grid_y));
    launch(context, "joining dot products", dots_kernel<Acc>,
           {grid, kMaxBlockThreads, kMaxBlockThreads / kWarpSize * sizeof(Acc)}, partials, slot + 1,
           sums / columns, columns, static_cast<Acc*>(r.dots) + (index - slot) * columns);
  });
}

}  // namespace gcnkern::cuda
