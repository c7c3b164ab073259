"""The fused product and the sampled product, which are each other's derivatives.

Weights and bias already have the features' accumulation dtype.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback
from gcnkern._ops.define import Operation
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, identity_pattern
from gcnkern._ops.renumbering import planned


def spmm(
    operator: Operator,
    x: Tensor,
    p: Tensor | None = None,
    q: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 1.0,
    mean: bool = False,
) -> Tensor:
    """alpha * operator @ x + beta * p + gamma * q + bias.

    With `mean`, which takes no diagonal, each row's sum is divided by its number of entries.
    """
    return step(operator, x, p, q, bias, alpha, beta, gamma, mean)


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    """For each node, the dot product of its features, summed in the accumulation dtype."""
    return sddmm(identity_pattern(left.shape[-2], left.device), left, right)


def as_bias(bias: Tensor | None, x: Tensor) -> Tensor | None:
    """In the dtype in which a product of `x` adds it."""
    return None if bias is None else kernels.cast(bias, kernels.accumulation_dtype(x.dtype))


def bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum(list(range(grad.dim() - 1)), dtype=kernels.accumulation_dtype(grad.dtype))


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1.0 else tensor * factor


def _row_means(pattern: Pattern, sums: Tensor) -> Tensor:
    """For a half type, a product spares the float32 copy that torch's division makes."""
    if sums.element_size() > 2:
        return fallback.row_means(pattern, sums)
    shares = pattern.row_sizes().clamp(min=1).float().reciprocal()
    return spmm(Operator(identity_pattern(sums.shape[-2], sums.device), shares), sums)


def _spmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    operator, x, alpha = call.operator, call.x, call.alpha
    to_sums = _row_means(operator.pattern, grad) if call.mean else grad
    return {
        "weight": "weight" in wanted and _scaled(sddmm(operator.pattern, to_sums, x), alpha),
        "diagonal": "diagonal" in wanted and _scaled(row_dots(grad, x), alpha),
        "x": "x" in wanted and spmm(operator.t(), to_sums, alpha=alpha),
        "p": "p" in wanted and _scaled(grad, call.beta),
        "q": "q" in wanted and _scaled(grad, call.gamma),
        "bias": "bias" in wanted and bias_gradient(grad),
    }


def _spmm_jvp(change: Any, call: Any) -> Tensor:
    factors = call.alpha, call.beta, call.gamma, call.mean
    through_terms = spmm(call.operator, change.x, change.p, change.q, change.bias, *factors)
    return spmm(change.operator, call.x, through_terms, alpha=call.alpha, mean=call.mean)


step = Operation(
    "spmm(Operator, Tensor x, Tensor? p=None, Tensor? q=None, Tensor? bias=None,"
    " float alpha=1.0, float beta=1.0, float gamma=1.0, bool mean=False) -> Tensor",
    kernel=lambda operator, x, *terms: kernels.spmm(*planned(operator, x), x, *terms),
    fallback=fallback.spmm,
    backward=_spmm_backward,
    needs={"operator": "x", "x": "operator"},
    jvp=_spmm_jvp,
    signals="x p q",
    shard=lambda operator, *terms: operator.pattern.spmm(operator, *terms),
)


def _sddmm_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    operator = Operator(call.pattern, grad)
    return {
        "left": "left" in wanted and spmm(operator, call.right),
        "right": "right" in wanted and spmm(operator.t(), call.left),
    }


def _sddmm_jvp(change: Any, call: Any) -> Tensor:
    pattern = call.pattern
    return sddmm(pattern, change.left, call.right) + sddmm(pattern, call.left, change.right)


# For each edge in the list's order, the dot product of left[row] and right[column].
sddmm: Operation = Operation(
    "sddmm(Pattern, Tensor left, Tensor right) -> Tensor",
    kernel=lambda pattern, left, right: kernels.sddmm(*pattern.by_row, left, right),
    fallback=fallback.sddmm,
    backward=_sddmm_backward,
    needs={"left": "right", "right": "left"},
    jvp=_sddmm_jvp,
    shard=lambda pattern, left, right: pattern.sddmm(left, right),
)
