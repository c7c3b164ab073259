// The threaded CPU operations. No result depends on the number of threads.
#pragma once

#include "common/normalization.h"
#include "common/operation_list.h"
#include "common/preparation.h"
#include "common/recurrence.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

struct Engine {
  void spmm(const Operator&, const Signals&, const Step&, Workspace&) const;
  void recurrence(const Operator&, const Signals&, const Recurrence&, Workspace&) const;
  void walk(Walk, const Signals&, Workspace&) const;
  Findings prepare(const Preparation&, Workspace&) const;
  void normalize(const Normalization&, Workspace&) const;
  bool same(const Comparison&, Workspace&) const;

  ThreadPool pool;
};

// True if a handler raised. The op must then return, finished or not: Python raises that exception
// in place of taking the result. Call it between parallel regions, milliseconds apart.
bool interrupted();

}  // namespace gcnkern::cpu
