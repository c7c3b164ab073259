"""The package's mathematics in float64 SciPy, sharing no code with the kernels or normalisers.

Matrices are SciPy sparse matrices whose rows receive; features are arrays of shape
[..., nodes, features]. A matrix has no duplicate entries, so several self-loops are one, their sum.
"""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "chebyshev_basis",
    "chebyshev_filter",
    "gcn_normalize",
    "laplacian",
    "polynomial_filter",
    "scaled_laplacian",
    "spmm",
]


def _matrix(matrix: Any) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(matrix.copy().astype(np.float64))


def _diagonal(values: NDArray[np.float64]) -> scipy.sparse.csr_array:
    nodes = np.arange(len(values))
    return scipy.sparse.csr_array((values, (nodes, nodes)), shape=(len(values), len(values)))


def _row_sums(matrix: scipy.sparse.csr_array) -> NDArray[np.float64]:
    return np.asarray(matrix @ np.ones(matrix.shape[1]))


def _power(degrees: NDArray[np.float64], exponent: float) -> scipy.sparse.csr_array:
    return _diagonal(np.power(degrees, exponent, out=np.zeros_like(degrees), where=degrees != 0))


def spmm(matrix: Any, x: ArrayLike) -> NDArray[np.float64]:
    by_node = np.moveaxis(np.asarray(x, dtype=np.float64), -2, 0)
    rest = by_node.shape[1:]
    product = _matrix(matrix) @ by_node.reshape(len(by_node), int(np.prod(rest)))
    return np.moveaxis(product.reshape(matrix.shape[0], *rest), 0, -2)


def gcn_normalize(matrix: Any) -> scipy.sparse.csr_array:
    """D^-1/2 (A + I) D^-1/2, where a stored self-loop stands in for the added one."""
    stored = scipy.sparse.coo_array(matrix)
    missing = np.ones(matrix.shape[0])
    missing[stored.row[stored.row == stored.col]] = 0
    looped = _matrix(matrix) + _diagonal(missing)
    scale = _power(_row_sums(looped), -0.5)
    return scale @ looped @ scale


def laplacian(matrix: Any, normalization: str | None = "sym") -> scipy.sparse.csr_array:
    """I - D^-1/2 A D^-1/2 ("sym"), I - D^-1 A ("rw") or D - A (None), without self-loops."""
    adjacency = _matrix(matrix) - _diagonal(_matrix(matrix).diagonal())
    degrees = _row_sums(adjacency)
    identity = _diagonal(np.ones_like(degrees))
    if normalization == "sym":
        return identity - _power(degrees, -0.5) @ adjacency @ _power(degrees, -0.5)
    if normalization == "rw":
        return identity - _power(degrees, -1.0) @ adjacency
    if normalization is None:
        return _diagonal(degrees) - adjacency
    raise ValueError(f"normalization must be 'sym', 'rw' or None, got {normalization!r}")


def scaled_laplacian(
    matrix: Any, normalization: str | None = "sym", lambda_max: float | None = None
) -> scipy.sparse.csr_array:
    """2 L / lambda_max - I. The default is Gershgorin's bound, and at least 2 if normalised."""
    if lambda_max is None:
        sums = _row_sums(abs(laplacian(matrix, normalization and "rw")))
        lambda_max = float(sums.max(initial=2.0 if normalization else 0.0)) or 1.0
    identity = _diagonal(np.ones(matrix.shape[0]))
    return laplacian(matrix, normalization) * (2 / lambda_max) - identity


def chebyshev_basis(operator: Any, x: ArrayLike, K: int) -> NDArray[np.float64]:
    """T_0 x to T_{K-1} x, stacked along a new first axis."""
    if K < 1:
        raise ValueError(f"K must be at least 1, got {K}")
    terms = [np.asarray(x, dtype=np.float64)]
    for k in range(1, K):
        product = spmm(operator, terms[-1])
        terms.append(product if k == 1 else 2 * product - terms[-2])
    return np.stack(terms)


def chebyshev_filter(operator: Any, x: ArrayLike, coefficients: ArrayLike) -> NDArray[np.float64]:
    """The sum of coefficients[k] * T_k x."""
    return polynomial_filter(operator, x, coefficients, "chebyshev")


def polynomial_filter(
    operator: Any, x: ArrayLike, coefficients: ArrayLike, basis: Any = "monomial"
) -> NDArray[np.float64]:
    """The sum of coefficients[k] * P_k x, with each term from its own basis's definition."""
    factors, signal = np.asarray(coefficients, dtype=np.float64), np.asarray(x, dtype=np.float64)
    if factors.shape[1:] not in ((), signal.shape[-1:]) or factors.ndim == 0 or len(factors) == 0:
        raise ValueError(f"coefficients must be [K] or [K, features], got {list(factors.shape)}")
    terms = _terms(_matrix(operator), signal, len(factors), basis)
    return np.sum([factor * term for factor, term in zip(factors, terms, strict=True)], 0)


def _terms(matrix: Any, x: NDArray[np.float64], K: int, basis: Any) -> Any:
    def powers(factor: Any, start: Any, count: int) -> list[Any]:
        terms = [start]
        while len(terms) < count:
            terms.append(spmm(factor, terms[-1]))
        return terms

    match basis:
        case "monomial":
            return powers(matrix, x, K)
        case "chebyshev":
            return chebyshev_basis(matrix, x, K)
        case "bernstein":
            identity = _diagonal(np.ones(matrix.shape[0]))
            return [
                scipy.special.comb(K - 1, k) * powers((identity + matrix) / 2, start, K - k)[-1]
                for k, start in enumerate(powers((identity - matrix) / 2, x, K))
            ]
        case ("jacobi", a, b):
            terms = [x, (a - b) / 2 * x + (a + b + 2) / 2 * spmm(matrix, x)]
            for k in range(2, K):
                n = 2 * k + a + b
                latest = n * (n - 2) * spmm(matrix, terms[-1]) + (a * a - b * b) * terms[-1]
                older = 2 * (k + a - 1) * (k + b - 1) * n * terms[-2]
                terms.append(((n - 1) * latest - older) / (2 * k * (k + a + b) * (n - 2)))
            return terms[:K]
    raise ValueError(
        f"basis must be 'monomial', 'chebyshev', 'bernstein' or ('jacobi', a, b), got {basis!r}"
    )
