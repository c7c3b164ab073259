"""The matrix that SAGEConv applies to its source nodes, from each form of graph and size."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._checks import check_integer
from gcnkern._graph import reuse
from gcnkern._graph.differentiable import edge_factors
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.operator import Operator
from gcnkern.nn._edges import read_graph
from gcnkern.nn._features import Layer


def sage_operator(
    layer: Layer, pair: tuple[Any, Any], sent: Tensor, edge_index: Any, size: Any, aggr: str
) -> Operator:
    graph, dtype = _read_graph(layer, pair, sent, edge_index, size), accumulation_dtype(sent.dtype)
    is_coo = isinstance(edge_index, Tensor) and edge_index.layout is torch.sparse_coo
    if is_coo and not edge_index.is_coalesced():
        if aggr == "mean":
            return graph.derive(_counting_duplicates_once, dtype)
        if aggr in ("max", "min"):  # duplicates are one entry; their indices are now checked
            graph = _read_graph(layer, pair, sent, edge_index.coalesce(), size)
    operator = graph.operator_in(dtype)
    return operator if layer.flow == "source_to_target" else operator.t()


def _read_graph(
    layer: Layer, pair: tuple[Any, Any], sent: Tensor, edge_index: Any, size: Any
) -> Matrix:
    sizes = _read_size(size)
    if isinstance(edge_index, Tensor) and edge_index.layout is torch.strided:
        if size is None and hasattr(edge_index, "num_rows"):  # PyG's EdgeIndex may know its size
            sizes = list(edge_index.sparse_size())  # type: ignore[attr-defined]
        _, targets = (_count_nodes(layer, pair[end], sizes[end], end) for end in (0, 1))
        sources = sent.shape[-2]
        graph = reuse.of_edges(edge_index, (sources if targets is None else targets, sources))
    else:
        graph, _ = read_graph(layer, sent, edge_index, None, None, applies=False)
        targets, sources = graph.pattern.shape
        if sizes[0] not in (None, sources) or sizes[1] not in (None, targets):
            raise ValueError(
                f"size is {size}, but the graph has {sources} source and {targets} target nodes"
            )
    rows, columns = graph.pattern.shape
    if layer.flow != "source_to_target" and rows != columns:
        raise ValueError(
            f"flow={layer.flow!r} needs as many source as target nodes, got {columns} and"
            f" {rows}; reverse the edges instead"
        )
    graph.check_applies_to(sent)
    return graph


def _read_size(size: Any) -> list[int | None]:
    if size is None:
        return [None, None]
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        found = f"a tensor of shape {list(size.shape)}" if isinstance(size, Tensor) else repr(size)
        raise TypeError(f"size must be a pair (source nodes, target nodes), got {found}")
    return [None if count is None else check_integer(count, "each size", 0) for count in size]


def _count_nodes(layer: Layer, x: Any, size: int | None, end: int) -> int | None:
    if x is None:
        return size
    if not isinstance(x, Tensor):
        raise TypeError(f"x[{end}] must be a torch.Tensor or None, got {type(x).__name__}")
    if x.dim() < 2:
        raise ValueError(f"x[{end}] must have shape [..., nodes, features], got {list(x.shape)}")
    nodes = x.shape[layer.node_dim]
    if size is not None and size != nodes:
        raise ValueError(
            f"size[{end}] is {size}, but the {('source', 'target')[end]} features have {nodes}"
            f" nodes (shape {list(x.shape)})"
        )
    return nodes


def _counting_duplicates_once(graph: Matrix, dtype: torch.dtype) -> Operator:
    """The mean divides by a row's entries, but the duplicates in a COO matrix are one entry."""
    pattern, weight, _, _, _ = graph.operator_in(dtype)
    rows, columns = (index.long() for index in pattern.edges())
    places, order = (rows * pattern.shape[1] + columns).sort()
    is_new = places.diff(prepend=places[:1] - 1) != 0
    distinct = rows.new_zeros(pattern.shape[0]).index_add(0, rows[order], is_new.long())
    excess = pattern.by_row.offsets.diff().to(dtype) / distinct.clamp(min=1)
    return Operator(pattern, weight * edge_factors(pattern, excess))
