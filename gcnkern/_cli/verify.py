"""Compares the kernels with SciPy, allowing each element only what rounding can explain."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gcnkern import reference
from gcnkern._files.entries import Entries
from gcnkern._functional import chebyshev_basis, chebyshev_filter, spmm
from gcnkern._graph.graph import Graph

_WIDTH = 19  # whole vectors and a tail, on every instruction set
_COEFFICIENTS = (0.5, -1.0, 0.75, 0.25)

Array = np.ndarray
Verdict = tuple[str, str, bool]  # what was tried, what came of it, and whether that is right


class _Rounding:
    """Bounds the error of a product: a sum of n terms is off by n roundings of their size."""

    def __init__(self, entries: Entries, dtype: torch.dtype) -> None:
        # Taken before duplicates are summed, since they may cancel.
        self.magnitudes = entries._replace(weights=abs(entries.values())).to_scipy()
        terms = np.bincount(entries.receivers, minlength=entries.shape[0])[:, None] + 4
        self.relative = terms * torch.finfo(dtype).eps
        self.underflow = terms * torch.finfo(dtype).tiny

    def of_sum(self, size: Array) -> Array:
        return self.relative * size + self.underflow

    def of_product(self, x: Array) -> Array:
        return self.of_sum(self.magnitudes @ abs(x))

    def of_recurrence(self, terms: Array) -> Array:
        """Each term has its own rounding, and inherits that of the two before it."""
        errors = [np.zeros_like(terms[0]), self.of_product(terms[0])]
        for k in range(2, len(terms)):
            size = 2 * (self.magnitudes @ (abs(terms[k - 1]) + errors[-1])) + abs(terms[k - 2])
            errors.append(self.of_sum(size) + 2 * (self.magnitudes @ errors[-1]) + errors[-2])
        return np.stack(errors)


def check_products(entries: Entries, graph: Graph) -> Iterator[Verdict]:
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


def check_recurrences(operator: Graph) -> Iterator[Verdict]:
    assert operator.edge_weight is not None
    senders, receivers = operator.edge_index.cpu().numpy()
    entries = Entries(receivers, senders, _array(operator.edge_weight), operator.shape)
    rounding, x = _Rounding(entries, operator.dtype), _features(operator, 1)
    terms = reference.chebyshev_basis(entries.to_scipy(), _array(x), len(_COEFFICIENTS))
    allowed = rounding.of_recurrence(terms)
    yield _compare("chebyshev_basis", chebyshev_basis(operator, x, len(terms)), terms, allowed)

    # The filter may sum in another order, so it is judged by the size that terms could reach.
    sizes = [abs(terms[0]), rounding.magnitudes @ abs(terms[0])]
    while len(sizes) < len(terms):
        sizes.append(2 * (rounding.magnitudes @ sizes[-1]) + sizes[-2])
    errors = rounding.of_recurrence(np.stack(sizes)) + rounding.of_sum(np.stack(sizes))
    found = chebyshev_filter(operator, x, _COEFFICIENTS)
    allowed = np.tensordot(np.abs(_COEFFICIENTS), errors, 1)
    yield _compare("chebyshev_filter", found, np.tensordot(_COEFFICIENTS, terms, 1), allowed)


def _features(graph: Graph, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(side)
    return torch.randn(graph.shape[side], _WIDTH, generator=generator).to(graph.device, graph.dtype)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _compare(name: str, found: Tensor, expected: Array, allowed: Array) -> Verdict:
    error = abs(_array(found) - expected)
    wrong = error.size - np.count_nonzero(error <= allowed)  # so that NaN counts as wrong
    verdict = f"WRONG in {wrong:,} of {error.size:,} elements" if wrong else "ok"
    return name, f"{verdict}, largest error {error.max(initial=0):.1e}", not wrong
