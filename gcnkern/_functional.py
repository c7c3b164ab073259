"""The public products, the softmax over edges, and the polynomial filters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices, kernels, selection
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import EAGER, mode_of
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.mistakes import check_is_scaled
from gcnkern._graph.proxy import GraphProxy, takes_proxy
from gcnkern._ops import attention, bases, products, recurrences, reductions, renumbering
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import build_pattern, empty_pattern, identity_pattern

Coefficients = Tensor | Sequence[float] | Sequence[Sequence[float]]


@takes_proxy
def spmm(
    graph: Graph | GraphProxy, x: Tensor, *, edge_weight: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the messages weight * x[sender] at each receiver, by "sum", "mean", "max" or "min".

    Maps [..., senders, features] to [..., receivers, features], with zeros where no edge arrives.
    `edge_weight` is [edges] or [edges, heads], for an unweighted graph.
    """
    matrix = matrix_of(graph)
    is_sum = edge_weight is None and reduce == "sum" and matrix.is_fixed
    if is_sum and type(x) is Tensor and mode_of(x) is EAGER and not x.requires_grad:
        return _unrecorded_sum(matrix, x)
    if reduce not in reductions.REDUCTIONS:
        raise ValueError(f"reduce must be one of {reductions.REDUCTIONS}, got {reduce!r}")
    if edge_weight is not None:
        _checks.check_weight(edge_weight, "edge_weight", matrix.pattern.by_row.order, True)
        if edge_weight.dim() == 2 and edge_weight.shape[1] != 1 and not matrix.is_weighted:
            _checks.check_features(x)
            matrix.check_applies_to(x)
            _check_heads(edge_weight.shape[1], "the columns of edge_weight", x, "x")
            return attention.reduce_heads(matrix.pattern, edge_weight, x, reduce)
        matrix = matrix.with_weight(edge_weight, "edge_weight")
    operator = _operator_for(matrix, x)
    if reduce != "sum" and matrix.has_diagonal:
        raise ValueError(
            f"reduce={reduce!r} needs the original graph: {matrix.kind} spreads a node's self-loop"
            " over its edges and a diagonal, and only their sum has a meaning"
        )
    return reductions.reduce(operator, x, reduce)


@takes_proxy
def sddmm(
    graph: Graph | GraphProxy, left: Tensor, right: Tensor, *, heads: int | None = None
) -> Tensor:
    """For each edge of `graph.edge_index`, the dot product of left[receiver] and right[sender].

    Both are [..., nodes, features], and the leading dimensions are summed too. The result is
    [edges], or [edges, heads] with a product for each of that many equal runs of the features.
    """
    matrix = matrix_of(graph)
    pattern = matrix.pattern
    for name, side, end in (("left", left, 0), ("right", right, 1)):
        _checks.check_features(side, name)
        _checks.check_device(side, name, pattern.by_row.offsets, "the graph")
        if side.shape[-2] != pattern.shape[end]:
            raise ValueError(
                f"{name} has {side.shape[-2]} nodes (shape {list(side.shape)}) but the graph has"
                f" {pattern.shape[end]} that {('receive', 'send')[end]}"
            )
    if left.shape[:-2] != right.shape[:-2] or left.shape[-1] != right.shape[-1]:
        raise ValueError(
            "left and right may differ only in their number of nodes, got shapes"
            f" {list(left.shape)} and {list(right.shape)}"
        )
    dtype = torch.promote_types(left.dtype, right.dtype)
    left, right = left.to(dtype), right.to(dtype)
    if heads is not None:
        _check_heads(heads := _checks.check_integer(heads, "heads", 1), "heads", left, "left")
    dots = attention.dots(pattern, left, right, heads)
    if matrix.has_diagonal:
        loops = identity_pattern(left.shape[-2], left.device)
        dots = torch.cat([dots, attention.dots(loops, left, right, heads)])
    return dots.to(dtype)


@takes_proxy
def edge_softmax(graph: Graph | GraphProxy, scores: Tensor) -> Tensor:
    """The softmax of `scores` [edges] or [edges, heads] over the edges that each node receives.

    A score of -inf masks its edge, and a node whose edges are all masked gives them zeros.
    """
    matrix = matrix_of(graph)
    pattern = matrix.pattern
    if matrix.has_diagonal or pattern.is_shard:
        # Only the receivers matter, and a shard's are all its own.
        rows, nodes = pattern.edges()[0], pattern.shape[0]
        if matrix.has_diagonal:
            rows = torch.cat([rows, torch.arange(nodes, dtype=rows.dtype, device=rows.device)])
        pattern = build_pattern((rows, rows), (nodes, nodes), "the graph")
    _checks.check_weight(scores, "scores", pattern.by_row.order, True)
    _checks.check_float(scores, "scores")
    return attention.edge_softmax(pattern, scores)


@takes_proxy
def chebyshev_basis(operator: Graph | GraphProxy, x: Tensor, K: int) -> Tensor:
    """T_0 x to T_{K-1} x, as [K, ..., nodes, features], for an operator from `scaled_laplacian`."""
    matrix = _operator_for(given := matrix_of(operator, "operator"), x, "chebyshev_basis")
    check_is_scaled(given, "chebyshev_basis")
    count = _checks.check_integer(K, "K", 1)
    if count == 1:
        return x.unsqueeze(0).clone()
    return recurrences.basis(matrix, x, int(count), False)


@takes_proxy
def chebyshev_filter(operator: Graph | GraphProxy, x: Tensor, coefficients: Coefficients) -> Tensor:
    """The sum of coefficients[k] * T_k x; the first coefficient is not halved.

    This is `polynomial_filter` in the basis "chebyshev", with the same arguments and errors.
    """
    return _filter(operator, x, coefficients, "chebyshev", "chebyshev_filter")


@takes_proxy
def polynomial_filter(
    operator: Graph | GraphProxy,
    x: Tensor,
    coefficients: Coefficients,
    basis: str | tuple[str, float, float] = "monomial",
) -> Tensor:
    """The sum of coefficients[k] * P_k(A) x, in K - 1 products with the square operator A.

    `x` is [..., nodes, features], and `coefficients` is [K] or [K, features]. `basis` is
    "monomial", or for eigenvalues in [-1, 1], "chebyshev", "bernstein" or ("jacobi", a, b).
    """
    return _filter(operator, x, coefficients, basis, "polynomial_filter")


def _filter(operator: Any, x: Tensor, values: Coefficients, basis: Any, caller: str) -> Tensor:
    matrix = _operator_for(given := matrix_of(operator, "operator"), x, caller)
    coefficients, (name, a, b) = _read_coefficients(values, x), bases.read_basis(basis)
    if name != "monomial":
        check_is_scaled(given, caller)
    if coefficients.shape[0] == 1:
        # P_0 is 1. As a filter on no edges, the scaling has a gradient that repeats bit for bit.
        edgeless = Operator(empty_pattern(x.shape[-2], x.device), coefficients.new_empty(0))
        padded = torch.cat([coefficients, torch.zeros_like(coefficients)])
        return recurrences.filter(edgeless, x, padded, True)
    if name not in ("monomial", "chebyshev"):
        coefficients = bases.to_chebyshev(coefficients, name, a, b)
    return recurrences.filter(matrix, x, coefficients, name == "monomial")


def _unrecorded_sum(matrix: Matrix, x: Tensor) -> Any:
    """A loop of like products is checked once. On Cora that takes half as long as a product."""
    kind = x.shape, x.dtype, x.device, x.layout, selection.cpu_backend
    known, arguments = matrix.last_product
    if kind != known:
        operator = _operator_for(matrix, x)
        if matrix.pattern.is_shard or not (devices.is_host(x) and selection.is_native(x)):
            return products.step(operator, x)
        arguments = renumbering.planned(operator, x)
        if renumbering.is_final(operator, arguments):
            matrix.last_product = kind, arguments
    return kernels.spmm(*arguments, x)


def _operator_for(matrix: Matrix, x: Tensor, square_for: str | None = None) -> Operator:
    _checks.check_features(x)
    matrix.check_applies_to(x)
    if square_for is not None:
        matrix.check_square(square_for)
    return matrix.operator_in(accumulation_dtype(x.dtype))


def _check_heads(heads: int, name: str, x: Tensor, x_name: str) -> None:
    if heads == 0 or x.shape[-1] % heads != 0:
        raise ValueError(
            f"{name} must divide the features of {x_name} into equal runs, got {heads} for the"
            f" shape {list(x.shape)}"
        )


def _read_coefficients(values: Coefficients, x: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        _checks.check_device(values, "coefficients", x, "x")
    tensor = _checks.as_real_tensor(values, "coefficients", accumulation_dtype(x.dtype), x.device)
    fits = tensor.dim() == 1 or (tensor.dim() == 2 and tensor.shape[1] == x.shape[-1])
    if not fits or tensor.shape[0] == 0:
        raise ValueError(
            f"coefficients must have shape [K] or [K, {x.shape[-1]}], a column for each feature of"
            f" x, with K >= 1, got {list(tensor.shape)}"
        )
    return tensor
