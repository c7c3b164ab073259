// The walk that maps edges. Each warp takes a run of entries, whichever rows they lie in, so hubs
// need no plan.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/operands.cuh"
#include "cuda/search.cuh"

namespace gcnkern::cuda {
namespace {

// Threads `distance` apart share two sums; each keeps one and adds the other's share of it.
template <typename Acc>
GCNKERN_DEVICE Acc trade(Acc first, Acc second, int distance) {
  const bool keeps_second = threadIdx.x & distance;
  return (keeps_second ? second : first) +
         __shfl_xor_sync(kWholeWarp, keeps_second ? first : second, distance);
}

template <typename Op, typename T, int kSize>
struct EdgeWalk {
  using Acc = Accumulator<T>;
  static constexpr size_t kOutput = kInputCount<Op>;
  static constexpr bool kSums = kHolds<Op, kOutput> != Holds::kFeatures;

  struct Entry {
    uint32_t row, column, index;
  };

  // This thread's share of the scores of kCount entries: it stores them, or returns their sums.
  // The groups of `sharing` split the batch.
  template <int kCount>
  GCNKERN_DEVICE Sum<T, kCount> score(const Entry (&entries)[kCount], Team sharing, int64_t begin,
                                      int64_t end) const {
    Sum<T, kCount> sums{};
    Place place{};
#pragma unroll 1
    for (place.batch = split_of(sharing); place.batch < signals.batch;
         place.batch += sharing.splits()) {
#pragma unroll 1
      for (place.column = begin + lane_of(team) * kSize; place.column < end;
           place.column += team.lanes() * kSize) {
        place = s.with_head(place);
        Terms<Op, T, kSize> terms[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const auto [row, column, index] = entries[i];
          terms[i].load(s, row, column, index, place,
                        kHasWeights<Op> ? __ldg(s.weights() + index) : 0);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          Sum<T, kSize> scores{};
#pragma unroll
          for (int j = 0; j < kSize; ++j) {
            if (kSums) sums.at[i] = terms[i].term(j).added_to(sums.at[i]);
            if (!kSums) scores.at[j] = terms[i].term(j).alone();
          }
          if constexpr (!kSums) {
            const uint32_t index = terms[i].at.index(kBy<Op, kOutput>);
            T* const target = s.template address<kOutput>(index, place);
            // The default policy. nvcc would split a plain store here into its words.
            __stwb(reinterpret_cast<Bits<T, kSize>*>(target), repack<T>(scores));
          }
        }
      }
    }
    return sums;
  }

  // To sum over heads, the team's groups split those, and this stores the sums as well.
  template <int kCount>
  GCNKERN_DEVICE Sum<T, kCount> score(const Entry (&entries)[kCount]) const {
    if constexpr (kSumsHeads<Op>) {
#pragma unroll 1
      for (int64_t first = 0; first < heads; first += team.splits()) {
        const int64_t head = first + split_of(team), begin = head * s.head_width;
        const int64_t end = head < heads ? begin + s.head_width : 0;
        auto sums = score(entries, {team.lanes_log2, 0}, begin, end);
        join_splits(sums, {0, team.lanes_log2});
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (lane_of(team) != (i & (team.lanes() - 1)) || head >= heads) continue;
          const uint32_t edge = __ldg(s.order + entries[i].index);
          *s.template address<kOutput>(edge, {0, 0, true, head}) = sums.at[i];
        }
      }
      return {};
    } else {
      return score(entries, team, 0, signals.width);
    }
  }

  // Past the last entry, threads repeat the warp's first.
  GCNKERN_DEVICE void run() const {
    const auto first_entry_of = [&](uint32_t thread) {
      const int size_log2 = team.size_log2();
      return (blockIdx.x * (blockDim.x >> size_log2) + (thread >> size_log2)) << entries_log2;
    };
    const uint32_t warp_first = first_entry_of(warp_index() * kWarpSize);
    if (warp_first >= s.csr.entries) return;
    const uint32_t team_first = first_entry_of(threadIdx.x);
    const auto exists = [&](int member) {
      return member < 1 << entries_log2 && team_first + member < s.csr.entries;
    };
    const auto index_of = [&](int member) {
      return exists(member) ? team_first + member : warp_first;
    };
    const uint32_t index = index_of(member_of(team)), column = __ldg(s.csr.columns + index);
    const uint32_t target = kBy<Op, kOutput> == By::kEdge ? __ldg(s.order + index) : index;
    const uint32_t row = row_of_entry(s.csr.offsets, s.csr.rows, warp_first, index);

    // A team computes its members' entries four at a time.
    static_assert(kInFlight == 4, "two rounds of trades leave each thread one of four sums");
    Acc own = team.size() == 1 ? score<1>({{row, column, index}}).at[0] : 0;
#pragma unroll 1
    for (int first = 0; team.size() > 1 && first < 1 << entries_log2; first += kInFlight) {
      Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        entries[i] = {__shfl_sync(kWholeWarp, row, first + i, team.size()),
                      __shfl_sync(kWholeWarp, column, first + i, team.size()), index_of(first + i)};
      }
      const auto sums = score(entries);
      if constexpr (kSums && !kSumsHeads<Op>) {
        const Acc lower = trade(sums.at[0], sums.at[1], 1);
        const Acc upper = trade(sums.at[2], sums.at[3], 1);
        Sum<T, 1> sum{{trade(lower, upper, 2)}};
        join_splits(sum, {2, team.size_log2() - 2});
        if (member_of(team) / kInFlight == first / kInFlight) own = sum.at[0];
      }
    }
    if constexpr (kSums && !kSumsHeads<Op>) {
      if (exists(member_of(team))) *s.template address<kOutput>(target, {}) = own;
    }
  }

  Operands<Op, T> s;
  Signals signals;
  Team team;
  int entries_log2;
  int64_t heads;
};

// Two blocks allow the registers for all loads of a round to be in flight; 3 would spill on sm_120.
template <typename Op, typename T, int kSize>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    map_kernel(const EdgeWalk<Op, T, kSize> walk) {
  walk.run();
}

template <typename Op, typename T, int kSize>
void map_edges(const Context& context, const Walk& walk, const Signals& signals) {
  const Signals shared =
      kSumsHeads<Op> ? Signals{signals.dtype, walk.heads, walk.head_width} : signals;
  const auto [team, entries_log2] =
      choose_sample(context, walk.csr, shared, kSize, kHasWinners<Op>);
  const int threads = context.tuning.block_warps * kWarpSize;
  const int64_t blocks = ceil_div(walk.csr.entries, threads / team.size() << entries_log2);
  const EdgeWalk<Op, T, kSize> s{Operands<Op, T>(walk), signals, team, entries_log2, walk.heads};
  launch(context, "mapping edges", map_kernel<Op, T, kSize>, {dim3(blocks), threads}, s);
}

}  // namespace
}  // namespace gcnkern::cuda
