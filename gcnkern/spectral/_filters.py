"""The two ways to apply a frequency response."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend.devices import is_free_to_read
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._graph.operators import one_lambda_max
from gcnkern.spectral._eigen.components import lowest_pairs
from gcnkern.spectral._lambda_max import read_laplacian
from gcnkern.spectral._symmetrize import first_asymmetry, with_mirror_image

_ASYMMETRY = 1e-4  # allows for weights that were computed in float32, once for each direction


class FourierBasis(torch.nn.Module):
    """The lowest `num_frequencies` eigenpairs of a symmetric Laplacian; by default, all.

    `eigenvalues` [frequencies] ascend, and `eigenvectors` [nodes, frequencies] are orthonormal,
    with repeatable signs. Both are buffers, with the Laplacian's dtype and device.

    Raises:
        ValueError: `laplacian` is not a symmetric result of `gcnkern.laplacian` with fixed
            weights, or has fewer nodes than `num_frequencies`.
    """

    eigenvalues: Tensor
    eigenvectors: Tensor

    def __init__(self, laplacian: Graph, num_frequencies: int | None = None) -> None:
        super().__init__()
        matrix = _symmetric_matrix(laplacian)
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
        self._check_applies_to(x, 0)
        return project(self.eigenvectors.T, x).to(x.dtype).contiguous()

    def inverse(self, x: Tensor) -> Tensor:
        """U x, from [..., frequencies, features] to [..., nodes, features]."""
        self._check_applies_to(x, 1)
        return project(self.eigenvectors, x).to(x.dtype).contiguous()

    def filter(
        self, x: Tensor, response: Callable[[Tensor], Any] | Tensor | Sequence[float]
    ) -> Tensor:
        """U response(eigenvalues) U^T x. Frequencies that the basis lacks are removed.

        `response` is a function of the vector of eigenvalues, or its values there.
        """
        self._check_applies_to(x, 0)
        gains = _gains(response, self.eigenvalues, accumulation_dtype(x.dtype))
        spectrum = project(self.eigenvectors.T, x) * gains.unsqueeze(1)
        return project(self.eigenvectors, spectrum).to(x.dtype).contiguous()

    def extra_repr(self) -> str:
        return "nodes={}, frequencies={}".format(*self.eigenvectors.shape)

    def _check_applies_to(self, x: Tensor, axis: int) -> None:
        _checks.check_features(x)
        _checks.check_device(x, "x", self.eigenvectors, "the basis")
        what = ("nodes", "frequencies")[axis]
        _checks.check_extent(x, -2, what, "the basis has", self.eigenvectors.shape[axis])


def chebyshev_coefficients(
    response: Callable[[Tensor], Any], K: int, lambda_max: float | Tensor
) -> Tensor:
    """The K float64 coefficients with which `chebyshev_filter` approximates `response`.

    The series equals `response`, a function of a float64 vector, at the K Chebyshev points of
    [0, lambda_max]. Give `scaled_laplacian` the same `lambda_max`.

    Raises:
        TypeError, ValueError: `response` gives no finite value for each point, or `K` or
            `lambda_max` is not positive.
    """
    if not callable(response):
        raise TypeError(f"response must be a function, got {type(response).__name__}")
    count = _checks.check_integer(K, "K", 1)
    device = lambda_max.device if isinstance(lambda_max, Tensor) else torch.get_default_device()
    upper = one_lambda_max(lambda_max, torch.float64, device)
    steps = torch.arange(count, dtype=torch.float64, device=upper.device)
    angles = steps * (math.pi / (2 * count))
    points = upper * torch.cos(angles + math.pi / (4 * count)).square()
    samples = _gains(response, points, torch.float64)
    # A cosine transform. Taking one sample out first makes a constant response exact.
    varying = samples - samples[0]
    spectrum = torch.fft.rfft(torch.cat([varying, varying.flip(0)]))[:count]
    doubled = (spectrum.real * angles.cos() + spectrum.imag * angles.sin()) / count
    return torch.cat([doubled[:1] / 2 + samples[0], doubled[1:]])


def _symmetric_matrix(laplacian: Graph) -> scipy.sparse.csr_array:
    matrix = read_laplacian(laplacian, "FourierBasis")
    given = matrix_of(laplacian)
    if given.kind not in (None, "laplacian"):
        raise ValueError(
            f"laplacian is the result of {given.kind}, whose eigenvalues are not the graph's"
            " frequencies; pass gcnkern.laplacian(graph)"
        )
    if torch.is_grad_enabled() and given.own.weight.requires_grad:
        raise ValueError(
            "laplacian's weights require gradients, which a FourierBasis does not pass on; build"
            " it under torch.no_grad(), or learn the weights through chebyshev_filter"
        )
    entries, mirrored = with_mirror_image(matrix)
    place = first_asymmetry(entries.data, mirrored, _ASYMMETRY, torch.finfo(laplacian.dtype).eps)
    if place is not None:
        row, column = entries.tocoo().row[place], entries.indices[place]
        raise ValueError(
            f"laplacian is not symmetric: entry ({row}, {column}) is {matrix[row, column]:.6g} but"
            f" ({column}, {row}) is {matrix[column, row]:.6g}; a Fourier basis needs an undirected"
            " graph and the normalization 'sym' or None"
        )
    entries.data = entries.data / 2 + mirrored / 2
    entries.eliminate_zeros()
    return entries


def _gains(response: Any, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy protects the frequencies from a response that works in place.
    values = response(frequencies.clone()) if callable(response) else response
    gains = _checks.as_real_tensor(values, "response", dtype, frequencies.device)
    if gains.dim() != 0 and gains.shape != frequencies.shape:
        raise ValueError(
            f"response must give one value for each frequency, shape {list(frequencies.shape)},"
            f" got {list(gains.shape)}"
        )
    gains = gains.expand(frequencies.shape)
    if is_free_to_read(gains) and not gains.isfinite().all():
        first = (~gains.isfinite()).nonzero()[0]
        raise ValueError(
            f"response must be finite, got {gains[first].item()} at the frequency"
            f" {frequencies[first].item():.6g}"
        )
    return gains


def project(matrix: Tensor, x: Tensor, equation: str = "ij,...jk->...ik") -> Tensor:
    """One dense product for a whole batch, in float32 at least: a spectrum grows as sqrt(nodes)."""
    dtype = accumulation_dtype(x.dtype)
    with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        return torch.einsum(equation, matrix.to(dtype), x.to(dtype))
