// The normalisation of fixed weights, and its arithmetic for one node or entry, which the back ends
// share. gcnkern/_graph/differentiable.py is the same mathematics with gradients.
#pragma once

#include <cmath>

#include "common/params.h"

namespace gcnkern {

enum class Kind {
  kGcn,           // D^-1/2 (A + added loops) D^-1/2
  kSymmetric,     // I - D^-1/2 A D^-1/2
  kRandomWalk,    // I - D^-1 A, or I - A D^-1 with degrees by column
  kUnnormalized,  // D - A
};

// What becomes of a node's own self-loops. Laplacians replace them with one of weight zero.
enum class Loops {
  kKeep,     // its last one stays, in place of the added one
  kAdd,      // they stay beside the added one
  kReplace,  // they give way to the added one
  kNone,     // they stay, and none is added
};

// The lambda_max in 2 L / lambda_max - I.
enum class Bound {
  kNone,          // the result is not rescaled
  kGiven,         //
  kLargestEntry,  // twice the largest entry of L, self-loops aside
  kGershgorin,    // the largest of gershgorin_radius, or zero
};

struct Ordered {
  Csr csr;
  const int32_t* order;  // [entries] each entry's place in the edge list
  void* values;          // [entries] the output in this order
};

// The pattern is square. All numbers are double if `wide`, and otherwise float.
struct Normalization {
  Ordered sides[2];    // by row and by column. With degrees by row, the second may be absent
  const void* weight;  // [entries] in the edge list's order, or null for ones
  void* values;        // [entries] the output in that order
  void* diagonal;      // [rows] the output, or null where it is known to be zero
  bool wide;
  bool has_loops;  // false promises that there are none
  Kind kind;
  Loops loops;
  double loop_weight;
  bool degrees_by_column;  // only for a Laplacian, and never with kGershgorin
  Bound bound;
  double lambda_max;
};

GCNKERN_INLINE bool takes_root(Kind kind) { return kind == Kind::kGcn || kind == Kind::kSymmetric; }

template <typename T>
GCNKERN_INLINE T inverse_or_zero(T value) {
  return value == 0 ? T(0) : 1 / value;
}

// What a node brings to its entries. A negative degree has no root: the CPU throws, a GPU has NaN.
template <typename T>
GCNKERN_INLINE T scale_of(Kind kind, T degree) {
  using std::sqrt;
  if (kind == Kind::kUnnormalized) return 1;
  return inverse_or_zero(takes_root(kind) ? sqrt(degree) : degree);
}

// `own` is the scale of the node whose degree counts this entry.
template <typename T>
GCNKERN_INLINE T entry_of(Kind kind, T weight, T own, T other) {
  const T factor = takes_root(kind) ? own * other : own;
  return weight * (kind == Kind::kGcn ? factor : -factor);
}

template <typename T>
GCNKERN_INLINE T diagonal_of(Kind kind, T degree, T scale, T added_loop) {
  if (kind == Kind::kGcn) return added_loop * scale * scale;
  return kind == Kind::kUnnormalized ? degree : T(1);
}

// `negative` is minus the sum of the row's negative weights. With none, a normalised row has 2.
template <typename T>
GCNKERN_INLINE T gershgorin_radius(Kind kind, T degree, T negative) {
  const T size = degree < 0 ? -degree : degree;
  if (kind == Kind::kUnnormalized) return size + degree + 2 * negative;
  return 2 + 2 * (negative + (degree < 0 ? degree : T(0))) * inverse_or_zero(size);
}

// A maximum that keeps NaN, as torch's does.
template <typename T>
GCNKERN_INLINE T larger(T a, T b) {
  return a > b || a != a ? a : b;
}

// The factor on L. An edgeless graph has L = 0 and may have a bound of 0; any factor then gives -I.
template <typename T>
GCNKERN_INLINE T rescaling_of(Bound bound, T largest) {
  return 2 * inverse_or_zero(bound == Bound::kLargestEntry ? 2 * largest : largest);
}

}  // namespace gcnkern
