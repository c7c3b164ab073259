// The ops that prepare a graph, written once for any back end that common/ops.h describes.
#pragma once

#include <string>
#include <string_view>

#include "common/arguments.h"
#include "common/normalization.h"
#include "common/preparation.h"

namespace gcnkern {

template <typename Backend>
struct PreparationOps {
  // Offsets, columns, plan and order by row, and if it `transposes` by column; then the findings.
  // An edge_index may stand for both of its rows, as cutting it in Python outlasts a small sort.
  static std::tuple<Tensors, bool, bool> prepare(Tensor edge_rows, Tensor edge_columns,
                                                 int64_t rows, int64_t columns, bool transposes,
                                                 bool trims, bool waits) {
    const ScalarType type = edge_rows.scalar_type();
    const bool is_whole = edge_rows.dim() == 2;
    const int64_t entries = is_whole ? edge_rows.size(1) : edge_rows.numel();
    STD_TORCH_CHECK(type == ScalarType::Int || type == ScalarType::Long,
                    "gcnkern: indices must be int32 or int64, got ", type);
    STD_TORCH_CHECK(std::min(rows, columns) >= 0 && std::max({rows, columns, entries}) <= kMaxIndex,
                    "gcnkern: ", rows, " rows, ", columns, " columns and ", entries,
                    " entries do not fit 32-bit indices");
    STD_TORCH_CHECK(waits || !trims, "gcnkern: trimming a plan needs a wait");
    Arguments<Backend> args(edge_rows);
    const void *row_data, *column_data;
    if (is_whole) {
      const Dense list = args.dense(edge_rows, "edge_index", {2, entries}, type);
      row_data = static_cast<char*>(list.data) + list.row_stride * edge_rows.element_size();
      column_data = list.data;
    } else {
      row_data = args.vector(edge_rows, "edge_rows", type, entries);
      column_data = args.vector(edge_columns, "edge_columns", type, entries);
    }
    Preparation work{{row_data, column_data, rows},
                     {column_data, row_data, columns},
                     type == ScalarType::Long,
                     entries,
                     trims,
                     waits};
    OptionalTensor made[8];
    const auto make = [&](int at, int64_t size) {
      made[at] = args.empty({size}, ScalarType::Int);
      return static_cast<int32_t*>(made[at]->mutable_data_ptr());
    };
    const int count = transposes ? 8 : 4;
    for (int first = 0; first < count; first += 4) {
      Side& side = first == 0 ? work.by_row : work.by_column;
      side.offsets = make(first, side.rows + 1);
      side.columns = make(first + 1, entries);
      side.allocate_plan = [&make, first](int64_t words) { return make(first + 2, words); };
      side.order = make(first + 3, entries);
    }
    const Findings findings = args.backend.prepare(work, args);
    Tensors pattern;
    pattern.reserve(8);
    for (int at = 0; at < count; ++at) {
      pattern.push_back(made[at] ? *made[at] : args.empty({0}, ScalarType::Int));
    }
    return {pattern, findings.in_range, findings.has_loops};
  }

  // The weights in the list's order and in that of each side, and then the diagonal unless it is
  // known to be zero. gcnkern/_backend/kernels.py has the same rule.
  static Tensors normalize(Tensors pattern, OptionalTensor weight, bool has_loops, bool wide,
                           std::string kind, std::string loops, double loop_weight, bool by_column,
                           std::string bound, double lambda_max) {
    STD_TORCH_CHECK(pattern.size() == 4 || pattern.size() == 8,
                    "gcnkern: a pattern has 4 or 8 tensors, got ", pattern.size());
    Arguments<Backend> args(pattern[0]);
    const ScalarType type = wide ? ScalarType::Double : ScalarType::Float;
    const int64_t rows = pattern[0].numel() - 1, entries = pattern[1].numel();
    Tensors outputs;
    outputs.reserve(4);
    const auto output = [&](int64_t size) {
      return outputs.emplace_back(args.empty({size}, type)).mutable_data_ptr();
    };
    const auto ordered = [&](size_t first) {
      const Csr csr = args.csr(pattern[first], pattern[first + 1], pattern[first + 2], rows);
      STD_TORCH_CHECK(csr.rows == rows && csr.entries == entries,
                      "gcnkern: normalising needs a square pattern");
      return Ordered{csr, args.indices(pattern[first + 3], "order", entries), output(entries)};
    };

    Normalization work{};
    work.weight = weight ? args.vector(*weight, "weight", type, entries) : nullptr;
    work.wide = wide;
    work.has_loops = has_loops;
    work.kind = choice<Kind>(kind, "kind", {"gcn", "sym", "rw", "unnormalized"});
    work.loops = choice<Loops>(loops, "loops", {"keep", "add", "replace", "none"});
    work.loop_weight = loop_weight;
    work.degrees_by_column = by_column;
    work.bound = choice<Bound>(bound, "bound", {"none", "given", "entry", "gershgorin"});
    work.lambda_max = lambda_max;
    STD_TORCH_CHECK(work.kind == Kind::kGcn ? !by_column && work.bound == Bound::kNone
                                            : work.loops == Loops::kReplace && loop_weight == 0 &&
                                                  !(by_column && work.bound == Bound::kGershgorin),
                    "gcnkern: these options do not suit the kind ", kind);
    work.values = output(entries);
    work.sides[0] = ordered(0);
    if (pattern.size() == 8) work.sides[1] = ordered(4);
    if (!has_zero_diagonal(work)) work.diagonal = output(rows);
    args.backend.normalize(work, args);
    return outputs;
  }

  // Whether they have the same shape, dtype and bits.
  static bool same(Tensor first, Tensor second) {
    const ScalarType type = first.scalar_type();
    if (type != second.scalar_type() || !first.sizes().equals(second.sizes())) return false;
    const int64_t elements = first.numel(), element_bytes = first.element_size();
    if (elements == 0) return true;
    STD_TORCH_CHECK(element_bytes <= 8, "gcnkern: cannot compare elements of type ", type);
    Arguments<Backend> args(second);
    Comparison work{
        {args.contiguous(first, "first", type)}, {}, {1, 1}, 1, elements, element_bytes};
    if (second.is_contiguous() || second.dim() > 2) {
      work.data[1] = args.contiguous(second, "second", type);
      return args.backend.same(work, args);
    }
    const int64_t along = second.size(0) < elements / second.size(0),
                  across = second.dim() - 1 - along;
    work.data[1] = second.const_data_ptr();
    work.length = second.size(along);
    work.lines = elements / work.length;
    work.stride[0] = along ? 1 : work.lines;
    work.line_stride[0] = along ? work.length : 1;
    work.stride[1] = second.stride(along);
    work.line_stride[1] = second.stride(across);
    return args.backend.same(work, args);
  }

  static void register_all(Library& library) {
    library.impl("csr_prepare", TORCH_BOX(&prepare));
    library.impl("csr_normalize", TORCH_BOX(&normalize));
    library.impl("same_bits", TORCH_BOX(&same));
  }

 private:
  // `names` are in the order of the enum.
  template <typename Enum>
  static Enum choice(const std::string& name, const char* argument,
                     std::initializer_list<std::string_view> names) {
    const auto found = std::find(names.begin(), names.end(), name);
    STD_TORCH_CHECK(found != names.end(), "gcnkern: unknown ", argument, " '", name, "'");
    return static_cast<Enum>(found - names.begin());
  }

  static bool has_zero_diagonal(const Normalization& work) {
    if (work.kind == Kind::kGcn) return work.loops == Loops::kNone;
    return work.kind != Kind::kUnnormalized && work.bound == Bound::kGiven && work.lambda_max == 2;
  }
};

}  // namespace gcnkern
