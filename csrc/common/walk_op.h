// The op of any listed operation, made from the operands that it declares.
// Winners are only compared, so no value of theirs can lead to a bad address.
#pragma once

#include "common/arguments.h"
#include "common/operation_list.h"

namespace gcnkern {

template <typename Backend, typename Op>
class WalkOp {
 public:
  static void run(StableIValue* stack, uint64_t arguments, uint64_t results) {
    using torch::stable::detail::from, torch::stable::detail::to;
    constexpr size_t kSettings = !std::is_invocable_v<decltype(Op::setting)>;
    constexpr size_t kArguments = kTensors + kSettings + (kOutputs > 1) + kSumsHeads<Op>;
    STD_TORCH_CHECK(arguments == kArguments && results == kOutputs, "gcnkern: the schema of ",
                    Op::kName, " does not fit its operands");
    std::vector<Tensor> tensors;
    tensors.reserve(kTensors + kOutputs);
    bool is_absent[kOperandCount<Op>] = {};
    for (size_t at = 0; at < kTensors; ++at) {
      const bool is_optional = at >= 4 && operand_of<Op>(at - 4).is_optional;
      OptionalTensor given = is_optional ? to<OptionalTensor>(stack[at]) : to<Tensor>(stack[at]);
      if (!given) is_absent[at - 4] = true;
      tensors.push_back(given ? *std::move(given) : tensors[0]);
    }
    const bool makes_all = kOutputs == 1 || to<bool>(stack[arguments - 1]);

    const Tensor& anchor = tensors[4 + anchor_index()];
    const Signals signals = signals_of(anchor);
    STD_TORCH_CHECK(Op::kTakesHalves || element_size(signals.dtype) > 2, "gcnkern: ", Op::kName,
                    " takes float32 or float64");
    Arguments<Backend> args(anchor);
    Shape shape = shape_of(anchor);
    int64_t& rows = shape[shape.size() - 2];
    const Csr csr = args.csr(tensors[0], tensors[1], tensors[2], rows);
    const int32_t* order = args.indices(tensors[3], "order", csr.entries);
    Walk walk{Op::kName, csr, order, {}, setting_of(Op::setting, stack + kTensors)};
    for (size_t at = 0; at < kOperandCount<Op>; ++at) {
      const auto [name, by, holds, is_optional] = operand_of<Op>(at);
      const ScalarType type = type_of(holds, anchor, args);
      rows = by == By::kRow ? csr.rows : by == By::kColumn ? csr.cols : csr.entries;
      if (at > kInputs && !makes_all) {
        tensors.push_back(args.empty({0}, type));
      } else if (is_absent[at]) {
        Tensor& zeros = tensors[4 + at] = args.empty({signals.width});
        walk.operands[at].data = torch::stable::zero_(zeros).mutable_data_ptr();
      } else if (holds == Holds::kNumber) {
        if (at >= kInputs) tensors.push_back(args.empty({rows}, type));
        walk.operands[at].data = const_cast<void*>(args.vector(tensors[4 + at], name, type, rows));
      } else if (holds == Holds::kHeads) {
        walk.heads =
            at < kInputs ? signals_of(tensors[4 + at]).width : to<int64_t>(stack[arguments - 1]);
        STD_TORCH_CHECK(walk.heads > 0 && signals.width % walk.heads == 0, "gcnkern: ", walk.heads,
                        " heads do not divide ", signals.width, " features");
        walk.head_width = signals.width / walk.heads;
        if (at >= kInputs) tensors.push_back(args.empty({rows, walk.heads}, type));
        walk.operands[at] = args.dense(tensors[4 + at], name, {rows, walk.heads}, type);
      } else {
        if (at >= kInputs) tensors.push_back(args.empty(shape, type));
        walk.operands[at] = args.dense(tensors[4 + at], name, shape, type);
      }
    }
    if (signals.batch * signals.width == 0) {
      torch::stable::zero_(tensors[kTensors]);
    } else if (tensors[kTensors].numel() > 0) {
      args.backend.walk(walk, signals, args);
    }
    for (size_t at = 0; at < kOutputs; ++at) stack[at] = from(tensors[kTensors + at]);
  }

 private:
  static constexpr size_t kInputs = kInputCount<Op>, kOutputs = std::size(Op::kOutputs);
  static constexpr size_t kTensors = 4 + kInputs;  // the pattern has four

  // The features that give the call its dtype and shape: those by column, or else the first.
  static constexpr size_t anchor_index() {
    size_t found = kInputs;
    for (size_t at = 0; at < kInputs; ++at) {
      const Operand input = operand_of<Op>(at);
      if (input.holds != Holds::kFeatures || input.is_optional) continue;
      if (found == kInputs || input.by == By::kColumn) found = at;
    }
    return found;
  }

  static ScalarType type_of(Holds holds, const Tensor& anchor, const Arguments<Backend>& args) {
    if (holds == Holds::kFeatures) return anchor.scalar_type();
    if (holds != Holds::kWinners) return args.accumulation_type();
    return args.accumulation_type() == ScalarType::Double ? ScalarType::Long : ScalarType::Int;
  }

  template <typename... Argument>
  static double setting_of(double (*setting)(Argument...), [[maybe_unused]] StableIValue* stack) {
    return setting(torch::stable::detail::to<Argument>(*stack)...);
  }
};

}  // namespace gcnkern
