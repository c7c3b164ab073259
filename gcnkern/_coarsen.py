"""A hierarchy of ever smaller graphs, by heavy-edge matching.

The arithmetic is sequential float64 on the CPU, so a seed gives one hierarchy on every machine.
"""

import importlib
from types import ModuleType

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import libraries
from gcnkern._graph.graph import Graph, computed_from, matrix_of


def coarsen(
    graph: Graph, levels: int, *, row_normalize: bool = False, seed: int = 0
) -> list[tuple[Graph, Tensor]]:
    """For each of `levels`, the coarse graph and the cluster of each node of the level before.

    A level merges pairs of neighbours by Graclus's rule, in an order that `seed` fixes. The weight
    between two clusters is the sum of those between their members, and a cluster's inner weight
    becomes its self-loop. `row_normalize` then divides each row by its sum.
    """
    matrix = matrix_of(graph)
    matrix.check_square("coarsen")
    if matrix.kind is not None:
        raise ValueError(f"coarsen needs an adjacency, but graph is a result of {matrix.kind}")
    levels = _checks.check_integer(levels, "levels", 0)
    seed = _checks.check_integer(seed, "seed", 0)
    if seed >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {seed}")

    hierarchy = []
    for _ in range(levels):
        graph, clusters = _next_level(graph, row_normalize, seed)
        hierarchy.append((graph, clusters))
    return hierarchy


def _next_level(graph: Graph, row_normalize: bool, seed: int) -> tuple[Graph, Tensor]:
    pattern, weight, *_ = matrix_of(graph).own
    rows, columns = (index.cpu() for index in pattern.edges())
    weight = weight.cpu().double()
    clusters = _match(rows, columns, weight.detach(), graph.shape[0], seed)
    count = _checks.count_of(clusters, "the number of clusters")

    pairs = clusters.index_select(0, rows) * count + clusters.index_select(0, columns)
    pairs, merged_edge = pairs.unique(return_inverse=True)
    rows, columns = pairs // count, pairs % count
    # index_add would save the graph's weights for a backward that does not read them.
    weight = weight.new_zeros(len(pairs)).scatter_add(0, merged_edge, weight)
    if row_normalize:
        sums = weight.new_zeros(count).scatter_add(0, rows, weight)
        weight = weight / sums.masked_fill(sums == 0, 1).index_select(0, rows)
    weight = weight.to(graph.dtype)
    if not weight.isfinite().all():
        raise OverflowError(f"the sums of graph's weights overflow {graph.dtype}; scale them down")

    edge_index = torch.stack([columns, rows]).to(graph.device)
    coarse = Graph.from_edge_index(edge_index, weight.to(graph.device), count)
    return computed_from(graph, matrix_of(coarse)), clusters.to(graph.device)


def _match(rows: Tensor, columns: Tensor, weight: Tensor, nodes: int, seed: int) -> Tensor:
    values = weight.numpy()
    if len(bad := values[~(np.isfinite(values) & (values >= 0))]):
        raise ValueError(f"graph's weights must be finite and not negative, got {bad[0]}")
    matrix = scipy.sparse.csr_array((values, (rows.numpy(), columns.numpy())), (nodes, nodes))
    matrix = matrix + matrix.T  # an edge joins its ends whichever way it points
    arrays = matrix.indptr, matrix.indices.astype(np.int32, copy=False), matrix.data
    return torch.from_numpy(_host_module().match_heavy_edges(*arrays, seed))


def _host_module() -> ModuleType:
    # Imported late, so that all else works without it.
    try:
        return importlib.import_module("gcnkern._host")
    except ImportError as error:
        if old := libraries.outdated_runtime("gcnkern._host", error):
            raise ImportError(f"coarsen cannot run: {old.cause}. {old.cure}") from None
        raise ImportError(
            f"coarsen needs the native module gcnkern._host ({error}). Install pybind11 and"
            " Python's headers, and build gcnkern again under this Python"
        ) from None
