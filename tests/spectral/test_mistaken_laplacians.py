"""A Laplacian is refused where an adjacency or a scaled operator is meant, and nothing else is."""

import numpy as np
import pytest
import scipy.sparse
import torch
from gpu_answers import gpu_answers
from spectral_cases import cotangent, irregular, laplacian, path, ring, spider

import gcnkern
from gcnkern import Graph
from gcnkern._graph import mistakes

NORMALISERS = gcnkern.laplacian, gcnkern.scaled_laplacian, gcnkern.gcn_normalize
FILTERS = [
    lambda operator, x: gcnkern.chebyshev_filter(operator, x, [1, 2]),
    lambda operator, x: gcnkern.chebyshev_basis(operator, x, 2),
    lambda operator, x: gcnkern.polynomial_filter(operator, x, [1, 2], "bernstein"),
]
WITH_A_LONE_NODE = scipy.sparse.block_diag([spider(3, 2), [[0]]])
LAPLACIANS = {
    "two nodes": np.array([[1, -1], [-1, 1]]),
    "cotangent": cotangent(5),
    "negated": -cotangent(5),
    "regular": laplacian(ring(6)).to_scipy(),
    "transposed": laplacian(irregular(), "rw").to_scipy().T,
    "directed": laplacian(scipy.sparse.triu(irregular()), None).to_scipy(),
    "SciPy's": scipy.sparse.csgraph.laplacian(WITH_A_LONE_NODE, normed=True),
    **{str(kind): laplacian(WITH_A_LONE_NODE, kind).to_scipy() for kind in ("sym", "rw", None)},
}
SIGNS = np.array([[0, 1, 0, -1], [1, 0, -1, 0], [0, -1, 0, 1], [-1, 0, 1, 0]])
OTHERS = {
    "signed, with sums of zero": SIGNS,
    "signed, with loops": SIGNS + np.eye(4),
    "one loop": np.array([[1, -1, 0], [-1, 0, 1], [0, 1, -1]]),
    "enemies with loops": np.eye(5) - path(5),
    "correlations": np.array([[1, -0.5], [-0.5, 1]]),
    "negative loops": -np.eye(3),
    "scaled": gcnkern.scaled_laplacian(Graph.from_scipy(irregular()), None).to_scipy(),
}


def own(matrix):
    return Graph.from_scipy(scipy.sparse.csr_array(matrix))


@pytest.mark.parametrize("name", LAPLACIANS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_users_own_laplacian(name, dtype):
    graph = own(LAPLACIANS[name]).to(dtype)
    for normalise in NORMALISERS:
        with pytest.raises(ValueError, match="a Laplacian already, .* call .*ChebyshevSeries"):
            normalise(graph)
    for apply in FILTERS:
        with pytest.raises(ValueError, match="not scaled, .* call .*ChebyshevSeries"):
            apply(graph, torch.ones(graph.shape[0], 1))


@pytest.mark.parametrize("name", OTHERS)
def test_other_signed_matrices_pass(name):
    graph, matrix = own(OTHERS[name]), scipy.sparse.csr_array(OTHERS[name]).toarray()
    found = gcnkern.laplacian(graph, None).to_scipy().toarray()
    np.testing.assert_allclose(found, np.diag(matrix.sum(1)) - matrix, atol=1e-6)
    found = gcnkern.chebyshev_filter(graph, torch.eye(len(matrix)), [0, 1])
    np.testing.assert_allclose(found, matrix, atol=1e-6)


def test_a_result_of_laplacian(device):
    matrix, x = laplacian(path(3)).to(device), torch.eye(3, device=device).double()
    for apply in FILTERS:
        with pytest.raises(ValueError, match=r"scaled_laplacian\(graph\) .*ChebyshevSeries"):
            apply(matrix, x)
    with pytest.raises(ValueError, match="the result of laplacian; .*ChebyshevSeries"):
        gcnkern.scaled_laplacian(matrix)
    assert torch.equal(gcnkern.polynomial_filter(matrix, x, [0, 1]), gcnkern.spmm(matrix, x))


def test_a_laplacian_that_its_user_scaled_is_an_operator():
    y = gcnkern.chebyshev_filter(own([[0.5, -0.5], [-0.5, 0.5]]), torch.eye(2), [0, 2])
    assert y.tolist() == [[1, -1], [-1, 1]]


def test_weights_that_learn_are_judged_as_they_are_now():
    weight = torch.ones(4, requires_grad=True)
    graph = Graph.from_edge_index(torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]), weight)
    gcnkern.laplacian(graph)
    weight.data[1:3] = -1
    with pytest.raises(ValueError, match="a Laplacian already"):
        gcnkern.laplacian(graph)


def test_usual_graphs_and_a_gpus_are_not_examined(monkeypatch):
    monkeypatch.setattr(mistakes, "_judge", lambda _: pytest.fail("it was examined"))
    for matrix in (SIGNS, path(3) + np.eye(3)):
        gcnkern.laplacian(own(matrix), None)
    graph = own(SIGNS + np.eye(4))
    with gpu_answers():
        gcnkern.laplacian(graph, None)
