"""The blocks of attention and of messages with edge features.

Tensors with a row for each edge are in the edge list's order. Head h owns the h-th run of
features / heads. Features and an `addend` share one dtype, and scores have its accumulation dtype.
With an addend, features have no leading dimensions. Only `reduce_heads` and `dots` take a shard.
"""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._backend.kernels import accumulation_dtype, cast
from gcnkern._ops import fallback, heads, leaky, products, reductions
from gcnkern._ops.define import Operation
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern


def summed_messages(
    pattern: Pattern, x: Tensor, weight: Tensor | None, addend: Tensor | None, relu: bool
) -> Tensor:
    """Each row's sum of weight * (x[column] + addend). A ReLU may go round that addition."""
    wide = accumulation_dtype(x.dtype)
    if weight is None:
        weight = x.new_ones(1, dtype=wide).expand(pattern.by_row.order.shape[0], 1)
    if addend is not None:
        settings = 0.0 if relu else 1.0, weight.shape[1], "scale"
        return leaky.derivative(pattern, x, None, addend, cast(weight, wide), None, *settings)
    if weight.shape[1:] == x.shape[1:] and weight.dtype is x.dtype:
        return heads.spmm(pattern, x, weight, None)
    return heads.spmm(pattern, x, cast(weight, wide), weight.shape[1])


def reduce_heads(pattern: Pattern, weight: Tensor, x: Tensor, reduce: str) -> Tensor:
    """For [edges, heads] weights. An extremum or a shard takes one head at a time."""
    wide = accumulation_dtype(x.dtype)
    if pattern.is_shard or reduce in ("max", "min"):
        pairs = zip(weight.unbind(1), _each_head(x, weight.shape[1]), strict=True)
        return torch.cat(
            [reductions.reduce(Operator(pattern, w.to(wide)), one, reduce) for w, one in pairs], -1
        )
    if reduce == "sum":
        return summed_messages(pattern, x, weight, None, False)
    sums = summed_messages(pattern, x.to(wide), weight, None, False)
    return fallback.row_means(pattern, sums).to(x.dtype)


def dots(pattern: Pattern, left: Tensor, right: Tensor, count: int | None) -> Tensor:
    """The sampled product, in the accumulation dtype, over all features or over each head."""
    if count is None:
        return products.sddmm(pattern, left, right)
    if not pattern.is_shard:
        return heads.sddmm(pattern, left, right, count)
    pairs = zip(_each_head(left, count), _each_head(right, count), strict=True)
    return torch.stack([products.sddmm(pattern, *pair) for pair in pairs], 1)


def _each_head(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return fallback.in_heads(x, count).unbind(-2)


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """Over each row's edges, for [edges] or [edges, heads] scores, in their own dtype."""
    if scores.dim() == 1:
        return edge_softmax(pattern, scores.unsqueeze(1)).squeeze(1)
    return cast(_softmax(pattern, cast(scores, accumulation_dtype(scores.dtype))), scores.dtype)


def _softmax_kernel(pattern: Pattern, scores: Tensor) -> Any:
    sums = kernels.softmax_sums(*pattern.by_row, scores, True)
    return kernels.softmax_shares(*pattern.by_column, scores, *sums)


# Its Jacobian is symmetric.
_softmax = Operation(
    "edge_softmax(Pattern, Tensor scores) -> Tensor",
    kernel=_softmax_kernel,
    fallback=fallback.edge_softmax,
    backward=lambda grad, call, _: {"scores": _softmax_change(call.pattern, call.result, grad)},
    needs={"scores": "result"},
    jvp=lambda change, call: _softmax_change(call.pattern, call.result, change.scores),
)


def _change_kernel(pattern: Pattern, shares: Tensor, change: Tensor) -> Any:
    offsets, _, plan, order = pattern.by_row
    means = kernels.feature_spmm(offsets, order, plan, order, shares, change)  # edges as columns
    return kernels.softmax_changes(*pattern.by_column, shares, change, means)


def _change_from_products(pattern: Pattern, shares: Tensor, change: Tensor) -> Tensor:
    ones = shares.new_ones(pattern.shape[1], shares.shape[1])
    means = heads.spmm(pattern, ones, shares * change, None)
    return shares * (change - heads.sddmm(pattern, means, ones, None))


_softmax_change: Operation = Operation(
    "softmax_change(Pattern, Tensor shares, Tensor change) -> Tensor",
    kernel=_change_kernel,
    fallback=_change_from_products,
)
