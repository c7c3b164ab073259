"""Compares the kernels with SciPy, allowing each element only what rounding can explain."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcnkern import reference
from gcnkern._files.entries import Entries
from gcnkern._functional import chebyshev_basis, chebyshev_filter, spmm
from gcnkern._graph.graph import Graph, matrix_of

_WIDTH = 19  # whole vectors and a tail, on every instruction set
_COEFFICIENTS = (0.5, -1.0, 0.75, 0.25)

Array = NDArray[np.float64]


class Check(NamedTuple):
    name: str
    wrong: int
    total: int
    largest_error: float


class _Rounding:
    """Bounds the error of a product: a sum of n terms is off by n roundings of their size."""

    def __init__(self, entries: Entries, dtype: torch.dtype) -> None:
        # Taken before duplicates are summed, since they may cancel.
        self.magnitudes = entries._replace(weights=abs(entries.values())).to_scipy()
        terms = np.bincount(entries.receivers, minlength=entries.shape[0])[:, None] + 4
        self.relative = terms * torch.finfo(dtype).eps
        self.underflow = terms * torch.finfo(dtype).tiny

    def of_sum(self, size: Array) -> Array:
        return np.asarray(self.relative * size + self.underflow)

    def of_product(self, x: Array) -> Array:
        return self.of_sum(self.magnitudes @ abs(x))

    def of_recurrence(self, terms: Array) -> Array:
        """Each term has its own rounding, and inherits that of the two before it."""
        errors = [np.zeros_like(terms[0]), self.of_product(terms[0])]
        for k in range(2, len(terms)):
            size = 2 * (self.magnitudes @ (abs(terms[k - 1]) + errors[-1])) + abs(terms[k - 2])
            errors.append(self.of_sum(size) + 2 * (self.magnitudes @ errors[-1]) + errors[-2])
        return np.stack(errors)


def check_products(entries: Entries, graph: Graph) -> Iterator[Check]:
    """`graph` was built from `entries`, which SciPy reads for itself."""
    matrix = entries.to_scipy()
    x, upstream = _features(graph, 1).requires_grad_(), _features(graph, 0)
    out = spmm(graph, x)
    allowed = _Rounding(entries, graph.dtype).of_product(_array(x))
    yield _compare("spmm", out, matrix @ _array(x), allowed)

    (out * upstream).sum().backward()
    assert x.grad is not None
    transposed = Entries(entries.senders, entries.receivers, entries.weights, entries.shape[::-1])
    allowed = _Rounding(transposed, graph.dtype).of_product(_array(upstream))
    yield _compare("spmm gradient", x.grad, matrix.T @ _array(upstream), allowed)


def check_recurrences(operator: Graph) -> Iterator[Check]:
    entries = _entries_of(operator)
    rounding, x = _Rounding(entries, operator.dtype), _features(operator, 1)
    terms = reference.chebyshev_basis(entries.to_scipy(), _array(x), len(_COEFFICIENTS))
    allowed = rounding.of_recurrence(terms)
    yield _compare("chebyshev_basis", chebyshev_basis(operator, x, len(terms)), terms, allowed)

    # The filter may sum in another order, so it is judged by the size that terms could reach.
    sizes = [abs(terms[0]), rounding.magnitudes @ abs(terms[0])]
    while len(sizes) < len(terms):
        sizes.append(2 * (rounding.magnitudes @ sizes[-1]) + sizes[-2])
    errors = rounding.of_recurrence(np.stack(sizes)) + rounding.of_sum(np.stack(sizes))
    yield _compare(
        "chebyshev_filter",
        chebyshev_filter(operator, x, _COEFFICIENTS),
        np.tensordot(_COEFFICIENTS, terms, 1),
        np.tensordot(np.abs(_COEFFICIENTS), errors, 1),
    )


def _entries_of(graph: Graph) -> Entries:
    operator = matrix_of(graph).own
    rows, columns = (index.cpu().numpy() for index in operator.pattern.edges())
    weights = _array(operator.weight)
    if operator.diagonal is not None:
        nodes = np.arange(graph.shape[0])
        rows, columns = np.concatenate([rows, nodes]), np.concatenate([columns, nodes])
        weights = np.concatenate([weights, _array(operator.diagonal)])
    return Entries(rows, columns, weights, graph.shape)


def _features(graph: Graph, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(side)
    return torch.randn(graph.shape[side], _WIDTH, generator=generator).to(graph.device, graph.dtype)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _compare(name: str, found: Tensor, expected: Array, allowed: Array) -> Check:
    error = abs(_array(found) - expected)
    right = np.count_nonzero(error <= allowed)  # so that NaN counts as wrong
    return Check(name, error.size - int(right), error.size, float(error.max(initial=0)))
