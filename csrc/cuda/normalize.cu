// Normalises fixed weights: a launch over the nodes sums their degrees, in double and in a fixed
// order, and one over the entries writes the weights. Bound::kLargestEntry needs another between.
#include "cuda/launch.cuh"
#include "cuda/search.cuh"

namespace gcnkern::cuda {
namespace {

constexpr int kThreads = kMaxBlockThreads;
constexpr int kResidentBlocks = 4;
// A row goes from a team to a warp, and then to the block, once it gives each thread this many.
constexpr uint32_t kMostPerThread = 32;

template <typename T>
struct NormalizeParams : Normalization {
  uint32_t rows, entries;
  T* scales;            // [rows]
  int32_t* kept_loops;  // [rows] the place in the edge list of the loop that Loops::kKeep keeps
  T* largest;           // a candidate for the bound from each block
  uint32_t candidates;
  bool drops_loops, keeps_last_loop;
  T added_weight, given_factor;
  Team team;

  GCNKERN_DEVICE T weight_at(int32_t place) const {
    return weight ? __ldg(static_cast<const T*>(weight) + place) : T(1);
  }
  GCNKERN_DEVICE T& diagonal_at(uint32_t row) const { return static_cast<T*>(diagonal)[row]; }
};

// Of some of a row's entries. Loops that may be dropped are not in the sums.
struct Tally {
  double degree, negative;
  int64_t last_loop;  // one more than its place in the edge list, or zero
};

GCNKERN_DEVICE Tally add_tallies(const Tally& a, const Tally& b) {
  return {a.degree + b.degree, a.negative + b.negative, larger(a.last_loop, b.last_loop)};
}

template <typename V>
GCNKERN_DEVICE V largest_in_block(V value) {
  return join_block(value, [](V a, V b) { return larger(a, b); });
}

template <typename T>
class Nodes {
 public:
  GCNKERN_DEVICE explicit Nodes(const NormalizeParams<T>& params)
      : p_(params), side_(params.sides[params.degrees_by_column]) {}

  // The block's teams take a row each from `first` on.
  GCNKERN_DEVICE void run(uint32_t first) {
    const int size = p_.team.size(), size_log2 = p_.team.size_log2();
    const auto row_of = [&](uint32_t thread) { return first + (thread >> size_log2); };
    const uint32_t row = row_of(threadIdx.x), entries = row < p_.rows ? length(row) : 0;
    const bool leads = member_of(p_.team) == 0 && row < p_.rows;
    if (!p_.weight && !p_.drops_loops) {
      if (leads) finish(row, {static_cast<double>(entries), 0, 0});
      return;
    }

    const bool for_team = entries < kMostPerThread * size;
    const bool for_block = entries >= kMostPerThread * kWarpSize;
    Tally own = for_team && entries > 0 ? tally(row, member_of(p_.team), size) : Tally{};
    own = join_threads(own, size, add_tallies);

    unsigned threads = __ballot_sync(kWholeWarp, leads && !for_team && !for_block);
#pragma unroll 1
    for (; threads; threads &= threads - 1) {
      const uint32_t thread = warp_index() * kWarpSize + __ffs(threads) - 1;
      const Tally sum =
          join_threads(tally(row_of(thread), warp_lane(), kWarpSize), kWarpSize, add_tallies);
      if (threadIdx.x == thread) own = sum;
    }

    // Each round takes the last thread that still has such a row.
    bool waiting = leads && for_block;
#pragma unroll 1
    while (const uint32_t last = largest_in_block(waiting ? threadIdx.x + 1 : 0)) {
      const Tally sum = join_block(tally(row_of(last - 1), threadIdx.x, kThreads), add_tallies);
      if (threadIdx.x + 1 != last) continue;
      own = sum;
      waiting = false;
    }
    if (leads) finish(row, own);
  }

  GCNKERN_DEVICE T largest_radius() const { return largest_radius_; }

 private:
  GCNKERN_DEVICE uint32_t offset(uint32_t row) const { return __ldg(side_.csr.offsets + row); }
  GCNKERN_DEVICE uint32_t length(uint32_t row) const { return offset(row + 1) - offset(row); }

  GCNKERN_DEVICE Tally tally(uint32_t row, uint32_t member, uint32_t members) const {
    Tally sum{};
    const uint32_t end = offset(row + 1);
#pragma unroll 2
    for (uint32_t entry = offset(row) + member; entry < end; entry += members) {
      const int32_t place = __ldg(side_.order + entry);
      const bool dropped =
          p_.drops_loops && static_cast<uint32_t>(__ldg(side_.csr.columns + entry)) == row;
      const double weight = dropped ? 0 : p_.weight_at(place);
      sum.degree += weight;
      if (weight < 0) sum.negative -= weight;
      if (dropped) sum.last_loop = place + 1;
    }
    return sum;
  }

  GCNKERN_DEVICE void finish(uint32_t row, const Tally& sum) {
    const bool keeps = p_.keeps_last_loop && sum.last_loop > 0;
    if (keeps) p_.kept_loops[row] = sum.last_loop - 1;
    const T added_loop = keeps ? 0 : p_.added_weight;
    const T degree = sum.degree + (keeps ? p_.weight_at(sum.last_loop - 1) : added_loop);
    const T scale = p_.scales[row] = scale_of(p_.kind, degree);
    if (p_.diagonal) p_.diagonal_at(row) = diagonal_of(p_.kind, degree, scale, added_loop);
    if (p_.bound != Bound::kGershgorin) return;
    largest_radius_ = larger(largest_radius_, gershgorin_radius<T>(p_.kind, degree, sum.negative));
  }

  const NormalizeParams<T>& p_;
  const Ordered& side_;
  T largest_radius_ = 0;
};

template <typename T>
GCNKERN_DEVICE void offer_candidate(const NormalizeParams<T>& p, T largest) {
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) p.largest[blockIdx.x] = largest;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    degrees_kernel(const NormalizeParams<T> p) {
  Nodes<T> nodes(p);
  const uint32_t rows_per_block = kThreads >> p.team.size_log2();
#pragma unroll 1
  for (uint32_t first = blockIdx.x * rows_per_block; first < p.rows;
       first += gridDim.x * rows_per_block) {
    nodes.run(first);
  }
  if (p.bound == Bound::kGershgorin) offer_candidate(p, nodes.largest_radius());
}

// Calls visit(entry, place in the edge list, is a loop, weight before rescaling). Both sides come
// to the same bits for an edge.
template <typename T, typename Visit>
GCNKERN_DEVICE void for_each_weight(const NormalizeParams<T>& p, uint32_t which,
                                    const Visit& visit) {
  const Ordered& side = p.sides[which];
#pragma unroll 1
  for (uint32_t first = grid_thread() - warp_lane(); first < p.entries; first += grid_threads()) {
    const uint32_t entry = min(first + warp_lane(), p.entries - 1);
    const uint32_t column = __ldg(side.csr.columns + entry);
    const int32_t place = __ldg(side.order + entry);
    T weight = p.weight_at(place);
    const uint32_t row = row_of_entry(side.csr.offsets, p.rows, first, entry);
    if (row == column && p.drops_loops && !(p.keeps_last_loop && p.kept_loops[row] == place)) {
      weight = 0;
    }
    const T own = __ldg(p.scales + (which == p.degrees_by_column ? row : column));
    const T other = __ldg(p.scales + (which == p.degrees_by_column ? column : row));
    if (entry == first + warp_lane()) {
      visit(entry, place, row == column, entry_of(p.kind, weight, own, other));
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    largest_kernel(const NormalizeParams<T> p) {
  T largest = p.diagonal_at(0);
  for (uint32_t row = grid_thread(); row < p.rows; row += grid_threads()) {
    largest = larger(largest, p.diagonal_at(row));
  }
  for_each_weight(p, 0, [&](uint32_t, int32_t, bool is_loop, T weight) {
    if (!is_loop) largest = larger(largest, weight);
  });
  offer_candidate(p, largest);
}

// Grid: y is the side.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    weights_kernel(const NormalizeParams<T> p) {
  T factor = p.given_factor;
  if (p.candidates > 0) {
    T largest = p.largest[0];
    for (uint32_t at = threadIdx.x; at < p.candidates; at += kThreads) {
      largest = larger(largest, p.largest[at]);
    }
    factor = rescaling_of(p.bound, largest_in_block(largest));
  }
  for_each_weight(p, blockIdx.y, [&](uint32_t entry, int32_t place, bool, T weight) {
    static_cast<T*>(p.sides[blockIdx.y].values)[entry] = weight * factor;
    if (blockIdx.y == 0) static_cast<T*>(p.values)[place] = weight * factor;
  });
  if (blockIdx.y != 0 || !p.diagonal || p.bound == Bound::kNone) return;
  for (uint32_t row = grid_thread(); row < p.rows; row += grid_threads()) {
    p.diagonal_at(row) = p.diagonal_at(row) * factor - 1;
  }
}

template <typename T>
void normalize_as(const Context& context, const Normalization& work, Workspace& workspace) {
  const Csr& csr = work.sides[0].csr;
  NormalizeParams<T> p{work, static_cast<uint32_t>(csr.rows), static_cast<uint32_t>(csr.entries)};
  p.keeps_last_loop = work.has_loops && work.loops == Loops::kKeep;
  p.drops_loops = p.keeps_last_loop || (work.has_loops && work.loops == Loops::kReplace);
  p.added_weight = work.loops == Loops::kNone ? 0 : work.loop_weight;
  p.given_factor = work.bound == Bound::kGiven ? 2 / work.lambda_max : 1;
  const bool sums = p.weight || p.drops_loops;
  p.team = {sums ? lanes_log2_covering(csr.entries / (csr.rows * kInFlight)) : 0, 0};

  // No more blocks than run at once, since each block of the last launch reads all candidates.
  const int64_t most_blocks = int64_t{context.device.multiprocessors} * kResidentBlocks;
  const auto grid = [&](int64_t threads, int sides = 1) {
    return Grid{dim3(std::min(ceil_div(threads, kThreads), most_blocks), sides), kThreads,
                kMaxBlockWarps * sizeof(Tally)};
  };
  p.scales = static_cast<T*>(workspace.allocate((csr.rows + most_blocks) * sizeof(T) +
                                                p.keeps_last_loop * csr.rows * sizeof(int32_t)));
  p.largest = p.scales + csr.rows;
  p.kept_loops = reinterpret_cast<int32_t*>(p.largest + most_blocks);

  const Grid nodes = grid(csr.rows * p.team.size());
  launch(context, "summing the degrees", degrees_kernel<T>, nodes, p);
  if (work.bound == Bound::kGershgorin) p.candidates = nodes.blocks.x;
  const int64_t items = std::max(csr.entries, csr.rows);
  if (work.bound == Bound::kLargestEntry) {
    launch(context, "finding the largest weight", largest_kernel<T>, grid(items), p);
    p.candidates = grid(items).blocks.x;
  }
  launch(context, "normalising the weights", weights_kernel<T>,
         grid(items, work.sides[1].csr.offsets ? 2 : 1), p);
}

}  // namespace

void Engine::normalize(const Normalization& work, Workspace& workspace) const {
  if (work.degrees_by_column && !work.sides[1].csr.offsets) {
    throw std::invalid_argument("gcnkern: on a GPU, degrees by column need the transposed pattern");
  }
  if (work.sides[0].csr.rows == 0) return;
  if (work.wide) {
    normalize_as<double>(context, work, workspace);
  } else {
    normalize_as<float>(context, work, workspace);
  }
}

}  // namespace gcnkern::cuda
