// The dense product's operands, a block of rows at a time and as its kernels take them.
#pragma once

#include <optional>

#include "cpu/dense_kernels.h"
#include "cpu/linear.h"

namespace gcnkern::cpu {
namespace {

const DenseKernels& dense() { return selected_kernels().dense; }

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

int64_t padded(int64_t width) { return divide_up(width, dense().tile_width) * dense().tile_width; }

void round_to_bfloat16(const float* from, int64_t count, float* to) {
  dense().copy({1, count, Dtype::kFloat32, from, {0, 1}, Dtype::kFloat32, {to, 0}, true});
}

template <typename T>
T* allocate(Workspace& workspace, int64_t count) {
  return static_cast<T*>(workspace.allocate(count * sizeof(T)));
}

// How a product's right-hand side is packed: each tile's columns in one piece, since the rows of a
// wide matrix would alias in the cache.
struct Packing {
  Packing(int64_t columns, bool skips)
      : width(std::min(padded(columns), skips ? dense().skipping_tile_width : dense().tile_width)) {
  }

  int64_t size(int64_t rows, int64_t columns) const {
    return rows * divide_up(columns, width) * width;
  }

  template <typename Element>
  Panels<Element> of(Element* data, int64_t rows) const {
    return {data, width, width, rows * width};
  }

  int64_t width;
};

// Calls body(rows, whether they are the first) over one of the chunks.
template <typename Body>
void for_each_block(int64_t rows, int64_t chunk, int64_t chunks, int64_t height, const Body& body) {
  const int64_t begin = rows * chunk / chunks, end = rows * (chunk + 1) / chunks;
  for (int64_t row = begin; row < end; row += height) {
    body(Range{row, std::min(row + height, end)}, row == begin);
  }
}

// Some rows and columns of each term of a stack, in float32 and with the stack's row stride.
struct Slab {
  static Slab read(const Linear& linear, const Stack& stack, Range rows, Range columns,
                   float* spare) {
    const bool is_made = !stack.terms.back();
    const Slab block{stack, linear.rows, rows, columns, is_made || linear.rounds ? spare : nullptr};
    if (is_made) {
      linear.make_last_term(rows, spare);
    } else if (block.staged) {
      dense().copy({block.height(),
                    block.width(),
                    stack.dtype,
                    block.stored(0, rows.begin, columns.begin),
                    {stack.width, 1},
                    Dtype::kFloat32,
                    {block.of(0), stack.width},
                    stack.dtype == Dtype::kFloat32});
    }
    return block;
  }

  static Slab to_write(const Linear& linear, const Stack& stack, Range rows, Range columns,
                       float* spare) {
    return {stack, linear.rows, rows, columns, linear.rounds ? spare : nullptr};
  }

  void store() const {
    if (!staged) return;
    dense().copy({height(),
                  width(),
                  Dtype::kFloat32,
                  of(0),
                  {stack.width, 1},
                  stack.dtype,
                  {stored(0, rows.begin, columns.begin), stack.width},
                  stack.dtype == Dtype::kFloat32});
  }

  int64_t height() const { return rows.end - rows.begin; }
  int64_t width() const { return columns.end - columns.begin; }
  int64_t element_size() const { return stack.dtype == Dtype::kFloat32 ? 4 : 2; }

  void* stored(int64_t term, int64_t row, int64_t column) const {
    return reinterpret_cast<char*>(stack.terms[term]) +
           (row * stack.width + column) * element_size();
  }

  float* of(int64_t term) const {
    if (staged && term == stack.count() - 1) return staged + columns.begin;
    return stack.terms[term] + rows.begin * stack.width + columns.begin;
  }

  Span following(int64_t term) const {
    if (!stack.terms[term] || width() < stack.width) return {};
    const int64_t count = std::min(height(), stack_rows - rows.end);
    return {stored(term, rows.end, 0), count * stack.width * element_size()};
  }

  const Stack& stack;
  int64_t stack_rows;
  Range rows, columns;
  float* staged;  // these rows of the last term, if that is not stored as it is multiplied
};

// Estimated from a few runs of elements. It decides how fast the product is, and not its result.
double nonzero_share(const Stack& stack, int64_t rows) {
  constexpr int64_t kRuns = 31, kRunLength = 32;
  if (!stack.terms.back()) return 1;
  const int64_t size = rows * stack.width, length = std::min(kRunLength, size);
  const auto count = [&](const auto* elements) {
    int found = 0;
    for (int64_t run = 0; run < kRuns; ++run) {
      const auto* first = elements + (size - length) / (kRuns - 1) * run;
      for (int64_t at = 0; at < length; ++at) found += first[at] != 0;
    }
    return static_cast<double>(found) / (kRuns * length);
  };
  const float* last = stack.terms.back();
  if (stack.dtype == Dtype::kFloat32) return count(last);
  return count(reinterpret_cast<const uint16_t*>(last));
}

// In the time of one vector's multiplication, an element costs about 0.8 to look at. One that is
// not zero costs 3 more to find, and then its row of the other side is loaded for it alone.
// With 16 lanes those rows overflow L1.
bool repays_skipping(double share, int64_t width) {
  const double vectors = std::min<int64_t>(divide_up(width, dense().lanes), 8);
  return 0.8 + share * (dense().lanes > 8 ? 1.7 : 1.15) * (vectors + 3) < vectors;
}

// One worker's memory.
struct Scratch {
  static std::vector<Scratch> make(const Linear& linear, int64_t rows, int64_t workers, bool packs,
                                   Workspace& workspace) {
    const auto staging = [&](const Stack& stack) {
      return linear.rounds || !stack.terms.back() ? rows * stack.width : 0;
    };
    const int64_t widest = std::max(linear.x.width, linear.y.width);
    const int64_t x = padded(staging(linear.x)), y = padded(staging(linear.y));
    const int64_t panels = packs ? Packing(widest, true).size(rows, widest) : 0;
    const int64_t words = padded((rows + widest) + rows * widest / kMarksPerWord);
    const int64_t size = x + y + panels + 2 * words;
    float* next = allocate<float>(workspace, workers * size);
    std::vector<Scratch> all;
    for (int64_t worker = 0; worker < workers; ++worker, next += size) {
      all.push_back(
          {next, next + x, next + x + y, reinterpret_cast<uint64_t*>(next + x + y + panels)});
    }
    return all;
  }

  // With few nonzeros, storing and loading the sums would cost more than b's cache misses.
  void mark(Gemm& gemm, double share) {
    dense().mark_nonzeros(gemm, words);
    gemm.nonzeros = {words, share < 0.07};
  }

  float *x, *y, *panels;
  uint64_t* words;
};

}  // namespace
}  // namespace gcnkern::cpu
