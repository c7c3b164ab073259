"""Messages and scores with a sum under a leaky ReLU, which a slope of 1 leaves out.

Each operation is the derivative of one sum over edges and features by one of its operands:

    weight[edge, head] * scale[row] * leaky_relu(left[row] + right[column] + addend[edge])

Nothing has leading dimensions, and an absent term is zero. The fallback gives higher derivatives.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback, heads
from gcnkern._ops.define import Operation, shape_of
from gcnkern._ops.pattern import Pattern

_TERMS = "Tensor? left, Tensor? right, Tensor? addend, float slope"
_GATES = "left right addend"


def _filled(pattern: Pattern, *terms: Tensor | None) -> list[Tensor]:
    like = next(term for term in terms if term is not None)
    zeros, counts = like.new_zeros(like.shape[1]), (*pattern.shape, pattern.by_row.order.shape[0])
    pairs = zip(terms, counts, strict=True)
    return [zeros.expand(count, -1) if term is None else term for term, count in pairs]


def _to_terms(weight: Tensor, scale: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    pattern, _, left, right, addend, slope = call[:6]
    transposed, found = (pattern.t(), weight, scale, right, left, addend, slope), {}
    if "left" in wanted:
        ones = scale.new_ones(scale.shape[1]).expand(pattern.shape[1], -1)
        found["left"] = scale * _gated(pattern, weight, ones, left, right, addend, slope, False)
    if "right" in wanted and slope == 1:
        found["right"] = heads.spmm(pattern.t(), scale, weight, weight.shape[1])
    elif "right" in wanted:
        found["right"] = _gated(*transposed, False)
    return found | {"addend": "addend" in wanted and _gated(*transposed, True)}


def _spmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    found = _to_terms(call.weight, grad, call, wanted)
    count = shape_of(call.weight)[1]
    return found | {"weight": "weight" in wanted and sddmm(call.pattern, grad, *call[2:6], count)}


# By the scale.
spmm: Operation = Operation(
    f"leaky_spmm(Pattern, Tensor weight, {_TERMS}) -> Tensor",
    kernel=lambda pattern, weight, left, right, addend, slope: kernels.leaky_spmm(
        *pattern.by_row, weight, *_filled(pattern, left, right, addend), slope
    ),
    fallback=fallback.leaky_spmm,
    backward=_spmm_backward,
    needs={"weight": _GATES, **dict.fromkeys(_GATES.split(), f"weight {_GATES}")},
)


def _sddmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    to_scale = "scale" in wanted and spmm(call.pattern, grad, *call[2:6])
    return {"scale": to_scale, **_to_terms(grad, call.scale, call, wanted)}


# By the weight.
sddmm: Operation = Operation(
    f"leaky_sddmm(Pattern, Tensor scale, {_TERMS}, int heads) -> Tensor",
    kernel=lambda pattern, scale, left, right, addend, *settings: kernels.leaky_sddmm(
        *pattern.by_row, scale, *_filled(pattern, left, right, addend), *settings
    ),
    fallback=fallback.leaky_sddmm,
    backward=_sddmm_backward,
    needs={"scale": _GATES, **dict.fromkeys(_GATES.split(), f"scale {_GATES}")},
)


def _gated_kernel(pattern: Pattern, weight: Tensor, scale: Tensor, *rest: Any) -> Any:
    *terms, slope, by_addend = rest
    native = kernels.gated_sddmm if by_addend else kernels.gated_spmm
    return native(*pattern.by_row, weight, scale, *_filled(pattern, *terms), slope)


# By `left` or the addend, where the scale is by column.
_gated = Operation(
    f"gated(Pattern, Tensor weight, Tensor scale, {_TERMS}, bool by_addend) -> Tensor",
    kernel=_gated_kernel,
    fallback=fallback.gated,
)
