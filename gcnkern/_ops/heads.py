"""The product and the sampled product with a number for each edge and head.

They are each other's derivatives. Head h owns the h-th run of features / heads, and the numbers are
[edges, heads] in the accumulation dtype. With `heads` None there is one for each feature, in the
features' own dtype.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import devices, kernels
from gcnkern._ops import fallback
from gcnkern._ops.define import Operation
from gcnkern._ops.pattern import Pattern

_FEWEST_STREAMED = 2**15  # the numbers of fewer edges stay in the cache


def streams_by_column(pattern: Pattern) -> bool:
    """Whether a walk of the transpose would meet the edges in the list's order, as is usual."""
    side = pattern.by_column_if_sorted
    if side is None or side.order.shape[0] < _FEWEST_STREAMED:
        return False
    return devices.is_free_to_read(side.order) and int(side.order[:256].diff().median()) == 1


def _spmm_kernel(pattern: Pattern, x: Tensor, weight: Tensor, heads: int | None) -> Any:
    if heads is None:
        return kernels.feature_spmm(*pattern.by_row, weight.expand(*x.shape[:-2], -1, -1), x)
    return kernels.head_spmm(*pattern.by_row, weight, x)


def _sddmm_kernel(pattern: Pattern, left: Tensor, right: Tensor, heads: int | None) -> Any:
    if streams_by_column(pattern):  # both sides give the same bits
        pattern, left, right = pattern.t(), right, left
    if heads is None:
        products = kernels.feature_sddmm(*pattern.by_row, left, right)
        return products if left.dim() == 2 else products.flatten(0, -3).sum(0)
    return kernels.head_sddmm(*pattern.by_row, left, right, heads)


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    """The gradient takes the place of the operand that the operation lacks."""
    pattern, right, heads = call.pattern, call.right, call.heads
    left, weight = getattr(call, "left", grad), getattr(call, "weight", grad)
    return {
        "left": "left" in wanted and spmm(pattern, right, weight, heads),
        "right": "right" in wanted and spmm(pattern.t(), left, weight, heads),
        "weight": "weight" in wanted and sddmm(pattern, left, right, heads),
    }


def _jvp(change: Any, call: Any) -> Any:
    product, (pattern, first, second, heads) = sddmm if hasattr(call, "left") else spmm, call[:4]
    return product(pattern, change[1], second, heads) + product(pattern, first, change[2], heads)


spmm: Operation = Operation(
    "head_spmm(Pattern, Tensor right, Tensor weight, int? heads) -> Tensor",
    kernel=_spmm_kernel,
    fallback=fallback.head_spmm,
    backward=_backward,
    needs={"right": "weight", "weight": "right"},
    jvp=_jvp,
    signals="right",
)
sddmm: Operation = Operation(
    "head_sddmm(Pattern, Tensor left, Tensor right, int? heads) -> Tensor",
    kernel=_sddmm_kernel,
    fallback=fallback.head_sddmm,
    backward=_backward,
    needs={"left": "right", "right": "left"},
    jvp=_jvp,
)
