"""Kipf and Welling's graph convolution."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import member_of
from gcnkern._graph import operators
from gcnkern._graph.differentiable import LoopRule
from gcnkern._graph.graph import Graph
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.proxy import GraphProxy, takes_proxy
from gcnkern._ops import dense, products
from gcnkern._ops.convolution import convolve, sum_of_terms
from gcnkern._ops.operator import Operator
from gcnkern.nn import _features
from gcnkern.nn._cached import CachedConv
from gcnkern.nn._edges import read_graph
from gcnkern.nn._linear import make_linear


class GCNConv(CachedConv):
    """D^-1/2 (A + I) D^-1/2 x W + bias, with the arguments and results of PyG's GCNConv."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if add_self_loops and not normalize:
            raise ValueError("add_self_loops=True needs normalize=True, as loops are part of it")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.improved = improved
        self.cached = cached
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.normalize = normalize
        self.lin = make_linear(in_channels, out_channels)
        self._make_bias(out_channels, bias)
        # This draws the weights a second time, as PyG does, so that a seed gives the same model.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._clear_cached_graph()

    def forward(
        self, x: Tensor, edge_index: Tensor | Graph | GraphProxy, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Maps `x` [..., nodes, in_channels], or a sparse matrix, to [..., nodes, out_channels].

        `edge_index` may also be a sparse adjacency whose rows receive, a Graph or ShardedGraph, or
        the result of `gcn_normalize`.
        """
        return gcn_forward(edge_index, self, x, edge_weight)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels})"


@takes_proxy
def gcn_forward(edge_index: Any, layer: GCNConv, x: Tensor, edge_weight: Tensor | None) -> Tensor:
    linear, bias = member_of(layer, "lin"), member_of(layer, "bias")
    x, weights = _features.read_features(layer, x, (linear,))
    caches = layer.cached and layer.normalize
    graph = layer._cached_for(x, edge_index, edge_weight) if caches else None
    if graph is not None:
        operator = _propagation(layer, graph, layer._cached_rule, x)
    else:
        graph, loops = read_graph(layer, x, edge_index, edge_weight, "gcn_normalize")
        operator = _propagation(layer, graph, loops, x)
        if caches:
            # Only now, so that a graph that was refused does not answer later calls.
            layer._offer_to_cache(graph, loops, x)

    dtype = None
    if _features.is_autocasting(x):
        if not graph.is_weighted:
            scales = x if layer.normalize else None
        else:
            scales = graph.own.weight if edge_weight is None else edge_weight
        dtype = _features.autocast_dtype(x, scales, bias)

    fuses = bias is not None and weights is not None and dense.is_plain_bias(bias, weights[0])
    fused_bias = bias if fuses else None
    widens = dtype is torch.float32 and not operator.pattern.is_shard  # whose ranks must agree
    if widens and weights is not None and dense.is_faster(x, weights[0]):
        out = _rounded_and_widened(operator, x, weights[0], fused_bias)
    elif (
        weights is not None and x.layout is torch.strided and not (dtype and dense.may_overflow(x))
    ):
        out = convolve(operator, x, weights, fused_bias, 1)
    else:
        projected = linear(x) if weights is None else _features.project(x, weights[0])
        # A sum that is to be float32 must not pass through float16.
        out = sum_of_terms(operator, projected.to(dtype or projected.dtype), fused_bias, 0)
    out = out if dtype is None else out.to(dtype)
    if bias is not None and not fuses:
        out = out + bias
    return _features.restore_node_dim(layer, out)


def _rounded_and_widened(operator: Operator, x: Tensor, weight: Tensor, bias: Any) -> Any:
    """Under autocast PyG's layer gives float32, so the dense product stores its result in that."""
    if weight.shape[0] > weight.shape[1]:
        return dense.rounded_linear(products.spmm(operator, x), weight, bias, True)
    return sum_of_terms(operator, dense.rounded_linear(x, weight, None, True), bias, 0)


def _propagation(layer: GCNConv, graph: Matrix, loops: LoopRule, x: Tensor) -> Operator:
    dtype, reverse = accumulation_dtype(x.dtype), layer.flow != "source_to_target"
    if graph.kind is not None or not layer.normalize:
        operator = graph.operator_in(dtype)
        return operator.t() if reverse else operator
    # PyG drops `improved` on an unweighted edge list, and checkpoints depend on that.
    loop_weight = 2.0 if layer.improved and (graph.is_weighted or loops != "keep") else 1.0
    rule = loops if layer.add_self_loops else "none"
    return graph.derive(operators.gcn, dtype, rule, loop_weight, reverse)
