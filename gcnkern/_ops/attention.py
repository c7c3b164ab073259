"""The blocks of attention and of messages with edge features.

Tensors with a row for each edge are in the edge list's order. Head h owns the h-th run of
features / heads. Features and an `addend` share one dtype, and scores have its accumulation dtype.
"""

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._ops.pattern import Pattern


def _at(x: Tensor, index: Tensor, addend: Tensor | None = None) -> Tensor:
    rows = x.to(accumulation_dtype(x.dtype)).index_select(-2, index)
    return rows if addend is None else rows + addend


def summed_messages(
    pattern: Pattern, x: Tensor, weight: Tensor | None, addend: Tensor | None, relu: bool
) -> Tensor:
    """Each row's sum of weight * (x[column] + addend), perhaps with a ReLU round the brackets."""
    rows, columns = pattern.edges()
    messages = _at(x, columns, addend).relu() if relu else _at(x, columns, addend)
    if weight is not None:
        messages = (messages.unflatten(-1, (weight.shape[1], -1)) * weight[..., None]).flatten(-2)
    y = messages.new_zeros((*x.shape[:-2], pattern.shape[0], x.shape[-1]))
    return y.index_add(-2, rows, messages).to(x.dtype)


def head_dots(
    pattern: Pattern, left: Tensor, right: Tensor, addend: Tensor | None, heads: int
) -> Tensor:
    """[edges, heads]: left[row] . (right[column] + addend)."""
    rows, columns = pattern.edges()
    return (_at(left, rows) * _at(right, columns, addend)).unflatten(-1, (heads, -1)).sum(-1)


def additive_scores(
    pattern: Pattern,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None,
    vector: Tensor,
    slope: float,
    heads: int,
) -> Tensor:
    """[edges, heads]: vector . leaky_relu(left[row] + right[column] + addend)."""
    rows, columns = pattern.edges()
    active = torch.nn.functional.leaky_relu(_at(left, rows) + _at(right, columns, addend), slope)
    return (active * vector).unflatten(-1, (heads, -1)).sum(-1)


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """Over each row's edges, for [edges] or [edges, heads] scores, in their own dtype."""
    wide = scores.to(accumulation_dtype(scores.dtype))
    rows = pattern.edges()[0].long().view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    zeros = wide.new_zeros((pattern.shape[0], *scores.shape[1:]))
    lowest = zeros + torch.finfo(wide.dtype).min
    powers = (wide - lowest.scatter_reduce(0, rows, wide.detach(), "amax").gather(0, rows)).exp()
    sums = zeros.scatter_add(0, rows, powers)
    return (powers / sums.masked_fill(sums == 0, 1).gather(0, rows)).to(scores.dtype)
