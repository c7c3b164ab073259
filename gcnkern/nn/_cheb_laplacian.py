"""ChebConv's scaled Laplacian, under PyG's conventions.

PyG sums degrees over the senders, whatever the flow, and a reversed flow transposes the result.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph import operators
from gcnkern._graph.differentiable import rescale
from gcnkern._graph.matrix import Matrix
from gcnkern._ops import products
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import build_pattern
from gcnkern.nn import _given_laplacian
from gcnkern.nn._features import Layer


class ChebLayer(Layer, Protocol):
    normalization: str | None
    lins: torch.nn.ModuleList

    @property
    def bias(self) -> Tensor | None: ...


def scaled_laplacian_for(
    layer: ChebLayer, graph: Matrix, x: Tensor, batch: Tensor | None, lambda_max: Any
) -> Operator:
    dtype = accumulation_dtype(x.dtype)
    if graph.kind is None:
        given = None if lambda_max is None else _read_lambda_max(lambda_max, batch, graph, dtype)
        bound = "none" if isinstance(given, Tensor) else given or "entry"
        options = dtype, layer.normalization, bound, True
        operator = graph.derive(operators.laplacian, *options)
        if isinstance(given, Tensor):
            operator = rescale(operator, given, per_node=given.dim() == 1)
    elif lambda_max is None:
        operator = graph.derive(_given_laplacian.checked, dtype, layer.normalization)
    else:
        raise ValueError("lambda_max was given, but the graph is already a scaled_laplacian")
    return operator if layer.flow == "source_to_target" else operator.t()


def _read_lambda_max(value: Any, batch: Any, graph: Matrix, dtype: torch.dtype) -> float | Tensor:
    """A number, a tensor with no dimensions, or a vector with a value for each node."""
    given = operators.check_lambda_max(value, graph, dtype)
    if not isinstance(given, Tensor):
        return given
    if given.numel() != 1:
        return _per_node(given, batch, graph)
    if devices.is_free_to_read(given) and not given.requires_grad and given != 0:
        return given.item()  # as a number it is part of the key under which the result is reused
    return given.reshape(())


def _per_node(lambda_max: Tensor, batch: Any, graph: Matrix) -> Tensor:
    nodes, graphs = graph.pattern.shape[0], lambda_max.numel()
    if batch is None:
        raise ValueError(f"lambda_max has {graphs} values, so batch must name each node's graph")
    _checks.check_tensor(batch, "batch")
    if batch.dtype not in _checks.INDEX_DTYPES:
        raise TypeError(f"batch must be int32 or int64, got {batch.dtype}")
    if batch.shape != (nodes,):
        raise ValueError(f"batch must have shape [{nodes}], got {list(batch.shape)}")
    _checks.check_device(batch, "batch", lambda_max, "the graph")
    if devices.is_free_to_read(batch) and nodes > 0:
        for index in map(int, torch.aminmax(batch)):
            if not 0 <= index < graphs:
                raise IndexError(f"batch names graph {index}, but lambda_max has {graphs} values")
    if not (lambda_max.requires_grad and torch.is_grad_enabled()):
        return lambda_max.flatten().index_select(0, batch)
    # As a product, the gather has a gradient that repeats bit for bit.
    every_node = torch.arange(nodes, dtype=batch.dtype, device=batch.device)
    membership = build_pattern((batch, every_node), (nodes, graphs), "batch")
    selection = Operator(membership, lambda_max.new_ones(nodes))
    return products.spmm(selection, lambda_max.reshape(-1, 1)).squeeze(-1)
