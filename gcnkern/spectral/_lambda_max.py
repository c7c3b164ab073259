"""Bounds on a Laplacian's eigenvalues."""

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from gcnkern._graph.graph import Graph, matrix_of
from gcnkern.spectral._eigen.canonical import row_norms
from gcnkern.spectral._eigen.components import lowest_pairs
from gcnkern.spectral._eigen.products import PADDING, upper_estimate
from gcnkern.spectral._symmetrize import similar_symmetric

_DENSE_NODES = 300  # up to here, all eigenvalues take a few milliseconds
_ROUNDING = 1e-4  # covers float32 weights and degrees
_LEAST = 1e-7  # for a zero matrix, since a scale must be positive


def lambda_max(laplacian: Graph) -> float:
    """The largest eigenvalue of the result of `laplacian`, padded upward by at most about 1%.

    The estimate is repeatable, and is computed on the CPU with no gradient. The spectrum must be
    real, as it is for any undirected graph; most directed graphs raise a ValueError.
    """
    matrix = read_laplacian(laplacian, "lambda_max")
    if matrix.nnz == 0:
        return _LEAST
    return _largest(matrix, similar_symmetric(matrix), matrix_of(laplacian).kind)


def spectrum_bounds(symmetric: csr_array, laplacian: Graph) -> tuple[float, float]:
    """An interval that holds zero and all eigenvalues.

    The end at or near zero has no padding, as a response is steepest there and may not be defined
    beyond it.
    """
    kind, diagonal = matrix_of(laplacian).kind, symmetric.diagonal()
    if symmetric.nnz == 0:
        return 0.0, _LEAST
    if diagonal.sum() < 0:  # geometry libraries give the Laplacian this sign
        low, high = spectrum_bounds(-symmetric, laplacian)
        return -high, abs(low)
    high = _largest(symmetric, symmetric, kind)
    rounding = 4 * float(np.finfo(np.float32).eps) * high
    has_no_negative_weight = np.count_nonzero(symmetric.data > 0) == np.count_nonzero(diagonal > 0)
    low = (diagonal + abs(diagonal) - row_norms(symmetric)).min()  # Gershgorin's bound
    if kind == "laplacian" and has_no_negative_weight and diagonal.min() >= 0:
        low = 0.0
    if low < -rounding:
        low = lowest_pairs(symmetric, 1, "float32")[0][0]
    return float(low) if low < -rounding else 0.0, high


def _largest(matrix: csr_array, symmetric: csr_array | None, kind: str | None) -> float:
    if symmetric is None:
        largest = _largest_if_real(matrix)
    elif matrix.shape[0] <= _DENSE_NODES:
        values = scipy.linalg.eigvalsh(symmetric.toarray())
        largest = values[-1] + _ROUNDING * abs(values).max()
    else:
        largest = upper_estimate(symmetric, _upper_bound(matrix, kind))
    # The digits beyond these may depend on the threads that BLAS uses.
    return float(f"{largest:.6g}") or _LEAST


def read_laplacian(laplacian: Graph, user: str) -> csr_array:
    given = matrix_of(laplacian, "laplacian")
    given.check_square(user)
    matrix = laplacian.to_scipy().astype(np.float64)
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        bad = matrix.data[~np.isfinite(matrix.data)][0]
        raise ValueError(f"laplacian holds {bad}, so it has no eigenvalues")
    if given.kind is None and matrix.nnz:
        has_diagonal = matrix.diagonal().any()
        if not has_diagonal or not given.is_weighted:
            raise ValueError(
                f"laplacian is an adjacency matrix, {laplacian}; pass gcnkern.laplacian(graph)"
            )
    return matrix


def _largest_if_real(matrix: csr_array) -> float:
    finding = "its eigenvalues are in general complex"
    if matrix.shape[0] <= _DENSE_NODES:
        values = scipy.linalg.eigvals(matrix.toarray())
        worst, radius = values[values.imag.argmax()], abs(values).max()
        # Rounding moves a repeated eigenvalue off the axis by about its square root.
        if worst.imag <= 1e-3 * radius:
            return float(values.real.max() + PADDING * radius)
        finding = f"it has the complex eigenvalue {worst:.3g}"
    raise ValueError(
        f"laplacian comes from a directed graph and {finding}, so no lambda_max bounds the"
        " Chebyshev polynomials; make the graph undirected, or leave scaled_laplacian its default"
    )


def _upper_bound(matrix: csr_array, kind: str | None) -> float:
    diagonal = matrix.diagonal()
    has_no_negative_weight = np.count_nonzero(matrix.data > 0) == len(diagonal)
    if kind == "laplacian" and (diagonal == 1).all() and has_no_negative_weight:
        return 2 + 2 * _ROUNDING
    radii = row_norms(matrix)
    return float((radii - abs(diagonal) + diagonal).max() + _ROUNDING * radii.max())
