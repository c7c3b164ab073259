import copy
import io

import numpy as np
import pytest
import scipy.sparse
import torch
from gpu_answers import gpu_answers
from spectral_cases import (
    assert_near,
    cotangent,
    irregular,
    laplacian,
    path,
    ring,
    signals,
    spider,
)
from torch.utils.checkpoint import checkpoint

import gcnkern
from gcnkern import Graph
from gcnkern.spectral import ChebyshevSeries, FourierBasis, chebyshev_coefficients

both_classes = pytest.mark.parametrize("kind", [ChebyshevSeries, FourierBasis])


def heat(frequencies):
    return torch.exp(-5 * frequencies)


def wavelets(frequencies):
    scaled = frequencies[:, None] * 2.0 ** torch.arange(-1, 5).to(frequencies)
    return scaled * torch.exp(1 - scaled)


def own(matrix):
    return Graph.from_scipy(scipy.sparse.csr_array(matrix, dtype=float))


def assert_agree(matrix, x, response, tolerance, exact=None):
    found = ChebyshevSeries(matrix).filter(x, response)
    expected = (exact or FourierBasis(matrix)).filter(x, response)
    assert_near(found, expected, tolerance * expected.abs().max().item())


def terms_of(series, x, response):
    sizes = []
    series.filter(x, lambda f: sizes.append(len(f)) or response(f))
    return sizes[-1]


def test_two_nodes():
    y = ChebyshevSeries(own([[1, -1], [-1, 1]])).filter(
        torch.tensor([1.0, 0]), lambda f: (-f).exp()
    )
    assert_near(y, torch.tensor([0.56767, 0.43233]), 1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_a_cotangent_laplacian(dtype, tolerance):
    matrix = cotangent(18)
    assert (scipy.sparse.triu(matrix, 1) > 0).nnz > 20
    matrix, x = own(matrix).to(dtype), torch.randn(18 * 18, 3, dtype=dtype)
    for response in (heat, wavelets):
        assert_agree(matrix, x, response, tolerance)


@pytest.mark.slow
def test_cora(data_folder):
    edges = torch.from_numpy(np.load(data_folder / "cora.npz")["edge_index"])
    matrix, x = gcnkern.laplacian(Graph.from_edge_index(edges)), torch.randn(2708, 4)
    exact = FourierBasis(matrix)
    for response in (heat, wavelets):
        assert_agree(matrix, x, response, 1e-5, exact)


def with_lone_nodes(adjacency):
    return scipy.sparse.block_diag([adjacency, scipy.sparse.csr_array((2, 2))])


MATRICES = {
    "normalised": lambda: laplacian(irregular()),
    "bipartite": lambda: laplacian(ring(400)),
    "hub": lambda: laplacian(spider(40, 8), None),
    "lone nodes": lambda: laplacian(with_lone_nodes(path(5)), None),
    "lone normalised nodes": lambda: laplacian(with_lone_nodes(path(5))),
    "own normalised": lambda: own(laplacian(spider(5, 3)).to_scipy()),
    "negative weights": lambda: laplacian(irregular(low=-1), None),
    "barely indefinite": lambda: own(cotangent(8) - 1e-3 * scipy.sparse.identity(64)),
    "negative definite": lambda: own(-np.eye(3)),
    "zero": lambda: own(np.zeros((3, 3))),
    "one node": lambda: laplacian(scipy.sparse.csr_array((1, 1))),
    "torch's": lambda: Graph.from_torch(torch.tensor(cotangent(4).toarray()).to_sparse()),
}


@pytest.mark.parametrize("name", MATRICES)
def test_whatever_a_basis_takes(name):
    matrix = MATRICES[name]()
    exact, x = FourierBasis(matrix), signals(matrix.shape[0], 2)
    assert ChebyshevSeries(matrix).lambda_max >= exact.eigenvalues[-1]
    for response in (heat, lambda f: torch.cos(3 * f)):
        assert_agree(matrix, x, response, 1e-11, exact)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_end_at_zero_has_no_padding(sign):
    matrix, x = own(sign * cotangent(18)).to(torch.float32), torch.randn(18 * 18)
    assert_agree(matrix, x, lambda f: torch.exp(-60 * sign * f), 2e-5)
    assert ChebyshevSeries(matrix, 200).filter(x, lambda f: (sign * f).sqrt()).isfinite().all()


@both_classes
@pytest.mark.parametrize("shape", [(14,), (14, 1), (2, 14, 3), (2, 1, 14, 2), (0, 14, 2)], ids=str)
def test_shapes_and_banks(device, kind, shape):
    filters, x = kind(laplacian(irregular())).to(device), signals(*shape).to(device)
    rates = torch.tensor([0.1, 0.2, 0.3], dtype=x.dtype, device=device)
    alone = torch.stack([filters.filter(x, lambda f, r=rate: 1 - r * f) for rate in rates])
    product = laplacian(irregular()).to_scipy().toarray() @ x.cpu().numpy()
    assert_near(alone[1], x.cpu() - 0.2 * torch.from_numpy(product))
    for count in (1, 3):
        assert_near(filters.filter(x, lambda f, n=count: 1 - f.outer(rates[:n])), alone[:count])


def test_a_basis_transforms_one_signal_and_takes_a_banks_values():
    basis, x = FourierBasis(laplacian(irregular()), 5), signals(14)
    assert_near(basis.inverse(basis.transform(x)), basis.filter(x, lambda f: 1))
    assert_near(basis.filter(x, wavelets(basis.eigenvalues)), basis.filter(x, wavelets))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_half_types_round_once(dtype):
    matrix, x = laplacian(ring(200), None), (torch.rand(200, 2) + 1).to(dtype)
    assert_agree(matrix, x, lambda f: torch.exp(-300 * f), 2 * torch.finfo(dtype).eps)


def test_the_terms_follow_the_response_and_the_dtype():
    series, x = ChebyshevSeries(laplacian(ring(9))), signals(9)
    counts = [terms_of(series, x.to(dtype), heat) for dtype in (torch.half, torch.float, x.dtype)]
    assert counts == sorted(set(counts)) and counts[-1] < 30
    assert terms_of(series, x, torch.square) == 3
    assert_near(series.filter(x, lambda f: 0), 0 * x, 0)
    assert_near(series.filter(x, lambda f: 2), 2 * x, 0)


@pytest.mark.parametrize("K", [1, 2, 9])
def test_a_given_k_is_the_interpolant(K):
    series, x = ChebyshevSeries(laplacian(irregular()), K), signals(14, 2)
    assert series.lambda_max == gcnkern.lambda_max(laplacian(irregular()))
    operator = gcnkern.scaled_laplacian(own(irregular()), lambda_max=series.lambda_max)
    coefficients = chebyshev_coefficients(lambda f: f < 1, K, series.lambda_max)
    assert_near(
        series.filter(x, lambda f: f < 1), gcnkern.chebyshev_filter(operator, x, coefficients)
    )


@pytest.mark.parametrize(
    "response",
    [
        lambda f: 1 + torch.exp(-(((f - 1) / 0.004) ** 2)),
        lambda f: torch.stack([1e9 + f, 1e-9 * torch.exp(-2000 * f)], 1),
    ],
    ids=["narrow band", "faint filter"],
)
def test_no_part_is_overlooked(response):
    matrix, x = laplacian(ring(40)), torch.rand(40)
    found, expected = (kind(matrix).filter(x, response) for kind in (ChebyshevSeries, FourierBasis))
    assert ((found - expected).abs().amax(-1) < 1e-5 * expected.abs().amax(-1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "response",
    [
        lambda f: f < 1,
        lambda f: f == 0,
        lambda f: torch.exp(-(((f - 1) / 1e-4) ** 2)),
        lambda f: torch.stack([heat(f), f.floor()], 1),
    ],
    ids=["step", "null space", "needle", "one of a bank"],
)
def test_a_response_that_does_not_converge(dtype, response):
    with pytest.raises(ValueError, match="does not converge .* give ChebyshevSeries a K"):
        ChebyshevSeries(laplacian(ring(8))).filter(torch.ones(8, dtype=dtype), response)


@both_classes
def test_gradients(kind):
    filters = kind(laplacian(path(5)))

    def run(x, times):
        return filters.filter(x, lambda f: torch.exp(-f.outer(times)))

    inputs = signals(5).requires_grad_(), (signals(2).abs()).requires_grad_()
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "response",
    [
        lambda p, f: 1 + p[0] * torch.exp(-40 * f),
        lambda p, f: torch.exp(-p[0] * f),
        lambda p, f: 1 + (p[0] - p[1]) * torch.cos(9 * f),
    ],
    ids=["gain", "time", "difference"],
)
def test_a_parameter_that_starts_at_zero_gets_its_gradient(response):
    matrix, x, start = laplacian(irregular()), signals(14), torch.zeros(2, dtype=torch.float64)

    def loss_with(filters):
        return lambda p: filters.filter(x, lambda f: response(p, f)).sin().sum()

    loss, expected = loss_with(ChebyshevSeries(matrix)), loss_with(FourierBasis(matrix))
    expected = torch.autograd.functional.jacobian(expected, start)
    assert_near(torch.autograd.functional.jacobian(loss, start), expected)
    for derivative in (torch.func.grad, torch.func.jacfwd):
        assert_near(derivative(loss)(start), expected)


def test_a_network_as_the_response():
    matrix, x = laplacian(irregular()).to(torch.float32), torch.randn(14, 2)
    layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    assert_agree(matrix, x, lambda f: layers(f[:, None]), 1e-5)
    series = ChebyshevSeries(matrix)
    with torch.autocast("cpu", torch.bfloat16):
        y = series.filter(x, lambda f: layers(f[:, None]))
    assert torch.equal(y, series.filter(x, lambda f: layers(f[:, None])))


class Diffusion(torch.nn.Module):
    def __init__(self, K):
        super().__init__()
        self.series = ChebyshevSeries(laplacian(irregular()).to(torch.float32), K)
        self.times = torch.nn.Parameter(torch.tensor([0.5, 2.0]))

    def forward(self, x):
        return self.series.filter(x, lambda f: torch.exp(-f[:, None] * self.times))


@pytest.mark.parametrize("K", [None, 12])
def test_torchs_tools(K):
    model, x = Diffusion(K), torch.randn(3, 14, 2)

    def outcome(run):
        y = run(x)
        return y, torch.autograd.grad(y.sin().sum(), model.times)

    for run in [
        torch.compile(model, backend="aot_eager", fullgraph=K is not None),
        torch.vmap(model, out_dims=1),
        lambda x: checkpoint(model, x, use_reentrant=False),
    ]:
        torch.testing.assert_close(outcome(run), outcome(model))


def test_tools_that_hide_the_values_need_a_k():
    x = torch.randn(14, 2)
    exported = torch.export.export(Diffusion(12), (x,), strict=False).module()
    torch.testing.assert_close(exported(x), Diffusion(12)(x))
    assert Diffusion(12).to("meta")(x.to("meta")).shape == (2, 14, 2)
    with pytest.raises(ValueError, match="give ChebyshevSeries a K"):
        Diffusion(None).to("meta")(x.to("meta"))
    with pytest.raises(ValueError, match="give ChebyshevSeries a K"):
        torch.export.export(Diffusion(None), (x,), strict=False)
    model = Diffusion(None)
    with gpu_answers(capturing=True), pytest.raises(ValueError, match="give ChebyshevSeries a K"):
        model(x)


def test_copies_and_conversions():
    series, x, file = ChebyshevSeries(laplacian(irregular(low=-1), None)), signals(14), io.BytesIO()
    expected = series.filter(x, torch.cos)
    torch.save(series, file)
    for other in (copy.deepcopy(series), torch.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(other.filter(x, torch.cos), expected)
    assert_near(series.half().filter(x, torch.cos), expected, 1e-5)


def test_refused_matrices():
    graph = own(path(4))
    learned = Graph.from_edge_index(graph.edge_index, graph.edge_weight.requires_grad_())
    for matrix, message in [
        (gcnkern.laplacian(graph, "rw"), "not symmetric: .* ChebyshevSeries needs"),
        (graph, "adjacency matrix"),
        (gcnkern.scaled_laplacian(graph), "pass gcnkern.laplacian"),
        (gcnkern.laplacian(learned), "require gradients"),
        (own(path(4)[:2]), "ChebyshevSeries needs a square graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            ChebyshevSeries(matrix)


@pytest.mark.parametrize("K", [None, 4])
def test_bad_arguments(K):
    series, x = ChebyshevSeries(laplacian(path(4)), K), signals(4)
    for call, error, message in [
        (lambda: ChebyshevSeries(laplacian(path(4)), 0), ValueError, "K must be at least 1"),
        (lambda: series.filter(x[:3], heat), ValueError, "3 nodes .* the Laplacian has 4"),
        (lambda: series.filter(x[0], heat), ValueError, "must have shape"),
        (lambda: series.filter(x.long(), heat), TypeError, "int64"),
        (lambda: series.filter(x.numpy(), heat), TypeError, "must be a torch.Tensor"),
        (lambda: series.filter(x.to("meta"), heat), ValueError, "the series is on cpu"),
        (lambda: series.filter(x, [1, 2, 3, 4]), TypeError, "response must be a function"),
        (lambda: series.filter(x, torch.acos), ValueError, "must be finite, got nan at the freq"),
        (lambda: series.filter(x, lambda f: wavelets(f).T), ValueError, r"filters\], got \[6, "),
        (lambda: series.filter(x, lambda f: wavelets(f)[:, :0]), ValueError, r", 0\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
