// Checks the NEON kernels against plain loops. `make test-arm` cross-compiles and emulates this.
#include <list>
#include <numeric>
#include <string>
#include <thread>

#include "cpu/engine.h"
#include "cpu/kernels.h"
#include "dropout.h"
#include "graph.h"

namespace gcnkern::test {
namespace {

void run_on_threads(int64_t workers, const std::function<void(int64_t)>& work) {
  std::vector<std::thread> threads;
  for (int64_t worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
  for (std::thread& thread : threads) thread.join();
}

class PoisonedWorkspace final : public Workspace {
 public:
  void* allocate(int64_t bytes) override {
    auto& lines = blocks_.emplace_back(bytes / sizeof(Line) + 1);
    return std::memset(lines.data(), kPoison, lines.size() * sizeof(Line));
  }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  std::list<std::vector<Line>> blocks_;
};

// One problem size. Each check makes its own operands and returns whether the kernel was right.
class Case {
 public:
  Case(Signals signals, int64_t nodes) : signals_(signals), nodes_(nodes), dtype_(signals.dtype) {}

  bool rectangular_product() {
    RandomGraph graph(dtype_, nodes_, nodes_ + 11, false, generator_);
    Buffer x = random(nodes_ + 11), y = poisoned();
    Step step{};
    step.x = x.dense();
    step.y = y.dense();
    step.alpha = {1, nullptr};
    engine_.spmm(graph.op(), signals_, step, workspace_);
    return y.holds(plain::product(1, graph.matrix, x.values()).sums, one_step());
  }

  bool fused_product_in_place() {
    RandomGraph graph = square_graph();
    Buffer x = random(nodes_), p = random(nodes_), y = random(nodes_);
    Buffer bias = vector(signals_.width), factor = vector(1);
    plain::Array expected = plain::product(2, graph.matrix, x.values());
    expected.add(0.5 * factor.get(0, 0), p.values());
    expected.add(-1, y.values());
    expected.add_to_each_row(bias.values());

    const Scalar alpha{2, nullptr}, beta{0.5, factor.data()}, gamma{-1, nullptr};
    const Step step{x.dense(), p.dense(), y.dense(),   y.dense(), alpha,
                    beta,      gamma,     bias.data(), false};
    engine_.spmm(graph.op(), signals_, step, workspace_);
    return y.holds(expected.sums, one_step());
  }

  bool basis(int64_t terms) {
    RandomGraph graph = square_graph();
    Buffer x = random(nodes_), stack = poisoned(terms);
    run(graph, {Form::kBasis, terms, x.dense(), stack.dense(), stride(stack), nullptr, nullptr});
    std::vector<plain::Sum> expected;
    for (const plain::Array& term : plain::chebyshev(graph.matrix, x.values(), terms)) {
      expected.insert(expected.end(), term.sums.begin(), term.sums.end());
    }
    return stack.holds(expected, steps(terms));
  }

  bool filter(int64_t terms) {
    RandomGraph graph = square_graph();
    Buffer x = random(nodes_), y = poisoned(), coefficients = vector(terms);
    run(graph, {Form::kFilter, terms, x.dense(), y.dense(), 0, coefficients.data(), nullptr});
    const std::vector<plain::Array> basis = plain::chebyshev(graph.matrix, x.values(), terms);
    plain::Array expected(basis[0].shape);
    for (int64_t k = 0; k < terms; ++k) expected.add(coefficients.get(0, k), basis[k]);
    return y.holds(expected.sums, steps(terms));
  }

  bool clenshaw(int64_t terms) {
    RandomGraph graph = square_graph();
    Buffer z = random(nodes_, terms), y = poisoned(), bias = vector(signals_.width);
    run(graph, {Form::kClenshaw, terms, z.dense(), y.dense(), stride(z), nullptr, bias.data()});
    plain::Array expected({signals_.batch, nodes_, signals_.width});
    for (int64_t k = 0; k < terms; ++k) {
      const plain::Array addend = z.values(k * signals_.batch, signals_.batch);
      expected.add(1, plain::chebyshev(graph.matrix, addend, k + 1).back());
    }
    expected.add_to_each_row(bias.values());
    return y.holds(expected.sums, steps(terms));
  }

  bool by_heads(int64_t heads) {
    RandomGraph graph(dtype_, nodes_, nodes_ + 11, false, generator_);
    const Csr csr = graph.csr();
    const plain::Shape per_edge{1, csr.entries, heads};
    Buffer left = random(csr.rows), x = random(csr.cols), y = poisoned();
    Buffer weight = Buffer::random(accumulator(dtype_), per_edge, generator_);
    Buffer dots(accumulator(dtype_), per_edge);
    const std::vector<int32_t> order = permutation(csr.entries);
    walk<HeadProduct>(csr, order.data(), {weight.dense(), x.dense(), y.dense()}, 0, heads);
    walk<HeadSample>(csr, order.data(), {left.dense(), x.dense(), dots.dense()}, 0, heads);

    const plain::Array lefts = left.values(), xs = x.values();
    plain::Array sums(lefts.shape), products(per_edge);
    for (int64_t e = 0; e < csr.entries; ++e) {
      for (int64_t at = 0; at < signals_.batch * signals_.width; ++at) {
        const int64_t signal = at / signals_.width, feature = at % signals_.width;
        const int64_t head = feature * heads / signals_.width;
        const int64_t own = lefts.index(signal, graph.matrix.entries[e].row, feature);
        const plain::Sum& sent = xs.sums[xs.index(signal, csr.columns[e], feature)];
        sums.sums[own].add(weight.get(order[e], head), sent);
        products.sums[products.index(0, order[e], head)].add(lefts.sums[own].value, sent);
      }
    }
    return y.holds(sums.sums, one_step()) &&
           dots.holds(products.sums, {0, sum_error(signals_.batch * signals_.width)});
  }

  // For one signal.
  bool softmax() {
    RandomGraph graph = square_graph();
    const Csr csr = graph.csr();
    Buffer scores = random(csr.entries), peaks = poisoned(), scales = poisoned();
    Buffer shares(dtype_, {1, csr.entries, signals_.width});
    const std::vector<int32_t> order = permutation(csr.entries);
    scores.set(order[csr.offsets[nodes_ / 3]], 0, -INFINITY);  // in the hub
    walk<SoftmaxSums>(csr, order.data(), {scores.dense(), peaks.dense(), scales.dense()});
    // The shares are written along the transpose.
    std::vector<int32_t> offsets{0}, columns, edges;
    for (int64_t column = 0; column < csr.cols; ++column) {
      for (int64_t e = 0; e < csr.entries; ++e) {
        if (csr.columns[e] != column) continue;
        columns.push_back(graph.matrix.entries[e].row);
        edges.push_back(order[e]);
      }
      offsets.push_back(columns.size());
    }
    Csr transposed = csr;
    transposed.offsets = offsets.data();
    transposed.columns = columns.data();
    walk<SoftmaxShares>(transposed, edges.data(),
                        {scores.dense(), peaks.dense(), scales.dense(), shares.dense()});

    plain::Array expected({1, csr.entries, signals_.width});
    for (int64_t e = 0; e < csr.entries; ++e) {
      const int32_t* const row = csr.offsets + graph.matrix.entries[e].row;
      for (int64_t head = 0; head < signals_.width; ++head) {
        const auto power = [&](int64_t entry) { return std::exp(scores.get(order[entry], head)); };
        double sum = 0;
        for (int64_t other = row[0]; other < row[1]; ++other) sum += power(other);
        expected.sums[expected.index(0, order[e], head)] = {power(e) / sum, power(e) / sum};
      }
    }
    return shares.holds(expected.sums, one_step());
  }

  bool sampled_product() {
    RandomGraph graph(dtype_, nodes_, nodes_ + 11, false, generator_);
    const Csr csr = graph.csr();
    Buffer left = random(csr.rows), right = random(csr.cols);
    Buffer out(accumulator(dtype_), {1, 1, csr.entries});
    const std::vector<int32_t> order = permutation(csr.entries);
    walk<SampledProduct>(csr, order.data(), {left.dense(), right.dense(), {out.data(), 0, 1}});

    const plain::Array left_values = left.values(), right_values = right.values();
    std::vector<plain::Sum> expected(csr.entries);
    for (int64_t e = 0; e < csr.entries; ++e) {
      expected[order[e]] = plain::row_product(left_values, right_values, graph.matrix.entries[e]);
    }
    return out.holds(expected, {0, sum_error(signals_.batch * signals_.width)});
  }

  // The extremum, and then the two products over its winners.
  template <typename Winner>
  bool extremum(bool smallest) {
    RandomGraph graph(dtype_, nodes_, nodes_, false, generator_);
    const Csr csr = graph.csr();
    const std::vector<int32_t> order = permutation(csr.entries);
    const int64_t width = signals_.width, rows = signals_.batch * nodes_;
    Buffer x = random(nodes_), left = random(nodes_), y = poisoned(), returned = poisoned();
    Buffer dots(accumulator(dtype_), {1, 1, csr.entries});
    std::vector<Winner> winners(rows * width, -1), expected_winners(rows * width, csr.entries);
    const Dense named{winners.data(), nodes_ * width, width};
    const Dense weights{const_cast<void*>(graph.op().values), 0, 1};
    walk<Extremum>(csr, order.data(), {weights, x.dense(), y.dense(), named},
                   Extremum::setting(smallest));
    walk<WinnerSample>(csr, order.data(), {named, left.dense(), x.dense(), {dots.data(), 0, 1}});

    const auto add = [](plain::Sum& sum, double term) {
      sum = {sum.value + term, sum.magnitude + std::abs(term)};
    };
    // The pattern stands in for its own transpose, on which each column names one of its entries.
    std::vector<Winner> by_column(rows * width, csr.entries);
    std::vector<plain::Sum> extremes(rows * width), sums(rows * width), expected_dots(csr.entries);
    for (int64_t first = 0; first < rows; first += nodes_) {
      for (int64_t feature = 0; feature < width; ++feature) {
        const auto at = [&](int64_t node) { return (first + node) * width + feature; };
        const auto sent = [&](int64_t e) { return x.get(first + csr.columns[e], feature); };
        const auto message = [&](int64_t e) {
          const auto [row, column, weight] = graph.matrix.entries[e];
          return sizeof(Winner) == 8 ? weight * sent(e) : static_cast<float>(weight * sent(e));
        };
        for (int64_t e = 0; e < csr.entries; ++e) {
          if (generator_() % 2) by_column[at(csr.columns[e])] = order[e];
        }
        for (int64_t row = 0; row < nodes_; ++row) {
          int64_t best = csr.offsets[row];
          if (best == csr.offsets[row + 1]) continue;
          for (int64_t e = best; e < csr.offsets[row + 1]; ++e) {
            if (smallest ? message(e) < message(best) : message(e) > message(best)) best = e;
            if (by_column[at(csr.columns[e])] == order[e]) add(sums[at(row)], message(e));
          }
          expected_winners[at(row)] = order[best];
          add(extremes[at(row)], message(best));
          add(expected_dots[order[best]], left.get(first + row, feature) * sent(best));
        }
      }
    }
    const Dense won{by_column.data(), nodes_ * width, width};
    walk<WinnerProduct>(csr, order.data(), {weights, won, x.dense(), returned.dense()});
    return winners == expected_winners && y.holds(extremes, {roundoff(dtype_), 0}) &&
           returned.holds(sums, one_step()) &&
           dots.holds(expected_dots, {0, sum_error(signals_.batch * width)});
  }

  template <typename Winner>
  bool first_nan_wins() {
    const int32_t offsets[] = {0, 3}, entries[] = {0, 1, 2};
    const int64_t last = signals_.width - 1;
    Buffer x = random(3), y(dtype_, {1, 1, signals_.width}), weights = vector(3);
    x.set(1, last, NAN);
    x.set(2, last, NAN);
    std::vector<Winner> winners(signals_.width, -1);
    const Csr csr{offsets, entries, nullptr, 0, 1, 3, 3};
    const Dense named{winners.data(), 0, 0};
    engine_.walk(
        {Extremum::kName, csr, entries, {{weights.data(), 0, 1}, x.dense(), y.dense(), named}, 1},
        {dtype_, 1, signals_.width}, workspace_);
    return std::isnan(y.get(0, last)) && winners[last] == 1 &&
           (last == 0 || !std::isnan(y.get(0, 0)));
  }

  template <typename Index>
  bool sorted_edges(int64_t entries) {
    std::vector<Index> rows(entries), columns(entries);
    for (Index& row : rows) row = generator_() % nodes_;
    for (Index& column : columns) column = generator_() % nodes_;
    std::vector<int32_t> offsets(nodes_ + 1, -1), sorted_columns(entries, -1), order(entries, -1);
    const Side by_row{rows.data(),           columns.data(), nodes_, offsets.data(),
                      sorted_columns.data(), order.data(),   nullptr};
    const Side by_column{columns.data(), rows.data(), nodes_, nullptr, nullptr, nullptr, nullptr};
    engine_.prepare({by_row, by_column, sizeof(Index) == 8, entries, true, true}, workspace_);

    std::vector<std::vector<int32_t>> edges_of_row(nodes_);
    for (int32_t edge = 0; edge < entries; ++edge) edges_of_row[rows[edge]].push_back(edge);
    std::vector<int32_t> expected_offsets{0}, expected_columns, expected_order;
    for (const std::vector<int32_t>& edges : edges_of_row) {
      for (int32_t edge : edges) {
        expected_order.push_back(edge);
        expected_columns.push_back(columns[edge]);
      }
      expected_offsets.push_back(expected_order.size());
    }
    return offsets == expected_offsets && sorted_columns == expected_columns &&
           order == expected_order;
  }

 private:
  RandomGraph square_graph() { return {dtype_, nodes_, nodes_, true, generator_}; }

  Buffer random(int64_t rows, int64_t terms = 1) {
    return Buffer::random(dtype_, {terms * signals_.batch, rows, signals_.width}, generator_);
  }

  Buffer poisoned(int64_t terms = 1) const {
    return {dtype_, {terms * signals_.batch, nodes_, signals_.width}};
  }

  Buffer vector(int64_t size) { return Buffer::random_vector(dtype_, size, generator_); }

  std::vector<int32_t> permutation(int64_t size) {
    std::vector<int32_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator_);
    return order;
  }

  int64_t stride(Buffer& stack) const { return signals_.batch * stack.dense().batch_stride; }

  template <typename Op>
  void walk(const Csr& csr, const int32_t* order, std::initializer_list<Dense> operands,
            double setting = 0, int64_t heads = 1) {
    Walk work{Op::kName, csr, order, {}, setting, heads, signals_.width / heads};
    std::copy(operands.begin(), operands.end(), work.operands);
    engine_.walk(work, signals_, workspace_);
  }

  void run(RandomGraph& graph, const Recurrence& recurrence) {
    engine_.recurrence(graph.op(), signals_, recurrence, workspace_);
  }

  // Counts the epilogue's terms too, and is doubled because the plain loops also round.
  double sum_error(int64_t terms) const { return 2 * (terms + 5) * roundoff(accumulator(dtype_)); }

  // A product is rounded to the storage type once.
  Tolerance one_step() const { return {roundoff(dtype_), sum_error(RandomGraph::kLongestRow)}; }

  // Every step rounds, and later steps carry that error on, at up to twice the weight of T_k.
  Tolerance steps(int64_t terms) const {
    return {0, 2 * terms * (roundoff(dtype_) + sum_error(RandomGraph::kLongestRow))};
  }

  Signals signals_;
  int64_t nodes_;
  Dtype dtype_;
  std::mt19937 generator_{0};
  PoisonedWorkspace workspace_;
  cpu::Engine engine_{{3, run_on_threads}};
};

struct Tally {
  void record(const std::string& name, bool right) {
    if (!right) std::printf("FAILED %s\n", name.c_str());
    ++(right ? passed : failed);
  }

  int passed = 0, failed = 0;
};

void check_products(Tally& tally, const std::string& dtype_name, Signals signals, int64_t nodes,
                    std::initializer_list<int64_t> term_counts) {
  Case test(signals, nodes);
  const std::string size = " of " + dtype_name + " [" + std::to_string(signals.batch) + ", " +
                           std::to_string(nodes) + ", " + std::to_string(signals.width) + "]";
  tally.record("rectangular product" + size, test.rectangular_product());
  tally.record("fused product" + size, test.fused_product_in_place());
  tally.record("sampled product" + size, test.sampled_product());
  for (int64_t heads : {1, 5, 8}) {
    if (signals.width % heads == 0) tally.record("heads" + size, test.by_heads(heads));
  }
  if (signals.batch == 1 && element_size(signals.dtype) > 2) {
    tally.record("softmax" + size, test.softmax());
  }
  const bool wide = signals.dtype == Dtype::kFloat64;
  for (bool smallest : {false, true}) {
    tally.record((smallest ? "minimum" : "maximum") + size,
                 wide ? test.extremum<int64_t>(smallest) : test.extremum<int32_t>(smallest));
  }
  tally.record("maximum with NaN" + size,
               wide ? test.first_nan_wins<int64_t>() : test.first_nan_wins<int32_t>());
  for (int64_t terms : term_counts) {
    const std::string order = size + ", K=" + std::to_string(terms);
    tally.record("basis" + order, test.basis(terms));
    tally.record("filter" + order, test.filter(terms));
    tally.record("Clenshaw" + order, test.clenshaw(terms));
  }
}

Tally check_all() {
  Tally tally;
  tally.record("the NEON kernels are selected",
               std::string(cpu::selected_kernels().name) == "neon");
  tally.record("Philox gives the known answers", philox_gives_known_answers());
  for (const auto& [dtype, name] :
       {std::pair{Dtype::kFloat32, "float32"}, std::pair{Dtype::kFloat64, "float64"},
        std::pair{Dtype::kFloat16, "float16"}, std::pair{Dtype::kBFloat16, "bfloat16"}}) {
    // Every register tile, whole and cut, and then rows of several tiles.
    for (int64_t width = 1; width <= 35; ++width) {
      check_products(tally, name, {dtype, 1 + width % 2, width}, 19, {2 + width % 4});
    }
    check_products(tally, name, {dtype, 3, 131}, 19, {2, 5});
    for (const double p : {0.0, 0.1, 0.5, 0.6, 1.0}) {
      for (const int64_t size : {1, 2, 3, 31, 37, 512, 1027, p == 0.6 ? 70001 : 131}) {
        const bool right = drops_as_defined({3, run_on_threads}, dtype, size, p);
        tally.record("dropout of " + std::to_string(size) + " " + name, right);
      }
    }
    // Enough work for threads to share signals.
    check_products(tally, name, {dtype, 13, 3}, 200, {4});
  }
  // Enough for threads to share rows, and too much for a core's cache.
  check_products(tally, "float64", {Dtype::kFloat64, 1, 23}, 6000, {3});
  for (int64_t entries : {0, 1, 500, 100000}) {
    Case test({}, 300);
    const std::string size = " edge list of " + std::to_string(entries);
    tally.record("int32" + size, test.sorted_edges<int32_t>(entries));
    tally.record("int64" + size, test.sorted_edges<int64_t>(entries));
  }
  return tally;
}

}  // namespace
}  // namespace gcnkern::test

int main() {
  const auto tally = gcnkern::test::check_all();
  std::printf("neon: %d passed, %d failed\n", tally.passed, tally.failed);
  return tally.failed != 0;
}
