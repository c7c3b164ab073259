"""The product and the sampled product with a number for each edge and head.

They are each other's derivatives. Head h owns the h-th run of features / heads, and the numbers are
[edges, heads] in the accumulation dtype. With `heads` None there is one for each feature, in the
features' own dtype.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback
from gcnkern._ops.define import Operation
from gcnkern._ops.pattern import Pattern


def _spmm_kernel(pattern: Pattern, x: Tensor, weight: Tensor, heads: int | None) -> Any:
    if heads is None:
        return kernels.feature_spmm(*pattern.by_row, weight.expand(*x.shape[:-2], -1, -1), x)
    return kernels.head_spmm(*pattern.by_row, weight, x)


def _spmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    return {
        "x": "x" in wanted and spmm(call.pattern.t(), grad, call.weight, call.heads),
        "weight": "weight" in wanted and sddmm(call.pattern, grad, call.x, call.heads),
    }


def _spmm_jvp(change: Any, call: Any) -> Tensor:
    through_x = spmm(call.pattern, change.x, call.weight, call.heads)
    return through_x + spmm(call.pattern, call.x, change.weight, call.heads)


spmm: Operation = Operation(
    "head_spmm(Pattern, Tensor x, Tensor weight, int? heads) -> Tensor",
    kernel=_spmm_kernel,
    fallback=fallback.head_spmm,
    backward=_spmm_backward,
    needs={"x": "weight", "weight": "x"},
    jvp=_spmm_jvp,
    signals="x",
)


def _sddmm_kernel(pattern: Pattern, left: Tensor, right: Tensor, heads: int | None) -> Any:
    if heads is None:
        products = kernels.feature_sddmm(*pattern.by_row, left, right)
        return products if left.dim() == 2 else products.flatten(0, -3).sum(0)
    return kernels.head_sddmm(*pattern.by_row, left, right, heads)


def _sddmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    return {
        "left": "left" in wanted and spmm(call.pattern, call.right, grad, call.heads),
        "right": "right" in wanted and spmm(call.pattern.t(), call.left, grad, call.heads),
    }


def _sddmm_jvp(change: Any, call: Any) -> Tensor:
    through_left = sddmm(call.pattern, change.left, call.right, call.heads)
    return through_left + sddmm(call.pattern, call.left, change.right, call.heads)


sddmm: Operation = Operation(
    "head_sddmm(Pattern, Tensor left, Tensor right, int? heads) -> Tensor",
    kernel=_sddmm_kernel,
    fallback=fallback.head_sddmm,
    backward=_sddmm_backward,
    needs={"left": "right", "right": "left"},
    jvp=_sddmm_jvp,
)
