// The threaded CPU operations. No result depends on the number of threads.
#pragma once

#include "common/extrema.h"
#include "common/normalization.h"
#include "common/params.h"
#include "common/preparation.h"
#include "common/recurrence.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

class Engine {
 public:
  explicit Engine(ThreadPool pool) : pool_(pool) {}

  void spmm(const Operator&, const Signals&, const Step&, Workspace&) const;
  void recurrence(const Operator&, const Signals&, const Recurrence&, Workspace&) const;
  void sddmm(const SampledProduct&, const Signals&, Workspace&) const;
  void extremum(const Extremum&, const Signals&, Workspace&) const;
  void winner_spmm(const WinnerProduct&, const Signals&, Workspace&) const;
  void winner_sddmm(const WinnerSample&, const Signals&, Workspace&) const;
  Findings prepare(const Preparation&, Workspace&) const;
  void normalize(const Normalization&, Workspace&) const;
  bool same(const Comparison&, Workspace&) const;

 private:
  ThreadPool pool_;
};

}  // namespace gcnkern::cpu
