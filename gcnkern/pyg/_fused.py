"""The forward passes of GCNConv, ChebConv, APPNP and GINConv, each in one piece.

For a call that it leaves to PyG's forward, each returns the reason, or None if that may do as well.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric import nn as pyg
from torch_geometric.nn import conv

from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype, cast
from gcnkern._backend.torch_internals import child_of, constant_when_compiled, member_of
from gcnkern._checks import INDEX_DTYPES, is_plain_dense
from gcnkern._graph.graph import Graph
from gcnkern._graph.proxy import GraphProxy
from gcnkern._ops import products, recurrences
from gcnkern._ops.operator import Operator
from gcnkern.nn._cheb import cheb_forward
from gcnkern.nn._gcn import gcn_forward
from gcnkern.pyg import _internals, _obstacles, _operators, _substitutes
from gcnkern.pyg._changes import change_in


def gcn_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    if not _sums(layer):
        return None
    if reason := _watcher(layer, edge_index) or change_in("Linear", pyg.Linear):
        return reason
    cached: Any = None
    if layer.normalize and isinstance(x, Tensor) and not isinstance(edge_index, GraphProxy):
        fills = layer.cached and _may_cache(layer, edge_index, edge_weight)
        cached = _internals.cached_graph(layer, edge_index)
        is_compiled = torch.compiler.is_dynamo_compiling() and not _is_exporting()
        if cached is None and fills and (is_compiled or devices.has_values(x)):
            cached = _normalized(conv.gcn_conv, layer, x, edge_index, edge_weight, layer.improved)
    if cached is None:
        options: Any = _Options(layer, layer.normalize) if layer.cached else layer
        return gcn_forward(edge_index, options, x, edge_weight)
    if isinstance(cached[0], Tensor) and cached[0].device != x.device:
        cached = tuple(part if part is None else part.to(x.device) for part in cached[:2])
        _internals.set_cached_graph(layer, edge_index, cached)
    options = _Options(layer, False)
    return gcn_forward(cached[0], options, x, cached[1])


class _Options:
    """A layer as `gcn_forward` reads it, but without a cache, which PyG's attributes hold here."""

    cached = False

    def __init__(self, layer: Any, normalize: bool) -> None:
        self.lin, self.bias, self.flow = layer.lin, layer.bias, layer.flow
        self.normalize = normalize
        self.node_dim, self._linear_forward = layer.node_dim, layer._linear_forward
        self.improved, self.add_self_loops = layer.improved, layer.add_self_loops


def _may_cache(layer: Any, edges: Any, weight: Any) -> bool:
    """Weights that learn end the caching for good, as under no_grad they look fixed."""
    values = edges.coo()[2] if hasattr(edges, "sparse_sizes") else edges
    if any(isinstance(one, Tensor) and one.requires_grad for one in (values, weight)):
        layer._weights_learn = True
        _internals.set_cached_graph(layer, edges, None)
    return not (layer.__dict__.get("_weights_learn") or isinstance(edges, Graph))


@constant_when_compiled  # inside Dynamo, torch 2.10 would always answer yes
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _normalized(home: Any, layer: Any, x: Any, edges: Any, weight: Any, improved: bool) -> Any:
    """As the forward in the module `home` does it."""
    options = x.size(layer.node_dim), improved, layer.add_self_loops, layer.flow
    if not layer.cached:
        return _substitutes.gcn_norm(home.gcn_norm, edges, weight, *options, dtype=x.dtype)
    result = home.gcn_norm(edges, weight, *options, dtype=x.dtype)
    _internals.set_cached_graph(layer, edges, result)
    return result if isinstance(edges, Tensor) else (result, None)


def cheb_conv(
    layer: Any,
    x: Any,
    edge_index: Any,
    edge_weight: Any = None,
    batch: Any = None,
    lambda_max: Any = None,
) -> Any:
    if not _sums(layer):
        return None
    reason = _watcher(layer, edge_index) or change_in("Linear", pyg.Linear)
    return reason or cheb_forward(edge_index, layer, x, edge_weight, batch, lambda_max)


def _sums(layer: Any) -> bool:
    is_sum = type(child_of(layer, "aggr_module")) is pyg.SumAggregation
    return is_sum and (not layer.fuse or layer.aggr in ("add", "sum"))  # as a sparse product reads


def _watcher(layer: Any, edges: Any) -> str | None:
    """What needs to see the messages, or changes their sum."""
    reason = _obstacles.in_hooks(layer) or _obstacles.in_aggregation(layer)
    if reason != _obstacles.HOOKED_AGGREGATION:
        return reason
    # Profilers and summaries hook every module, which must not send PyG a call that it cannot run.
    is_list = isinstance(edges, Tensor) and edges.layout is torch.strided
    is_sized = not any(is_lazy(linear.weight) for linear in getattr(layer, "lins", ())[2:])
    return reason if is_list and is_sized else None


def gin_sum(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    """What GINConv gives its network. A node's own features are the operator's diagonal."""
    if isinstance(edge_index, (Graph, GraphProxy)):
        return "GINConv takes only PyG's forms of a graph"
    eps = member_of(layer, "eps")
    suits = (
        size is None
        and _operators.is_list_for(edge_index, x)
        and is_plain_dense(eps)
        and (eps.shape, eps.dtype, eps.device) == ((1,), x.dtype, x.device)
        and layer.node_dim in (-2, 0)
        and _sums(layer)
    )
    if not suits or _obstacles.in_hooks(layer) or _obstacles.in_aggregation(layer):
        return None
    if _obstacles.in_features(x, 0, edge_index.shape[1], "several steps"):
        return None
    nodes, reverse = x.shape[0], layer.flow != "source_to_target"
    try:
        pattern, weight, _, *rest = _operators.of_list(edge_index, reverse, (nodes, nodes), None, x)
    except IndexError:  # PyG has its own words for this
        return None
    diagonal = cast(eps.expand(nodes) + 1, weight.dtype)
    return products.step(Operator(pattern, weight, diagonal, *rest), x)


def appnp(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    """Its K hops are one polynomial filter."""
    is_filter = (
        not (layer.dropout > 0 and layer.training)
        and type(layer.alpha) in (int, float)
        and layer.K >= 1
        and isinstance(x, Tensor)
        and x.dim() >= 2
        and layer.node_dim in (-2, x.dim() - 2)
    )
    if not (is_filter and _sums(layer)):
        return None
    if reason := _watcher(layer, edge_index):
        return reason
    if (operator := _operator(layer, x, edge_index, edge_weight)) is None:
        return None
    dtype, stream = accumulation_dtype(x.dtype), devices.stream_of(x)
    coefficients = _coefficients(layer.alpha, layer.K, dtype, x.device, stream)
    if torch.is_grad_enabled() and operator.weight.requires_grad:
        x = x.clone()  # PyG's backward reads no x, so a model may edit it
    return recurrences.filter(operator, x, coefficients, True)


@functools.lru_cache(64)
def _coefficients(alpha: float, hops: int, dtype: Any, device: Any, stream: int | None) -> Tensor:
    """Kept, since copying them to a GPU waits for it."""
    numbers = [alpha * (1 - alpha) ** hop for hop in range(hops)] + [(1 - alpha) ** hops]
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)


def _operator(layer: Any, x: Tensor, edges: Any, weight: Any) -> Operator | None:
    if not isinstance(edges, Tensor) or edges.dim() != 2 or edges.device != x.device:
        return None
    is_list, nodes = edges.layout is torch.strided, x.shape[-2]
    if is_list and (edges.shape[0] != 2 or edges.dtype not in INDEX_DTYPES):
        return None
    work = "several steps" if layer.K >= _obstacles.SEVERAL_HOPS else "sum"
    if _obstacles.in_features(x, -2, edges.shape[1] if is_list else nodes, work):
        return None
    if layer.normalize:
        cached = _internals.cached_graph(layer, edges)
        edges, weight = (cached or _normalized(conv.appnp, layer, x, edges, weight, False))[:2]
    reverse = layer.flow != "source_to_target"
    if edges.layout is not torch.strided:  # what is cached may differ from what was given
        if reverse or edges.shape != (nodes, nodes):
            return None
        operator = _substitutes.operator_of(edges, x)
        return operator if isinstance(operator, Operator) else None
    if weight is not None and not _operators.is_vector_for(weight, edges, x):
        return None
    if any(size not in (None, nodes) for size in _internals.declared_sizes(layer, edges)):
        return None
    try:
        return _operators.of_list(edges, reverse, (nodes, nodes), weight, x)
    except IndexError:  # PyG has its own words for this
        return None
