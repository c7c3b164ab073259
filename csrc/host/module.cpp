// gcnkern._host: heavy-edge matching, the step that halves a graph, on NumPy arrays without torch.
// gcnkern/_coarsen.py has its fallback, which must find the same clusters.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

namespace gcnkern::host {
namespace {

// A symmetric CSR matrix with no duplicate entries and no negative weights.
struct Adjacency {
  int64_t nodes;
  const int64_t* offsets;
  const int32_t* columns;
  const double* weights;
};

constexpr int32_t kUnmatched = -1;

// SplitMix64. The standard leaves the results of std::shuffle and its distributions open.
uint64_t next_random(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Nodes with few neighbours choose first, since they are the first to run out of partners.
std::vector<int32_t> visiting_order(const Adjacency& graph, uint64_t seed) {
  std::vector<int32_t> order(graph.nodes);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t left = graph.nodes; left > 1; --left) {
    std::swap(order[left - 1], order[next_random(seed) % left]);
  }
  const auto entries = [&](int32_t node) { return graph.offsets[node + 1] - graph.offsets[node]; };
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return entries(a) < entries(b); });
  return order;
}

std::vector<double> degrees_of(const Adjacency& graph) {
  std::vector<double> degrees(graph.nodes);
  for (int64_t node = 0; node < graph.nodes; ++node) {
    degrees[node] = std::accumulate(graph.weights + graph.offsets[node],
                                    graph.weights + graph.offsets[node + 1], 0.0);
  }
  return degrees;
}

// Graclus's rule for the normalised cut. A node with no free neighbour is its own partner.
int32_t best_partner(const Adjacency& graph, const std::vector<double>& degrees,
                     const std::vector<int32_t>& partners, int32_t node) {
  int32_t best = node;
  double best_score = 0;
  for (int64_t entry = graph.offsets[node]; entry < graph.offsets[node + 1]; ++entry) {
    const int32_t other = graph.columns[entry];
    const double weight = graph.weights[entry];
    if (other == node || partners[other] != kUnmatched || weight <= 0) continue;
    const double score = weight / degrees[node] + weight / degrees[other];
    if (best == node || score > best_score) {
      best = other;
      best_score = score;
    }
  }
  return best;
}

// Writes each node's cluster, of one or two nodes, numbered in the order of their first members.
// The result depends on the arguments alone, whatever the compiler and its standard library.
void match_heavy_edges(const Adjacency& graph, uint64_t seed, int64_t* clusters) {
  const std::vector<double> degrees = degrees_of(graph);
  std::vector<int32_t> partners(graph.nodes, kUnmatched);
  for (const int32_t node : visiting_order(graph, seed)) {
    if (partners[node] != kUnmatched) continue;
    const int32_t partner = best_partner(graph, degrees, partners, node);
    partners[node] = partner;
    partners[partner] = node;
  }
  int64_t count = 0;
  for (int64_t node = 0; node < graph.nodes; ++node) {
    clusters[node] = partners[node] < node ? clusters[partners[node]] : count++;
  }
}

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Checks all that memory safety depends on.
Adjacency adjacency_of(const Array<int64_t>& offsets, const Array<int32_t>& columns,
                       const Array<double>& weights) {
  const int64_t nodes = offsets.size() - 1, entries = columns.size();
  require(nodes >= 0 && nodes <= std::numeric_limits<int32_t>::max(),
          "offsets must have between 1 and 2**31 elements");
  require(weights.size() == entries, "weights and columns must have the same length");
  const Adjacency graph{nodes, offsets.data(), columns.data(), weights.data()};
  require(graph.offsets[0] == 0 && graph.offsets[nodes] == entries &&
              std::is_sorted(graph.offsets, graph.offsets + nodes + 1),
          "offsets must rise from 0 to the length of columns");
  require(std::all_of(graph.columns, graph.columns + entries,
                      [&](int32_t column) { return column >= 0 && column < nodes; }),
          "columns holds an index that is out of range");
  return graph;
}

Array<int64_t> match(const Array<int64_t>& offsets, const Array<int32_t>& columns,
                     const Array<double>& weights, uint64_t seed) {
  const Adjacency graph = adjacency_of(offsets, columns, weights);
  Array<int64_t> clusters(graph.nodes);
  int64_t* out = clusters.mutable_data();
  {
    const py::gil_scoped_release unlocked;
    match_heavy_edges(graph, seed, out);
  }
  return clusters;
}

}  // namespace
}  // namespace gcnkern::host

PYBIND11_MODULE(_host, module, pybind11::mod_gil_not_used()) {
  using pybind11::arg;
  module.def("match_heavy_edges", &gcnkern::host::match, arg("offsets"), arg("columns"),
             arg("weights"), arg("seed"), "Each node's cluster, given a symmetric CSR matrix.");
}
