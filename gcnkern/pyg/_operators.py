"""The matrix of a propagation, sorted once although a layer may build its edges in every call."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._checks import PLAIN_TENSORS, is_plain_dense
from gcnkern._graph import reuse
from gcnkern._ops import reductions
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, prepare
from gcnkern.pyg._call import kind_called, owners_of

Shape = tuple[int, int]

_FEWEST_KEPT = 2**14  # fewer weights are sorted faster than they are found again


def plain(index: Any) -> Tensor:
    """The tensor inside PyG's EdgeIndex or Index."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index  # type: ignore[no-any-return]


def is_list_for(edges: Any, x: Any) -> bool:
    """Whether these are a plain edge list and a plain matrix of features, on one device."""
    return (
        is_plain_dense(edges)
        and is_plain_dense(x)
        and edges.dim() == x.dim() == 2
        and (edges.dtype, edges.shape[0], edges.device) == (torch.int64, 2, x.device)
    )


def is_vector_for(weight: Any, edges: Tensor, x: Tensor) -> bool:
    return (
        type(weight) in PLAIN_TENSORS
        and (weight.layout, weight.dtype, weight.device) == (x.layout, x.dtype, x.device)
        and weight.shape == edges.shape[1:]
    )


def of_list(edges: Tensor, reverse: bool, shape: Shape, weight: Any, x: Tensor) -> Operator:
    """`shape` counts receivers and senders. With `reverse`, row 1 of `edges` sends."""
    return _weighted(*_sorted_list(edges, reverse, shape), weight, x)


def of_ends(edges: Any, ends: Any, shape: Shape, weight: Any, x: Tensor) -> Operator:
    """Of the senders and receivers of `edges`, which usually are its two rows."""
    return _weighted(*_sorted_ends(edges, ends, shape), weight, x)


def pattern_of(edges: Any, ends: Any, shape: Shape) -> Pattern:
    matrix, reverse = _sorted_ends(edges, ends, shape)
    return matrix.pattern.t() if reverse else matrix.pattern  # type: ignore[no-any-return]


def groups_of(index: Tensor, count: int) -> Pattern:
    """Whose rows are the entries that have the same index."""
    owners, stamp = (*(owners_of(index) or [index]), groups_of), (count, devices.stream_of(index))
    return _cache.recall(owners, stamp, [index], _groups, index, count)


def _groups(index: Tensor, count: int) -> Pattern:
    """Each column is a run of the list, so a walk of the transpose takes the entries in turn."""
    runs = torch.arange(index.shape[0], dtype=index.dtype, device=index.device) >> 6
    return prepare((runs, index), (count, (index.shape[0] + 63) >> 6), "index")


def _sorted_list(edges: Tensor, reverse: bool, shape: Shape) -> tuple[Any, bool]:
    shape = shape[::-1] if reverse else shape
    return reuse.of_edges(edges, shape, owners=owners_of(edges)), reverse


def _sorted_ends(edges: Any, ends: Any, shape: Shape) -> tuple[Any, bool]:
    if isinstance(edges, Tensor) and edges.layout is torch.strided:
        rows = plain(edges).unbind()
        for same in (Tensor.is_set_to, _is_copy):
            for reverse in (False, True):
                if all(map(same, ends, rows[::-1] if reverse else rows)):
                    return _sorted_list(edges, reverse, shape)
    owners = *(owners_of(edges) or [edges]), kind_called(), of_ends
    return reuse.of_edges(torch.stack(ends), shape, owners=owners), False


def _is_copy(end: Tensor, row: Tensor) -> bool:
    return end.is_set_to(row) or _cache.is_unchanged(end, row)


def _weighted(matrix: Any, reverse: bool, weight: Tensor | None, x: Tensor) -> Operator:
    dtype = accumulation_dtype(x.dtype)
    if weight is None:
        operator: Operator = matrix.operator_in(dtype)
    elif weight.shape[0] < _FEWEST_KEPT:
        operator = Operator(matrix.pattern, weight.to(dtype))
    else:  # each call brings a new tensor, so the layer's class stands in as its owner
        operator = matrix.with_weight(weight, "edge_weight", kind_called()).operator_in(dtype)
    return operator.t() if reverse else operator


def reduce(operator: Operator, x: Tensor, dim: int, reduction: str, is_shared: bool = True) -> Any:
    """Over the nodes at `dim` of `x`."""
    saves_x = operator.weight.requires_grad or reduction in ("max", "min")
    if is_shared and saves_x and torch.is_grad_enabled():
        x = x.clone()  # PyG's backward reads no x, so layers feel free to edit it
    if dim == x.dim() - 2:
        return reductions.reduce(operator, x, reduction)
    out = reductions.reduce(operator, x.reshape(*x.shape[: dim + 1], -1), reduction)
    return out.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
