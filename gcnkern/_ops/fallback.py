"""The operations in plain torch, for where the native kernels cannot run.

Unlike the kernels, these allocate buffers of edges x features.
"""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern


def moved_dim(x: Tensor, source: int, destination: int) -> Tensor:
    """For a negative dimension, torch's older ONNX exporter writes a file that nothing loads."""
    return x.movedim(source % x.dim(), destination % x.dim())


def spmm(
    operator: Operator,
    x: Tensor,
    p: Tensor | None,
    q: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    gamma: float,
    mean: bool = False,
) -> Tensor:
    rows, columns = operator.pattern.edges()
    wide = x.to(accumulation_dtype(x.dtype))
    messages = wide.index_select(-2, columns) * operator.weight.unsqueeze(-1)
    y = _row_sums(operator.pattern, rows, messages)
    if mean:
        y = row_means(operator.pattern, y)
    if operator.diagonal is not None:
        y = y + operator.diagonal.unsqueeze(-1) * wide
    y = alpha * y
    for addend, factor in ((p, beta), (q, gamma), (bias, 1.0)):
        if addend is not None:
            y = y + factor * addend.to(y.dtype)
    return y.to(x.dtype)


def sddmm(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = pattern.edges()
    products = _rows_at(left, rows) * _rows_at(right, columns)
    return torch.sum(products, [*range(left.dim() - 2), -1])


def row_means(pattern: Pattern, sums: Tensor) -> Tensor:
    """Each row of `sums` over its number of entries, if any, in the accumulation dtype."""
    counts = pattern.row_sizes().clamp(min=1).to(accumulation_dtype(sums.dtype))
    return sums / counts.unsqueeze(-1)


def extremum(operator: Operator, x: Tensor, smallest: bool) -> Tensor:
    rows, columns = operator.pattern.edges()
    weight, edges = operator.weight.detach().unsqueeze(-1), rows.shape[0]
    messages = x.detach().index_select(-2, columns) * (-weight if smallest else weight)
    rows = rows.long().unsqueeze(-1).expand_as(messages)
    shape = *x.shape[:-2], operator.pattern.shape[0], x.shape[-1]
    peaks = messages.new_full(shape, -torch.inf).scatter_reduce(-2, rows, messages, "amax")
    # The lowest rank wins: that of the first NaN, or else of the first edge to reach the peak.
    place = torch.arange(edges, device=x.device).unsqueeze(-1)
    ranks = torch.where(messages == peaks.gather(-2, rows), place, edges)
    ranks = torch.where(messages.isnan(), place - edges, ranks)
    lowest = ranks.new_full(shape, edges).scatter_reduce(-2, rows, ranks, "amin")
    lowest = lowest.view(shape)  # the older ONNX exporter takes it to be flat
    return winner_derivative(operator, torch.where(lowest < 0, lowest + edges, lowest), None, x)


def winner_derivative(operator: Operator, winners: Tensor, received: Any, sent: Any) -> Tensor:
    """As in `reductions`. An empty row names the edge after the last, here from an added node."""
    pad, by_row, flat = torch.nn.functional.pad, operator.pattern.by_row, winners.flatten().long()
    columns = pad(by_row.in_list_order(by_row.columns) + 1, (0, 1)).long()[flat].view_as(winners)
    weights = pad(operator.weight, (0, 1))
    if sent is None:
        terms = weights.index_select(0, flat).view_as(winners) * received
        sums = terms.new_zeros((*terms.shape[:-2], operator.pattern.shape[1] + 1, terms.shape[-1]))
        return sums.scatter_add(-2, columns, terms)[..., 1:, :].to(received.dtype)
    won = pad(sent.to(weights.dtype), (0, 0, 1, 0)).gather(-2, columns)
    if received is None:
        return (weights.index_select(0, flat).view_as(winners) * won).to(sent.dtype)
    terms = (received * won).reshape(flat.shape)
    return terms.new_zeros(weights.shape).scatter_add(0, flat, terms)[:-1]  # type: ignore[no-any-return]


def _rows_at(x: Tensor, index: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype)).index_select(-2, index)


def _row_sums(pattern: Pattern, rows: Tensor, messages: Tensor) -> Tensor:
    y = messages.new_zeros((*messages.shape[:-2], pattern.shape[0], messages.shape[-1]))
    return y.scatter_add(-2, rows.long().unsqueeze(-1).expand_as(messages), messages)


def in_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def _weighted(messages: Tensor, weight: Tensor) -> Tensor:
    return (in_heads(messages, weight.shape[1]) * weight.unsqueeze(-1)).reshape(messages.shape)


def head_spmm(pattern: Pattern, x: Tensor, weight: Tensor, heads: int | None) -> Tensor:
    rows, columns = pattern.edges()
    sent = _rows_at(x, columns)
    messages = sent * weight if heads is None else _weighted(sent, weight)
    return _row_sums(pattern, rows, messages).to(x.dtype)


def head_sddmm(pattern: Pattern, left: Tensor, right: Tensor, heads: int | None) -> Tensor:
    rows, columns = pattern.edges()
    products = _rows_at(left, rows) * _rows_at(right, columns)
    products = products if left.dim() == 2 else products.sum(list(range(left.dim() - 2)))
    return products.to(left.dtype) if heads is None else in_heads(products, heads).sum(-1)


def leaky(pattern: Pattern, *operands: Any) -> Tensor:
    right, left, addend, weight, scale, slope, heads, by = operands
    rows, columns = pattern.edges()
    gate = _rows_at(right, columns)
    gate = gate if left is None else gate + _rows_at(left, rows)
    gate = gate if addend is None else gate + addend
    scale = scale if by == "scale" else _rows_at(scale.expand(pattern.shape[0], -1), rows)
    value = gate if by in ("weight", "scale") else scale
    leaked = torch.where(gate <= 0, value * slope if slope else 0, value)
    if by == "weight":
        return in_heads(scale * leaked, heads).sum(-1)
    terms, side = _weighted(leaked, weight), (pattern, rows)
    side = (pattern.t(), columns) if by == "right" else side
    return (terms if by == "addend" else _row_sums(*side, terms)).to(right.dtype)


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    rows = pattern.edges()[0]
    lowest = scores.new_full((pattern.shape[0], scores.shape[1]), torch.finfo(scores.dtype).min)
    places = rows.long().unsqueeze(-1).expand_as(scores)
    peaks = lowest.scatter_reduce(0, places, scores.detach(), "amax")
    peaks = peaks.view(lowest.shape)  # the older ONNX exporter takes it to be flat
    powers = (scores - _rows_at(peaks, rows)).exp()
    sums = _row_sums(pattern, rows, powers)
    return powers / _rows_at(sums.masked_fill(sums == 0, 1), rows)
