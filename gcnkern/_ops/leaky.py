"""Messages and scores with a sum under a leaky ReLU, which a slope of 1 leaves out.

They and their gradients are the derivatives of one sum over edges and features:

    weight[edge, head] * scale[row] * leaky_relu(left[row] + right[column] + addend[edge])

`by` names the operand to differentiate by, which may be None if it is the weight or the scale. An
absent term is zero. With a `left`, the scale is one row for all. Nothing has leading dimensions.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback
from gcnkern._ops.define import Operation
from gcnkern._ops.heads import streams_by_column
from gcnkern._ops.pattern import Pattern

_OPERANDS = "right left addend weight scale"
_SCHEMA = (
    "(Pattern, Tensor right, Tensor? left, Tensor? addend, Tensor? weight, Tensor? scale,"
    " float slope, int heads, str by) -> Tensor"
)


def _kernel(pattern: Pattern, *operands: Any) -> Any:
    right, left, addend, weight, scale, slope, heads, by = operands
    if by == "scale":
        return kernels.leaky_spmm(*pattern.by_row, weight, left, right, addend, slope)
    is_free = by == "weight" and left is not None  # both sides give the same bits
    if by in ("right", "addend") or (is_free and streams_by_column(pattern)):
        pattern, left, right = pattern.t(), right, left
    if by == "weight":
        scale = scale.expand(pattern.shape[0], -1)
        return kernels.leaky_sddmm(*pattern.by_row, scale, left, right, addend, slope, heads)
    scale = scale.expand(pattern.shape[1], -1)
    if slope == 1 and by != "addend":
        return kernels.head_spmm(*pattern.by_row, weight, scale)
    walk = kernels.gated_sddmm if by == "addend" else kernels.gated_spmm
    return walk(*pattern.by_row, weight, scale, left, right, addend, slope)


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    """The sum is linear in the weight and in the scale, whose place the gradient takes."""
    operands = call._replace(**{call.by: grad})[:8]
    return {by: _gradient(*operands, by) for by in sorted(wanted)}


# By the weight or the scale.
derivative = Operation(
    f"leaky{_SCHEMA}",
    kernel=_kernel,
    fallback=fallback.leaky,
    backward=_backward,
    needs=dict.fromkeys(_OPERANDS.split(), _OPERANDS),
)
_gradient = Operation(f"leaky_gradient{_SCHEMA}", kernel=_kernel, fallback=fallback.leaky)
