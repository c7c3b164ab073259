// An edge list to a pattern: a survey, a radix sort of the edges' positions, and the plan.
//
// The work is a series of phases, with a side for each y of the grid. One block runs them all in
// one launch; several need a launch for each. What the survey finds steers the later phases on the
// device, so the host waits only once, at the end.
#undef NDEBUG  // an assertion is what reports a bad index when the host may not wait
#include <cassert>
#include <vector>

#include "cuda/counting.cuh"
#include "cuda/launch.cuh"

namespace gcnkern::cuda {
namespace {

enum Flag : uint32_t { kOutOfRange = 1, kHasLoops = 2, kUnsorted = 4 };

// What one block found.
struct Report {
  uint32_t flags;
  uint32_t segments, split_segments;
};

struct Phases {
  int passes;

  GCNKERN_INLINE int survey() const { return 0; }
  GCNKERN_INLINE int count(int pass) const { return 1 + 2 * pass; }
  GCNKERN_INLINE int place(int pass) const { return 2 + 2 * pass; }
  GCNKERN_INLINE int offsets() const { return 1 + 2 * passes; }
  GCNKERN_INLINE int count_plan() const { return offsets() + 1; }
  GCNKERN_INLINE int write_plan() const { return offsets() + 2; }
};

struct Indices {
  const void* data;
  bool wide;

  // A negative index becomes a very large one.
  GCNKERN_DEVICE uint64_t unchecked(uint32_t at) const {
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }

  // An index that is in range lies in its first word.
  GCNKERN_DEVICE uint32_t operator[](uint32_t at) const {
    return static_cast<const uint32_t*>(data)[at << wide];
  }
};

struct SideParams {
  Indices keys, others;
  uint32_t rows, other_rows;
  int32_t *offsets, *columns, *order, *plan;
  uint32_t plan_size;
  int32_t *sorted_keys, *spare_order;  // [entries]
  uint32_t* table;                     // [blocks, kBins]
  Report* reports;                     // [blocks]
};

struct PrepareParams {
  SideParams sides[2];
  uint32_t entries, split_row;
  Phases phases;
  int digit_bits;
  bool asserts;
};

// One pass of the sort. Passes alternate between two pairs of arrays, so as to end in sorted_keys
// and order. The other pair borrows the columns, which are written afterwards.
struct Digits {
  uint32_t count;
  int bits, shift;
  Indices keys;
  const int32_t* order;  // null in the first pass
  int32_t *new_keys, *new_order;

  GCNKERN_DEVICE Digits(const PrepareParams& p, const SideParams& side, int pass)
      : count(p.entries), bits(p.digit_bits), shift(pass * p.digit_bits) {
    const bool like_last = (p.phases.passes - pass) % 2 == 1;
    keys = pass == 0 ? side.keys : Indices{like_last ? side.columns : side.sorted_keys, false};
    order = pass == 0 ? nullptr : like_last ? side.spare_order : side.order;
    new_keys = like_last ? side.sorted_keys : side.columns;
    new_order = like_last ? side.order : side.spare_order;
  }

  GCNKERN_DEVICE uint32_t key(uint32_t index) const { return keys[index]; }
  GCNKERN_DEVICE uint32_t bin(uint32_t key) const { return key >> shift & ((1u << bits) - 1); }
  GCNKERN_DEVICE uint32_t slots(uint32_t) const { return 1; }

  GCNKERN_DEVICE void put(uint32_t index, uint32_t key, uint32_t slot) const {
    new_keys[slot] = key;
    new_order[slot] = order ? order[index] : index;
  }
};

// The plan is a sort too: of the long rows by their length's class, with a slot for each segment.
struct LongRows {
  static constexpr int bits = kBinBits;
  uint32_t count, split_row;
  const int32_t* offsets;
  Segment* segments;

  GCNKERN_DEVICE LongRows(const PrepareParams& p, const SideParams& side)
      : count(side.rows),
        split_row(p.split_row),
        offsets(side.offsets),
        segments(reinterpret_cast<Segment*>(side.plan)) {}

  GCNKERN_DEVICE uint32_t key(uint32_t row) const { return offsets[row + 1] - offsets[row]; }

  // By the number of leading zeros, and then by the bits that follow the first one.
  GCNKERN_DEVICE uint32_t bin(uint32_t length) const {
    if (length < kListedRow) return 0;
    const int zeros = __clz(length);
    return zeros << kClassBits | (~length >> (31 - zeros - kClassBits) & ((1 << kClassBits) - 1));
  }

  GCNKERN_DEVICE uint32_t slots(uint32_t length) const {
    return length < kListedRow ? 0 : length / split_row + 1;
  }

  // Equal shares keep every segment of a split row at least half full.
  GCNKERN_DEVICE void put(uint32_t row, uint32_t length, uint32_t slot) const {
    const int32_t parts = slots(length), share = length / parts, longer = length % parts;
    int32_t begin = offsets[row];
#pragma unroll 1
    for (int32_t part = 0; part < parts; ++part) {
      const int32_t end = begin + share + (part < longer);
      segments[slot + part] = {static_cast<int32_t>(row), begin, end, part == 0 ? parts : 0};
      begin = end;
    }
  }
};

__host__ GCNKERN_DEVICE Report merge_reports(Report a, Report b) {
  return {a.flags | b.flags, a.segments + b.segments, a.split_segments + b.split_segments};
}

GCNKERN_DEVICE void survey(const PrepareParams& p, const SideParams& side) {
  Report report{};
#pragma unroll 2
  for (uint32_t edge = grid_thread(); edge < p.entries; edge += grid_threads()) {
    const uint64_t key = side.keys.unchecked(edge), other = side.others.unchecked(edge);
    if (key >= side.rows || other >= side.other_rows) report.flags |= kOutOfRange;
    if (key == other) report.flags |= kHasLoops;
    if (edge > 0 && side.keys.unchecked(edge - 1) > key) report.flags |= kUnsorted;
  }
  report = join_block(report, merge_reports);
  if (threadIdx.x != 0) return;
  side.reports[blockIdx.x] = report;
  const bool refuses = p.asserts && (report.flags & kOutOfRange);
  assert(!refuses && "gcnkern: an edge has a node index that is out of range");
}

// Of one field, over all blocks of the side. Each warp works it out for itself.
template <typename Join>
GCNKERN_DEVICE uint32_t reported(const SideParams& side, uint32_t Report::* field,
                                 const Join& join) {
  uint32_t value = 0;
  for (uint32_t block = warp_lane(); block < gridDim.x; block += kWarpSize) {
    value = join(value, side.reports[block].*field);
  }
  return join_threads(value, kWarpSize, join);
}

GCNKERN_DEVICE void write_columns_and_offsets(const PrepareParams& p, const SideParams& side,
                                              bool was_sorted) {
#pragma unroll 2
  for (uint32_t entry = grid_thread(); entry < p.entries; entry += grid_threads()) {
    if (was_sorted) side.order[entry] = entry;
    side.columns[entry] = side.others[was_sorted ? entry : side.order[entry]];
  }
  // A search for each row costs the same however the entries are spread over the rows.
  const Indices keys = was_sorted ? side.keys : Indices{side.sorted_keys, false};
  for (uint32_t row = grid_thread(); row <= side.rows; row += grid_threads()) {
    uint32_t low = 0, high = p.entries;
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (keys[middle] < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    side.offsets[row] = low;
  }
}

GCNKERN_DEVICE void count_plan(const PrepareParams& p, const SideParams& side) {
  const LongRows rows(p, side);
  count_items(rows, side.table);
  Report report{};
  for (uint32_t bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
    const uint32_t segments = side.table[blockIdx.x * kBins + bin];
    report.segments += segments;
    if (bin <= rows.bin(p.split_row)) report.split_segments += segments;
  }
  report = join_block(report, merge_reports);
  if (threadIdx.x != 0) return;
  // Not the flags, which other blocks are reading.
  side.reports[blockIdx.x].segments = report.segments;
  side.reports[blockIdx.x].split_segments = report.split_segments;
}

GCNKERN_DEVICE void write_plan(const PrepareParams& p, const SideParams& side) {
  const auto add = [](uint32_t a, uint32_t b) { return a + b; };
  const uint32_t used = kSegmentWords * reported(side, &Report::segments, add);
  for (uint32_t word = used + grid_thread(); word < side.plan_size; word += grid_threads()) {
    side.plan[word] = 0;
  }
  if (used > 0) place_items(LongRows(p, side), side.table);
}

// The phases pass their results on through global memory, so none may read with __ldg.
__global__ void __launch_bounds__(kMaxSortWarps* kWarpSize, 1)
    prepare_kernel(const PrepareParams p, int first_phase, int last_phase) {
  const SideParams& side = p.sides[blockIdx.y];
  const Phases phases = p.phases;
  if (first_phase == phases.survey()) {
    survey(p, side);
    if (last_phase == first_phase) return;
    __syncthreads();  // the report is stored
  }
  const uint32_t flags =
      reported(side, &Report::flags, [](uint32_t a, uint32_t b) { return a | b; });
  if (flags & kOutOfRange) return;
  const bool was_sorted = !(flags & kUnsorted);
  const auto run = [&](int phase, const auto& body) {
    if (phase < first_phase || phase > last_phase) return;
    body();
    __syncthreads();  // the phase is complete
  };
#pragma unroll 1
  for (int pass = 0; pass < phases.passes && !was_sorted; ++pass) {
    const Digits digits(p, side, pass);
    run(phases.count(pass), [&] { count_items(digits, side.table); });
    run(phases.place(pass), [&] { place_items(digits, side.table); });
  }
  run(phases.offsets(), [&] { write_columns_and_offsets(p, side, was_sorted); });
  run(phases.count_plan(), [&] { count_plan(p, side); });
  run(phases.write_plan(), [&] { write_plan(p, side); });
}

class Preparer {
 public:
  Preparer(const Context& context, const Preparation& work, Workspace& workspace)
      : context_(context), work_(work), sides_(work.by_column.offsets ? 2 : 1) {
    const int64_t rows = std::max(side(0).rows, side(sides_ - 1).rows);
    const int64_t items = std::max({work.entries, rows, int64_t{1}});
    const Tuning& tuning = context.tuning;
    warps_ = std::min<int64_t>(ceil_div(items, kItemsPerWarp), tuning.sort_warps);
    blocks_ = items <= tuning.one_block_items
                  ? 1
                  : std::min<int64_t>(ceil_div(items, warps_ * kItemsPerWarp),
                                      context.device.multiprocessors);
    int key_bits = 0;
    while ((int64_t{1} << key_bits) < rows) ++key_bits;
    p_.phases.passes = ceil_div(key_bits, kBinBits);
    p_.digit_bits = ceil_div(key_bits, std::max(p_.phases.passes, 1));
    p_.entries = work.entries;
    p_.split_row = choose_split_row(context, work.entries);
    p_.asserts = !work.waits;
    describe_sides(workspace);
  }

  Findings run() {
    const Phases phases = p_.phases;
    for (int index = 0; index < sides_ && !work_.trims; ++index) {
      allocate_plan(index, untrimmed_plan_size(work_.entries));
    }
    run_phases(phases.survey(), work_.trims ? phases.count_plan() : phases.write_plan());
    if (!work_.waits) return {true, true};

    std::vector<Report> reports(sides_ * blocks_);
    read_back(context_, reports.data(), p_.sides[0].reports, reports.size() * sizeof(Report));
    Report totals[2] = {};
    for (size_t at = 0; at < reports.size(); ++at) {
      totals[at / blocks_] = merge_reports(totals[at / blocks_], reports[at]);
    }
    if (totals[0].flags & kOutOfRange) return {false, true};
    if (work_.trims && totals[0].segments + totals[1].segments > 0) {
      for (int index = 0; index < sides_; ++index) {
        const Report& total = totals[index];
        allocate_plan(index, trimmed_plan_size(total.segments, total.split_segments > 0));
      }
      run_phases(phases.write_plan(), phases.write_plan());
    }
    return {true, (totals[0].flags & kHasLoops) != 0};
  }

 private:
  const Side& side(int index) const { return index == 0 ? work_.by_row : work_.by_column; }

  void describe_sides(Workspace& workspace) {
    auto* const reports =
        static_cast<Report*>(workspace.allocate(sides_ * blocks_ * sizeof(Report)));
    const int64_t words = blocks_ * kBins + 2 * work_.entries;
    for (int index = 0; index < sides_; ++index) {
      const Side& given = side(index);
      SideParams& params = p_.sides[index];
      params.keys = {given.keys, work_.wide_indices};
      params.others = {given.others, work_.wide_indices};
      params.rows = given.rows;
      params.other_rows = side(1 - index).rows;
      params.offsets = given.offsets;
      params.columns = given.columns;
      params.order = given.order;
      params.reports = reports + index * blocks_;
      // For each side, as one allocation for both would be larger than an int64 edge list.
      params.table = static_cast<uint32_t*>(workspace.allocate(words * sizeof(uint32_t)));
      params.sorted_keys = reinterpret_cast<int32_t*>(params.table + blocks_ * kBins);
      params.spare_order = params.sorted_keys + work_.entries;
    }
  }

  void allocate_plan(int index, int64_t words) {
    p_.sides[index].plan = side(index).allocate_plan(words);
    p_.sides[index].plan_size = words;
  }

  void run_phases(int first, int last) const {
    const Grid grid{dim3(blocks_, sides_), warps_ * kWarpSize, counting_shared_bytes(warps_)};
    const int together = blocks_ == 1 ? last - first + 1 : 1;
    for (int phase = first; phase <= last; phase += together) {
      launch(context_, "preparing the graph", prepare_kernel, grid, p_, phase,
             phase + together - 1);
    }
  }

  const Context& context_;
  const Preparation& work_;
  const int sides_;
  int blocks_, warps_;
  PrepareParams p_{};
};

}  // namespace

Findings Engine::prepare(const Preparation& work, Workspace& workspace) const {
  return Preparer(context, work, workspace).run();
}

}  // namespace gcnkern::cuda
