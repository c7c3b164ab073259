// Heavy-edge matching, the step that halves a graph. gcnkern/_coarsen.py has its fallback.
#include <algorithm>
#include <cstdint>
#include <new>
#include <numeric>
#include <vector>

namespace gcnkern::cpu {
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

}  // namespace
}  // namespace gcnkern::cpu

// Trusts its arrays, which SciPy has made. Returns 0 unless it runs out of memory.
extern "C" __attribute__((visibility("default"))) int gcnkern_match_heavy_edges(
    int64_t nodes, uint64_t seed, const int64_t* offsets, const int32_t* columns,
    const double* weights, int64_t* clusters) {
  try {
    gcnkern::cpu::match_heavy_edges({nodes, offsets, columns, weights}, seed, clusters);
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}
