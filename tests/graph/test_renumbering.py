"""A graph that is filtered often adopts a better numbering of its nodes, and nobody can tell."""

import copy
import weakref

import pytest
import torch

import gcnkern
from gcnkern import Graph, _cache
from gcnkern._graph.graph import matrix_of

SIDE, WIDTH, TERMS = 64, 64, 10


def mesh(scrambled, directed=False):
    ids = (torch.randperm if scrambled else torch.arange)(SIDE * SIDE).view(SIDE, SIDE)
    pairs = [(ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]), (ids[:3], ids[:3])]
    edges = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1)
    edges = torch.cat([edges, edges.flip(0)[:, :: 1 + 9 * directed]], 1)
    graph = Graph.from_edge_index(edges, torch.rand(edges.shape[1]), SIDE * SIDE + 5)
    return gcnkern.scaled_laplacian(graph, "rw", 3.0)


def trial_of(graph):
    operator = matrix_of(graph).own
    entry = _cache.entries.get((id(operator.weight_by_row), id(operator.pattern.by_row.offsets)))
    return entry and entry.result


def is_renumbered(graph):
    return bool(trial_of(graph) and trial_of(graph).renumbered)


def use_often(graph, dtype=torch.float32):
    x = torch.randn(graph.shape[0], WIDTH).to(dtype)
    for _ in range(8):
        gcnkern.chebyshev_filter(graph, x, torch.ones(TERMS))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("learns", [False, True])
def test_the_bits_stay(directed, dtype, learns):
    graph = mesh(scrambled=True, directed=directed).to(dtype)
    x = torch.randn(graph.shape[0], WIDTH).relu().to(dtype).requires_grad_()
    coefficients = torch.randn(TERMS, WIDTH, requires_grad=learns)

    def bits():
        y = gcnkern.polynomial_filter(graph, x, coefficients, "bernstein")
        results = y, *torch.autograd.grad(y.square().sum(), [x, coefficients][: 1 + learns])
        return [result.detach().view(torch.uint8) for result in results]

    before = bits()
    assert not is_renumbered(graph)
    with torch.inference_mode():
        use_often(graph, dtype)
        use_often(graph.t(), dtype)
    assert is_renumbered(graph) and is_renumbered(graph.t())
    assert all(map(torch.equal, bits(), before))


def test_second_derivatives_pass_through_it():
    graph = mesh(scrambled=True).to(torch.float64)
    use_often(graph, torch.float64)
    x = torch.randn(graph.shape[0], WIDTH, dtype=torch.float64, requires_grad=True)

    def penalty_gradient(graph):
        y = gcnkern.chebyshev_filter(graph, x, torch.ones(TERMS))
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert is_renumbered(graph)
    assert torch.equal(penalty_gradient(graph), penalty_gradient(copy.deepcopy(graph)))


@pytest.mark.parametrize("edges", ["in order", "none"])
def test_a_good_numbering_is_kept(edges):
    nothing = torch.zeros(2, 0, dtype=torch.long)
    graph = (
        mesh(scrambled=False) if edges == "in order" else Graph.from_edge_index(nothing, None, 5000)
    )
    use_often(graph)
    assert trial_of(graph).is_settled and not is_renumbered(graph)


def test_it_goes_with_the_graph():
    graph = mesh(scrambled=True)
    use_often(graph)
    order = weakref.ref(trial_of(graph).renumbered[1])
    del graph
    assert order() is None
