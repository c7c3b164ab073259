"""The formulas on gathered features that the kernels compute, and how each step changes one.

A function returns None where its result would be no such formula. Nobody may edit the tensors
that it is given.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from gcnkern._backend.kernels import accumulation_dtype, cast
from gcnkern._ops import attention, fallback, leaky
from gcnkern.pyg import _operators


class Gather(NamedTuple):
    source: Tensor
    ends: Tensor  # one node for each edge

    def rows(self, dtype: torch.dtype) -> Tensor:
        return cast(self.source.reshape(self.source.shape[0], -1), dtype)


class Form(NamedTuple):
    """leaky_relu(the sum of `terms` + addend, slope) * vector * partner * weight.

    Each edge's features count as one flat row, so a view changes only `shape`. If the edges are
    not the first axis, there is only one term and one weight for each edge.
    """

    edges: Any  # the graph that the layer gave to PyG
    dim: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    terms: tuple[Gather, ...]
    addend: Tensor | None = None  # [edges, features]
    slope: float | None = None
    vector: Tensor | None = None  # [features], with two terms only
    partner: Gather | None = None  # with one term and no slope only
    weight: Tensor | None = None  # [edges or 1, heads]

    @property
    def device(self) -> torch.device:
        return self.terms[0].source.device

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.shape[self.dim]

    @property
    def is_sum(self) -> bool:
        return all(part is None for part in (self.slope, self.vector, self.partner, self.weight))

    @property
    def is_gather(self) -> bool:
        """Perhaps with a weight."""
        return len(self.terms) == 1 and self.addend is None and self.partner is None


def plus(form: Form, other: Any) -> Form | None:
    if form.dim or not form.is_sum or getattr(other, "shape", None) != form.shape:
        return None
    terms, dtype = form.terms, torch.promote_types(form.dtype, other.dtype)
    if not isinstance(other, Form):
        addend: Any = cast(other.reshape(form.shape[0], -1), dtype)
    elif other.dim == 0 and other.is_sum and len(terms) == len(other.terms) == 1:
        terms, addend = terms + other.terms, other.addend
    else:
        return None
    if form.addend is not None:
        addend = form.addend if addend is None else form.addend + addend
    return form._replace(terms=terms, addend=addend, dtype=dtype)


def activated(form: Form, slope: float) -> Form | None:
    if not form.is_sum:
        return None
    if not form.is_gather:
        return form._replace(slope=slope)
    source, ends = form.terms[0]
    source = leaky_relu(source.clone(), slope) if slope else source.relu()
    return form._replace(terms=(Gather(source, ends),))


def times(form: Form, factor: Any, divides: bool = False) -> Form | None:
    if isinstance(factor, Form):
        return None if divides else _product(form, factor)
    if not isinstance(factor, Tensor):
        factor = form.terms[0].source.new_full((), factor, dtype=accumulation_dtype(form.dtype))
    # Broadcasting aligns the last axes, and a tensor without any promotes as a number does.
    shape = (1,) * (len(form.shape) - factor.dim()) + factor.shape
    dtype = torch.promote_types(form.dtype, factor.dtype) if factor.dim() else form.dtype
    sizes = zip(shape, form.shape, strict=False)
    if len(shape) > len(form.shape) or any(size not in (1, wanted) for size, wanted in sizes):
        return None
    rows = shape[form.dim]
    heads = factor.numel() // rows
    if heads > 1 and form.dim:
        return None
    is_vector = heads > 1 and rows == 1
    stays_narrow = heads == form.width > 1 and not divides  # a wider copy would be large
    factor = cast(factor, dtype if is_vector or stays_narrow else accumulation_dtype(dtype))
    factor = factor.reciprocal() if divides else factor
    if is_vector:
        vector = factor.expand(1, *form.shape[1:]).reshape(-1)
        return _times_vector(form._replace(dtype=dtype), vector)
    last = max(axis for axis, size in enumerate(shape) if size > 1) if heads > 1 else 0
    if shape[1:last] != form.shape[1:last]:  # the features of a head would not be one run
        return None
    return form._replace(dtype=dtype, weight=_joined(form.weight, factor.reshape(rows, heads)))


def _times_vector(form: Form, vector: Tensor) -> Form | None:
    if len(form.terms) == 2:
        return form._replace(vector=vector if form.vector is None else form.vector * vector)
    if form.partner is None and not form.is_gather:
        return None
    side = form.partner or form.terms[0]
    side = Gather(side.rows(form.dtype).clone() * vector, side.ends)
    return form._replace(partner=side) if form.partner else form._replace(terms=(side,))


def _product(left: Form, right: Form) -> Form | None:
    left, right = (left, right) if left.is_gather else (right, left)
    if left.dim or right.dim or left.shape != right.shape or not left.is_gather:
        return None
    if len(right.terms) > 1 or right.partner is not None or right.slope is not None:
        return None
    dtype, weight = torch.promote_types(left.dtype, right.dtype), _joined(left.weight, right.weight)
    return right._replace(partner=left.terms[0], dtype=dtype, weight=weight)


def _joined(first: Tensor | None, second: Tensor | None) -> Any:
    """The product of two weights, with as many heads as both need."""
    if first is None or second is None:
        return second if first is None else first
    heads = math.lcm(first.shape[1], second.shape[1])
    first, second = (
        one if one.shape[1] in (1, heads) else one.repeat_interleave(heads // one.shape[1], 1)
        for one in (first, second)
    )
    return first * second


def scores(form: Form, heads: int) -> Any:
    """[edges, heads]: the sum over each head's features. Raises IndexError for a bad node."""
    dtype, weight, right = form.dtype, form.weight, form.terms[-1]
    if form.dim or (weight is not None and heads % weight.shape[1]):
        return None
    if form.is_gather:
        sums = right.rows(dtype).unflatten(1, (heads, -1)).sum(2, dtype=accumulation_dtype(dtype))
        return _joined(sums.index_select(0, right.ends), weight)
    if form.partner is None and len(form.terms) == 1:
        return None
    left = form.partner or form.terms[0]
    shape = left.source.shape[0], right.source.shape[0]
    pattern = _operators.pattern_of(form.edges, (right.ends, left.ends), shape)
    addend = None if form.addend is None else cast(form.addend, dtype)
    first, second = left.rows(dtype), right.rows(dtype)
    if form.partner is not None and addend is None:
        return _joined(attention.dots(pattern, first, second, heads), weight)
    vector = first.new_ones(form.width) if form.vector is None else cast(form.vector, dtype)
    scale, term = (vector.unsqueeze(0), first) if form.partner is None else (first, None)
    settings = 1.0 if form.slope is None else float(form.slope), heads, "weight"
    return _joined(leaky.derivative(pattern, second, term, addend, None, scale, *settings), weight)


def is_reducible(form: Form, reduction: str) -> bool:
    is_message = len(form.terms) == 1 and form.partner is None and not form.slope
    return is_message and (reduction in ("sum", "mean") or _is_matrix_product(form))


def _is_matrix_product(form: Form) -> bool:
    return form.addend is None and (form.weight is None or form.weight.shape[1] == 1)


def reduced(form: Form, receivers: Tensor, nodes: int, reduction: str, is_shared: bool) -> Any:
    """The aggregated messages. Raises IndexError for a bad node."""
    (source, senders), weight, dim = form.terms[0], form.weight, form.dim
    graph = form.edges, (senders, receivers), (nodes, source.shape[dim])
    weight = None if weight is None else weight.expand(senders.shape[0], -1)
    if _is_matrix_product(form):
        x = cast(source, form.dtype)
        operator = _operators.of_ends(*graph, None if weight is None else weight.squeeze(1), x)
        out = _operators.reduce(operator, x, dim, reduction, is_shared)
        return out if dim or out.shape[1:] == form.shape[1:] else out.view(-1, *form.shape[1:])
    # A half type could overflow before the division.
    dtype = form.dtype if reduction == "sum" else accumulation_dtype(form.dtype)
    pattern, x = _operators.pattern_of(*graph), form.terms[0].rows(dtype)
    if is_shared and torch.is_grad_enabled():
        x = x.clone()  # PyG's backward reads no x, so layers feel free to edit it
    addend = None if form.addend is None else cast(form.addend, dtype)
    out = attention.summed_messages(pattern, x, weight, addend, form.slope is not None)
    out = out if reduction == "sum" else fallback.row_means(pattern, out).to(form.dtype)
    return out.view(nodes, *form.shape[1:])
