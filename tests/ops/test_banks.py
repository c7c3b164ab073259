"""A bank in each way that the CPU shares out a recurrence, against its filters one by one."""

import pytest
import torch

from gcnkern import Graph, chebyshev_filter, gcn_normalize
from gcnkern._backend import kernels
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import recurrences


def directed(nodes):
    edges = torch.stack([torch.arange(nodes).repeat(3), torch.randint(nodes, (3 * nodes,))])
    return gcn_normalize(Graph.from_edge_index(edges.flip(0), torch.rand(3 * nodes) / 9, nodes))


def bank(graph, x, coefficients):
    return recurrences.filter(matrix_of(graph).own, x[None], coefficients[..., None], False)


def one_by_one(graph, x, coefficients):
    return torch.stack([chebyshev_filter(graph, x, column) for column in coefficients.T])


def outcome(function, graph, x, coefficients, grad):
    y = function(graph, x, coefficients)
    return y, *torch.autograd.grad(y, [x, coefficients], grad)


def inputs(shape, terms, filters):
    x, coefficients = torch.randn(shape), torch.randn(terms, filters) / terms
    return x.requires_grad_(), coefficients.requires_grad_(), torch.randn(filters, *shape)


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=1e-5 * other.abs().max().item())


@pytest.mark.parametrize("width", [1, 35])
def test_each_back_end(backend, width):
    arguments = directed(12).to(backend), *(one.to(backend) for one in inputs((12, width), 10, 3))
    assert_alike(outcome(bank, *arguments), outcome(one_by_one, *arguments))


@pytest.mark.parametrize(
    "shape",
    [(5001, 5), (700, 64), (6, 900, 5), (16, 900, 1)],
    ids=["rows", "panels", "signals", "folded"],
)
def test_bits_do_not_follow_the_thread_count(shape, set_threads):
    arguments, results = (directed(shape[-2]), *inputs(shape, 19, 3)), []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(outcome(bank, *arguments))
    assert all(all(map(torch.equal, result, results[0])) for result in results)
    assert_alike(results[0], outcome(one_by_one, *arguments))


@pytest.mark.parametrize("learns_edges", [False, True])
def test_derivatives_of_each_order(learns_edges):
    edges, (x, coefficients, _) = torch.randint(4, (2, 7)), inputs((4, 2), 4, 2)
    weight = torch.rand(7).requires_grad_(learns_edges)

    def run(weight, x, coefficients):
        return bank(gcn_normalize(Graph.from_edge_index(edges, weight, 4)), x, coefficients)

    arguments = weight.double(), x.double(), coefficients.double()
    assert torch.autograd.gradcheck(run, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, arguments, fast_mode=True)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 4, 3)], ids=str)
def test_empty_signals(device, shape):
    graph = Graph.from_edge_index(torch.zeros(2, 0).long(), None, shape[-2]).to(device)
    y, to_x, to_coefficients = outcome(bank, graph, *(t.to(device) for t in inputs(shape, 3, 2)))
    assert y.shape == (2, *shape) and to_x.shape == shape and not to_coefficients.any()


def test_memory_does_not_grow_with_the_terms():
    def allocated(terms):
        arguments = directed(1000), *inputs((1000, 16), terms, 3)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            outcome(bank, *arguments)
        events = profile.function_events
        ops = [event.name for event in events if event.name.startswith("gcnkern::")]
        assert ops == ["gcnkern::csr_filter", "gcnkern::csr_filter", "gcnkern::csr_adjoint"]
        return sum(max(event.self_cpu_memory_usage, 0) for event in events)

    assert 0 < allocated(200) - allocated(10) < 1000 * 16 * 4  # less than one term


@pytest.mark.parametrize("shape", [(3, 2, 3), (3, 2, 1), (3, 1, 2), (3, 0, 3), (3, 1, 3, 1)])
def test_the_op_refuses_a_bank_that_does_not_fit(shape):
    operator = matrix_of(directed(4)).own.kernel_arguments()
    with pytest.raises(RuntimeError, match="a bank that fits x"):
        kernels.filter(*operator, torch.ones(3, 4, 2), torch.ones(shape), False)
