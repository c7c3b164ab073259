// The inner loop of reduce_rows: a team reduces the messages of a run of entries.
#pragma once

#include "cuda/operands.cuh"

namespace gcnkern::cuda {

// A Reducer for each element of a pack.
template <typename Op, typename T, int kSize>
using Partial = Pack<typename Op::template State<Accumulator<T>>, kSize>;

template <typename Op, typename T, int kSize>
GCNKERN_DEVICE Partial<Op, T, kSize> start_at(uint32_t entry) {
  Partial<Op, T, kSize> partial;
#pragma unroll
  for (auto& state : partial.at) state = state.start(entry);
  return partial;
}

template <typename Op, typename T, int kSize>
class Gather {
 public:
  using Acc = Accumulator<T>;
  using Result = Partial<Op, T, kSize>;

  // Already requests the first indices, so that the caller's own loads overlap them.
  GCNKERN_DEVICE Gather(const Operands<Op, T>& operands, Place place, Team team, uint32_t row,
                        uint32_t begin, uint32_t length, bool streams)
      : s_(operands),
        columns_(s_.csr.columns + begin),
        weights_(s_.weights() + (kHasWeights<Op> ? begin : 0)),
        place_(place),
        team_(team),
        row_(row),
        begin_(begin),
        length_(length),
        streams_(streams && team.lanes() >= kInFlight),
        first_(Op::kIsTuned ? entry(member_of(team), streams_) : Entry{}) {}

  // The whole warp must call this together.
  GCNKERN_DEVICE Result reduce() const {
    Result partial = start_at<Op, T, kSize>(begin_);
    if (Op::kIsTuned && team_.lanes() >= kInFlight) {
      reduce_wide(partial);
    } else {
      reduce_narrow(partial);
    }
    join_splits(partial, team_);
    return partial;
  }

 private:
  struct Entry {
    uint32_t column;
    Acc weight;
  };

  // Past the end, a tuned operation has inputs of zero, and another loads the last entry again.
  static constexpr bool kEndIsHarmless =
      Op::kIsTuned ? Op::kIgnoresZeros : Op::template State<Acc>::kCompares;
  GCNKERN_DEVICE bool loads(uint32_t index) const { return !Op::kIsTuned || index < length_; }
  GCNKERN_DEVICE uint32_t loaded(uint32_t index) const {
    return Op::kIsTuned ? index : min(index, length_ - 1);
  }

  GCNKERN_DEVICE Entry entry(uint32_t index, bool streams) const {
    if (!loads(index)) return {};
    const auto read = [&](auto* at) {
      return streams ? __ldcs(at + loaded(index)) : __ldg(at + loaded(index));
    };
    return {static_cast<uint32_t>(read(columns_)), kHasWeights<Op> ? read(weights_) : 0};
  }

  // This thread's i-th entry in the round that follows `done` entries.
  GCNKERN_DEVICE uint32_t index_of(uint32_t done, int i) const {
    return done + (i << team_.splits_log2) + split_of(team_);
  }

  GCNKERN_DEVICE void take_round(Result& partial, const Entry (&entries)[kInFlight],
                                 uint32_t done) const {
    Terms<Op, T, kSize> terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = index_of(done, i);
      terms[i].load(s_, row_, entries[i].column, begin_ + loaded(index), place_, entries[i].weight,
                    loads(index));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        Term<Acc> term = terms[i].term(j);
        term.counts &= kEndIsHarmless || index_of(done, i) < length_;
        partial.at[j].take(term, begin_ + loaded(index_of(done, i)), s_.setting);
      }
    }
  }

  // The team loads an entry per thread, one load ahead of need, and shuffles hand them round.
  GCNKERN_DEVICE void reduce_wide(Result& partial) const {
    Entry held{}, ahead = first_;
    const int size = team_.size();
#pragma unroll 1
    for (uint32_t done = 0; __any_sync(kWholeWarp, done < length_);
         done += kInFlight << team_.splits_log2) {
      if ((done & (size - 1)) == 0) {
        held = ahead;
        ahead = entry(done + size + member_of(team_), streams_);
      }
      Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int holder = index_of(done, i);  // a shuffle takes it modulo the size
        entries[i] = {__shfl_sync(kWholeWarp, held.column, holder, size),
                      __shfl_sync(kWholeWarp, held.weight, holder, size)};
      }
      take_round(partial, entries, done);
    }
  }

  // With so few lanes, adjacent threads want adjacent entries, and each loads its own. Several
  // loads share a sector, which should stay in the cache. An untuned operation has only this loop.
  GCNKERN_DEVICE void reduce_narrow(Result& partial) const {
#pragma unroll 1
    for (uint32_t done = 0; done < length_; done += kInFlight << team_.splits_log2) {
      Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) entries[i] = entry(index_of(done, i), false);
      take_round(partial, entries, done);
    }
  }

  const Operands<Op, T>& s_;
  const int32_t* columns_;
  const Acc* weights_;
  Place place_;
  Team team_;
  uint32_t row_, begin_, length_;
  bool streams_;  // marks the entries as the first to leave the caches
  Entry first_;
};

}  // namespace gcnkern::cuda
