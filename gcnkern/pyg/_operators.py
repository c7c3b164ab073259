"""The matrix of a propagation, sorted once although a layer may build its edges in every call."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph import reuse
from gcnkern._ops.operator import Operator
from gcnkern.pyg._call import kind_called, owners_of

Shape = tuple[int, int]

_FEWEST_KEPT = 2**14  # fewer weights are sorted faster than they are found again


def plain(index: Any) -> Tensor:
    """The tensor inside PyG's EdgeIndex or Index."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index  # type: ignore[no-any-return]


def of_list(edges: Tensor, reverse: bool, shape: Shape, weight: Any, x: Tensor) -> Operator:
    """`shape` counts receivers and senders. With `reverse`, row 1 of `edges` sends."""
    matrix = reuse.of_edges(edges, shape[::-1] if reverse else shape, owners=owners_of(edges))
    operator = _weighted(matrix, weight, accumulation_dtype(x.dtype))
    return operator.t() if reverse else operator


def of_ends(edges: Any, ends: Any, shape: Shape, weight: Any, x: Tensor) -> Operator:
    """Of the senders and receivers of `edges`, which usually are its two rows."""
    if isinstance(edges, Tensor) and edges.layout is torch.strided:
        rows = plain(edges).unbind()
        for reverse in (False, True):
            if all(map(Tensor.is_set_to, rows[::-1] if reverse else rows, ends)):
                return of_list(edges, reverse, shape, weight, x)
    owners = *(owners_of(edges) or [edges]), kind_called(), of_ends
    matrix = reuse.of_edges(torch.stack(ends), shape, owners=owners)
    return _weighted(matrix, weight, accumulation_dtype(x.dtype))


def _weighted(matrix: Any, weight: Tensor | None, dtype: torch.dtype) -> Operator:
    if weight is not None:
        if weight.shape[0] < _FEWEST_KEPT:
            return Operator(matrix.pattern, weight.to(dtype))
        # Each call brings a new tensor, so the layer's class stands in as its owner.
        matrix = matrix.with_weight(weight, "edge_weight", kind_called())
    return matrix.operator_in(dtype)  # type: ignore[no-any-return]
