"""A plain call reuses the prepared graph, never answers from a stale one, and then frees it."""

import contextlib
import gc
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_answers import gpu_answers
from layer_cases import (
    adjacency,
    assert_close,
    dense_adjacency,
    dense_gcn,
    loopless_edges,
    weights_for,
)

from gcnkern import ChebConv, GCNConv, Graph, _cache
from gcnkern._backend import devices
from gcnkern._graph import operators, reuse
from gcnkern._graph.matrix import MOST_DERIVED


@pytest.fixture
def work(monkeypatch):
    """Counts prepared patterns and normalisations."""
    counts = Counter()

    def count(module, name, label):
        function = getattr(module, name)

        def counted(*args, **kwargs):
            counts[label] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(reuse, "prepare", "patterns")
    count(reuse, "build_pattern", "patterns")
    count(operators, "_normalized", "normalisations")
    return counts


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def problem(device="cpu"):
    return GCNConv(4, 4).to(device), torch.randn(9, 4).to(device), loopless_edges(device=device)


def assert_fresh(layer, x, edges, weight=None):
    assert_close(layer(x, edges, weight), dense_gcn(layer, x, edges, weight))


def test_calls_layers_and_modes_share_one_pattern(device, work):
    gcn, x, edges = problem(device)
    layers = [gcn, GCNConv(4, 2), GCNConv(4, 8, cached=True), ChebConv(4, 2, 3), ChebConv(4, 8, 2)]
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.enable_grad):
        for layer in layers:
            with mode():
                out = layer.to(device)(x, edges)
            if out.requires_grad:
                out.sum().backward()
    assert work == {"patterns": 1, "normalisations": 2}


def test_fixed_weights_are_normalised_once_on_the_cpu(work):
    layer, x, edges = problem()
    weights = [weights_for(edges), weights_for(edges)]
    for weight in 3 * weights:
        assert_fresh(layer, x, edges, weight)
    assert work == {"patterns": 1, "normalisations": 2}


def test_weights_that_learn_reuse_the_pattern_alone(device, work):
    layer, x, edges = problem(device)
    weight = weights_for(edges).requires_grad_()
    optimizer = torch.optim.Adam([weight], 0.1, fused=True)
    for _ in range(3):
        layer(x, edges, weight).sum().backward()
        optimizer.step()
        with torch.no_grad():
            assert_fresh(layer, x, edges, weight)
    assert work == {"patterns": 1, "normalisations": 6}


@pytest.mark.parametrize("lambda_max", [None, 1.5, torch.tensor(1.5), [1.5, 1.7, 2.0]])
def test_cheb_layers_share_a_laplacian(device, work, lambda_max):
    _, x, edges = problem(device)
    batch = torch.arange(9, device=device) // 3
    for _ in range(6):
        ChebConv(4, 4, 3).to(device)(x, edges, None, batch, lambda_max)
    assert work == {"patterns": 1, "normalisations": 1}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs_are_reused(work, layout):
    layer, x, edges = problem()
    matrix, x = adjacency(edges, weights_for(edges), (9, 9), layout), x.to_sparse(layout=layout)
    for _ in range(3):
        layer(x, matrix)
    assert work == {"patterns": 2, "normalisations": 1}


def test_dropout_on_sparse_features_keeps_their_pattern(device, work):
    layer, x, edges = problem(device)
    x = x.to_sparse()
    for _ in range(3):
        values = torch.nn.functional.dropout(x.values())
        dropped = torch.sparse_coo_tensor(x.indices(), values, x.shape, check_invariants=True)
        assert_close(layer(dropped, edges), dense_gcn(layer, dropped.to_dense(), edges))
    assert work["patterns"] == 2


def test_a_sweep_is_bounded_and_spares_the_weighted_graph(work):
    layer, x, edges = problem()
    weight, cheb = weights_for(edges), ChebConv(4, 4, 2)
    layer(x, edges, weight)
    for step in range(3 * MOST_DERIVED):
        cheb(x, edges, lambda_max=1.0 + step)
    assert len(reuse.of_edges(edges, (9, 9)).derived) == MOST_DERIVED
    work.clear()
    cheb(x, edges, lambda_max=float(step))
    assert_fresh(layer, x, edges, weight)
    assert not work


def test_layers_with_other_options_get_their_own_operator():
    _, x, edges = problem()
    weight = weights_for(edges)
    reverse = {"flow": "target_to_source"}
    gcn = [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}, reverse]
    cheb = [{}, {"normalization": "rw"}, {"normalization": None}, reverse]
    layers = [GCNConv(4, 4, **o) for o in gcn] + [ChebConv(4, 4, 3, **o) for o in cheb]
    for dtype in (torch.float32, torch.float64):
        for layer in layers:
            shared = layer.to(dtype)(x.to(dtype), edges, weight)
            assert torch.equal(shared, layer(x.to(dtype), edges.clone(), weight.clone()))


EDITS = {
    "assignment": lambda edges, new: edges.copy_(new),
    "a view": lambda edges, new: edges[:, 3:5].copy_(new[:, 3:5]),
    "detach": lambda edges, new: edges.detach().copy_(new),
    "out": lambda edges, new: torch.add(new, 0, out=edges),
    "new data": lambda edges, new: setattr(edges, "data", new),
    "new dtype": lambda edges, new: setattr(edges, "data", new.int()),
    "set": lambda edges, new: edges.set_(new[:, :7].contiguous()),
    "resize": lambda edges, new: edges.resize_(2, 0),
}
UNCOUNTED_EDITS = {
    "data": lambda tensor, new: tensor.data.copy_(new),
    "numpy": lambda tensor, new: tensor.numpy().__setitem__(..., new.numpy()),
    "dlpack": lambda tensor, new: torch.from_dlpack(tensor.__dlpack__()).copy_(new),
    "storage": lambda tensor, new: tensor.untyped_storage().copy_(new.untyped_storage()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_edges_are_seen(device, edit):
    layer, x, edges = problem(device)
    layer(x, edges)
    EDITS[edit](edges, loopless_edges(device=device))
    assert_fresh(layer, x, edges)


@pytest.mark.parametrize("edit", UNCOUNTED_EDITS)
def test_edits_that_torch_does_not_count_are_seen(device, edit):
    if edit == "numpy" and device.type != "cpu":
        pytest.skip("NumPy cannot write to a GPU")
    layer, x, edges = problem(device)
    weight = weights_for(edges)
    layer(x, edges, weight)
    UNCOUNTED_EDITS[edit](edges, loopless_edges(device=device))
    assert_fresh(layer, x, edges, weight)
    UNCOUNTED_EDITS[edit](weight, weights_for(edges))
    assert_fresh(layer, x, edges, weight)


def test_edits_of_weights_are_seen_on_every_device(device):
    layer, x, edges = problem(device)
    weight = weights_for(edges)
    for graph in (edges, Graph.from_edge_index(edges, num_nodes=9)):
        for _ in range(2):
            weight.data[0] += 1
            assert_close(layer(x, graph, weight), dense_gcn(layer, x, edges, weight))


def test_weights_that_start_to_learn_get_a_gradient(device):
    layer, x, edges = problem(device)
    weight = weights_for(edges)
    layer(x, edges, weight)
    weight.requires_grad_()
    outs = layer(x, edges, weight), dense_gcn(layer, x, edges, weight)
    assert_close(*(torch.autograd.grad(out.sum(), weight)[0] for out in outs))


def test_edits_of_lambda_max_are_seen(device):
    _, x, edges = problem(device)
    layer, value = ChebConv(4, 4, 3).to(device), torch.tensor(1.5, device=device)
    layer(x, edges, lambda_max=value)
    value.data.fill_(3.0)
    assert_close(layer(x, edges, lambda_max=value), layer(x, edges.clone(), lambda_max=3.0))


def test_edits_of_an_edge_index_object_are_seen(device, work):
    layer, x, edges = problem(device)
    wrapped = pytest.importorskip("torch_geometric").EdgeIndex(edges)
    layer(x, wrapped), layer(x, wrapped)
    assert work["patterns"] == 1
    for edited in (wrapped, edges):
        edited.copy_(loopless_edges(device=device))
        assert_close(layer(x, wrapped), dense_gcn(layer, x, edges))


def test_edits_of_a_sparse_adjacency_are_seen(device):
    layer, x, edges = problem(device)
    indices, values = edges.flip(0), weights_for(edges)
    matrix = torch.sparse_coo_tensor(indices, values, (9, 9), check_invariants=True)
    for edited, new in ((indices, loopless_edges()), (values, weights_for(edges))):
        layer(x, matrix)
        edited.data.copy_(new)
        assert_close(layer(x, matrix), dense_gcn(layer, x, indices.flip(0), values))


def test_a_matrix_and_its_transpose_share_indices_but_not_answers(device):
    _, x, edges = problem(device)
    layer, weight = GCNConv(4, 4, normalize=False).to(device), weights_for(edges)
    matrix, dense = (
        adjacency(edges, weight, (9, 9), torch.sparse_csr),
        dense_adjacency(edges, weight, 9),
    )
    assert_close(layer(x, matrix), dense @ layer.lin(x))
    assert_close(layer(x, matrix.t()), dense.t() @ layer.lin(x))


def test_an_edit_to_a_bad_index_raises_and_can_be_undone(device):
    layer, x, edges = problem(device)
    layer(x, edges)
    edges[0, 0] += 100
    with pytest.raises(IndexError, match="edge_index"):
        layer(x, edges)
    edges[0, 0] -= 100
    assert_fresh(layer, x, edges)


def test_another_node_count_is_another_graph(device):
    layer, x, edges = problem(device)
    for features in (x, torch.cat([x, x]), x):
        assert_fresh(layer, features, edges)


def test_inference_tensors(device, work):
    layer, x, _ = problem(device)
    with torch.inference_mode():
        edges = loopless_edges(device=device)
        weight = weights_for(edges)
        for _ in range(2):
            edges.copy_(loopless_edges())
            weight += 1
            assert_fresh(layer, x, edges, weight)
            assert_fresh(layer, x, edges)
    layer(x.requires_grad_(), edges).sum().backward()
    assert work["patterns"] == 2 and x.grad.isfinite().all()


def test_recycled_objects_and_addresses(device):
    layer, x, edges = problem(device)
    identities = set()
    for _ in range(20):
        edges.data.copy_(loopless_edges())
        alias = edges.data  # a new tensor with the last one's address and version
        identities.add(id(alias))
        assert_fresh(layer, x, alias)
        del alias
    assert len(identities) < 20


def test_backward_uses_the_graph_of_its_forward(device):
    layer, x, edges = problem(device)
    x.requires_grad_()
    outs = layer(x, edges), dense_gcn(layer, x, edges.clone())
    layer(x, edges.copy_(loopless_edges()))
    assert_close(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


def test_a_captured_call_reads_the_edges_of_each_replay(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graph capture")
    layer, x, edges = problem(device)
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            layer(x, edges)
        with torch.cuda.graph(captured, stream=stream):
            out = layer(x, edges)
        edges.copy_(loopless_edges())
        captured.replay()
        assert_close(out, dense_gcn(layer, x, edges))
        assert_fresh(layer, x, edges)


@contextlib.contextmanager
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def test_threads_share_and_churn_the_caches(device):
    layer, x, edges = problem(device)
    cheb, weight = ChebConv(4, 4, 3).to(device), weights_for(edges)
    scales = [1.0 + step / 8 for step in range(2 * MOST_DERIVED)]
    expected = {s: cheb(x, edges.clone(), weight.clone(), lambda_max=s) for s in scales}
    start = threading.Barrier(4)

    def run(offset):
        own = edges.clone()
        start.wait()
        for scale in scales[offset:] + scales[:offset]:
            assert torch.equal(cheb(x, edges, weight, lambda_max=scale), expected[scale])
            own.add_(1).remainder_(9)
            assert_fresh(layer, x, own)
            assert_fresh(layer, x.repeat(1 + offset % 2, 1), edges, weight.clone())

    with frequent_switches(), ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))


def tensors_held(graph):
    """Weak references to a graph's tensors and to those of all that was derived from it."""
    held = [graph.own] * graph.is_weighted + list(graph.derived.values())
    tensors = [
        *graph.pattern.tensors(),
        *(t for one in held for t in one[1:] if t is not None),
    ]
    return [weakref.ref(tensor) for tensor in tensors]


@pytest.mark.parametrize("kind, terms", [(GCNConv, ()), (ChebConv, (3,))])
@pytest.mark.parametrize("weights", [None, "fixed", "learned"])
def test_nothing_outlives_the_edges(device, no_collector, kind, terms, weights):
    _, x, edges = problem(device)
    layer, entries = kind(4, 4, *terms).to(device), set(_cache.entries)
    weight = weights and weights_for(edges).requires_grad_(weights == "learned")
    layer(x, edges, weight).sum().backward()
    graph = reuse.of_edges(edges, (9, 9))
    held = [weakref.ref(edges), *tensors_held(graph)]
    if weights == "fixed" and devices.is_host(x):
        held += tensors_held(graph.with_weight(weight, "weight"))
    del graph
    assert all(reference() is not None for reference in held)
    del edges
    assert all(reference() is None for reference in held)
    assert set(_cache.entries) <= entries


def test_nothing_outlives_the_weights(no_collector):
    layer, x, edges = problem()
    weight = weights_for(edges)
    layer(x, edges, weight).sum().backward()
    weighted = weakref.ref(reuse.of_edges(edges, (9, 9)).with_weight(weight, "weight"))
    assert weighted() is not None
    del weight
    assert weighted() is None


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_nothing_outlives_a_sparse_matrix(device, no_collector, layout):
    layer, x, edges = problem(device)
    matrix = adjacency(edges, weights_for(edges), (9, 9), layout)
    layer(x, matrix).sum().backward()
    held = [weakref.ref(matrix), *tensors_held(reuse.of_sparse(matrix, "matrix"))]
    assert held[1]() is not None
    del matrix
    assert all(reference() is None for reference in held)


def test_an_edit_frees_the_graph_it_replaces(device, no_collector):
    layer, x, edges = problem(device)
    layer(x, edges)
    held = tensors_held(reuse.of_edges(edges, (9, 9)))
    layer(x, edges.copy_(loopless_edges()))
    assert all(reference() is None for reference in held)


def test_inference_sorts_one_side_and_training_adds_the_other(work):
    layer, x, edges = problem()
    with torch.no_grad():
        layer(x, edges), ChebConv(4, 4, 3)(x, edges)
        graph = reuse.of_edges(edges, (9, 9))
    assert graph.pattern.by_column_if_sorted is None
    outs = layer(x.requires_grad_(), edges), dense_gcn(layer, x, edges)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x)[0] for out in outs))
    assert work == {"patterns": 1, "normalisations": 2}


@pytest.mark.parametrize("many", ["edge lists", "weights"])
def test_a_data_set_that_stays_alive_does_not_fill_the_cache(work, many):
    layer, x, edges = problem()
    count = 3 * _cache.MOST_INPUTS
    if many == "weights":
        data_set = [(edges, weights_for(edges)) for _ in range(count)]
    else:
        data_set = [(loopless_edges(), None) for _ in range(count)]
    steady = loopless_edges()
    for sample in data_set:
        assert_fresh(layer, x, *sample)
        layer(x, steady)
    assert len(_cache.entries) == _cache.MOST_INPUTS
    # What is used in every step is never the entry to go.
    assert work["patterns"] == 1 + (1 if many == "weights" else count)


def test_nothing_is_reused_across_streams(work):
    layer, x, edges = problem()
    graph = Graph.from_edge_index(edges, num_nodes=9)
    for stream in (1, 2, 2):
        with gpu_answers(stream=stream):
            layer(x, edges), layer(x, graph)
    assert work == {"patterns": 2, "normalisations": 4}
