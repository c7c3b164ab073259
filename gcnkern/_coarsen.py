"""A hierarchy of ever smaller graphs, by heavy-edge matching.

The arithmetic is sequential float64 on the CPU, so a seed gives one hierarchy on every machine.
"""

import importlib

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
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
    try:
        host = importlib.import_module("gcnkern._host")
    except ImportError:  # not built, or built for another Python
        return torch.from_numpy(_match_in_python(matrix, seed))
    arrays = matrix.indptr, matrix.indices.astype(np.int32, copy=False), matrix.data
    return torch.from_numpy(host.match_heavy_edges(*arrays, seed))


def _match_in_python(matrix: scipy.sparse.csr_array, seed: int) -> np.ndarray:
    """The clusters that `csrc/host/module.cpp` gives, which explains each step."""
    nodes = matrix.shape[0]
    bits = np.uint64(seed) + np.arange(1, nodes, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    order = list(range(nodes))
    for left, random in zip(range(nodes, 1, -1), bits.tolist(), strict=True):
        order[left - 1], order[random % left] = order[random % left], order[left - 1]

    rows, degrees = matrix.tolil(), (matrix @ np.ones(nodes)).tolist()
    leaders: dict[int, int] = {}  # the first member of each matched node's cluster
    for node in sorted(order, key=lambda node: len(rows.rows[node])):
        if node not in leaders:
            scores = {
                other: weight / degrees[node] + weight / degrees[other]
                for other, weight in zip(rows.rows[node], rows.data[node], strict=True)
                if other != node and other not in leaders and weight > 0
            }
            partner = max(scores, key=scores.__getitem__, default=node)
            leaders[node] = leaders[partner] = min(node, partner)
    return np.unique([leaders[node] for node in range(nodes)], return_inverse=True)[1]
