"""Defferrard, Bresson and Vandergheynst's Chebyshev convolution."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import member_of
from gcnkern._graph import operators
from gcnkern._graph.differentiable import rescale
from gcnkern._graph.graph import Graph
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.proxy import GraphProxy, takes_proxy
from gcnkern._ops import products, recurrences
from gcnkern._ops.convolution import convolve, sum_of_terms
from gcnkern._ops.dense import is_plain_bias, may_overflow
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import build_pattern
from gcnkern.nn import _features, _given_laplacian
from gcnkern.nn._conv import Conv
from gcnkern.nn._edges import read_graph
from gcnkern.nn._linear import make_linear


class ChebConv(Conv):
    """The sum of T_k(2 L / lambda_max - I) x W_k over K terms, as in PyG's ChebConv."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: str | None = "sym",
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        operators.check_normalization(normalization)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.normalization = normalization
        terms = range(_checks.check_integer(K, "K", 1))
        self.lins = torch.nn.ModuleList(make_linear(in_channels, out_channels) for _ in terms)
        self._make_bias(out_channels, bias)
        # This draws the weights a second time, as PyG does, so that a seed gives the same model.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        linear: Any
        for linear in self.lins:
            linear.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | Graph | GraphProxy,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: Tensor | float | list[float] | None = None,
    ) -> Tensor:
        """Maps `x` [..., nodes, in_channels], or a sparse matrix, to [..., nodes, out_channels].

        `edge_index` may also be a sparse adjacency whose rows receive, a Graph or ShardedGraph, or
        the result of `scaled_laplacian`. With `batch`, `lambda_max` has a number for each graph.
        """
        return cheb_forward(edge_index, self, x, edge_weight, batch, lambda_max)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, K={len(self.lins)},"
            f" normalization={self.normalization})"
        )


@takes_proxy
def cheb_forward(
    edge_index: Any,
    layer: ChebConv,
    x: Tensor,
    edge_weight: Tensor | None,
    batch: Tensor | None,
    lambda_max: Any,
) -> Tensor:
    linears, bias = list(member_of(layer, "lins")), member_of(layer, "bias")
    x, weights = _features.read_features(layer, x, linears)
    graph, _ = read_graph(layer, x, edge_index, edge_weight, "scaled_laplacian")

    # Under autocast, PyG's sum of the terms has a half type, but its bias need not fit one.
    is_autocasting = _features.is_autocasting(x)
    fuses = len(linears) > 1 and not (is_autocasting and may_overflow(x))
    fuses = fuses and bias is not None and weights is not None and is_plain_bias(bias, weights[0])
    fused_bias = bias if fuses else None
    if len(linears) == 1:
        out = linears[0](x) if weights is None else _features.project(x, *weights)
    else:
        operator = _scaled_laplacian(layer, graph, x, batch, lambda_max)
        if weights is None:
            out = _term_by_term(operator, x, linears)
        elif x.layout is torch.strided:
            out = convolve(operator, x, weights, fused_bias, 0)
        else:
            projected = _features.project(x, torch.cat(weights))
            out = sum_of_terms(operator, projected, fused_bias, len(weights))

    if is_autocasting:
        out = out.to(_features.autocast_dtype(x, bias))
    if bias is not None and not fuses:
        out = out + bias
    return _features.restore_node_dim(layer, out)


def _term_by_term(operator: Operator, x: Tensor, linears: list[torch.nn.Module]) -> Tensor:
    """Calls each weight's module on its own term, so that hooks and wrappers see what PyG's do."""
    out: Tensor = linears[0](x)
    terms = recurrences.basis(operator, _features.as_dense(x), len(linears), False).unbind()
    for linear, term in zip(linears[1:], terms[1:], strict=True):
        out = out + linear(term)
    return out


def _scaled_laplacian(
    layer: ChebConv, graph: Matrix, x: Tensor, batch: Tensor | None, lambda_max: Any
) -> Operator:
    """PyG sums degrees over the senders whatever the flow, and a reversed flow transposes."""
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
    _checks.check_indices(batch, "batch")
    if batch.shape != (nodes,):
        raise ValueError(f"batch must have shape [{nodes}], got {list(batch.shape)}")
    _checks.check_device(batch, "batch", lambda_max, "the graph")
    index = _checks.first_outside(batch, range(graphs)) if devices.is_free_to_read(batch) else None
    if index is not None:
        raise IndexError(f"batch names graph {index}, but lambda_max has {graphs} values")
    if not (lambda_max.requires_grad and torch.is_grad_enabled()):
        return lambda_max.flatten().index_select(0, batch)
    # As a product, the gather has a gradient that repeats bit for bit.
    every_node = torch.arange(nodes, dtype=batch.dtype, device=batch.device)
    membership = build_pattern((batch, every_node), (nodes, graphs), "batch")
    selection = Operator(membership, lambda_max.new_ones(nodes))
    return products.spmm(selection, lambda_max.reshape(-1, 1)).squeeze(-1)
