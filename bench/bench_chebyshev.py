"""The fused recurrences, against loops over the peers' products."""

import pytest
import torch

import gcnkern
from bench import graphs, limit, peers
from bench.case import Case, matches
from bench.graphs import EdgeList
from gcnkern import reference

pytestmark = pytest.mark.usefixtures("plans_at_once")


def _operator(edges: EdgeList) -> gcnkern.Graph:
    graph = gcnkern.Graph.from_edge_index(edges.edge_index, num_nodes=edges.num_nodes)
    return gcnkern.scaled_laplacian(graph)


def bench_filter(case: Case, edges: EdgeList) -> None:
    operator, matrix = _operator(edges), reference.scaled_laplacian(peers.adjacency(edges))
    x = torch.randn(edges.num_nodes, 64, device=case.device)
    coefficients = torch.randn(10, device=case.device)
    case.race(
        "chebyshev_filter K=10",
        lambda: gcnkern.chebyshev_filter(operator, x, coefficients),
        peers.filter_loops(matrix, x, coefficients.tolist()),
        matches(reference.chebyshev_filter(matrix, x.cpu(), coefficients.cpu())),
        limit=limit.of_filter(operator, x, len(coefficients) - 1),
    )
    case.note(width=64)


def bench_basis_of_many_signals(case: Case) -> None:
    edges = graphs.grid(28)
    operator = _operator(edges).to(case.device)
    matrix = reference.scaled_laplacian(peers.adjacency(edges))
    x = torch.randn(100, edges.num_nodes, 32, device=case.device)
    case.race(
        "chebyshev_basis K=25",
        lambda: gcnkern.chebyshev_basis(operator, x, 25),
        peers.basis_loops(matrix, x, 25),
        matches(reference.chebyshev_basis(matrix, x.cpu(), 25)),
    )
    case.note(graph="100 grids of 28x28", real=False, width=32)
