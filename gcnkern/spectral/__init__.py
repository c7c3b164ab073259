"""Filters on a Laplacian's eigenvalues: exactly in its eigenbasis, or as a Chebyshev series."""

from gcnkern.spectral._filters import ChebyshevSeries, FourierBasis, chebyshev_coefficients

__all__ = ["ChebyshevSeries", "FourierBasis", "chebyshev_coefficients"]
