"""A call's result, and what it saves, depend on its arguments and never on the calls before it."""

import copy
from functools import partial

import pytest
import torch
from sample_calls import SAMPLES, prepared
from tooling_cases import (
    FORMS,
    WIDTH,
    assert_same,
    learners,
    loss_of,
    make_case,
    outcome,
    undirected,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph, SAGEConv, _cache, nn
from gcnkern._backend import kernels
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import renumbering


def save_sparse_products():
    ops = torch.ops.gcnkern
    return create_selective_checkpoint_contexts([ops.csr_spmm.default, ops.csr_basis.default])


MODES = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": save_sparse_products},
}
NODES = 11


class Calling(torch.nn.Module):
    def __init__(self, call, part=None):
        super().__init__()
        self.call, self.part = call, part

    def forward(self, x, edges, weight):
        return self.call(self.part, x, edges, weight)


def on_edges(layer):
    return Calling(lambda layer, x, edges, weight: layer(x, edges, weight), layer)


def on_graph(layer, graph):
    return Calling(lambda parts, x, *_: parts[0](x, parts[1]), torch.nn.ModuleList([layer, graph]))


def on_features(layer):
    return Calling(lambda layer, x, *_: layer(x), layer)


def on_sparse(layer):
    """Its matrices last from one call to the next, as a data set's do."""
    kept = {}

    def call(layer, x, edges, weight):
        if not kept:
            kept["adjacency"] = torch.sparse_coo_tensor(edges, weight.detach(), (NODES, NODES))
            kept["x"] = x.detach().relu().to_sparse()
        return layer(kept["x"], kept["adjacency"]) + layer(x, kept["adjacency"])

    return Calling(call, layer)


def fourier(graph):
    return gcnkern.spectral.FourierBasis(gcnkern.laplacian(undirected(graph)))


def coarsened(_, x, edges, weight):
    ((coarse, clusters),) = gcnkern.coarsen(Graph.from_edge_index(edges, weight, NODES), 1)
    return gcnkern.spmm(coarse, nn.GraphPool(reduce="mean")(x, clusters))


# With the table's rows, every public function and layer that has a gradient.
LAYERS = {
    "GCNConv narrowing": lambda graph: on_edges(GCNConv(WIDTH, 2)),
    "GCNConv widening": lambda graph: on_edges(GCNConv(WIDTH, 6, flow="target_to_source")),
    "GCNConv unnormalised": lambda graph: on_edges(GCNConv(WIDTH, WIDTH, normalize=False)),
    "GCNConv cached": lambda graph: on_edges(GCNConv(WIDTH, 2, cached=True)),
    "GCNConv on a Graph": lambda graph: on_graph(GCNConv(WIDTH, 2), graph),
    "GCNConv on sparse tensors": lambda graph: on_sparse(GCNConv(WIDTH, 2)),
    "ChebConv narrowing": lambda graph: on_edges(ChebConv(WIDTH, 2, 3)),
    "ChebConv widening": lambda graph: on_edges(ChebConv(WIDTH, 6, 3, None)),
    "ChebConv on a Laplacian": lambda graph: on_graph(
        ChebConv(WIDTH, 2, 3), gcnkern.scaled_laplacian(undirected(graph))
    ),
    "SAGEConv": lambda graph: Calling(lambda f, x, edges, _: f(x, edges), SAGEConv(WIDTH, 2)),
    "SAGEConv max": lambda graph: on_graph(SAGEConv(WIDTH, 2, "max", project=True), graph),
    "GraphPool": lambda graph: on_features(nn.GraphPool(torch.arange(NODES) // 3)),
    "LocallyConnected": lambda graph: on_features(nn.LocallyConnected(WIDTH, 2, graph)),
    "SpectralConv": lambda graph: on_features(nn.SpectralConv(WIDTH, 2, fourier(graph))),
    "FourierBasis": lambda graph: Calling(lambda f, x, *_: f.filter(x, torch.exp), fourier(graph)),
    "Dropout": lambda graph: on_features(nn.Dropout()),
    "chebyshev_filter": lambda graph: Calling(
        lambda graph, x, *_: gcnkern.chebyshev_filter(graph, x, [0.5, -1, 2]), graph
    ),
    "laplacian": lambda graph: Calling(
        lambda graph, x, *_: gcnkern.spmm(gcnkern.laplacian(graph), x), graph
    ),
    "coarsen": lambda graph: Calling(coarsened),
}


def case_of(name, device):
    torch.manual_seed(0)
    if name in SAMPLES:
        return prepared(SAMPLES[name], device)
    _, args = make_case("edge_index-fixed", device, (), torch.float32, NODES)
    return LAYERS[name](Graph.from_edge_index(*args[1:], NODES)).to(device), args


def forget(model):
    _cache.entries.clear()
    for graph in model.modules():
        if isinstance(graph, Graph):
            matrix_of(graph).derived.clear()


def step(model, args, run, between=lambda: None):
    wanted = learners(model, args)
    for tensor in wanted.values():
        tensor.grad = None
    torch.manual_seed(1)
    output = run(*args)
    between()
    loss_of(output).backward()
    return [output.detach(), *(tensor.grad for tensor in wanted.values())]


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("name", [*SAMPLES, *LAYERS])
def test_with_the_cache_cold_warm_and_emptied(name, reentrant, device):
    plain, plain_args = case_of(name, device)
    expected = step(plain, plain_args, plain)
    model, args = case_of(name, device)
    run = partial(checkpoint, model, use_reentrant=reentrant)
    forget(model)
    cold, warm = step(model, args, run), step(model, args, run)
    emptied = step(model, args, run, partial(forget, model))
    assert_same(cold, expected)
    torch.testing.assert_close([warm, emptied], [cold, cold], rtol=0, atol=0)


def saved_by(model, args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.detach()), lambda _: None
    ):
        torch.manual_seed(1)
        return model(*args).detach(), saved


@pytest.mark.parametrize("name", [*SAMPLES, *LAYERS])
def test_earlier_calls_change_neither_the_result_nor_what_is_saved(name, device):
    expected = saved_by(*case_of(name, device))
    model, args = case_of(name, device)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            model(*args)
        torch.testing.assert_close(saved_by(model, args), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_kept", [True, False], ids=["kept", "made anew"])
@pytest.mark.parametrize("learns", [False, True], ids=["fixed", "learned"])
def test_a_filter_that_is_renumbered_between_forward_and_backward(
    is_kept, learns, monkeypatch, set_threads
):
    set_threads(2)
    searches = []
    search = kernels.schedule
    monkeypatch.setattr(
        kernels, "schedule", lambda *args: searches.append(search(*args)) or searches[-1]
    )
    monkeypatch.setattr(renumbering, "_FEWEST_EDGES", 0)
    ids = torch.randperm(4096)
    ring = torch.stack([ids, ids.roll(1)])
    graph = Graph.from_edge_index(torch.cat([ring, ring.flip(0)], 1), torch.rand(8192))
    x, coefficients = (
        torch.randn(4096, 416, requires_grad=True),
        torch.randn(11).requires_grad_(learns),
    )

    def gradients(run, operator):
        y = run(operator, x, coefficients)
        return y, torch.autograd.grad(y.square().sum(), [x, coefficients][: 1 + learns])

    operator = gcnkern.gcn_normalize(graph)
    expected = gradients(gcnkern.polynomial_filter, copy.deepcopy(operator))
    assert not searches
    for _ in range(2):
        operator = operator if is_kept else gcnkern.gcn_normalize(graph)
        found = gradients(
            partial(checkpoint, gcnkern.polynomial_filter, use_reentrant=False), operator
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert searches and all(map(len, searches))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", FORMS)
def test_matches_plain_training(form, mode, device):
    model, args = make_case(form, device)
    # The first pass prepares the graph and the recomputation reuses it, which must not show.
    actual = outcome(model, args, partial(checkpoint, model, **MODES[mode]))
    assert_same(actual, outcome(model, args))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("learns", [False, True])
def test_a_cached_layer(learns, mode, device):
    _, (x, edge_index, weight) = make_case("edge_index-fixed", device)
    layer = GCNConv(WIDTH, 2, cached=True).to(device, x.dtype)
    weight.requires_grad_(learns)

    def block(x, weight):
        return layer(x, edge_index, weight.sigmoid())

    for _ in range(2):
        actual = outcome(layer, (x, weight), partial(checkpoint, block, **MODES[mode]))
    layer.cached = False
    assert_same(actual, outcome(layer, (x, weight), block))
