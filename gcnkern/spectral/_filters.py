"""The two ways to apply a frequency response."""

from collections.abc import Sequence
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._graph.operators import one_lambda_max
from gcnkern._ops import recurrences
from gcnkern.spectral._eigen.components import lowest_pairs
from gcnkern.spectral._lambda_max import read_laplacian, spectrum_bounds
from gcnkern.spectral._responses import (
    Response,
    gains_at,
    interpolate,
    terms_needed,
    without_autocast,
)
from gcnkern.spectral._symmetrize import first_asymmetry, with_mirror_image

_ASYMMETRY = 1e-4  # allows for weights that were computed in float32, once for each direction
# A response that needs more is so steep that rounding the scaled matrix would show beyond 1e-5.
_MOST_FLOAT32_TERMS = 64


class FourierBasis(torch.nn.Module):
    """The lowest `num_frequencies` eigenpairs of a symmetric Laplacian; by default, all.

    `eigenvalues` [frequencies] ascend, and `eigenvectors` [nodes, frequencies] are orthonormal,
    with repeatable signs. Both are buffers, with the Laplacian's dtype and device.
    """

    eigenvalues: Tensor
    eigenvectors: Tensor

    def __init__(self, laplacian: Graph, num_frequencies: int | None = None) -> None:
        super().__init__()
        matrix = _symmetric_matrix(laplacian, "FourierBasis")
        count = nodes = matrix.shape[0]
        if num_frequencies is not None:
            count = _checks.check_integer(num_frequencies, "num_frequencies", 1)
            if count > nodes:
                raise ValueError(f"num_frequencies is {count} but the graph has {nodes} nodes")
        dtype = "float64" if laplacian.dtype is torch.float64 else "float32"
        values, vectors = map(torch.from_numpy, lowest_pairs(matrix, count, dtype))
        self.register_buffer("eigenvalues", values.to(laplacian.device, laplacian.dtype))
        self.register_buffer("eigenvectors", vectors.to(laplacian.device))

    def transform(self, x: Tensor) -> Tensor:
        """U^T x, from [..., nodes, features] to [..., frequencies, features]."""
        self._check_applies_to(signals := _with_features(x), 0)
        return _like(x, project(self.eigenvectors.T, signals))

    def inverse(self, x: Tensor) -> Tensor:
        """U x, from [..., frequencies, features] to [..., nodes, features]."""
        self._check_applies_to(signals := _with_features(x), 1)
        return _like(x, project(self.eigenvectors, signals))

    def filter(self, x: Tensor, response: Response | Tensor | Sequence[float]) -> Tensor:
        """U response(eigenvalues) U^T x. Frequencies that the basis lacks are removed.

        `response` is a function of the vector of eigenvalues, or its values there. The shapes are
        those of `ChebyshevSeries.filter`.
        """
        self._check_applies_to(signals := _with_features(x), 0)
        gains = gains_at(self.eigenvalues, response, accumulation_dtype(x.dtype))
        spectrum = project(self.eigenvectors.T, signals)
        gains = gains.t().reshape(*gains.shape[1:], *[1] * (signals.dim() - 2), len(gains), 1)
        return _like(x, project(self.eigenvectors, spectrum * gains))

    def extra_repr(self) -> str:
        return "nodes={}, frequencies={}".format(*self.eigenvectors.shape)

    def _check_applies_to(self, x: Tensor, axis: int) -> None:
        _checks.check_features(x)
        _checks.check_device(x, "x", self.eigenvectors, "the basis")
        what = ("nodes", "frequencies")[axis]
        _checks.check_extent(x, -2, what, "the basis has", self.eigenvectors.shape[axis])


class ChebyshevSeries(torch.nn.Module):
    """Filters as `FourierBasis` does, with sparse products in place of the eigenvectors.

    `laplacian` is not scaled. With no `K`, each call takes as many terms as its response needs.
    `lambda_max` is a float just above the largest eigenvalue.
    """

    def __init__(self, laplacian: Graph, K: int | None = None) -> None:
        super().__init__()
        self.K = None if K is None else _checks.check_integer(K, "K", 1)
        matrix = _symmetric_matrix(laplacian, "ChebyshevSeries")
        self._lowest, self.lambda_max = low, high = spectrum_bounds(matrix, laplacian)
        scaled = (2 * matrix - (low + high) * scipy.sparse.identity(matrix.shape[0])) / (high - low)
        self._scaled = Graph.from_scipy(scaled).to(laplacian.device)
        self._is_wide = laplacian.dtype is torch.float64

    def filter(self, x: Tensor, response: Response) -> Tensor:
        """response(laplacian) x, for `x` of shape [nodes] or [..., nodes, features].

        `response` maps a vector of frequencies to as many gains. If it gives [frequencies, filters]
        it is a bank, and the result gains a first dimension of filters.
        """
        _check_function(response)
        _checks.check_features(signals := _with_features(x))
        matrix, dtype = matrix_of(self._scaled), accumulation_dtype(x.dtype)
        _checks.check_device(x, "x", matrix.own.weight, "the series")
        _checks.check_extent(signals, -2, "nodes", "the Laplacian has", matrix.pattern.shape[0])
        coefficients = self._coefficients(response, x)
        if self.K is None and coefficients.shape[0] > _MOST_FLOAT32_TERMS:
            dtype = torch.float64
        if coefficients.shape[0] == 1:  # a recurrence has two terms at least
            coefficients = torch.cat([coefficients, torch.zeros_like(coefficients)])
        if coefficients.dim() == 2:
            signals, coefficients = signals.unsqueeze(0), coefficients.unsqueeze(2)
        operands = matrix.operator_in(dtype), signals.to(dtype), coefficients.to(dtype)
        return _like(x, recurrences.filter(*operands, False))

    def extra_repr(self) -> str:
        return f"lambda_max={self.lambda_max:g}, K={self.K}"

    def _coefficients(self, response: Response, x: Tensor) -> Tensor:
        # The frequencies have a FourierBasis's dtype, which a response's own layers may expect.
        own = self._scaled.dtype if self._is_wide else torch.float32
        dtype, count = torch.promote_types(own, x.dtype), self.K
        if count is None:
            search = terms_needed
            if torch.compiler.is_dynamo_compiling():
                search = torch.compiler.disable(search, reason="give ChebyshevSeries a K")
            count = search(response, self._lowest, self.lambda_max, x, dtype)
        high = torch.full((), self.lambda_max, dtype=torch.float64, device=x.device)
        with without_autocast(x):
            return interpolate(response, count, self._lowest, high, dtype)


def chebyshev_coefficients(response: Response, K: int, lambda_max: float | Tensor) -> Tensor:
    """The K float64 coefficients with which `chebyshev_filter` approximates `response`.

    The series equals `response`, a function of a float64 vector, at the K Chebyshev points of
    [0, lambda_max]. Give `scaled_laplacian` the same `lambda_max`.
    """
    _check_function(response)
    count = _checks.check_integer(K, "K", 1)
    device = lambda_max.device if isinstance(lambda_max, Tensor) else torch.get_default_device()
    upper = one_lambda_max(lambda_max, torch.float64, device)
    coefficients = interpolate(response, count, 0.0, upper, torch.float64)
    if coefficients.dim() == 2:
        raise ValueError(
            "response must give one value for each frequency, got a bank of"
            f" {coefficients.shape[1]} filters; ChebyshevSeries.filter takes one"
        )
    return coefficients


def _check_function(response: Any) -> None:
    if not callable(response):
        raise TypeError(f"response must be a function, got {type(response).__name__}")


def _symmetric_matrix(laplacian: Graph, user: str) -> scipy.sparse.csr_array:
    matrix = read_laplacian(laplacian, user)
    given = matrix_of(laplacian)
    if given.kind not in (None, "laplacian"):
        raise ValueError(
            f"laplacian is the result of {given.kind}, whose eigenvalues are not the graph's"
            " frequencies; pass gcnkern.laplacian(graph)"
        )
    if torch.is_grad_enabled() and given.own.weight.requires_grad:
        raise ValueError(
            f"laplacian's weights require gradients, which a {user} does not pass on; build"
            " it under torch.no_grad(), or learn the weights through chebyshev_filter"
        )
    entries, mirrored = with_mirror_image(matrix)
    place = first_asymmetry(entries.data, mirrored, _ASYMMETRY, torch.finfo(laplacian.dtype).eps)
    if place is not None:
        row, column = entries.tocoo().row[place], entries.indices[place]
        raise ValueError(
            f"laplacian is not symmetric: entry ({row}, {column}) is {matrix[row, column]:.6g} but"
            f" ({column}, {row}) is {matrix[column, row]:.6g}; {user} needs an undirected"
            " graph and the normalization 'sym' or None"
        )
    entries.data = entries.data / 2 + mirrored / 2
    entries.eliminate_zeros()
    return entries


def _with_features(x: Tensor) -> Tensor:
    _checks.check_tensor(x, "x")
    return x.unsqueeze(1) if x.dim() == 1 else x


def _like(x: Tensor, y: Tensor) -> Tensor:
    return (y.squeeze(-1) if x.dim() == 1 else y).to(x.dtype).contiguous()


def project(matrix: Tensor, x: Tensor, equation: str = "ij,...jk->...ik") -> Tensor:
    """One dense product for a whole batch, in float32 at least: a spectrum grows as sqrt(nodes)."""
    dtype = accumulation_dtype(x.dtype)
    with without_autocast(x):
        return torch.einsum(equation, matrix.to(dtype), x.to(dtype))
