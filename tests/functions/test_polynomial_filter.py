"""`polynomial_filter` in every basis: values, gradients, repeatable bits, memory and errors."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose

import gcnkern
from gcnkern import Graph, polynomial_filter, reference

BASES = ["monomial", "chebyshev", "bernstein", ("jacobi", 1.0, 1.0), ("jacobi", -1, 0.25)]
every_basis = pytest.mark.parametrize("basis", BASES, ids=str)
both_shapes = pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per_channel"])


def term(basis, k, count, t):
    if basis == "monomial":
        return t**k
    if basis == "chebyshev":
        return scipy.special.eval_chebyt(k, t)
    if basis == "bernstein":
        n = count - 1
        return scipy.special.comb(n, k) * ((1 - t) / 2) ** k * ((1 + t) / 2) ** (n - k)
    _, a, b = basis
    if a == -1 and k > 0:  # where SciPy's formula has a removable pole
        return (k + b) / k * (t - 1) / 2 * scipy.special.eval_jacobi(k - 1, 1, b, t)
    return scipy.special.eval_jacobi(k, a, b, t)


def undirected(nodes, device, dtype=torch.float32):
    edges = torch.randint(nodes, (2, 3 * nodes))
    graph = Graph.from_edge_index(torch.cat([edges, edges.flip(0)], 1), num_nodes=nodes)
    return gcnkern.gcn_normalize(graph.to(device, dtype))


def directed(nodes, device, dtype=torch.float64):
    """Its rows sum to about 1, and its eigenvalues are complex."""
    edges = torch.stack([torch.randint(nodes, (3 * nodes,)), torch.arange(nodes).repeat(3)])
    weight = (torch.rand(3 * nodes, dtype=dtype) + 1.5) / 6
    return Graph.from_edge_index(edges.to(device), weight.to(device), nodes)


def learnable(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def inputs(shape, count, per_channel, device, dtype=torch.float32):
    options = {"device": device, "dtype": torch.promote_types(dtype, torch.float32)}
    coefficients = learnable(count, *shape[-1:] * per_channel, **options)
    return learnable(*shape, device=device, dtype=dtype), coefficients


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def outcome(graph, x, coefficients, basis, grad):
    y = polynomial_filter(graph, x, coefficients, basis)
    return y, *torch.autograd.grad(y, [x, coefficients], grad)


def assert_near(actual, expected, roundings):
    bound = roundings * torch.finfo(actual.dtype).eps * np.abs(expected).max()
    assert actual.shape == expected.shape
    assert_allclose(array(actual), expected, rtol=0, atol=bound)


@every_basis
@both_shapes
def test_float32_matches_the_eigendecomposition(basis, per_channel, device):
    graph, count = undirected(300, device), 21
    x, coefficients = inputs((300, 5), count, per_channel, device)
    grad = torch.randn_like(x)
    values, vectors = np.linalg.eigh(graph.to_scipy().toarray().astype(np.float64))
    terms = np.stack([term(basis, k, count, values) for k in range(count)], 1)
    response = terms @ array(coefficients).reshape(count, -1)
    x_modes, grad_modes = vectors.T @ array(x), vectors.T @ array(grad)
    dots = terms.T @ (x_modes * grad_modes)

    y, to_x, to_coefficients = outcome(graph, x, coefficients, basis, grad)
    assert_near(y, vectors @ (response * x_modes), 2 * count)
    assert_near(to_x, vectors @ (response * grad_modes), 2 * count)
    assert_near(to_coefficients, dots if per_channel else dots.sum(1), 4 * count)
    assert_allclose(
        reference.polynomial_filter(graph.to_scipy(), array(x), array(coefficients), basis),
        vectors @ (response * x_modes),
        atol=1e-6,  # eigh reads one triangle of a matrix that was rounded to float32
    )


@pytest.mark.parametrize("basis", ["monomial", "bernstein"])
def test_a_directed_cycle_stays_accurate(basis, device):
    """Its eigenvalues fill the unit circle, where T_20 reaches 2e7."""
    nodes = torch.arange(64, device=device)
    graph = Graph.from_edge_index(torch.stack([nodes, nodes.roll(1)]))
    x, coefficients = inputs((64, 3), 21, False, device)
    expected = reference.polynomial_filter(graph.to_scipy(), array(x), array(coefficients), basis)
    assert_near(polynomial_filter(graph, x, coefficients, basis), expected, 21)


@both_shapes
@pytest.mark.parametrize("basis", ["monomial", "chebyshev"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((9, 1), 1),
        ((9, 3), 1),
        ((9, 7), 2),
        ((300, 16), 3),
        ((2, 3, 130, 19), 4),
        ((12, 140, 2), 5),
        ((9, 64), 6),
        ((9, 523), 4),
    ],
    ids=str,
)
def test_shapes_and_dtypes_on_a_directed_graph(shape, count, dtype, basis, per_channel, backend):
    graph = directed(shape[-2], backend)
    x, coefficients = inputs(shape, count, per_channel, backend, dtype)
    grad, matrix, factors = torch.randn_like(x), graph.to_scipy(), array(coefficients)
    y, to_x, to_coefficients = outcome(graph, x, coefficients, basis, grad)
    assert_near(y, reference.polynomial_filter(matrix, array(x), factors, basis), 4 * count)
    assert_near(to_x, reference.polynomial_filter(matrix.T, array(grad), factors, basis), 4 * count)

    terms = [reference.polynomial_filter(matrix, array(x), one, basis) for one in np.eye(count)]
    products = (np.stack(terms) * array(grad)).reshape(count, -1, *factors.shape[1:])
    bound = 4 * count * torch.finfo(dtype).eps * np.linalg.norm(products, axis=1).max()
    assert_allclose(array(to_coefficients), products.sum(1), rtol=0, atol=bound)


@pytest.mark.parametrize("basis", BASES[:4], ids=str)
@both_shapes
@pytest.mark.parametrize("weights_learn", [False, True])
@pytest.mark.parametrize("count", [1, 4])
def test_first_and_second_derivatives(basis, per_channel, weights_learn, count, device):
    edges = torch.randint(5, (2, 12), device=device)
    weight = (torch.rand(12, dtype=torch.float64, device=device) + 1).requires_grad_(weights_learn)

    def run(x, coefficients, weight):
        operator = gcnkern.gcn_normalize(Graph.from_edge_index(edges, weight, 5))
        return polynomial_filter(operator, x, coefficients, basis)

    arguments = *inputs((2, 5, 3), count, per_channel, device, torch.float64), weight
    assert torch.autograd.gradcheck(
        run, arguments, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(run, arguments, fast_mode=True)


@both_shapes
@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 4, 3)], ids=str)
def test_empty_features_give_zero_gradients(shape, per_channel, device):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    graph = Graph.from_edge_index(edges, num_nodes=shape[-2])
    x, coefficients = inputs(shape, 3, per_channel, device)
    y, to_x, to_coefficients = outcome(graph, x, coefficients, "bernstein", x.detach())
    assert y.shape == to_x.shape == shape
    assert torch.equal(to_coefficients, torch.zeros_like(coefficients))


def test_one_term_reads_no_neighbour(device):
    x = torch.tensor([[torch.inf], [1.0], [2.0]], device=device)
    assert torch.equal(polynomial_filter(undirected(3, device), x, [2.0]), 2 * x)


def test_chebyshev_filter_takes_a_filter_for_each_channel(device):
    graph, x = undirected(20, device), torch.randn(20, 2, device=device)
    y = gcnkern.chebyshev_filter(graph, x, [[1, 0.5], [2, 0], [-1, 3]])
    for channel, coefficients in enumerate([[1, 2, -1], [0.5, 0, 3]]):
        alone = gcnkern.chebyshev_filter(graph, x, coefficients)
        torch.testing.assert_close(y[:, channel], alone[:, channel])


@both_shapes
@pytest.mark.parametrize("basis", ["monomial", "bernstein"])
@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("shape", [(20_001, 5), (6, 3000, 3), (16, 3000, 1)], ids=str)
def test_bits_do_not_follow_the_thread_count(shape, count, basis, per_channel, set_threads):
    graph, grad = directed(shape[-2], "cpu", torch.float32), torch.randn(shape)
    arguments = inputs(shape, count, per_channel, "cpu")
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(outcome(graph, *arguments, basis, grad))
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@every_basis
@both_shapes
def test_each_pass_is_one_native_call(basis, per_channel, device):
    graph, (x, coefficients) = undirected(30, device), inputs((30, 4), 9, per_channel, device)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        outcome(graph, x, coefficients, basis, x.detach())
    native = [event for event in profile.function_events if event.name.startswith("gcnkern::csr")]
    on_features = [event.name for event in native if [30, 4] in event.input_shapes]
    assert on_features == ["gcnkern::csr_filter", "gcnkern::csr_adjoint"]


PEAKS = """
import resource, torch, gcnkern
torch.set_num_threads(1)
nodes = torch.arange(50_000)
graph = gcnkern.Graph.from_edge_index(torch.stack([nodes, nodes]))
x = torch.randn(50_000, 16, requires_grad=True)
for count in 30, 300:
    for basis, shape in ("chebyshev", ()), ("monomial", (16,)), ("bernstein", ()):
        coefficients = torch.ones(count, *shape, requires_grad=True)
        gcnkern.polynomial_filter(graph, x, coefficients, basis).sum().backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KB only on Linux")
@pytest.mark.slow
def test_memory_is_flat_in_the_number_of_terms():
    """The resident size shows a fragmented heap, which a count of live tensors would miss."""
    few, many = map(int, subprocess.check_output([sys.executable, "-c", PEAKS]).split())
    term_kilobytes = 50_000 * 16 * 4 / 1024
    assert many - few < 10 * term_kilobytes  # of 270 further terms


def test_a_conversion_made_in_inference_mode_serves_training(device):
    graph, basis = undirected(9, device), ("jacobi", 0.125, 0.375)
    x, coefficients = inputs((9, 2), 4, False, device)
    with torch.inference_mode():
        expected = polynomial_filter(graph, x, coefficients, basis)
    assert torch.equal(outcome(graph, x, coefficients, basis, x.detach())[0], expected)


@pytest.mark.parametrize(
    ("basis", "error", "words"),
    [
        ("legendre", ValueError, "basis must be 'monomial', .* got 'legendre'"),
        ("jacobi", ValueError, r"\('jacobi', a, b\), got 'jacobi'"),
        (("jacobi", 1), ValueError, r"got \('jacobi', 1\)"),
        (None, ValueError, "got None"),
        (("jacobi", "1", 1), TypeError, "real numbers"),
        (("jacobi", torch.ones(()), 1), TypeError, "plain real numbers"),
        (("jacobi", -1.5, 1), ValueError, "at least -1"),
        (("jacobi", -1, -1), ValueError, "not both -1"),
        (("jacobi", 0, float("nan")), ValueError, "finite"),
        (("jacobi", float("inf"), 0), ValueError, "finite"),
        (("jacobi", 1e30, 0), ValueError, "overflow torch.float32"),
        (("jacobi", 1e300, 0), ValueError, "overflow torch.float32"),
    ],
    ids=str,
)
def test_a_bad_basis_is_named(basis, error, words):
    with pytest.raises(error, match=words):
        polynomial_filter(undirected(4, "cpu"), torch.ones(4, 3), [1, 2, 3], basis)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 4), (4, 1), (4, 3, 1)], ids=str)
def test_coefficients_of_the_wrong_shape_are_named(shape):
    with pytest.raises(ValueError, match=r"coefficients must have shape \[K\] or \[K, 3\]") as info:
        polynomial_filter(undirected(4, "cpu"), torch.ones(4, 3), torch.ones(shape))
    assert str(list(shape)) in str(info.value)


def test_the_reference_refuses_the_same():
    matrix, x = undirected(4, "cpu").to_scipy(), np.ones((4, 3))
    with pytest.raises(ValueError, match="got 'legendre'"):
        reference.polynomial_filter(matrix, x, [1, 2], "legendre")
    with pytest.raises(ValueError, match=r"got \[2, 4\]"):
        reference.polynomial_filter(matrix, x, np.ones((2, 4)))
