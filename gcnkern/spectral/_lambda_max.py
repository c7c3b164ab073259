"""An upper estimate of a Laplacian's largest eigenvalue."""

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from gcnkern._graph.graph import Graph, matrix_of
from gcnkern.spectral._eigen.canonical import row_norms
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
    symmetric = similar_symmetric(matrix)
    if symmetric is None:
        largest = _largest_if_real(matrix)
    elif matrix.shape[0] <= _DENSE_NODES:
        values = scipy.linalg.eigvalsh(symmetric.toarray())
        largest = values[-1] + _ROUNDING * abs(values).max()
    else:
        largest = upper_estimate(symmetric, _upper_bound(matrix, matrix_of(laplacian).kind))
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
