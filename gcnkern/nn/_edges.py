"""Reading a call's graph, in any of the forms that PyG's layers take."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._graph import reuse
from gcnkern._graph.differentiable import LoopRule
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._graph.matrix import Matrix
from gcnkern.nn._conv import Conv


def read_graph(
    layer: Conv, x: Tensor, edges: Any, edge_weight: Any, own_kind: str | None, applies: bool = True
) -> tuple[Matrix, LoopRule]:
    """Also returns what PyG's GCNConv does with the self-loops of a graph in this form.

    `own_kind` is the normaliser whose result the layer takes as it stands. If the graph `applies`
    to `x`, the two are checked against each other.
    """
    loops: LoopRule = "keep"
    if isinstance(edges, Graph):
        graph = matrix_of(edges)
        if graph.kind not in (None, own_kind):
            raise ValueError(
                f"the graph is the result of {graph.kind}, but {type(layer).__name__} takes the"
                " original graph" + (f" or the result of {own_kind}" if own_kind else "")
            )
    elif isinstance(edges, Tensor) and edges.layout is not torch.strided:
        graph, loops = reuse.of_sparse(edges, "edge_index"), "add"
    elif not isinstance(edges, Tensor) and hasattr(edges, "sparse_sizes"):
        # Only the layers that normalise use its values.
        graph, loops = reuse.of_sparse_tensor(edges, "edge_index", own_kind is not None), "replace"
    else:
        nodes = x.shape[-2]
        graph = reuse.of_edges(edges, (nodes, nodes), own_kind == "scaled_laplacian")
        applies = applies and edges.device != x.device  # its size is that of x already
    if loops != "keep" and layer.flow != "source_to_target":
        raise ValueError(
            f"flow={layer.flow!r} does not apply to a sparse edge_index, whose rows always"
            " receive; transpose it instead"
        )
    if edge_weight is not None and loops == "keep":
        graph = graph.with_weight(edge_weight, "edge_weight")
    if applies:
        if own_kind == "scaled_laplacian":
            graph.check_square("ChebConv")
        graph.check_applies_to(x, reverse=layer.flow != "source_to_target")
    return graph, loops
