"""What a CUDA graph capture would record, seen on the emulated kernels."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from emulator.library import emulated_kernels
from emulator.torch_costs import torch_costs
from gpu_answers import gpu_answers
from layer_cases import assert_close, dense_gcn, loopless_edges, weights_for

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph, _cache
from gcnkern._backend import devices
from gcnkern._graph.graph import matrix_of
from gcnkern._graph.matrix import MOST_DERIVED

WARM_UP_STREAM, CAPTURE_STREAM = 1, 2


@pytest.fixture
def gpu():
    with emulated_kernels() as device, gpu_answers(stream=WARM_UP_STREAM):
        yield device


def capturing():
    return gpu_answers(capturing=True, stream=CAPTURE_STREAM)


def recorded(gpu, step):
    """The launches and the waits of `step`: ours and torch's."""
    gpu.reset()
    with torch_costs() as costs:
        step()
    return gpu.launches + len(costs.launches), gpu.waits + len(costs.waits)


@pytest.mark.parametrize("holder", ["graph", "weighted graph", "cached layer", "cheb"])
def test_a_fixed_graph_is_not_normalised_on_each_replay(gpu, holder):
    edges, x = loopless_edges(), torch.randn(9, 4, requires_grad=True)
    weight = weights_for(edges) if holder == "weighted graph" else None
    layer = ChebConv(4, 4, 3) if holder == "cheb" else GCNConv(4, 4, cached="cached" in holder)
    graph = edges if "cached" in holder else Graph.from_edge_index(edges, weight, 9)

    def step():
        torch.autograd.grad(layer(x, graph).sum(), [x, *layer.parameters()])

    step(), step()  # a cached layer compares an edge list once
    eager = recorded(gpu, step)
    with capturing():
        assert recorded(gpu, step) == eager == (eager[0], 0)


def test_what_a_replay_reads_lives_as_long_as_the_graph(gpu):
    graph, x, layer = Graph.from_edge_index(loopless_edges()), torch.randn(9, 4), ChebConv(4, 4, 2)
    layer(x, graph)
    (read,) = (
        weakref.ref(operator.weight_by_row) for operator in matrix_of(graph).derived.values()
    )
    with capturing():
        layer(x, graph)
    for step in range(2 * MOST_DERIVED):
        layer(x, graph, lambda_max=3.0 + step)
    gc.collect()
    assert read() is not None
    del graph
    assert read() is None


def test_what_a_capture_computes_is_not_kept(gpu):
    edges, x, layer = loopless_edges(), torch.randn(9, 4), GCNConv(4, 4, cached=True)
    graph, before = Graph.from_edge_index(edges, num_nodes=9), set(_cache.entries)
    with capturing():
        layer(x, graph), layer(x, edges)
        built_inside = Graph.from_edge_index(edges, num_nodes=9)
    GCNConv(4, 4)(x, built_inside)
    assert not matrix_of(graph).derived and not matrix_of(built_inside).derived
    assert set(_cache.entries) <= before and layer._cached_graph is None


@pytest.mark.parametrize("learns", [False, True])
def test_an_edge_list_is_prepared_on_each_replay_without_a_wait(gpu, learns):
    edges, x, layer = loopless_edges(), torch.randn(9, 4), GCNConv(4, 4)
    weight = weights_for(edges).requires_grad_(learns)
    layer(x, edges, weight)
    with capturing():
        edges.data.copy_(loopless_edges())  # as a replay's input changes, unseen by torch
        assert_close(layer(x, edges, weight), dense_gcn(layer, x, edges, weight))
        for conv in (layer, ChebConv(4, 4, 3)):
            _, waits = recorded(gpu, lambda conv=conv: conv(x, edges, weight).sum().backward())
            assert waits == 0


@pytest.mark.parametrize("seed", range(5))
def test_captured_and_eager_bits_agree(gpu, seed):
    torch.manual_seed(seed)
    edges, x = torch.randint(600, (2, 2000)), torch.randn(600, 2)
    weight, coefficients = torch.rand(2000).requires_grad_(), torch.randn(3).requires_grad_()
    graph = Graph.from_edge_index(edges, weight, 600)

    def step():
        y = gcnkern.chebyshev_filter(gcnkern.scaled_laplacian(graph, None), x, coefficients)
        return y, *torch.autograd.grad(y.square().sum(), (weight, coefficients))

    eager = step()
    with capturing():
        torch.testing.assert_close(step(), eager, rtol=0, atol=0)


def test_a_failed_allocation_is_the_error_that_batch_size_finders_catch(gpu):
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]))
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        gcnkern.spmm(graph, torch.ones(1, 1).expand(2, 2**55))


def test_the_tensors_own_device_is_asked_about_a_capture(monkeypatch):
    current = [torch.device("cuda:0")]

    @contextlib.contextmanager
    def selected(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", selected)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1].index)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1].index == 1)
    tensors = [SimpleNamespace(is_cuda=True, device=torch.device("cuda", i)) for i in range(2)]
    assert list(map(devices.is_capturing, tensors)) == [False, True]


def test_a_known_edge_list_costs_one_kernel_and_one_wait_more_than_a_graph(gpu):
    edges, x, layer = loopless_edges(), torch.randn(9, 4), GCNConv(4, 4)
    costs = []
    for graph in (Graph.from_edge_index(edges, num_nodes=9), edges):
        layer(x, graph)
        costs.append(recorded(gpu, lambda graph=graph: layer(x, graph)))
    (launches, waits), checked = costs
    assert waits == 0 and checked == (launches + 2, 1)  # the kernel, and the copy of its answer


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_adjacency_is_prepared_without_a_wait(gpu):
    matrix = torch.rand(9, 9).mul(torch.rand(9, 9) < 0.3).to_sparse_csr()
    x, layer = torch.randn(9, 4), GCNConv(4, 4)
    expected = layer(x, matrix)
    with capturing():
        assert_close(layer(x, matrix), expected)
        with torch_costs() as costs:
            layer(x, matrix)
    assert costs.waits == ["repeat_interleave"]  # which is told its size, and so does not wait


def test_a_modules_computed_graph_is_checked_on_the_device(gpu):
    model, edges, x = torch.nn.Module(), loopless_edges(), torch.randn(9, 4)
    model.register_buffer("w", weights_for(edges))
    model.graph = gcnkern.gcn_normalize(Graph.from_edge_index(edges, model.w, 9))
    with capturing():
        assert recorded(gpu, lambda: gcnkern.spmm(model.graph, x))[1] == 0
        model.w.data.mul_(2)
        with pytest.raises(RuntimeError, match="'w' has changed"):
            gcnkern.spmm(model.graph, x)


def test_dropout_asks_for_a_coalesced_tensor(gpu):
    x = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (2, 2), check_invariants=True)
    with capturing(), pytest.raises(ValueError, match="coalesce x beforehand"):
        gcnkern.dropout(x)
