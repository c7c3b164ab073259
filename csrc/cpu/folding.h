// Lays many narrow signals side by side as one wide signal, so that they fill the vectors.
#pragma once

#include <cstring>

#include "common/params.h"
#include "cpu/threads.h"

namespace gcnkern::cpu {

// An operand of `rows` nodes, or a stack of such.
struct Spread {
  Dense dense;
  int64_t rows;
  int64_t terms = 1, term_stride = 0;
};

class Folding {
 public:
  static bool pays(const Signals& signals) {
    return signals.width <= 4 && signals.batch >= 4 * signals.width && signals.batch > 1;
  }

  Folding(const ThreadPool& pool, const Signals& signals, Workspace& workspace)
      : pool_(pool), signals_(signals), workspace_(workspace) {}

  Signals folded_signals() const { return {signals_.dtype, 1, width()}; }
  int64_t term_stride(int64_t rows) const { return rows * width(); }

  Dense allocate(const Spread& like) const {
    const int64_t elements = like.terms * term_stride(like.rows);
    return {workspace_.allocate(elements * element_size(signals_.dtype)), 0, width()};
  }

  Dense fold(const Spread& spread) const {
    if (!spread.dense.data) return {};
    const Dense folded = allocate(spread);
    copy<true>(spread, folded);
    return folded;
  }

  void unfold(const Dense& folded, const Spread& spread) const { copy<false>(spread, folded); }

  const void* repeat_bias(const void* bias) const {
    if (!bias) return nullptr;
    const int64_t bytes = signals_.width * accumulator_size(signals_.dtype);
    char* repeated = static_cast<char*>(workspace_.allocate(signals_.batch * bytes));
    for (int64_t signal = 0; signal < signals_.batch; ++signal) {
      std::memcpy(repeated + signal * bytes, bias, bytes);
    }
    return repeated;
  }

 private:
  // Enough rows to use whole cache lines on the spread side, and few enough to stay in cache.
  static constexpr int64_t kBlockRows = 16;
  static constexpr int64_t kElementsPerThread = 1 << 13;

  int64_t width() const { return signals_.batch * signals_.width; }

  template <bool kFolds>
  void copy(const Spread& spread, const Dense& folded) const {
    with_word(element_size(signals_.dtype),
              [&](auto word) { copy_as<sizeof word, kFolds>(spread, folded); });
  }

  template <int kBytes, bool kFolds>
  void copy_as(const Spread& spread, const Dense& folded) const {
    const int64_t workers = std::clamp<int64_t>(
        spread.terms * term_stride(spread.rows) / kElementsPerThread, 1, pool_.size);
    const int64_t blocks = (spread.rows + kBlockRows - 1) / kBlockRows;
    share_tasks(pool_, workers, blocks, [&](int64_t block, int64_t) {
      const int64_t first = block * kBlockRows, rows = std::min(kBlockRows, spread.rows - first);
      const int64_t apart_step = spread.dense.row_stride * kBytes, joined_step = width() * kBytes;
      for (int64_t signal = 0; signal < signals_.batch; ++signal) {
        for (int64_t term = 0; term < spread.terms; ++term) {
          char* apart = static_cast<char*>(spread.dense.data) + first * apart_step +
                        (signal * spread.dense.batch_stride + term * spread.term_stride) * kBytes;
          char* joined = static_cast<char*>(folded.data) + first * joined_step +
                         (signal * signals_.width + term * term_stride(spread.rows)) * kBytes;
          for (int64_t at = 0; at < signals_.width * kBytes; at += kBytes) {
            for (int64_t row = 0; row < rows; ++row) {
              char *one = apart + row * apart_step + at, *other = joined + row * joined_step + at;
              std::memcpy(kFolds ? other : one, kFolds ? one : other, kBytes);
            }
          }
        }
      }
    });
  }

  const ThreadPool& pool_;
  Signals signals_;
  Workspace& workspace_;
};

}  // namespace gcnkern::cpu
