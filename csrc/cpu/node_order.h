// Orders of a pattern's rows in which a product runs faster.
#pragma once

#include <vector>

#include "common/params.h"

namespace gcnkern::cpu {

using Nodes = std::vector<int32_t>;

Nodes given_order(int64_t rows);

// Of a square pattern. Each level of the search follows the last, which suits a mesh.
Nodes breadth_first_order(const Csr&);

// Of a square pattern. Communities lie together, and so do the smaller ones inside them.
Nodes community_order(const Csr&);

// Puts rows of equal length together, inside each run of `window` rows.
void sort_by_length(const Csr&, Nodes& order, int64_t window);

// How many rows of x a product fetches for each of its own, if a cache holds the last `capacity`.
double misses_per_row(const Csr&, const Nodes& order, int64_t capacity);

}  // namespace gcnkern::cpu
