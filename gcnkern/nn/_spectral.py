"""Bruna, Zaremba, Szlam and LeCun's spectral convolution."""

import math

import numpy as np
import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._checks import check_device, check_extent, check_integer
from gcnkern.spectral._filters import FourierBasis, project


class SpectralConv(torch.nn.Module):
    """Output channel j is V sum_i diag(F_ij) V^T x_i, with V the eigenvectors of `basis`.

    `weight[:, i, j]` is F_ij, one multiplier for each frequency. With `num_coefficients` it holds
    that many, evenly spaced among the frequencies, and a cubic spline gives the rest.
    """

    bias: Tensor | None
    spline: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        basis: FourierBasis,
        num_coefficients: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer(in_channels, "in_channels", 1)
        self.out_channels = check_integer(out_channels, "out_channels", 1)
        if not isinstance(basis, FourierBasis):
            raise TypeError(
                f"basis must be a gcnkern.spectral.FourierBasis, got {type(basis).__name__}"
            )
        count = frequencies = len(basis.eigenvalues)
        spline = None
        if num_coefficients is not None:
            count = num_coefficients = check_integer(num_coefficients, "num_coefficients", 1)
            if count > frequencies:
                raise ValueError(
                    f"num_coefficients is {count} but the basis has {frequencies} frequencies"
                )
            spline = _spline_matrix(frequencies, count).to(basis.eigenvalues)
        self.num_coefficients = num_coefficients
        self.basis = basis
        self.register_buffer("spline", spline)
        device = basis.eigenvalues.device
        shape = count, self.in_channels, self.out_channels
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device))
        self.register_parameter(
            "bias", torch.nn.Parameter(torch.empty(shape[2], device=device)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Each frequency has its own linear map, so Glorot's bound applies to each.
        bound = math.sqrt(6.0 / (self.in_channels + self.out_channels))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        self.basis._check_applies_to(x, 0)
        check_device(x, "x", self.weight, "the layer's weight")
        check_extent(x, -1, "features", "in_channels is", self.in_channels)
        vectors, multipliers = self.basis.eigenvectors, self.weight.to(accumulation_dtype(x.dtype))
        if self.spline is not None:
            multipliers = project(self.spline, multipliers, "fq,qio->fio")
        mixed = project(multipliers, project(vectors.T, x), "fio,...fi->...fo")
        out = project(vectors, mixed).contiguous()
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, num_coefficients={self.num_coefficients}"


def _spline_matrix(frequencies: int, knots: int) -> Tensor:
    """[frequencies, knots]: column k is the not-a-knot spline that is 1 at knot k alone."""
    from scipy.interpolate import CubicSpline  # slow to import, and nothing else needs it

    if knots == 1:
        return torch.ones(frequencies, 1, dtype=torch.float64)
    spline = CubicSpline(np.linspace(0, frequencies - 1, knots), np.eye(knots))
    return torch.from_numpy(spline(np.arange(frequencies)))
