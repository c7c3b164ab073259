"""The public normalisers."""

import numbers
from typing import Any, TypeVar

from torch import Tensor

from gcnkern._graph import operators
from gcnkern._graph.differentiable import rescale
from gcnkern._graph.graph import Graph, computed_from, finished, matrix_of
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.mistakes import check_is_adjacency
from gcnkern._graph.proxy import GraphProxy, takes_proxy
from gcnkern._ops.operator import Operator

_AnyGraph = TypeVar("_AnyGraph", bound=Graph | GraphProxy)


@takes_proxy
def gcn_normalize(graph: _AnyGraph, *, add_self_loops: bool = True) -> _AnyGraph:
    """D^-1/2 (A + I) D^-1/2, with D the row sums of A + I; or without I, and D those of A.

    As in GCNConv, a node that has a self-loop keeps it in place of the added one.
    """
    whole = _unnormalised(graph, "gcn_normalize")
    operator = operators.gcn(whole, whole.dtype, "keep" if add_self_loops else "none", 1.0)
    return _result(graph, operator, "gcn_normalize")  # type: ignore[no-any-return]


@takes_proxy
def laplacian(graph: _AnyGraph, normalization: str | None = "sym") -> _AnyGraph:
    """I - D^-1/2 A D^-1/2 for "sym", I - D^-1 A for "rw", and D - A for None.

    D holds the row sums. Self-loops are ignored, and the inverse of a zero degree is zero.
    """
    whole = _unnormalised(graph, "laplacian")
    operators.check_normalization(normalization)
    operator = operators.laplacian(whole, whole.dtype, normalization)
    return _result(graph, operator, "laplacian")  # type: ignore[no-any-return]


@takes_proxy
def scaled_laplacian(
    graph: _AnyGraph, normalization: str | None = "sym", lambda_max: float | Tensor | None = None
) -> _AnyGraph:
    """2 L / lambda_max - I, with L as `laplacian` gives it: the Chebyshev functions' operator.

    `lambda_max` may be a tensor that learns. Its default provably bounds the spectrum.
    """
    whole = _unnormalised(graph, "scaled_laplacian")
    operators.check_normalization(normalization)
    if lambda_max is None or isinstance(lambda_max, numbers.Real):
        bound: Any = "gershgorin"
        if lambda_max is not None:
            bound = operators.check_lambda_max(lambda_max, whole, whole.dtype)
        operator = operators.laplacian(whole, whole.dtype, normalization, bound)
    else:
        given = operators.one_lambda_max(lambda_max, whole.dtype, whole.device)
        operator = rescale(operators.laplacian(whole, whole.dtype, normalization), given)
    return _result(graph, operator, "scaled_laplacian")  # type: ignore[no-any-return]


def _unnormalised(graph: Any, user: str) -> Matrix:
    matrix = matrix_of(graph)
    matrix.check_square(user)
    check_is_adjacency(matrix, user)
    return matrix


def _result(graph: Any, operator: Operator, kind: str) -> Any:
    return computed_from(graph, finished(operator, True, kind))
