"""Each kind of product, as gcnkern computes it and as its rivals do."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gcnkern
from bench.gpu import cusparse
from bench.gpu.problems import Problem

Work = Callable[[], Tensor]


class Contest(NamedTuple):
    ours: Work
    # Built one at a time, to save memory. A name's first word is the baseline that it counts for.
    rivals: dict[str, Callable[[], Work]]
    with_host: bool = False
    repeats: bool = True  # training does not, so it compares its results beforehand


class _RehearsedProduct:
    """Stands in for cusparse.Product on the CPU."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix.float()

    def bind(self, x: Tensor, y: Tensor, alpha: float, beta: float) -> Callable[[], object]:
        return lambda: y.copy_(y.float().addmm(self._matrix, x.float(), alpha=alpha, beta=beta))


def _products(matrix: Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
    if not matrix.is_cuda:
        yield "stand-in", partial(_RehearsedProduct, matrix)
        return
    for algorithm in cusparse.ALGORITHMS:
        yield f"cuSPARSE {algorithm}", partial(cusparse.Product, matrix, algorithm)


def spmm(problem: Problem, width: int, dtype: torch.dtype = torch.float32) -> Contest:
    x = problem.features(width).to(dtype)

    def rival(make_product: Callable[[], Any]) -> Work:
        y = torch.empty_like(x)
        multiply = make_product().bind(x, y, 1, 0)

        def work() -> Tensor:
            multiply()
            return y

        return work

    rivals: dict[str, Callable[[], Work]] = {
        name: partial(rival, make) for name, make in _products(problem.matrix.to(dtype))
    }
    if dtype is torch.float32:
        rivals["torch.sparse.mm"] = lambda: partial(torch.sparse.mm, problem.matrix, x)
    else:
        rivals["float32"] = lambda: partial(gcnkern.spmm, problem.graph, x.float())
    return Contest(partial(gcnkern.spmm, problem.graph, x), rivals)


def _filter_loop(
    make_product: Callable[[], Any], x: Tensor, coefficients: list[float], in_place: bool
) -> Work:
    product = make_product()
    y, even, odd, spare = (torch.empty_like(x) for _ in range(4))
    first = product.bind(x, odd, 1, 0)
    steps = []
    for k in range(2, len(coefficients)):
        latest, term = (odd, even) if k % 2 == 0 else (even, odd)
        if in_place and k > 2:  # at k = 2 the term to overwrite would be x itself
            steps.append(product.bind(latest, term, 2, -1))
        else:
            steps.append(product.bind(latest, spare, 2, 0))
            steps.append(partial(torch.sub, spare, x if k == 2 else term, out=term))
        steps.append(partial(y.add_, term, alpha=coefficients[k]))

    def work() -> Tensor:
        first()
        torch.add(x, odd, alpha=coefficients[1], out=y)  # the first coefficient is 1
        for step in steps:
            step()
        return y

    return work


def chebyshev_filter(problem: Problem, width: int, terms: int = 10) -> Contest:
    x, coefficients = problem.features(width), [1 / (k + 1) for k in range(terms)]
    rivals: dict[str, Callable[[], Work]] = {
        f"{name} {form}": partial(_filter_loop, make, x, coefficients, form == "in place")
        for name, make in _products(problem.matrix)
        for form in ("in place", "out of place")
    }
    on_device = x.new_tensor(coefficients)
    return Contest(partial(gcnkern.chebyshev_filter, problem.operator, x, on_device), rivals)


def sampled_product(problem: Problem, width: int) -> Contest:
    """The gradient of learnable edge weights. Each side writes it in the matrix's own order."""
    matrix, x, upstream = problem.matrix, problem.features(width), problem.features(width)
    edge_index = matrix.to_sparse_coo().indices().flip(0)
    weights = matrix.values().clone().requires_grad_()
    y = gcnkern.spmm(gcnkern.Graph.from_edge_index(edge_index, weights, len(x)), x)

    def ours() -> Tensor:
        return torch.autograd.grad(y, weights, upstream, retain_graph=True)[0]

    def sampled() -> Tensor:
        return torch.sparse.sampled_addmm(matrix, upstream, x.T, beta=0).values()

    def gathered() -> Tensor:
        return (x[edge_index[0]] * upstream[edge_index[1]]).sum(1)

    return Contest(ours, {"sampled_addmm": lambda: sampled, "gathers": lambda: gathered})


def maximum(problem: Problem, width: int) -> Contest:
    """Forward and backward. torch's sparse product has no maximum on a GPU, so PyG scatters."""
    senders, receivers = problem.edge_index
    graph = gcnkern.Graph.from_edge_index(problem.edge_index, None, problem.matrix.shape[0])
    upstream = problem.features(width)
    # No two nodes tie, since the rival would share their gradient.
    x = problem.features(width).argsort(0).add(1).float().requires_grad_()

    def ours() -> Tensor:
        return torch.autograd.grad(gcnkern.spmm(graph, x, reduce="max"), x, upstream)[0]

    def scattered() -> Tensor:
        rows = receivers.unsqueeze(1).expand(-1, width)
        y = torch.zeros_like(x).scatter_reduce_(
            0, rows, x.index_select(0, senders), "amax", include_self=False
        )
        return torch.autograd.grad(y, x, upstream)[0]

    return Contest(ours, {"scatter_reduce": lambda: scattered})


def preparation(problem: Problem, width: int) -> Contest:
    """A new graph and its first product. Preparing waits for the GPU, so the host is timed too."""
    x = problem.features(width)

    def ours() -> Tensor:
        graph = gcnkern.Graph.from_edge_index(problem.edge_index, problem.weights, len(x))
        return gcnkern.spmm(graph, x)

    return Contest(ours, {}, with_host=True)
