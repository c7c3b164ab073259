"""The polynomial bases, and Bernstein's or Jacobi's coefficients as Chebyshev's.

The conversion is a K x K matrix, applied by our own product: unlike torch's, that gives the same
bits on any number of threads, and neither autocast nor TF32 lowers its precision.
"""

import functools
import math
import numbers
import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices, torch_internals
from gcnkern._ops.define import composite_op
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Csr, Pattern
from gcnkern._ops.products import spmm

Series = NDArray[np.float64]  # Chebyshev coefficients along the first axis

_captured: dict[int, Operator] = {}  # a CUDA graph holds only the addresses of what it reads
_kept = functools.lru_cache(maxsize=32)(_cache.for_training_too)


def read_basis(basis: Any) -> tuple[str, float, float]:
    """The name, and Jacobi's parameters or zeros."""
    if isinstance(basis, str) and basis in ("monomial", "chebyshev", "bernstein"):
        return basis, 0.0, 0.0
    if not (isinstance(basis, (tuple, list)) and len(basis) == 3 and basis[0] == "jacobi"):
        raise ValueError(
            f"basis must be 'monomial', 'chebyshev', 'bernstein' or ('jacobi', a, b), got {basis!r}"
        )
    _, a, b = basis
    if not (isinstance(a, numbers.Real) and isinstance(b, numbers.Real)):
        raise TypeError(f"basis must have plain real numbers for Jacobi's a and b, got {basis!r}")
    a, b = float(a), float(b)
    if not (a >= -1 and b >= -1 and -2 < a + b < math.inf):
        raise ValueError(
            f"basis must have finite a and b of at least -1, and not both -1, got {basis!r}"
        )
    return "jacobi", a, b


def to_chebyshev(coefficients: Tensor, basis: str, a: float, b: float) -> Tensor:
    """`basis` is "bernstein", or "jacobi" with its parameters. Keeps the shape [K] or [K, F]."""
    convert = _op if torch.compiler.is_dynamo_compiling() else _convert  # it would trace NumPy
    return convert(coefficients, basis, a, b)  # type: ignore[no-any-return]


def _convert(coefficients: Tensor, basis: str, a: float, b: float) -> Any:
    count = operator.index(coefficients.shape[0])
    key = basis, a, b, count, coefficients.dtype, coefficients.device
    is_real = torch_internals.mode_of(coefficients) is torch_internals.EAGER
    matrix = _kept(_conversion, *key) if is_real else _conversion(*key)
    if is_real and devices.is_capturing(coefficients):
        _captured[id(matrix)] = matrix
    if coefficients.dim() == 2:
        return spmm(matrix, coefficients)
    return spmm(matrix, coefficients.unsqueeze(1)).squeeze(1)


def _conversion(
    basis: str, a: float, b: float, count: int, dtype: torch.dtype, device: torch.device
) -> Operator:
    table = _bernstein(count) if basis == "bernstein" else _jacobi(count, a, b)
    if not np.abs(table).max() <= torch.finfo(dtype).max:
        raise ValueError(f"{count} terms of the basis ('jacobi', {a}, {b}) overflow {dtype}")
    indices = functools.partial(torch.arange, dtype=torch.int32, device=device)
    offsets, order = indices(count + 1) * count, indices(count * count)
    by_row = Csr(offsets, order % count, offsets.new_empty(0), order)
    by_column = by_row._replace(order=order.view(count, count).t().flatten())
    values, transposed = (
        torch.tensor(side.ravel(), dtype=dtype, device=device) for side in (table, table.T)
    )
    return Operator(Pattern(by_row, by_column), values, None, values, transposed)


def _times_t(series: Series) -> Series:
    """t T_0 = T_1, and t T_j = (T_{j-1} + T_{j+1}) / 2. The last coefficient must be zero."""
    product = np.zeros_like(series)
    product[1:] = series[:-1] / 2
    product[1] *= 2
    product[:-1] += series[1:] / 2
    return product


@functools.lru_cache(maxsize=4)
def _bernstein(count: int) -> Series:
    """Column k is term k. Each degree comes from the one below, by Pascal's rule."""
    table = np.zeros((count, count))
    table[0, 0] = 1
    for degree in range(1, count):
        lower = table[: degree + 1, :degree] / 2
        moved = _times_t(lower)
        table[: degree + 1, :degree] = lower + moved
        table[: degree + 1, 1 : degree + 1] += lower - moved
    return table


@np.errstate(over="ignore", invalid="ignore")
def _jacobi(count: int, a: float, b: float) -> Series:
    """Column k is term k, from the three-term recurrence."""
    terms = np.zeros((count, count))
    terms[0, 0], terms[1, :2] = 1, ((a - b) / 2, (a + b + 2) / 2)
    for k in range(2, count):
        n, last = 2 * k + a + b, terms[k - 1]
        terms[k] = (n - 1) * (n * (n - 2) * _times_t(last) + (a * a - b * b) * last)
        terms[k] -= 2 * (k + a - 1) * (k + b - 1) * n * terms[k - 2]
        terms[k] /= 2 * k * (k + a + b) * (n - 2)
    return terms.T


_op = composite_op(
    "to_chebyshev(Tensor coefficients, str basis, float a, float b) -> Tensor", _convert
)
