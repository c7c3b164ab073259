// A copy of an operator with its rows in a better order, which the CPU takes as its plan.
//
// Each row keeps its entries in their order, so a product has the same bits with it and without.
#pragma once

#include <optional>

#include "cpu/node_order.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

struct RowOrder {
  Nodes nodes;             // empty if the given order is as good
  float misses_saved = 0;  // for each row. If none, the rows have only been sorted by length
  int32_t inner_rows = 0;
};

// The search for neighbours takes as long as dozens of products, and the rest as long as a few.
RowOrder choose_order(const Csr&, int64_t row_bytes, bool searches);

// In 32-bit words.
int64_t schedule_size(const Csr&, Dtype);
void write_schedule(const Operator&, Dtype, const RowOrder&, int32_t* plan);

// An operator as the kernels walk it.
struct Visit {
  Operator op;
  const int32_t* nodes = nullptr;  // the node of each of op's rows, or null if that is its number
  int64_t inner_rows = 0;          // as a Block has them

  Block block(Block own) const {
    own.nodes = nodes;
    own.inner_rows = inner_rows;
    return own;
  }
};

// In the order of the operator's plan, if it has one that serves rows of this width.
Visit visit_of(const Operator&, const Signals&);

// An operator whose columns and diagonal follow its new order of rows too.
struct Renumbered {
  Operator op;
  const int32_t *nodes, *places;  // the old number of each new one, and the new one of each old one
};

// Absent unless the plan brings neighbours together.
std::optional<Renumbered> renumbered(const ThreadPool&, const Operator&, Dtype, Workspace&);

}  // namespace gcnkern::cpu
