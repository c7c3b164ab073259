// Every threshold behind a launch choice. None has been tuned on a GPU: `make gpu-sweep` times
// the alternatives, which it sets through GCNKERN_CUDA_TUNING="name=value,name=value".
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cuda/plan.h"

namespace gcnkern::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockWarps = 8;
constexpr int kMaxBlockThreads = kMaxBlockWarps * kWarpSize;
constexpr int kMaxPanelWarps = 32;
constexpr int kMaxSortWarps = 32;
// However the thresholds are set, a row of this many entries gets a block.
constexpr int kAlwaysLongRow = 512;

// GCNKERN_CUDA_TUNING, which each call reads again, so that one process can sweep.
class Settings {
 public:
  Settings() {
    const char* text = std::getenv("GCNKERN_CUDA_TUNING");
    for (std::string_view rest = text ? text : ""; !rest.empty();) {
      unread_.emplace_back(rest.substr(0, rest.find(',')));
      rest.remove_prefix(std::min(unread_.back().size() + 1, rest.size()));
    }
  }

  int read(const char* name, int value, int lowest, int highest = 1 << 20) {
    if (unread_.empty()) return value;
    names_.append(" ").append(name);
    const std::string start = std::string(name) + "=";
    unread_.remove_if([&](const std::string& setting) {
      if (setting.rfind(start, 0) != 0) return false;
      const char* end = setting.data() + setting.size();
      const auto parsed = std::from_chars(setting.data() + start.size(), end, value);
      if (parsed.ec != std::errc() || parsed.ptr != end || value < lowest || value > highest) {
        refuse(setting,
               "an integer from " + std::to_string(lowest) + " to " + std::to_string(highest));
      }
      return true;
    });
    return value;
  }

  void check_all_were_read() const {
    if (!unread_.empty()) refuse(unread_.front(), "name=value, with one of:" + names_);
  }

 private:
  static void refuse(const std::string& setting, const std::string& expected) {
    throw std::invalid_argument("gcnkern: GCNKERN_CUDA_TUNING has '" + setting + "'; expected " +
                                expected);
  }

  std::list<std::string> unread_;
  std::string names_;
};

// Each has its name, its default, and its lowest and highest values.
struct Tuning {
  Tuning() { given.check_all_were_read(); }

  Settings given;

  // A block lasts as long as its longest row, so small blocks idle less.
  int block_warps = given.read("block_warps", 4, 1, kMaxBlockWarps);
  // A row's entries are split over more lanes while the mean row leaves each this many.
  int entries_per_split = given.read("entries_per_split", 8, 1);
  // With fewer threads than this for each multiprocessor, latency sets the time: split further.
  int busy_threads = given.read("busy_threads", 1024, 0);
  // A row that would leave each split this many entries goes to a whole block instead.
  int long_row_per_split = given.read("long_row_per_split", 48, 1, kAlwaysLongRow);
  // On a busy device it must also be this many times the mean row. The plan runs rows by length,
  // which loses the locality of the nodes' order, so typical rows should stay out of it.
  int long_row_per_mean = given.read("long_row_per_mean", 4, 0, kAlwaysLongRow);
  // Blocks for each multiprocessor that take turns over the long rows.
  int segment_blocks = given.read("segment_blocks", 32, 1);
  // The same for the launch that joins split rows. A plan's length only bounds their number.
  int join_blocks = given.read("join_blocks", 4, 1);
  // The share of L2 that one feature tile of x may fill.
  int l2_percent = given.read("l2_percent", 50, 1);
  // Each tile reads the 8 bytes of every entry again, which narrower tiles would not repay.
  int min_tile_bytes = given.read("min_tile_bytes", 128, 16, 512);
  // Below this mean degree, too few gathers repeat for tiling to pay.
  int min_tiled_degree = given.read("min_tiled_degree", 8, 0);
  // Tiles that would keep fewer of their lanes at work than this are halved.
  int min_lane_percent = given.read("min_lane_percent", 75, 0, 100);
  // From this mean degree on, gathers of 16 bytes repay a padded copy of features that lack them.
  int min_padded_degree = given.read("min_padded_degree", 16, 0);
  // Entries that fill more of L2 than this are gone before their next use, and only push x out.
  int streamed_l2_percent = given.read("streamed_l2_percent", 100, 0);
  // The one-launch recurrence needs a panel for this share of the multiprocessors...
  int min_panel_percent = given.read("min_panel_percent", 25, 0);
  // ...and makes panels wider for as long as this share still gets one.
  int wide_panel_percent = given.read("wide_panel_percent", 90, 0);
  // A panel narrower than 16 bytes scatters its accesses, which fewer terms would not repay.
  int min_narrow_terms = given.read("min_narrow_terms", 5, 0);
  int panel_warps = given.read("panel_warps", kMaxPanelWarps, 1, kMaxPanelWarps);

  // The rest act when a graph is prepared.

  // A row is split once it is longer than a segment. All entries would fill this many segments for
  // each multiprocessor, so that a hub takes no longer than the rest of the graph...
  int segments_per_multiprocessor = given.read("segments_per_multiprocessor", 32, 1);
  // ...but a split costs a second launch, which shorter rows than this would not repay.
  int min_split_row = given.read("min_split_row", 256, 2 * kListedRow);
  // One block prepares a graph with up to this many entries and rows, in one launch.
  int one_block_items = given.read("one_block_items", 16384, 0);
  int sort_warps = given.read("sort_warps", kMaxSortWarps, 1, kMaxSortWarps);
};

}  // namespace gcnkern::cuda
