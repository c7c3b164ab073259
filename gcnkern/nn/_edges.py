"""Reading a call's graph, in any of the forms that PyG's layers take."""

import enum
from typing import Any, Protocol

import torch
from torch import Tensor

from gcnkern._graph import reuse
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._graph.matrix import Matrix


class Directed(Protocol):
    flow: str


class Form(enum.Enum):
    """PyG's layers treat loops, duplicates and weights differently in each."""

    EDGES = enum.auto()  # an edge list or a Graph
    MATRIX = enum.auto()  # one of torch's sparse tensors
    TORCH_SPARSE = enum.auto()  # torch_sparse's SparseTensor


def read_graph(
    layer: Directed,
    x: Tensor,
    edge_index: Any,
    edge_weight: Any,
    own_kind: str | None,
    applies: bool = True,
) -> tuple[Matrix, Form]:
    """`own_kind` is the normaliser whose result the layer takes as it stands.

    If the graph `applies` to `x`, the two are checked against each other.
    """
    form = Form.EDGES
    if isinstance(edge_index, Graph):
        graph = matrix_of(edge_index)
        _check_given_graph(layer, graph, edge_weight, own_kind)
    elif isinstance(edge_index, Tensor) and edge_index.layout is not torch.strided:
        _check_flow_of_matrix(layer)
        graph, form = reuse.of_sparse(edge_index, "edge_index"), Form.MATRIX
    elif not isinstance(edge_index, Tensor) and hasattr(edge_index, "sparse_sizes"):
        _check_flow_of_matrix(layer)
        # Only the layers that normalise use its values.
        graph = reuse.of_sparse_tensor(edge_index, "edge_index", own_kind is not None)
        form = Form.TORCH_SPARSE
    else:
        nodes = x.shape[-2]
        graph = reuse.of_edges(edge_index, (nodes, nodes), own_kind == "scaled_laplacian")
        applies = applies and edge_index.device != x.device  # its size is that of x already
    if edge_weight is not None and form is Form.EDGES:
        graph = graph.with_weight(edge_weight, "edge_weight")
    if applies:
        if own_kind == "scaled_laplacian":
            graph.check_square("ChebConv")
        graph.check_applies_to(x, reverse=layer.flow != "source_to_target")
    return graph, form


def _check_flow_of_matrix(layer: Directed) -> None:
    if layer.flow != "source_to_target":
        raise ValueError(
            f"flow={layer.flow!r} does not apply to a sparse edge_index, whose rows always"
            " receive; transpose it instead"
        )


def _check_given_graph(
    layer: Directed, graph: Matrix, edge_weight: Any, own_kind: str | None
) -> None:
    if graph.kind not in (None, own_kind):
        raise ValueError(
            f"the graph is the result of {graph.kind}, but {type(layer).__name__} takes the"
            " original graph" + (f" or the result of {own_kind}" if own_kind else "")
        )
    if graph.is_weighted and edge_weight is not None:
        raise ValueError("edge_weight was given, but the Graph already has weights")
