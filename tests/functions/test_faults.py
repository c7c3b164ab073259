"""Faults that users of other graph libraries meet, each with its right result."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from random_matrices import DTYPES, as_array, dtype_name, random_matrix

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph, reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* is in beta state")

PAIR = torch.tensor([[0, 1], [1, 0]])
PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
NORMALIZATIONS = ["sym", "rw", None]


def with_identity(layer):
    for name, parameter in layer.named_parameters():
        (torch.nn.init.zeros_ if name == "bias" else torch.nn.init.eye_)(parameter)
    return layer


def star(leaves, device):
    """Every leaf points at node 0."""
    senders = torch.arange(1, leaves + 1, device=device)
    return torch.stack([senders, torch.zeros_like(senders)])


def all_finite(*tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


# Signed weights


@pytest.mark.parametrize("learns", [False, True])
def test_a_negative_degree_is_named(learns):
    weight, x = torch.full((2,), -2.0, requires_grad=learns), torch.eye(2)
    graph = Graph.from_edge_index(PAIR, weight)
    calls = [
        (-1, lambda: GCNConv(2, 2)(x, PAIR, weight)),
        (-1, lambda: GCNConv(2, 2)(x, graph)),
        (-1, lambda: GCNConv(2, 2)(x, torch.tensor([[0.0, -2], [-2, 0]]).to_sparse())),
        (-1, lambda: gcnkern.gcn_normalize(graph)),
        (-2, lambda: GCNConv(2, 2, add_self_loops=False)(x, graph)),
        (-2, lambda: ChebConv(2, 2, 2)(x, PAIR, weight)),
        (-2, lambda: gcnkern.laplacian(graph)),
        (-2, lambda: gcnkern.scaled_laplacian(graph)),
    ]
    for degree, call in calls:
        with pytest.raises(ValueError, match=f"node 0 has the negative degree {degree},"):
            call()


def test_negative_weights_work_wherever_no_root_of_a_negative_is_needed(backend):
    x, pair, weight = torch.eye(2).to(backend), PAIR.to(backend), torch.full((2,), -0.5).to(backend)
    y = with_identity(GCNConv(2, 2)).to(backend)(x, pair, weight)
    assert np.allclose(as_array(y), [[2, -1], [-1, 2]], rtol=1e-6, atol=0)
    graph = Graph.from_edge_index(pair, 4 * weight)
    assert gcnkern.spmm(gcnkern.laplacian(graph, "rw"), x).tolist() == [[1, -1], [-1, 1]]
    assert gcnkern.spmm(gcnkern.laplacian(graph, None), x).tolist() == [[-2, 2], [2, -2]]


# Zero degrees


@pytest.mark.parametrize("weights", [[0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], ids=str)
def test_a_zero_degree_has_finite_gradients(backend, weights):
    path, x = PATH.to(backend), torch.randn(3, 2).to(backend).requires_grad_()
    weight = torch.tensor(weights, device=backend).float().requires_grad_()
    graph = Graph.from_edge_index(path, weight)
    outputs = [GCNConv(2, 2, add_self_loops=False).to(backend)(x, graph)]
    for normalization in NORMALIZATIONS:
        outputs.append(ChebConv(2, 2, 3, normalization).to(backend)(x, path, weight))
        for normalise in gcnkern.laplacian, gcnkern.scaled_laplacian:
            outputs.append(gcnkern.spmm(normalise(graph, normalization), x))
    for y in outputs:
        first = torch.autograd.grad(y.square().sum(), (weight, x), create_graph=True)
        assert all_finite(y, *first, *torch.autograd.grad(first[0].square().sum(), (weight, x)))


# Stale caches


@pytest.mark.parametrize("nodes", [2, 5])
def test_a_cache_for_another_size_is_named(device, nodes):
    layer = GCNConv(2, 2, cached=True).to(device)
    layer(torch.ones(3, 2, device=device), PATH.to(device))
    with pytest.raises(ValueError, match=f"cached=True .* 3 nodes.* {nodes}"):
        layer(torch.ones(nodes, 2, device=device), star(nodes - 1, device))


def test_a_cache_for_another_graph_of_the_same_size_is_named(device):
    layer, x = GCNConv(2, 2, cached=True).to(device), torch.ones(3, 2, device=device)
    layer(x, PATH.to(device))
    with pytest.warns(UserWarning, match="cached=True"):
        layer(x, star(2, device))


def test_a_cache_never_freezes_weights_that_learn(device):
    cached, plain = (with_identity(GCNConv(3, 3, cached=flag)).to(device) for flag in (True, False))
    weight = torch.ones(4, device=device, requires_grad=True)
    arguments = torch.eye(3, device=device), PATH.to(device), weight
    for _ in range(2):
        assert torch.equal(cached(*arguments), plain(*arguments))
        weight.data[0] += 1


# Half-precision sums

half_sums = pytest.mark.parametrize(
    ("dtype", "total"), [(torch.float16, 5000), (torch.bfloat16, 4992)], ids=str
)


@half_sums
def test_half_precision_sums(backend, dtype, total):
    edges, x = star(5000, backend), torch.ones(5001, 1, dtype=dtype, device=backend)
    graph = Graph.from_edge_index(edges)
    layer = with_identity(GCNConv(1, 1, normalize=False)).to(backend, dtype)
    assert layer(x, edges)[0] == total
    assert gcnkern.spmm(graph, x)[0] == total
    assert gcnkern.chebyshev_basis(graph, x, 2)[1, 0] == total
    assert gcnkern.chebyshev_filter(graph, x, [0, 1])[0] == total


@half_sums
def test_half_precision_gradients(backend, dtype, total):
    x = torch.ones(5001, 1, dtype=dtype, device=backend, requires_grad=True)
    gcnkern.spmm(Graph.from_edge_index(star(5000, backend)).t(), x).sum().backward()
    assert x.grad[0] == total
    weight = torch.ones(2, dtype=dtype, device=backend, requires_grad=True)
    graph = Graph.from_edge_index(PAIR.to(backend), weight)
    gcnkern.spmm(graph, torch.ones(2, 5000, dtype=dtype, device=backend)).sum().backward()
    assert weight.grad.tolist() == [total] * 2


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=dtype_name)
def test_degrees_outgrow_half_precision(backend, dtype):
    """The hub's degree is 2**18, which is past the largest float16."""
    edges, x = star(4096, backend), torch.ones(4097, 1, dtype=dtype, device=backend)
    weight = torch.full((4096,), 64, dtype=dtype, device=backend)
    assert with_identity(GCNConv(1, 1)).to(backend, dtype)(x, edges, weight)[0] == 512
    laplacian = gcnkern.laplacian(Graph.from_edge_index(edges, weight), "rw")
    assert gcnkern.spmm(laplacian, x)[0] == 0


# Repeatability


@pytest.mark.parametrize("width", [1, 40])
def test_cancelling_neighbours_give_the_same_bits(device, width):
    edges, results = star(30_000, device), []
    x = torch.tensor([0.0] + [1e8, 1, -1e8, 3, 0.1] * 6_000, device=device)
    x = x[:, None].repeat(1, width)
    before = torch.get_num_threads()
    try:
        for threads in (1, 1, 2, 3, 8):
            torch.set_num_threads(threads)
            graph = Graph.from_edge_index(edges)
            normalised = gcnkern.gcn_normalize(graph)
            results.append(torch.stack([gcnkern.spmm(g, x)[0] for g in (graph, normalised)]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


# Memory


@contextmanager
def recording(device):
    """Yields a record that, afterwards, holds the sizes of allocations and the names of ops."""
    record = SimpleNamespace()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield record
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [
        event.nbytes()
        for event in events
        if event.name() == "[memory]" and event.device_type().name == device.type.upper()
    ]
    record.largest, record.peak = max(changes), max(itertools.accumulate(changes))
    record.ops = [event.name() for event in events]


def crowded_edges(device):
    return torch.randint(200, (2, 20_000)).to(device)


def filter_with(count):
    def run(x, edges, weight):
        operator = gcnkern.scaled_laplacian(Graph.from_edge_index(edges, weight, 200))
        coefficients = torch.ones(count, device=x.device, requires_grad=True)
        return gcnkern.chebyshev_filter(operator, x, coefficients)

    return run


MODELS = {
    "GCNConv": lambda device: GCNConv(32, 32).to(device),
    "ChebConv": lambda device: ChebConv(32, 32, 3).to(device),
    "narrowing ChebConv": lambda device: ChebConv(32, 24, 3).to(device),
    "chebyshev_filter": lambda _: filter_with(4),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("batch", [(), (8,)], ids=str)
@pytest.mark.parametrize("learns", [False, True])
def test_nothing_has_the_size_of_edges_by_features(device, name, batch, learns):
    model, edges = MODELS[name](device), crowded_edges(device)
    x = torch.randn(*batch, 200, 32).to(device).requires_grad_()
    weight = torch.rand(20_000).to(device).requires_grad_(learns)
    if device.type == "cuda":  # cuBLAS takes its workspace on the first call
        model(x, edges.clone(), weight).sum().backward()
    with recording(device) as record:
        model(x, edges, weight).sum().backward()
    # At most a stack of four terms or the edge list, where messages would take 100 times x.
    assert x.nbytes * 3 // 4 <= record.largest <= max(4 * x.nbytes, edges.nbytes)


def test_the_memory_of_a_filter_does_not_grow_with_its_length(device):
    edges, x = crowded_edges(device), torch.randn(8, 200, 32).to(device).requires_grad_()
    peaks = []
    for count in (5, 40):
        x.grad = None
        with recording(device) as record:
            filter_with(count)(x, edges, None).sum().backward()
        peaks.append(record.peak)
    assert peaks[1] - peaks[0] < x.nbytes


@pytest.mark.parametrize("name", ["GCNConv", "ChebConv", "narrowing ChebConv"])
def test_many_signals_are_one_sparse_product(device, name):
    model, x = MODELS[name](device).double(), torch.randn(8, 200, 32).to(device).double()
    graph = Graph.from_edge_index(crowded_edges(device), num_nodes=200)
    one_by_one = torch.stack([model(signal, graph) for signal in x])
    with recording(device) as record:
        together = model(x, graph)
    assert sum(op.startswith("gcnkern::csr_") for op in record.ops) == 1
    assert torch.allclose(together, one_by_one, rtol=0, atol=1e-12)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize("through_layer", [False, True])
def test_learnable_weights_get_one_gradient_each(device, layout, through_layer):
    nodes = torch.arange(2000, device=device)
    ones, x = torch.ones(2000, device=device), torch.randint(9, (2000, 4)).to(device).float()
    identity = torch.sparse_coo_tensor(nodes.expand(2, -1), ones, check_invariants=True)
    matrix = identity.coalesce().to_sparse(layout=layout).requires_grad_()
    layer = with_identity(GCNConv(4, 4, normalize=False)).to(device)
    layer(x, matrix.detach()).sum().backward()
    with recording(device) as record:
        y = layer(x, matrix) if through_layer else gcnkern.spmm(Graph.from_torch(matrix), x)
        (grad,) = torch.autograd.grad(y.sum(), matrix)
    assert torch.equal(grad.to_sparse_coo().coalesce().values(), x.sum(1))
    assert record.largest <= 2 * x.nbytes


# Large offsets


def test_every_argument_may_span_more_than_32_bits(tmp_path):
    def far_apart(tensor):
        """The same values in a file with holes, with 2**31 elements between first and last."""
        strides = (2**31 // (len(tensor) - 1) + 1, *tensor.stride()[1:])
        path = tmp_path / "holes"
        buffer = torch.from_file(str(path), shared=True, size=2**31 + 999, dtype=tensor.dtype)
        path.unlink()
        return buffer.as_strided(tensor.shape, strides).copy_(tensor)

    matrix = random_matrix(np.random.default_rng(0), (6, 6), 12)
    values = [torch.tensor(matrix.weights), torch.randn(6, 2).double(), torch.randn(6, 3).double()]
    layers = [GCNConv(2, 3).double(), ChebConv(2, 3, 3).double()]

    def results(place):
        edges, (weight, x, grad) = place(matrix.edge_index()), map(place, values)
        inputs = weight.requires_grad_(), x.requires_grad_()
        for layer in layers:
            y = layer(x, edges, weight)
            yield from (y, *torch.autograd.grad((y * grad).sum(), inputs))
        yield gcnkern.spmm(Graph.from_edge_index(edges, weight, 6), grad)

    for far, near in zip(results(far_apart), results(torch.clone), strict=True):
        assert torch.allclose(far, near, rtol=0, atol=1e-12)


# No edges, no nodes


@pytest.mark.parametrize("nodes", [2, 0])
@pytest.mark.parametrize("weighted", [False, True])
def test_no_edges_and_no_nodes(backend, nodes, weighted):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=backend)
    weight = torch.zeros(0, device=backend, requires_grad=True) if weighted else None
    x = torch.randn(nodes, 3).to(backend).requires_grad_()
    graph = Graph.from_edge_index(edges, weight, nodes)
    for width in (2, 4):
        layers = [GCNConv(3, width), *(ChebConv(3, width, 3, n) for n in NORMALIZATIONS)]
        for layer in layers:
            y = layer.to(backend)(x, edges, weight)
            assert y.shape == (nodes, width)
            assert all_finite(y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()]))
    assert torch.equal(gcnkern.spmm(gcnkern.gcn_normalize(graph), x), x)
    for normalization in NORMALIZATIONS:
        y = gcnkern.chebyshev_filter(gcnkern.scaled_laplacian(graph, normalization), x, [1, 2, 4])
        operator = reference.scaled_laplacian(graph.to_scipy(), normalization)
        assert np.allclose(
            as_array(y), reference.chebyshev_filter(operator, as_array(x), [1, 2, 4])
        )
        assert all_finite(*torch.autograd.grad(y.sum(), [x, weight] if weighted else x))
