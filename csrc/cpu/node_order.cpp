#include "cpu/node_order.h"

#include <algorithm>
#include <numeric>

namespace gcnkern::cpu {
namespace {

// Each level's communities may be this many times as large as the last one's, up to a size that no
// core's cache holds.
constexpr int64_t kGrowth = 8, kLargestCommunity = 4096;
constexpr int kSweeps = 2;

Nodes sorted_by(const Nodes& keys) {
  Nodes order = given_order(keys.size());
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  return order;
}

Nodes search_from(const Csr& csr, const Nodes& starts) {
  Nodes order;
  std::vector<bool> is_reached(csr.rows);
  const auto reach = [&](int32_t node) {
    if (!is_reached[node]) order.push_back(node);
    is_reached[node] = true;
  };
  size_t next = 0;
  for (const int32_t start : starts) {
    for (reach(start); next < order.size(); ++next) {
      const int32_t* row = csr.offsets + order[next];
      std::for_each(csr.columns + row[0], csr.columns + row[1], reach);
    }
  }
  return order;
}

// A graph whose nodes are groups of the pattern's.
struct Level {
  Nodes offsets{0}, columns, links;  // how many of the pattern's entries each entry stands for
  Nodes sizes, volumes;              // each group's rows and entries
};

// Counts links by the community that they lead to.
class Tally {
 public:
  explicit Tally(int64_t communities) : links_(communities) {}

  void add(const Level& level, int32_t group, const Nodes& labels) {
    for (int64_t entry = level.offsets[group]; entry < level.offsets[group + 1]; ++entry) {
      if (level.columns[entry] == group) continue;
      const int32_t community = labels[level.columns[entry]];
      if (links_[community] == 0) met_.push_back(community);
      links_[community] += level.links[entry];
    }
  }

  int32_t links_to(int32_t community) const { return links_[community]; }

  template <typename Body>
  void drain(const Body& body) {
    for (const int32_t community : met_) {
      body(community, links_[community]);
      links_[community] = 0;
    }
    met_.clear();
  }

 private:
  Nodes links_, met_;
};

// Each group joins the community to which it has most links beyond those that chance would give,
// so a hub does not draw in all its neighbours. The labels count from zero without gaps.
Nodes find_communities(const Level& level, int64_t entries, int64_t largest) {
  const int32_t groups = level.sizes.size();
  Nodes labels = given_order(groups), sizes = level.sizes, volumes = level.volumes;
  Tally tally(groups);
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (int32_t group = 0; group < groups; ++group) {
      const int32_t size = level.sizes[group], volume = level.volumes[group];
      const double chance = static_cast<double>(volume) / entries;
      int32_t& label = labels[group];
      tally.add(level, group, labels);
      sizes[label] -= size;
      volumes[label] -= volume;
      double best = tally.links_to(label) - chance * volumes[label];
      tally.drain([&](int32_t community, int32_t links) {
        const double gain = links - chance * volumes[community];
        if (gain <= best || sizes[community] + size > largest) return;
        best = gain;
        label = community;
      });
      sizes[label] += size;
      volumes[label] += volume;
    }
  }
  Nodes compact(groups, -1);
  int32_t count = 0;
  for (int32_t& label : labels) {
    if (compact[label] < 0) compact[label] = count++;
    label = compact[label];
  }
  return labels;
}

Level merged(const Level& level, const Nodes& labels) {
  const Nodes members = sorted_by(labels);
  Level coarse;
  Tally tally(labels.size());
  for (auto member = members.begin(); member != members.end();) {
    int32_t size = 0, volume = 0;
    for (const int32_t label = labels[*member]; member != members.end() && labels[*member] == label;
         ++member) {
      size += level.sizes[*member];
      volume += level.volumes[*member];
      tally.add(level, *member, labels);
    }
    tally.drain([&](int32_t community, int32_t links) {
      coarse.columns.push_back(community);
      coarse.links.push_back(links);
    });
    coarse.offsets.push_back(coarse.columns.size());
    coarse.sizes.push_back(size);
    coarse.volumes.push_back(volume);
  }
  return coarse;
}

Nodes order_of(const Level& level, int64_t entries, int64_t largest) {
  if (largest > kLargestCommunity) return given_order(level.sizes.size());
  Nodes labels = find_communities(level, entries, largest);
  const Nodes places = sorted_by(order_of(merged(level, labels), entries, largest * kGrowth));
  for (int32_t& label : labels) label = places[label];
  return sorted_by(labels);
}

}  // namespace

Nodes given_order(int64_t rows) {
  Nodes order(rows);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// The first search ends at the rim, from where the levels are narrower.
Nodes breadth_first_order(const Csr& csr) {
  const Nodes first = search_from(csr, given_order(csr.rows));
  return search_from(csr, {first.rbegin(), first.rend()});
}

Nodes community_order(const Csr& csr) {
  Level level{{csr.offsets, csr.offsets + csr.rows + 1},
              {csr.columns, csr.columns + csr.entries},
              Nodes(csr.entries, 1),
              Nodes(csr.rows, 1),
              Nodes(csr.rows)};
  for (int64_t row = 0; row < csr.rows; ++row) {
    level.volumes[row] = csr.offsets[row + 1] - csr.offsets[row];
  }
  return order_of(level, csr.entries, kGrowth);
}

void sort_by_length(const Csr& csr, Nodes& order, int64_t window) {
  const auto length = [&](int32_t row) { return csr.offsets[row + 1] - csr.offsets[row]; };
  for (int64_t first = 0; first < csr.rows; first += window) {
    // Up and down in turn, so that the length does not jump between two windows.
    const int sign = first / window % 2 ? -1 : 1;
    std::stable_sort(order.begin() + first, order.begin() + std::min(first + window, csr.rows),
                     [&](int32_t a, int32_t b) { return sign * length(a) < sign * length(b); });
  }
}

double misses_per_row(const Csr& csr, const Nodes& order, int64_t capacity) {
  std::vector<int64_t> fetched_at(csr.cols, -capacity - 1);
  int64_t misses = 0;
  for (const int32_t row : order) {
    for (int64_t entry = csr.offsets[row]; entry < csr.offsets[row + 1]; ++entry) {
      int64_t& time = fetched_at[csr.columns[entry]];
      if (misses - time > capacity) time = misses++;
    }
  }
  return static_cast<double>(misses) / csr.rows;
}

}  // namespace gcnkern::cpu
