"""One test for each step of the mathematics in docs/tutorial.md."""

import numpy as np
import torch
from spectral_cases import assert_near, dense_laplacian, irregular, laplacian, ring, signals

import gcnkern
from gcnkern.spectral import FourierBasis, chebyshev_coefficients

ADJACENCY = torch.from_numpy(irregular().toarray())
GRAPH = gcnkern.Graph.from_scipy(irregular())
IDENTITY = torch.eye(14, dtype=torch.float64)


def normalised(matrix):
    scale = matrix.sum(1).rsqrt()
    return scale[:, None] * matrix * scale


def test_eigenvalues_measure_variation():
    basis = FourierBasis(gcnkern.laplacian(GRAPH))
    scaled = basis.eigenvectors * ADJACENCY.sum(1, keepdim=True).rsqrt()
    variation = (ADJACENCY[..., None] * (scaled[:, None] - scaled).square()).sum((0, 1)) / 2
    assert_near(variation, basis.eigenvalues)
    assert basis.eigenvalues[0] == 0 and basis.eigenvalues[-1] <= 2


def test_filtering_on_a_ring_is_circular_convolution():
    x, frequencies = signals(12, 1), 1 - torch.cos(torch.arange(12).double() * torch.pi / 6)
    expected = torch.fft.ifft(torch.exp(-frequencies) * torch.fft.fft(x[:, 0])).real
    found = FourierBasis(laplacian(ring(12))).filter(x, lambda f: torch.exp(-f))
    assert_near(found[:, 0], expected)


def test_a_chebyshev_series_needs_no_basis():
    theta, x = signals(6), signals(14, 2)
    series = np.polynomial.Chebyshev(theta.numpy(), [0, 1.9])
    exact = FourierBasis(gcnkern.laplacian(GRAPH)).filter(x, lambda f: series(f.numpy()))
    operator = gcnkern.scaled_laplacian(GRAPH, lambda_max=1.9)
    assert_near(gcnkern.chebyshev_filter(operator, x, theta), exact)


def test_the_filters_error_is_at_most_the_series_error():
    theta = chebyshev_coefficients(lambda f: torch.exp(-3 * f), 5, 2)
    grid = np.linspace(0, 2, 1001)
    worst = abs(np.polynomial.Chebyshev(theta.numpy(), [0, 2])(grid) - np.exp(-3 * grid)).max()
    found = gcnkern.chebyshev_filter(gcnkern.scaled_laplacian(GRAPH), IDENTITY, theta)
    exact = torch.linalg.matrix_exp(-3 * dense_laplacian(irregular()))
    assert torch.linalg.matrix_norm(found - exact, 2) <= worst + 1e-11


def test_k_terms_reach_k_minus_one_hops():
    operator = gcnkern.scaled_laplacian(gcnkern.Graph.from_scipy(ring(14)))
    response = gcnkern.chebyshev_filter(operator, IDENTITY[:, 7:8], signals(4))
    assert response[:, 0].nonzero().flatten().tolist() == [4, 5, 6, 7, 8, 9, 10]


def test_first_order_with_lambda_max_two():
    layer, x = gcnkern.ChebConv(2, 3, K=2, bias=False).double(), signals(14, 2)
    first, second = (linear.weight.T for linear in layer.lins)
    expected = x @ first - normalised(ADJACENCY) @ x @ second
    assert_near(layer(x, GRAPH, lambda_max=2.0), expected)


def test_tied_coefficients_give_the_response_two_minus_lambda():
    operator = gcnkern.scaled_laplacian(GRAPH, lambda_max=2)
    tied = gcnkern.chebyshev_filter(operator, IDENTITY, [1, -1])
    assert_near(tied, IDENTITY + normalised(ADJACENCY))
    assert_near(tied, FourierBasis(gcnkern.laplacian(GRAPH)).filter(IDENTITY, lambda f: 2 - f))
    assert abs(torch.linalg.matrix_norm(tied.matrix_power(10), 2) - 1024) < 1e-9


def test_renormalisation_gives_gcn_and_bounds_it():
    renormalised = gcnkern.spmm(gcnkern.gcn_normalize(GRAPH), IDENTITY)
    assert_near(renormalised, normalised(ADJACENCY + IDENTITY))
    values = torch.linalg.eigvalsh(renormalised)
    assert values[0] > -1 and abs(values[-1] - 1) < 1e-11
    layer, x = gcnkern.GCNConv(2, 3, bias=False).double(), signals(14, 2)
    assert_near(layer(x, GRAPH), renormalised @ x @ layer.lin.weight.T)
