"""The matrix of a propagation, sorted once although a layer may build its edges in every call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import version_of
from gcnkern._graph import reuse, sparse_input
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Ends, prepare
from gcnkern.pyg._call import Call

Shape = tuple[int, int]

_FEWEST_KEPT = 2**14  # fewer weights are sorted faster than they are found again


def plain(index: Any) -> Tensor:
    """The tensor inside PyG's EdgeIndex or Index."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index  # type: ignore[no-any-return]


def of_list(
    call: Call, edges: Tensor, reverse: bool, shape: Shape, weight: Tensor | None, x: Tensor
) -> Operator:
    """`shape` counts receivers and senders. With `reverse`, row 1 of `edges` sends."""
    shape, data = shape[::-1] if reverse else shape, plain(edges)
    if call.origin_of(edges) is edges:
        graph = reuse.of_edges(edges, shape)
    else:
        arguments = call, edges, None, (data,), lambda: data, shape
        if devices.is_host(data) or data.is_inference() or edges.is_inference():
            graph = _by_contents(*arguments)
        else:  # comparing waits for the GPU, so once serves all hops
            stamp = shape, version_of(data), version_of(edges), data.data_ptr()
            stamp_on_stream = stamp, devices.stream_of(data)
            graph = _cache.recall((edges, of_list), stamp_on_stream, (), _by_contents, *arguments)
    operator = _weighted(call, graph, weight, x)
    return operator.t() if reverse else operator


def of_ends(
    call: Call, senders: Tensor, receivers: Tensor, shape: Shape, weight: Tensor | None, x: Tensor
) -> Operator:
    """Any two index vectors, which usually are the rows of what `propagate` got."""
    edges = call.edges
    # A layer's own `propagate` may take anything first.
    if isinstance(edges, Tensor) and edges.layout is torch.strided and edges.shape[:-1] == (2,):
        first, second = plain(edges).unbind()
        if _is_same_memory(first, senders) and _is_same_memory(second, receivers):
            return of_list(call, edges, False, shape, weight, x)
        if _is_same_memory(second, senders) and _is_same_memory(first, receivers):
            return of_list(call, edges, True, shape, weight, x)
    ends = senders, receivers
    return _weighted(call, _by_contents(call, edges, None, ends, lambda: ends, shape), weight, x)


def of_matrix(call: Call, matrix: Tensor, x: Tensor) -> Operator:
    first, second, values = sparse_input.torch_parts(matrix, "adj_t")
    graph = _by_contents(
        call,
        matrix,
        matrix.layout,
        (first, second),
        lambda: sparse_input.torch_ends(matrix, first, second, "adj_t"),
        (matrix.shape[0], matrix.shape[1]),
    )
    return _weighted(call, graph, values, x)


def _by_contents(
    call: Call,
    edges: Any,
    layout: Hashable,
    indices: Sequence[Tensor],
    ends: Callable[[], Ends],
    shape: Shape,
) -> Matrix:
    """Kept with the caller's graph, for each class of layer, as each derives its own edges."""
    trains, like = torch.is_grad_enabled(), indices[0]
    return _cache.recall(
        (call.origin_of(edges), type(call.layer)),
        (layout, len(indices), shape, like.device, devices.stream_of(like)),
        indices,
        lambda: Matrix(prepare(ends(), shape, "edge_index", trains), is_fixed=True),
    )


def _weighted(call: Call, graph: Matrix, weight: Tensor | None, x: Tensor) -> Operator:
    dtype = accumulation_dtype(x.dtype)
    if weight is not None:
        if weight.requires_grad or weight.shape[0] < _FEWEST_KEPT or not devices.is_host(weight):
            return Operator(graph.pattern, weight.to(dtype))
        # Each call brings a new tensor, so the layer's class stands in as its owner.
        graph = graph.with_weight(weight, "edge_weight", type(call.layer))
    return graph.operator_in(dtype)


def _is_same_memory(row: Tensor, index: Tensor) -> bool:
    return (
        row.data_ptr() == index.data_ptr()
        and row.shape == index.shape
        and row.stride() == index.stride()
        and row.dtype is index.dtype
    )
