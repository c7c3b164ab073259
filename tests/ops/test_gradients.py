"""First and second derivatives against finite differences, on directed graphs."""

import itertools

import numpy as np
import pytest
import torch
from random_matrices import DTYPES, as_array, dtype_name, random_matrix
from torch.autograd import gradcheck, gradgradcheck

import gcnkern
from gcnkern import Graph
from gcnkern._backend import selection
from gcnkern._graph.graph import graph_over
from gcnkern._ops import products, recurrences
from gcnkern._ops.operator import Operator

# Gradients are made of the products, which test_kernels.py covers on every instruction set.
BACKENDS = [*selection.cpu_backends()[:1], "torch", "emulated"]
BACKENDS += ["cuda"] * torch.cuda.is_available()
pytestmark = pytest.mark.parametrize("backend", BACKENDS, indirect=True)

# A duplicate, two loops on node 0, node 3 that only sends, and the isolated node 4.
EDGES = torch.tensor([[0, 1, 2, 0, 0, 3, 2, 0, 1], [1, 2, 0, 1, 0, 2, 1, 0, 0]])
NODES = 5

NORMALISERS = [
    ("gcn_normalize",),
    *itertools.product(["laplacian", "scaled_laplacian"], ["sym", "rw", None]),
]
FUNCTIONS = {
    "spmm": lambda graph, x, _: gcnkern.spmm(graph, x),
    "basis": lambda graph, x, coefficients: gcnkern.chebyshev_basis(graph, x, len(coefficients)),
    "filter": gcnkern.chebyshev_filter,
}


def numbers(device, *shape, learns=True):
    return (torch.rand(shape, dtype=torch.float64) + 0.5).to(device).requires_grad_(learns)


def graph_of(weight):
    return Graph.from_edge_index(EDGES.to(weight.device), weight, NODES)


def assert_derivatives(function, *inputs):
    # torch's own scatter, which the fallback uses, does not repeat on a GPU.
    slack = 1e-12 if inputs[0].is_cuda and gcnkern.backend("cuda") == "torch" else 0.0
    assert gradcheck(function, inputs, nondet_tol=slack)
    assert gradgradcheck(function, inputs, nondet_tol=slack, fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_set_of_inputs_that_learns(backend, name):
    def function(weight, x, coefficients):
        operator = gcnkern.scaled_laplacian(graph_of(weight), None, 2.0)
        return FUNCTIONS[name](operator, x, coefficients)

    for learns in itertools.product([False, True], repeat=3):
        if any(learns) and (name == "filter" or not learns[2]):
            weight = numbers(backend, 9, learns=learns[0])
            x = numbers(backend, NODES, 1, learns=learns[1])
            assert_derivatives(function, weight, x, numbers(backend, 4, learns=learns[2]))


@pytest.mark.parametrize("name", ["basis", "filter"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_short_recurrences_on_a_batch(backend, name, count):
    assert_derivatives(
        lambda weight, x, coefficients: FUNCTIONS[name](graph_of(weight), x, coefficients),
        numbers(backend, 9),
        numbers(backend, 2, NODES, 2),
        numbers(backend, count),
    )


def test_a_rectangular_matrix(backend):
    graph = random_matrix(np.random.default_rng(0), (3, 6), 8).graph(backend)
    weight = numbers(backend, len(graph._matrix.own.weight))
    assert_derivatives(
        lambda weight, x: gcnkern.spmm(graph_over(graph._matrix.pattern, weight), x),
        weight,
        numbers(backend, 2, 6, 2),
    )


@pytest.mark.parametrize("call", NORMALISERS, ids=str)
def test_normalisers(backend, call):
    normalise = getattr(gcnkern, call[0])
    assert_derivatives(
        lambda weight, x: gcnkern.spmm(normalise(graph_of(weight), *call[1:]), x),
        numbers(backend, 9),
        numbers(backend, NODES, 1),
    )


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_the_default_lambda_max_with_a_negative_weight(backend, normalization):
    weight, x = numbers(backend, 9), numbers(backend, NODES, 1, learns=False)
    weight.data[0] = -0.4
    assert_derivatives(
        lambda weight: gcnkern.spmm(gcnkern.scaled_laplacian(graph_of(weight), normalization), x),
        weight,
    )


@pytest.mark.parametrize("weights_learn", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_lambda_max(backend, name, weights_learn):
    """At 2 the diagonal is zero, but still depends on lambda_max."""
    x, coefficients = numbers(backend, NODES, 1, learns=False), numbers(backend, 3, learns=False)

    def function(weight, lambda_max):
        operator = gcnkern.scaled_laplacian(graph_of(weight), "sym", lambda_max)
        return FUNCTIONS[name](operator, x, coefficients)

    lambda_max = torch.tensor(2.0, dtype=torch.float64, device=backend, requires_grad=True)
    assert_derivatives(function, numbers(backend, 9, learns=weights_learn), lambda_max)


def test_tensors_in_a_list_of_coefficients_learn(backend):
    graph, x = graph_of(numbers(backend, 9, learns=False)), numbers(backend, NODES, 1, learns=False)
    assert_derivatives(
        lambda first, last: gcnkern.chebyshev_filter(graph, x, [first, 0.5, last]),
        numbers(backend),
        numbers(backend, 1),
    )


def test_the_fused_step(backend):
    pattern = graph_of(numbers(backend, 9))._matrix.own.pattern
    assert_derivatives(
        lambda weight, diagonal, *operands: products.spmm(
            Operator(pattern, weight, diagonal), *operands, 0.5, -2.0, 3.0
        ),
        numbers(backend, 9),
        numbers(backend, NODES),
        *[numbers(backend, NODES, 2) for _ in "xpq"],
        numbers(backend, 2),
    )


def test_the_sampled_product(backend):
    pattern = random_matrix(np.random.default_rng(0), (3, 4), 6).graph(backend)._matrix.own.pattern
    assert_derivatives(
        lambda left, right: products.sddmm(pattern, left, right),
        numbers(backend, 2, 3, 2),
        numbers(backend, 2, 4, 2),
    )


@pytest.mark.parametrize("weights_learn", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_basis_and_clenshaw_of_the_layers(backend, interleaved, weights_learn):
    pattern = graph_of(numbers(backend, 9))._matrix.own.pattern

    def function(weight, diagonal, x, bias):
        operator = Operator(pattern, weight / 4, diagonal / 4)
        terms = recurrences.basis(operator, x, 4, interleaved)
        return recurrences.clenshaw(operator, terms.sin(), bias, interleaved)

    operator = [numbers(backend, size, learns=weights_learn) for size in (9, NODES)]
    assert_derivatives(function, *operator, numbers(backend, NODES, 2), numbers(backend, 2))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [DTYPES[0], *DTYPES[2:]], ids=dtype_name)
def test_narrow_dtypes_give_the_gradients_of_float64(backend, dtype, name):
    """Halves and small integers, so that nothing is rounded before the gradients themselves."""
    weight = torch.randint(-1, 2, (9,)) / 2
    x, coefficients = torch.randint(-1, 2, (2, NODES, 3)), torch.tensor([1, -1, 1])

    def gradients(dtype):
        inputs = [t.to(backend, dtype).requires_grad_() for t in (weight, x, coefficients)]
        y = FUNCTIONS[name](graph_of(inputs[0]), *inputs[1:])
        return torch.autograd.grad(y.sum(), inputs[: 3 if name == "filter" else 2])

    for ours, exact in zip(gradients(dtype), gradients(torch.float64), strict=True):
        assert ours.dtype is dtype
        assert np.array_equal(as_array(ours), as_array(exact.to(dtype)))


def test_changing_a_weight_before_backward_raises(backend):
    weight, x = numbers(backend, 9), numbers(backend, NODES, 2)
    for function in FUNCTIONS.values():
        y = function(graph_of(weight), x, [1.0, 2.0, 3.0])
        with torch.no_grad():
            weight += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
