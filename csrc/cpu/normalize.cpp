// Normalises fixed weights. Degrees are summed in double and in a fixed order.
#include <cstdio>
#include <limits>
#include <stdexcept>

#include "cpu/engine.h"

namespace gcnkern::cpu {
namespace {

constexpr int64_t kEntriesPerThread = 1 << 15;

[[noreturn]] void refuse_degree(int64_t node, double degree) {
  char text[200];
  std::snprintf(text, sizeof text,
                "node %lld has the negative degree %g, which has no square root: the edge weights"
                " at each node must not sum to less than zero",
                static_cast<long long>(node), degree);
  throw std::invalid_argument(text);
}

// Works in place on the weights by row, and copies them to the other orders at the end.
template <typename T>
class Normalizer {
 public:
  Normalizer(const ThreadPool& pool, const Normalization& work, Workspace& workspace)
      : pool_(pool),
        work_(work),
        csr_(work.sides[0].csr),
        values_(static_cast<T*>(work.sides[0].values)),
        diagonal_(static_cast<T*>(work.diagonal)),
        parts_(std::clamp<int64_t>(csr_.entries / kEntriesPerThread, 1, pool.size)),
        degrees_(static_cast<double*>(
            workspace.allocate(csr_.rows * (sizeof(double) + sizeof(T)) + csr_.entries * 4))),
        scales_(reinterpret_cast<T*>(degrees_ + csr_.rows)),
        rows_(reinterpret_cast<int32_t*>(scales_ + csr_.rows)) {}

  void run() {
    find_rows();
    gather_weights();
    settle_loops();
    sum_degrees();
    const T radius = work_.bound == Bound::kGershgorin ? largest_radius() : 0;
    scale_nodes();
    scale_entries();
    if (work_.bound == Bound::kGiven) rescale(2 / work_.lambda_max);
    if (work_.bound == Bound::kGershgorin) rescale(rescaling_of(work_.bound, radius));
    if (work_.bound == Bound::kLargestEntry) rescale(rescaling_of(work_.bound, largest_entry()));
    reorder();
  }

 private:
  template <typename Body>
  void for_each_entry(const Body& body) const {
    share_evenly(pool_, csr_.entries, parts_, [&](Range part, int64_t) {
      for (int64_t entry = part.begin; entry < part.end; ++entry) body(entry);
    });
  }

  // Loops over entries then have no branch on a row's length, which short rows would mispredict.
  void find_rows() {
    std::fill_n(rows_, csr_.entries, 0);
    for (int64_t row = 0; row < csr_.rows && csr_.offsets[row] < csr_.entries; ++row) {
      rows_[csr_.offsets[row]] = row;
    }
    int32_t row = 0;
    for (int64_t at = 0; at < csr_.entries; ++at) rows_[at] = row = std::max(row, rows_[at]);
  }

  void gather_weights() {
    const T* weight = static_cast<const T*>(work_.weight);
    if (!weight) return static_cast<void>(std::fill_n(values_, csr_.entries, T(1)));
    for_each_entry([&](int64_t entry) { values_[entry] = weight[work_.sides[0].order[entry]]; });
  }

  // Leaves the weight of each node's added loop in scales_.
  void settle_loops() {
    const Loops rule = work_.loops;
    std::fill_n(scales_, csr_.rows, rule == Loops::kNone ? 0 : work_.loop_weight);
    if (!work_.has_loops || rule == Loops::kAdd || rule == Loops::kNone) return;
    int32_t kept_row = -1;
    for (int64_t entry = csr_.entries; entry-- > 0;) {
      const int32_t row = rows_[entry];
      if (csr_.columns[entry] != row) continue;
      if (rule == Loops::kReplace || row == kept_row) {
        values_[entry] = 0;
      } else {
        scales_[kept_row = row] = 0;
      }
    }
  }

  void sum_degrees() {
    if (!work_.weight && !work_.has_loops && !work_.degrees_by_column) {
      for (int64_t row = 0; row < csr_.rows; ++row) {
        degrees_[row] = double{scales_[row]} + (csr_.offsets[row + 1] - csr_.offsets[row]);
      }
      return;
    }
    std::copy_n(scales_, csr_.rows, degrees_);
    const int32_t* owners = work_.degrees_by_column ? csr_.columns : rows_;
    for (int64_t at = 0; at < csr_.entries; ++at) degrees_[owners[at]] += values_[at];
  }

  T largest_radius() const {
    T largest = 0;
    for (int64_t row = 0; row < csr_.rows; ++row) {
      double negative = 0;
      for (int64_t at = csr_.offsets[row]; at < csr_.offsets[row + 1]; ++at) {
        negative -= std::min(values_[at], T(0));
      }
      largest = larger(largest, gershgorin_radius<T>(work_.kind, degrees_[row], negative));
    }
    return largest;
  }

  void scale_nodes() {
    const Kind kind = work_.kind;
    const double *const degrees = degrees_, *const end = degrees + csr_.rows;
    const double* negative = std::find_if(degrees, end, [](T degree) { return degree < 0; });
    if (negative != end && takes_root(kind)) refuse_degree(negative - degrees, T(*negative));
    // A loop with no exit, and no test of the kind, takes the roots a vector at a time.
    const auto scale_as = [degrees, rows = csr_.rows, scales = scales_,
                           diagonal = diagonal_](Kind known) {
      for (int64_t row = 0; row < rows; ++row) {
        const T degree = degrees[row], added_loop = scales[row], scale = scale_of(known, degree);
        scales[row] = scale;
        if (diagonal) diagonal[row] = diagonal_of(known, degree, scale, added_loop);
      }
    };
    if (kind == Kind::kGcn) return scale_as(Kind::kGcn);
    kind == Kind::kSymmetric ? scale_as(Kind::kSymmetric) : scale_as(kind);
  }

  void scale_entries() {
    const int32_t *owners = rows_, *others = csr_.columns;
    if (work_.degrees_by_column) std::swap(owners, others);
    for_each_entry([=, kind = work_.kind, values = values_, scales = scales_](int64_t at) {
      values[at] = entry_of(kind, values[at], scales[owners[at]], scales[others[at]]);
    });
  }

  T largest_entry() const {
    T largest = -std::numeric_limits<T>::infinity();
    for (int64_t row = 0; row < csr_.rows; ++row) largest = larger(largest, diagonal_[row]);
    for (int64_t at = 0; at < csr_.entries; ++at) {
      // Most entries are smaller, and NaN is not.
      if (!(values_[at] <= largest) && csr_.columns[at] != rows_[at]) {
        largest = larger(largest, values_[at]);
      }
    }
    return largest;
  }

  void rescale(T factor) {
    if (factor != 1) for_each_entry([&](int64_t entry) { values_[entry] *= factor; });
    for (int64_t row = 0; diagonal_ && row < csr_.rows; ++row) {
      diagonal_[row] = diagonal_[row] * factor - 1;
    }
  }

  void reorder() {
    T* listed = static_cast<T*>(work_.values);
    for_each_entry([&](int64_t entry) { listed[work_.sides[0].order[entry]] = values_[entry]; });
    if (!work_.sides[1].csr.offsets) return;
    T* by_column = static_cast<T*>(work_.sides[1].values);
    for_each_entry([&](int64_t entry) { by_column[entry] = listed[work_.sides[1].order[entry]]; });
  }

  const ThreadPool& pool_;
  const Normalization& work_;
  const Csr& csr_;
  T *const values_, *const diagonal_;
  const int64_t parts_;
  double* const degrees_;
  T* const scales_;
  int32_t* const rows_;  // of each entry
};

}  // namespace

void Engine::normalize(const Normalization& work, Workspace& workspace) const {
  if (work.wide) {
    Normalizer<double>(pool, work, workspace).run();
  } else {
    Normalizer<float>(pool, work, workspace).run();
  }
}

}  // namespace gcnkern::cpu
