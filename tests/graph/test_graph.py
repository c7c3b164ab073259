"""Graph's constructors and methods."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from random_matrices import DTYPES, dtype_name, random_matrix

import gcnkern
from gcnkern import Graph

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* is in beta state")

# 0 sends to 1 twice, 2 has a loop, and the last edge goes from 2 to 0.
EDGES = torch.tensor([[0, 2, 0, 2], [1, 2, 1, 0]])
WEIGHTS = torch.tensor([1.0, 2.0, 4.0, 8.0])
DENSE = [[0, 0, 8], [5, 0, 0], [0, 0, 2]]
RECTANGLE = np.array([[0, 2, 0, 0], [0, 0, 0, 0], [3, 0, 0, 5], [0, 0, 7, 0], [0] * 4, [1] * 4])
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def dense(graph):
    """The matrix that the graph applies, which must also be the one that it reports."""
    applied = gcnkern.spmm(graph, torch.eye(graph.shape[1], dtype=graph.dtype, device=graph.device))
    assert applied.tolist() == graph.to_scipy().toarray().tolist()
    return applied.tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=dtype_name)
def test_row_0_sends_and_duplicates_add(backend, dtype):
    graph = Graph.from_edge_index(EDGES.to(backend, dtype), WEIGHTS.to(backend))
    assert dense(graph) == DENSE
    assert (graph.shape, graph.dtype, graph.device.type) == ((3, 3), torch.float32, backend.type)


def test_edges_keep_their_order_and_duplicates(backend):
    matrix = random_matrix(np.random.default_rng(0), (20, 20), 200, hub=40)
    graph = Graph.from_edge_index(matrix.edge_index(backend), num_nodes=20)
    rows, columns = graph._matrix.own.pattern.edges()
    assert (rows.tolist(), columns.tolist()) == (matrix.rows.tolist(), matrix.columns.tolist())


def test_views_as_arguments(backend):
    pairs = EDGES.t().contiguous().to(backend)
    table = torch.stack([WEIGHTS, -WEIGHTS], 1).to(backend)
    assert dense(Graph.from_edge_index(pairs.t(), table[:, 0])) == DENSE
    assert dense(Graph.from_edge_index(pairs.t(), table[:, :1])) == DENSE


@pytest.mark.parametrize("num_nodes", [5, np.int32(5), torch.tensor(5)], ids=repr)
def test_num_nodes_adds_isolated_nodes(num_nodes):
    graph = Graph.from_edge_index(EDGES, WEIGHTS, num_nodes)
    assert dense(graph) == np.pad(DENSE, (0, 2)).tolist()


def test_an_empty_edge_list(backend):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=backend)
    assert Graph.from_edge_index(edges).shape == (0, 0)
    assert gcnkern.laplacian(Graph.from_edge_index(edges)).to_scipy().shape == (0, 0)
    assert dense(Graph.from_edge_index(edges, num_nodes=2)) == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64, torch.uint8], ids=dtype_name)
def test_weights_are_kept_in_float32_or_float64(dtype):
    graph = Graph.from_edge_index(EDGES, WEIGHTS.to(dtype))
    assert graph.dtype is (torch.float64 if dtype is torch.float64 else torch.float32)
    assert dense(graph) == DENSE
    for features in DTYPES:
        product = gcnkern.spmm(graph, torch.eye(3, dtype=features))
        assert (product.dtype, product.tolist()) == (features, DENSE)


def test_an_unweighted_graph_takes_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert Graph.from_edge_index(EDGES).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_fixed_arguments_are_copied(device):
    edges, weights = EDGES.to(device, copy=True).int(), WEIGHTS.to(device, copy=True)
    matrix = scipy.sparse.csr_array(np.array(DENSE, float))
    sparse = torch.tensor(DENSE, device=device).float().to_sparse_csr()
    graphs = Graph.from_edge_index(edges, weights), Graph.from_scipy(matrix)
    graphs += (Graph.from_torch(sparse),)
    for array in edges, weights, matrix.data, matrix.indices, sparse.values(), sparse.col_indices():
        array[:] = 0
    for graph in graphs:
        graph.to_scipy().data[:] = 0
        assert dense(graph) == DENSE


@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_learnable_weights_are_read_on_every_call(device, dtype, shape):
    weight = torch.nn.Parameter(WEIGHTS.to(device, dtype, copy=True).view(shape))
    with torch.no_grad():
        graph = Graph.from_edge_index(EDGES.to(device), weight)
    transposed, x = graph.t(), torch.eye(3, device=device)
    for factor in (1, 2, 4):
        expected = factor * torch.tensor(DENSE, device=device)
        with torch.no_grad():
            assert torch.equal(gcnkern.spmm(graph, x.double()), expected)
        assert torch.equal(gcnkern.spmm(transposed, x), expected.t())
        gcnkern.spmm(graph, x).sum().backward()
        weight.data *= 2
    assert torch.equal(weight.grad, torch.full_like(weight, 3))


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.coo_matrix])
def test_from_scipy_takes_every_format(kind, layout):
    graph = Graph.from_scipy(kind(RECTANGLE).asformat(layout))
    assert (graph.shape, dense(graph)) == ((6, 4), RECTANGLE.tolist())


def test_from_scipy_takes_blocks():
    graph = Graph.from_scipy(scipy.sparse.bsr_array(RECTANGLE, blocksize=(3, 2)))
    assert dense(graph) == RECTANGLE.tolist()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "float64", "longdouble"])
def test_from_scipy_takes_every_real_dtype(dtype):
    graph = Graph.from_scipy(scipy.sparse.csr_array(RECTANGLE.astype(dtype)))
    assert graph.dtype is (torch.float64 if dtype in ("float64", "longdouble") else torch.float32)
    assert dense(graph) == RECTANGLE.astype(dtype).astype(float).tolist()


def test_from_scipy_leaves_an_untidy_matrix_as_it_is():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 0.0, 4.0], [1, 0, 1, 1], [0, 4, 4]), (2, 2))
    # Storage may run on past the last offset.
    matrix.data, matrix.indices = np.append(matrix.data, 9), np.append(matrix.indices, 9)
    graph = Graph.from_scipy(matrix)
    assert dense(graph) == [[2, 5], [0, 0]]
    assert "edges=4" in repr(graph)
    assert matrix.indices.tolist() == [1, 0, 1, 1, 9]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_from_torch(backend, layout):
    for matrix in RECTANGLE, 0 * RECTANGLE:
        sparse = torch.tensor(matrix, device=backend).float().to_sparse(layout=layout)
        assert dense(Graph.from_torch(sparse)) == matrix.tolist()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_from_torch_gives_each_entry_a_gradient(device, layout):
    matrix = torch.tensor(RECTANGLE, device=device).float()
    sparse = matrix.to_sparse(layout=layout).requires_grad_()
    x, grad = torch.arange(8.0, device=device).view(4, 2), matrix[:, :2] + 1
    # Not backward(): torch cannot store the gradient of a CSC leaf.
    (actual,) = torch.autograd.grad(
        (gcnkern.spmm(Graph.from_torch(sparse), x) * grad).sum(), sparse
    )
    assert actual.layout is not torch.strided
    assert torch.equal(actual.to_dense(), grad @ x.t() * (matrix != 0))


@pytest.mark.parametrize("learns", [False, True])
def test_from_torch_takes_an_uncoalesced_matrix(device, learns):
    values = WEIGHTS.to(device, copy=True).requires_grad_(learns)
    sparse = torch.sparse_coo_tensor(EDGES.flip(0).to(device), values, check_invariants=True)
    graph = Graph.from_torch(sparse)
    assert dense(graph) == DENSE
    if learns:
        gcnkern.spmm(graph, torch.tensor([[1.0], [2.0], [3.0]], device=device)).sum().backward()
        assert values.grad.tolist() == [1, 3, 1, 3]


def test_transpose(device):
    graph = Graph.from_scipy(scipy.sparse.csr_array(RECTANGLE)).to(device)
    assert (graph.t().shape, dense(graph.t())) == ((4, 6), RECTANGLE.T.tolist())
    assert dense(graph.t().t()) == RECTANGLE.tolist()
    laplacian = gcnkern.laplacian(Graph.from_edge_index(EDGES, WEIGHTS).to(device), None)
    assert dense(laplacian.t()) == np.transpose(dense(laplacian)).tolist()


def test_to(device):
    graph = gcnkern.laplacian(Graph.from_edge_index(EDGES, WEIGHTS), None)
    like = torch.zeros(1, dtype=torch.float64, device=device)
    for moved in graph.to(like), graph.to(device, torch.float64), graph.to(device).to(dtype=float):
        assert (moved.dtype, moved.device) == (torch.float64, like.device)
        assert dense(moved) == dense(moved.to("cpu", torch.float32)) == dense(graph)
        assert "laplacian" in repr(moved)
    assert graph.to("cpu") is graph
    assert graph.to(torch.bfloat16) is graph


def test_gradients_pass_through_to(device):
    weight = WEIGHTS.clone().requires_grad_()
    graph = Graph.from_edge_index(EDGES, weight).to(device, torch.float64)
    gcnkern.spmm(graph, torch.ones(3, 2, device=device)).sum().backward()
    assert weight.grad.tolist() == [2] * 4


@pytest.mark.parametrize("normaliser", [lambda graph: graph, gcnkern.gcn_normalize])
def test_a_graph_first_used_in_inference_mode_trains(device, normaliser):
    graph, x = Graph.from_edge_index(EDGES.to(device)), torch.ones(3, 1, device=device).double()
    with torch.inference_mode():
        gcnkern.spmm(graph, x)
        normaliser(graph)
    x.requires_grad_()
    gcnkern.spmm(normaliser(graph), x).sum().backward()
    assert np.allclose(x.grad.cpu().flatten(), normaliser(graph).to_scipy().sum(0))


def test_repr():
    graph = Graph.from_edge_index(EDGES)
    assert repr(graph) == "Graph(shape=(3, 3), edges=4, unweighted, torch.float32, cpu)"
    assert ", weighted," in repr(Graph.from_edge_index(EDGES, WEIGHTS))
    assert ", unweighted," in repr(graph.t().to(torch.float64))
    assert ", gcn_normalize," in repr(gcnkern.gcn_normalize(graph))


@pytest.mark.slow
def test_argument_checks_can_be_traced():
    def model(x, edges, number):
        graph = Graph.from_edge_index(edges, num_nodes=x.shape[0])
        operator = gcnkern.scaled_laplacian(graph, "sym", number)
        x = gcnkern.chebyshev_filter(operator, x, [1.0, 2.0, 3.0])
        return gcnkern.chebyshev_filter(operator, x, [number, 2.0])

    arguments = torch.randn(3, 2), EDGES, torch.tensor(1.5)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(compiled(*arguments), model(*arguments))


@pytest.mark.parametrize("shape", [(3, 5), [6, 3], (np.int64(3), 3)])
def test_a_rectangular_edge_list(backend, shape):
    graph = Graph.from_edge_index(EDGES.to(backend), WEIGHTS.to(backend), shape=shape)
    assert graph.shape == tuple(shape)
    expected = np.pad(DENSE, [(0, size - 3) for size in shape])
    assert graph.to_scipy().toarray().tolist() == expected.tolist()
    np.testing.assert_array_equal(dense(graph), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": (3, 3), "num_nodes": 3}, ValueError, "num_nodes or shape, not both"),
        ({"shape": 3}, TypeError, r"shape must be a pair \(receivers, senders\), got 3"),
        ({"shape": (3, 3, 3)}, TypeError, "shape must be a pair"),
        ({"shape": (3, None)}, TypeError, r"shape\[1\] must be an integer, got None"),
        ({"shape": (-1, 3)}, ValueError, r"shape\[0\] must be at least 0"),
        ({"shape": (3, 2**31)}, ValueError, r"shape\[1\] is 2147483648, above the limit"),
        ({"shape": (2, 9)}, IndexError, "index 2, out of range for 2 nodes"),
        ({"shape": (9, 2)}, IndexError, "index 2, out of range for 2 nodes"),
    ],
)
def test_a_bad_shape(options, error, message):
    with pytest.raises(error, match=message):
        Graph.from_edge_index(EDGES, **options)


def test_the_edges_come_back_in_their_order(backend):
    graph = Graph.from_edge_index(EDGES.int().to(backend), WEIGHTS.long()[:, None].to(backend))
    assert graph.num_edges == 4
    torch.testing.assert_close(graph.edge_index.cpu(), EDGES)
    torch.testing.assert_close(graph.edge_weight.cpu(), WEIGHTS)
    torch.testing.assert_close(graph.t().edge_index.cpu(), EDGES.flip(0))
    assert Graph.from_edge_index(EDGES).edge_weight is None


@pytest.mark.parametrize("learns", [False, True])
def test_the_edges_are_read_only(backend, learns):
    weight = WEIGHTS.to(backend, copy=True).requires_grad_(learns)
    graph = Graph.from_edge_index(EDGES.to(backend), weight)
    graph.edge_index.zero_()
    graph.edge_weight.detach().zero_()
    assert graph.to_scipy().toarray().tolist() == DENSE
    assert (graph.edge_index.tolist(), weight.tolist()) == (EDGES.tolist(), WEIGHTS.tolist())
    for name in ("num_edges", "edge_index", "edge_weight"):
        with pytest.raises(AttributeError):
            setattr(graph, name, None)


def test_gradients_pass_through_edge_weight():
    weight = WEIGHTS.clone().requires_grad_()
    Graph.from_edge_index(EDGES, weight).edge_weight.square().sum().backward()
    assert weight.grad.tolist() == (2 * WEIGHTS).tolist()


@pytest.mark.parametrize(
    ("normalise", "edges"),
    [
        (gcnkern.gcn_normalize, 7),
        (lambda graph: gcnkern.gcn_normalize(graph, add_self_loops=False), 4),
        (gcnkern.laplacian, 7),
        (gcnkern.scaled_laplacian, 7),
    ],
)
def test_the_edges_of_a_normalised_graph_are_its_whole_matrix(backend, normalise, edges):
    graph = normalise(Graph.from_edge_index(EDGES.to(backend), WEIGHTS.to(backend)))
    assert graph.num_edges == edges
    rebuilt = Graph.from_edge_index(graph.edge_index, graph.edge_weight, shape=graph.shape)
    np.testing.assert_allclose(rebuilt.to_scipy().toarray(), graph.to_scipy().toarray())


@pytest.mark.parametrize("weights", ["none", "fixed", "learnable"])
def test_gcn_normalize_without_self_loops_is_pygs(backend, weights):
    gcn_norm = pytest.importorskip("torch_geometric.nn.conv.gcn_conv").gcn_norm
    edges = torch.cat([EDGES, torch.tensor([[3], [0]])], 1).to(backend)  # 3 has the degree zero
    weight = torch.rand(5, device=backend, requires_grad=weights == "learnable")
    weight = None if weights == "none" else weight
    graph = gcnkern.gcn_normalize(Graph.from_edge_index(edges, weight), add_self_loops=False)
    expected = gcn_norm(edges, weight, add_self_loops=False)
    for one in graph, pickle.loads(pickle.dumps(graph)):
        torch.testing.assert_close((one.edge_index, one.edge_weight), expected)
