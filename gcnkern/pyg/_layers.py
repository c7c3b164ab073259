"""PyG's GCNConv, ChebConv and SAGEConv, accelerated from the start."""

import sys
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import gcn_conv
from torch_geometric.utils import add_self_loops, remove_self_loops

from gcnkern import _accelerate
from gcnkern._graph.graph import matrix_of
from gcnkern.pyg import _internals
from gcnkern.pyg._call import last_outcomes
from gcnkern.pyg._subclass import Accelerated, convert, register, subclass_of


@register
class GCNConv(pyg.GCNConv, Accelerated):
    """`torch_geometric.nn.GCNConv`, computed as `gcnkern.nn.GCNConv` is."""

    # PyG generates the `propagate` of a user's subclass from the next comment.
    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        graph, rule = state.pop("_cached_graph", None), state.pop("_cached_rule", "keep")
        super().__setstate__(state)
        if graph is not None and self.cached:
            _internals.set_cached_graph(self, None, _as_pyg_caches(self, graph, rule))


def _as_pyg_caches(layer: Any, graph: Any, rule: str) -> Any:
    """Earlier releases pickled the cache as a Graph, with the rule for its self-loops."""
    edges, weight, nodes = graph.edge_index, graph.edge_weight, graph.shape[0]
    if matrix_of(graph, "the cache").kind is not None:  # already normalised
        return edges, weight
    if rule != "keep":  # it came as a sparse adjacency
        weight = torch.ones_like(edges[0], dtype=graph.dtype) if weight is None else weight
        if layer.add_self_loops:
            edges, weight = (
                remove_self_loops(edges, weight) if rule == "replace" else (edges, weight)
            )
            edges, weight = add_self_loops(edges, weight, 1.0 + layer.improved, nodes)
    options = layer.improved, layer.add_self_loops and rule == "keep", layer.flow, graph.dtype
    return gcn_conv.gcn_norm(edges, weight, nodes, *options)


@register
class ChebConv(pyg.ChebConv, Accelerated):
    """`torch_geometric.nn.ChebConv`, computed as `gcnkern.nn.ChebConv` is."""

    # propagate_type: (x: Tensor, norm: Tensor)


@register
class SAGEConv(pyg.SAGEConv, Accelerated):
    """`torch_geometric.nn.SAGEConv`, on our kernels for a sum, mean, max or min."""

    # propagate_type: (x: OptPairTensor)


def accelerate_layer(layer: Any, dropout: bool) -> None:
    if not parametrize.is_parametrized(layer):  # torch has given it a class that it relies on
        convert(layer, subclass_of(type(layer)))
    if dropout:
        layer._own_dropout = True


def outcomes_of(layer: Any) -> list[str]:
    if not isinstance(layer, Accelerated):
        if parametrize.is_parametrized(layer):
            return ["it was parametrized before accelerate was called"]
        return ["accelerate has not converted it"]
    outcomes = last_outcomes.get(layer, ["it has not been called, or only compiled or scripted"])
    return outcomes or ["it reached no gather or spmm of PyG's"]


# Files of earlier releases hold these names. Under weights_only, torch knows only a class's home.
_MOVED = {"_linear": pyg, "_accelerate": _accelerate, "_report": _accelerate}
sys.modules.update({f"gcnkern.pyg.{name}": module for name, module in _MOVED.items()})
torch.serialization.add_safe_globals(
    [(GCNConv, "gcnkern.pyg.GCNConv"), (ChebConv, "gcnkern.pyg.ChebConv")]
)
