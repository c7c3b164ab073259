"""Finds the Matrix that was already prepared for a tensor, so that a call need not rebuild it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache, _checks
from gcnkern._backend import devices
from gcnkern._graph import sparse_input
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.pattern import Ends, build_pattern, prepare


def of_edges(
    edge_index: Any, shape: tuple[int, int], sums_columns: bool = False, owners: Sequence[Any] = ()
) -> Matrix:
    """Of an edge list, unweighted. `sums_columns` tells that its degrees go by sender.

    It is kept while the list lives, or for one that is made anew for each call, while `owners` do.
    """
    # A plain tensor is checked when it is prepared, and needs no check while it stays the same.
    edges = edge_index if type(edge_index) is Tensor else _checks.check_edge_index(edge_index)
    if not devices.has_values(edges):  # each replay of a capture must read the list anew
        return Matrix(build_pattern(_checks.check_edge_index(edges), shape, "edge_index"), False)
    stream = devices.stream_of(edges)
    transposes = torch.is_grad_enabled() or (sums_columns and stream is not None)
    stamp = shape, stream
    return _cache.recall(owners or (edges,), stamp, (edges,), _kept, edges, shape, transposes)


def of_sparse(matrix: Tensor, name: str, owners: Sequence[Any] = ()) -> Matrix:
    """Of a sparse tensor. Its pattern outlives a change of values, as dropout makes."""
    first, second, values = sparse_input.torch_parts(matrix, name)
    structure = _by_contents(
        lambda: owners or (second.untyped_storage(),),
        matrix.layout,
        (first, second, values),
        lambda: sparse_input.torch_ends(matrix, first, second, name),
        (matrix.shape[0], matrix.shape[1]),
        name,
    )
    # A weak reference to the tensor itself would keep torch from swapping it.
    has_storage = devices.has_values(values)
    owner = owners[-1] if owners else values.untyped_storage() if has_storage else None
    return structure.with_weight(values, f"{name}.values()", owner)


def of_sparse_tensor(matrix: Any, name: str, keeps_values: bool) -> Matrix:
    """torch_sparse's SparseTensor, read through its methods so that we need not import it."""
    rows, columns, values = matrix.coo()
    shape, parts = tuple(matrix.sparse_sizes()), (rows, columns, columns)
    structure = _by_contents(lambda: (columns,), None, parts, lambda: (columns, rows), shape, name)
    if values is None or not keeps_values:
        return structure
    return structure.with_weight(values, f"{name}'s values")


def _by_contents(
    owners: Callable[[], Sequence[Any]],
    layout: Hashable,
    parts: Sequence[Tensor],
    ends: Callable[[], Ends],
    shape: tuple[int, int],
    name: str,
) -> Matrix:
    *indices, values = parts
    if not devices.has_values(values):
        return Matrix(build_pattern(ends(), shape, name), False)
    stamp, trains = (layout, shape, devices.stream_of(values)), torch.is_grad_enabled()
    return _cache.recall(
        owners(), stamp, indices, lambda: Matrix(prepare(ends(), shape, name, trains), True)
    )


def _kept(edges: Tensor, shape: tuple[int, int], transposes: bool) -> Matrix:
    return Matrix(prepare(_checks.check_edge_index(edges), shape, "edge_index", transposes), True)
