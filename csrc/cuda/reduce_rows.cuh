// The walk that reduces rows, with each output written once.
//
// A short row belongs to one team, a long row to one block, and a very long row to several blocks,
// whose partial results a second kernel joins. Grid: x is the work, y the feature tile, z the
// batch.
#pragma once

#include "cuda/gather.cuh"
#include "cuda/launch.cuh"

namespace gcnkern::cuda {
namespace {

// A Finish writes a row's outputs. What it `prepare`s is loaded while the row's entries are.
struct StoreResults {
  // Allows the registers for all loads of a round to be in flight.
  static constexpr int kResidentBlocks = 2;

  GCNKERN_DEVICE int prepare(uint32_t, Place) const { return 0; }

  template <size_t kOutput = 0, typename Op, typename T, typename State, int kSize>
  GCNKERN_DEVICE void write(const Operands<Op, T>& s, uint32_t row, Place place, int,
                            const Pack<State, kSize>& partial, bool is_empty) const {
    constexpr size_t kAt = kInputCount<Op> + kOutput;
    Pack<Stored<Op, kAt, T>, kSize> results;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto result = partial.at[i].template result<kOutput>(is_empty, s.setting);
      if constexpr (kHolds<Op, kAt> == Holds::kWinners) {
        results.at[i] = is_empty ? s.csr.entries : __ldg(s.order + result);
      } else {
        results.at[i] = narrow<T>(result);
      }
    }
    store_bits<Stored<Op, kAt, T>, kSize>(s.template address<kAt>(row, place), to_bits(results));
    if constexpr (kAt + 1 < kOperandCount<Op>) {
      if (s.dense[kAt + 1].data) write<kOutput + 1>(s, row, place, 0, partial, is_empty);
    }
  }
};

template <typename Op, typename T, int kSize, typename Finish>
struct RowWalk {
  using Result = Partial<Op, T, kSize>;

  GCNKERN_DEVICE Place block_place() const {
    return s.with_head(
        place_of<kSize>(team, first_batch + blockIdx.z, first_tile + blockIdx.y, packs * kSize));
  }

  GCNKERN_DEVICE Result* partial_at(uint32_t segment, Place place) const {
    const int64_t first = place.batch * plan.split_bound * packs + place.column / kSize;
    return partials + first + segment * packs;
  }

  GCNKERN_DEVICE void run_short_rows(Place place) const {
    const int size_log2 = team.size_log2();
    const uint32_t row =
        (blockIdx.x - segment_blocks) * (blockDim.x >> size_log2) + (threadIdx.x >> size_log2);
    uint32_t begin = 0, length = 0;
    const bool exists = row < static_cast<uint32_t>(s.csr.rows);
    if (exists) {
      begin = __ldg(s.csr.offsets + row);
      length = __ldg(s.csr.offsets + row + 1) - begin;
    }
    const bool owned = exists && length < long_row;
    const bool writes = owned && place.inside && split_of(team) == 0;

    const Gather<Op, T, kSize> gather(s, place, team, row, begin, owned ? length : 0, streams);
    decltype(finish.prepare(row, place)) prepared{};
    if (writes) prepared = finish.prepare(row, place);
    const Result result = gather.reduce();
    if (writes) finish.write(s, row, place, prepared, result, length == 0);
  }

  GCNKERN_DEVICE void run_segments(Place place) const {
    const Team wide = team.whole_warp();
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < plan.size; index += segment_blocks) {
      const Segment segment = plan.segments[index];
      if (length_of(s.csr, segment) < long_row) break;

      const uint32_t row = segment.row, length = segment.end - segment.begin;
      const uint32_t share = (length + block_warps() - 1) / block_warps();
      const uint32_t first = min(share * warp_index(), length), last = min(first + share, length);
      const Gather<Op, T, kSize> gather(s, place, wide, row, segment.begin + first, last - first,
                                        streams);
      join_warps(gather.reduce(), wide, place, [&](const Result& result) {
        if (segment.parts == 1) {
          finish.write(s, row, place, finish.prepare(row, place), result, false);
        } else {
          *partial_at(index, place) = result;
        }
      });
    }
  }

  // The warps take turns over the segments; that of a split row's first segment finishes the row.
  GCNKERN_DEVICE void join_segments(Place place) const {
    const Team wide = team.whole_warp();
#pragma unroll 1
    for (uint32_t index = grid_thread() / kWarpSize; index < plan.split_bound;
         index += grid_threads() / kWarpSize) {
      const Segment segment = plan.segments[index];
      if (segment.parts == 1 || length_of(s.csr, segment) < long_row) break;
      if (segment.parts == 0) continue;

      Result result = start_at<Op, T, kSize>(segment.begin);
#pragma unroll kInFlight
      for (int part = split_of(wide); part < segment.parts; part += wide.splits()) {
        // Copied whole: through a reference it would be loaded element by element.
        const Result partial = *partial_at(index + part, place);
        merge(result, partial);
      }
      join_splits(result, wide);
      if (place.inside && split_of(wide) == 0) {
        finish.write(s, segment.row, place, finish.prepare(segment.row, place), result, false);
      }
    }
  }

  Operands<Op, T> s;
  Finish finish;
  Plan plan;
  Result* partials;  // [batch, plan.split_bound, packs]
  Team team;
  int64_t packs;
  bool streams;
  uint32_t long_row = UINT32_MAX, segment_blocks = 0;
  int64_t first_tile = 0, first_batch = 0;
};

// The long rows get the first blocks, so that the short ones fill in behind them.
template <typename Op, typename T, int kSize, typename Finish>
__global__ void __launch_bounds__(kMaxBlockThreads, Finish::kResidentBlocks)
    reduce_kernel(const RowWalk<Op, T, kSize, Finish> walk) {
  if (blockIdx.x < walk.segment_blocks) {
    walk.run_segments(walk.block_place());
  } else {
    walk.run_short_rows(walk.block_place());
  }
}

template <typename Op, typename T, int kSize, typename Finish>
__global__ void __launch_bounds__(kMaxBlockThreads, Finish::kResidentBlocks)
    join_kernel(const RowWalk<Op, T, kSize, Finish> walk) {
  walk.join_segments(walk.block_place());
}

// `partials` is null at first, and calls with the same pattern and signals may share it.
template <typename Op, typename T, int kSize, typename Finish = StoreResults>
void reduce_rows(const Context& context, const Walk& walk, const Signals& signals,
                 Workspace& workspace, void*& partials, const Finish& finish = {}) {
  using Result = Partial<Op, T, kSize>;
  const Device& device = context.device;
  const Plan plan = plan_of(walk.csr);
  if (plan.split_bound > 0 && !partials) {
    const int64_t states = ceil_div(signals.width, kWidestPack<T>) * kWidestPack<T>;
    partials =
        workspace.allocate(signals.batch * plan.split_bound * states * sizeof(Result::at[0]));
  }
  const StepChoice choice = choose_step(context, walk.csr, signals, kSize);
  RowWalk<Op, T, kSize, Finish> s{Operands<Op, T>(walk),
                                  finish,
                                  plan,
                                  static_cast<Result*>(partials),
                                  choice.team,
                                  ceil_div(signals.width, kSize),
                                  streams_entries(context, walk.csr, signals)};
  if (plan.size > 0) s.long_row = choice.long_row;
  s.segment_blocks =
      std::min<int64_t>(plan.size, int64_t{device.multiprocessors} * context.tuning.segment_blocks);

  const int warps = context.tuning.block_warps, threads = warps * kWarpSize;
  const int64_t blocks = s.segment_blocks + ceil_div(walk.csr.rows, threads / s.team.size());
  const int shared_bytes = plan.size > 0 ? warps * s.team.lanes() * sizeof(Result) : 0;
  for (s.first_batch = 0; s.first_batch < signals.batch; s.first_batch += device.grid_z) {
    for (s.first_tile = 0; s.first_tile < choice.tiles; s.first_tile += device.grid_y) {
      dim3 grid(blocks, std::min<int64_t>(choice.tiles - s.first_tile, device.grid_y),
                std::min<int64_t>(signals.batch - s.first_batch, device.grid_z));
      launch(context, "reducing rows", reduce_kernel<Op, T, kSize, Finish>,
             {grid, threads, shared_bytes}, s);
      if (plan.split_bound == 0) continue;
      grid.x = std::min(ceil_div(plan.split_bound, warps),
                        int64_t{device.multiprocessors} * context.tuning.join_blocks);
      launch(context, "joining split rows", join_kernel<Op, T, kSize, Finish>, {grid, threads}, s);
    }
  }
}

}  // namespace
}  // namespace gcnkern::cuda
