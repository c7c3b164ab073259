import pytest
import torch
from spectral_cases import assert_near, dense_laplacian, irregular, laplacian, path, signals

import gcnkern
from gcnkern.spectral import FourierBasis
from gcnkern.spectral._eigen import components


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,)])
@pytest.mark.parametrize("count", [None, 5])
def test_dense_formulas(device, batch, count):
    basis = FourierBasis(laplacian(irregular()).to(device), count)
    x = signals(*batch, 2, 14).mT.to(device)
    vectors, gains = basis.eigenvectors, basis.eigenvalues.sqrt()
    assert_near(basis.transform(x), vectors.T @ x)
    assert_near(basis.inverse(vectors.T @ x), vectors @ vectors.T @ x)
    for response in (torch.sqrt, torch.Tensor.sqrt_, gains, gains.tolist(), torch.sqrt):
        assert_near(basis.filter(x, response), vectors @ gains.diag() @ vectors.T @ x)


def test_heat_is_the_matrix_exponential():
    x = signals(14, 3)
    found = FourierBasis(laplacian(irregular(), None)).filter(x, lambda f: torch.exp(-f))
    assert_near(found, torch.linalg.matrix_exp(-dense_laplacian(irregular(), None)) @ x)


def test_gradients_reach_the_signal_and_the_response():
    basis = FourierBasis(laplacian(path(5)), 3)

    def run(x, time):
        return basis.inverse(basis.transform(basis.filter(x, lambda f: torch.exp(-time * f))))

    inputs = signals(2, 5, 1).requires_grad_(), signals().requires_grad_()
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_output_has_the_dtype_of_x(device, dtype):
    # The spectrum of this signal is beyond float16's range.
    x = torch.full((16, 1), 32768, dtype=dtype, device=device)
    basis = FourierBasis(laplacian(path(16), None), 3).to(device)
    torch.testing.assert_close(basis.filter(x, lambda f: f < 0.01), x)
    assert basis.to(dtype).eigenvectors.dtype is basis.eigenvalues.dtype is dtype


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_does_not_lower_a_float32_result(device, half):
    x = torch.full((16, 1), 32771.0, device=device)
    basis = FourierBasis(laplacian(path(16), None)).to(device)
    for call in (basis.transform, basis.inverse, lambda x: basis.filter(x, torch.cos)):
        with torch.autocast(device.type, half):
            found = call(x)
        assert torch.equal(found, call(x))


@pytest.mark.parametrize("nodes", [0, 2])
def test_no_edges(nodes):
    graph = gcnkern.Graph.from_edge_index(torch.empty(2, 0, dtype=torch.long), num_nodes=nodes)
    x = torch.randn(nodes, 3)
    assert torch.equal(FourierBasis(gcnkern.laplacian(graph, None)).filter(x, torch.exp), x)


def test_refused_operators():
    graph = gcnkern.Graph.from_scipy(path(4))
    directed = gcnkern.Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]))
    for operator, message in [
        (gcnkern.laplacian(graph, "rw"), r"not symmetric: entry \(0, 1\) is -1 but .* -0.5"),
        (gcnkern.laplacian(directed, None), "not symmetric"),
        (graph, "adjacency matrix"),
        (gcnkern.scaled_laplacian(graph), "pass gcnkern.laplacian"),
        (gcnkern.gcn_normalize(graph), "result of gcn_normalize"),
        (gcnkern.Graph.from_scipy(path(4)[:2]), "FourierBasis needs a square graph"),
        (gcnkern.Graph.from_scipy(path(4) * float("nan")), "holds nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            FourierBasis(operator)
    with pytest.raises(TypeError, match="must be a gcnkern.Graph"):
        FourierBasis(torch.eye(3))


def test_weights_that_learn_are_not_silently_detached():
    weight = torch.ones(2, requires_grad=True)
    graph = gcnkern.Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), weight)
    with pytest.raises(ValueError, match="require gradients"):
        FourierBasis(gcnkern.laplacian(graph))
    with torch.no_grad():
        assert FourierBasis(gcnkern.laplacian(graph)).eigenvalues.tolist() == [0, 2]


def test_a_basis_too_large_for_memory(monkeypatch):
    assert components.physical_memory() > 1e8
    monkeypatch.setattr(components, "physical_memory", lambda: 16e9)
    with pytest.raises(MemoryError, match="30000 frequencies .* smaller num_frequencies"):
        FourierBasis(laplacian(path(30_000)))


def test_bad_arguments():
    operator = laplacian(path(4))
    basis, x = FourierBasis(operator, 3), signals(4, 1)
    for call, error, message in [
        (lambda: FourierBasis(operator, 0), ValueError, "num_frequencies must be at least 1"),
        (lambda: FourierBasis(operator, 5), ValueError, "is 5 but the graph has 4 nodes"),
        (lambda: FourierBasis(operator, 2.0), TypeError, "must be an integer"),
        (lambda: basis.transform(x[:3]), ValueError, "x has 3 nodes"),
        (lambda: basis.inverse(x), ValueError, "x has 4 frequencies"),
        (lambda: basis.transform(x[0, 0]), ValueError, "must have shape"),
        (lambda: basis.transform(x.long()), TypeError, "int64"),
        (lambda: basis.transform(x.to("meta")), ValueError, "the basis is on cpu"),
        (lambda: basis.filter(x, [1, 2]), ValueError, r"shape \[3\], .* got \[2\]"),
        (lambda: basis.filter(x, "heat"), TypeError, "response must hold real numbers"),
        (lambda: basis.filter(x, lambda f: 1 / f), ValueError, "got inf at the frequency 0"),
    ]:
        with pytest.raises(error, match=message):
            call()
