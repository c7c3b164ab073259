"""Times the kernels beside SciPy and torch's CSR product, each with its matrix prepared."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcnkern._functional import chebyshev_filter, spmm
from gcnkern._graph.graph import Graph

_SECONDS_PER_CASE = 0.4
_LEAST_ROUNDS = 3

Timing = list[float]  # median seconds for one call of ours, SciPy's on the CPU, and torch's


def time_spmm(graph: Graph, width: int) -> Timing:
    matrix, csr, x, array = _operands(graph, width)
    return _race(graph.device, lambda: spmm(graph, x), lambda: matrix @ array, lambda: csr @ x)


def time_filter(operator: Graph, width: int, terms: int) -> Timing:
    matrix, csr, x, array = _operands(operator, width)
    coefficients = [1 / (k + 1) for k in range(terms)]
    vector = x.new_tensor(coefficients)

    def with_scipy() -> Any:
        before, term = array, matrix @ array
        total = coefficients[0] * before + coefficients[1] * term
        for coefficient in coefficients[2:]:
            following = matrix @ term
            following *= 2
            following -= before
            before, term = term, following
            total += coefficient * term
        return total

    def with_torch() -> Tensor:
        before, term = x, csr @ x
        total = (coefficients[0] * before).add_(term, alpha=coefficients[1])
        for coefficient in coefficients[2:]:
            before, term = term, torch.addmm(before, csr, term, beta=-1, alpha=2)
            total.add_(term, alpha=coefficient)
        return total

    return _race(x.device, lambda: chebyshev_filter(operator, x, vector), with_scipy, with_torch)


def _operands(graph: Graph, width: int) -> tuple[Any, Tensor, Tensor, Any]:
    """The matrix for SciPy and for torch, then the features for torch and for SciPy."""
    matrix = graph.to_scipy()
    matrix.indptr, matrix.indices = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    offsets, columns, values = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # torch calls its CSR support a beta
        csr = torch.sparse_csr_tensor(offsets, columns, values, graph.shape).to(graph.device)
    x = torch.randn(graph.shape[1], width, dtype=graph.dtype)
    return matrix, csr, x.to(graph.device), x.numpy()


def _race(device: torch.device, *calls: Callable[[], Any]) -> Timing:
    """Takes turns, so that a busy machine slows all alike."""
    rounds = [[_seconds(call, device) for call in calls]]
    end = time.perf_counter() + _SECONDS_PER_CASE
    while len(rounds) <= _LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append([_seconds(call, device) for call in calls])
    return np.median(rounds[1:], axis=0).tolist()  # the first round only warms up


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
