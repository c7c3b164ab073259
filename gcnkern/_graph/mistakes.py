"""Refuses a Laplacian where an adjacency or a scaled operator is meant.

A user's own matrix is judged by its numbers, so only where reading them is free.
"""

import numpy as np

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.operator import Operator

_ROUNDING = 1e-4
_ADVICE = "To filter with it, call gcnkern.spectral.ChebyshevSeries(laplacian).filter(x, response)"


def check_is_adjacency(matrix: Matrix, user: str) -> None:
    if matrix.kind is not None:
        advice = f". {_ADVICE}" if matrix.kind == "laplacian" else ""
        raise ValueError(
            f"graph is the result of {matrix.kind}; {user} needs the original graph{advice}"
        )
    if _largest_degree_if_laplacian(matrix):
        raise ValueError(
            f"graph is a Laplacian already, but {user} needs an adjacency matrix. {_ADVICE}"
        )


def check_is_scaled(matrix: Matrix, user: str) -> None:
    if matrix.kind == "laplacian" or _largest_degree_if_laplacian(matrix) > 1 - _ROUNDING:
        raise ValueError(
            f"operator is a Laplacian that is not scaled, but {user} needs eigenvalues in [-1, 1],"
            f" as scaled_laplacian(graph) has. {_ADVICE}"
        )


def _largest_degree_if_laplacian(matrix: Matrix) -> float:
    """Zero for any other matrix."""
    if matrix.kind or not (matrix.is_weighted and matrix.pattern.has_loops):
        return 0.0
    own = matrix.own
    if own.pattern.is_shard or not devices.is_free_to_read(own.weight):
        return 0.0
    if own.weight.shape[0] == 0 or own.weight.min().item() >= 0:
        return 0.0
    return _cache.recall((matrix,), None, (), _judge, own) if matrix.is_fixed else _judge(own)


def _judge(own: Operator) -> float:
    weight, nodes = own.weight.detach().double().numpy(), own.pattern.shape[0]
    rows, columns = (ends.numpy() for ends in own.pattern.edges())
    links = np.where(rows == columns, 0, weight)
    diagonal = np.bincount(rows, weight - links, nodes)
    if not links.any() or diagonal.min() < 0 < diagonal.max():
        return 0.0
    for ends in (rows, columns):
        sums, sizes = np.bincount(ends, weight, nodes), np.bincount(ends, abs(links), nodes)
        if (diagonal[sizes > 0] == 0).any():
            continue
        # Any but the symmetric normalisation keeps sums of zero. It may give a lone node a one.
        if (abs(sums) <= _ROUNDING * sizes)[sizes > 0].all():
            return float(abs(diagonal[sizes > 0]).max())
        # The symmetric one has a positive vector in its null space, and no negative eigenvalue.
        has_ones = (abs(diagonal[sizes > 0] - 1) <= _ROUNDING).all()
        if has_ones and links.max() <= 0 and sums.min() < 0 <= sums.sum() + _ROUNDING:
            return 1.0
    return 0.0
