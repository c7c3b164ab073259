"""`_cached_edge_index` and `_cached_adj_t` hold and obey what PyG's do."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from layer_cases import adjacency, assert_close, assert_same_results, loopless_edges, weights_for

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, features, verdicts
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import gcnkern.pyg
from gcnkern.pyg import accelerate

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]


@pytest.fixture(params=["accelerated", "imported", "APPNP"])
def layers(request, device):
    reference = pyg.GCNConv(WIDTH, 3, cached=True, improved=True)
    if request.param == "APPNP":
        reference = pyg.APPNP(4, 0.1, cached=True)
    layer = accelerate(copy.deepcopy(reference))
    if request.param == "imported":
        layer = gcnkern.pyg.GCNConv(WIDTH, 3, cached=True, improved=True)
        layer.load_state_dict(reference.state_dict())
    return layer.to(device, torch.float64), reference.to(device, torch.float64)


@pytest.fixture
def inputs(device):
    return features(device=device), loopless_edges(device=device), loopless_edges(device=device)


def agree(layers, x, *graph):
    assert_same_results(*layers, lambda layer: layer(x, *graph), [x])
    caches = [(layer._cached_edge_index, layer._cached_adj_t) for layer in layers]
    torch.testing.assert_close(*caches, rtol=0, atol=0)
    assert verdicts(layers[0]) == ["yes"]


@pytest.mark.parametrize("form", ["edges", "weighted", "matrix"])
def test_the_first_graph_is_held_and_answers(layers, inputs, form):
    x, edges, other = inputs
    weight = weights_for(edges, torch.float64)
    matrix = adjacency(edges, weight, (NODES, NODES), torch.sparse_csr)
    agree(layers, x, *{"edges": [edges], "weighted": [edges, weight], "matrix": [matrix]}[form])
    assert layers[0]._cached_edge_index is not None
    agree(layers, x, other)
    agree([pickle.loads(pickle.dumps(layers[0])), layers[1]], x, other)


def test_changes_to_the_cache(layers, inputs):
    x, edges, other = inputs

    def assign(layer):
        layer._cached_edge_index = gcn_norm(other.flip(0), None, NODES, dtype=x.dtype)

    changes = [
        assign,
        lambda layer: layer._cached_edge_index[1].data.mul_(3),
        lambda layer: layer._cached_edge_index[0].data[0, :4].zero_(),
        lambda layer: setattr(layer, "_cached_adj_t", None),
        lambda layer: setattr(layer, "_cached_edge_index", None),
        lambda layer: setattr(layer, "cached", False),
        lambda layer: setattr(layer, "_cached_edge_index", (other, None)),
        lambda layer: setattr(layer, "normalize", False),
        lambda layer: (torch.manual_seed(1), layer.reset_parameters()),
    ]
    for change in changes:
        for layer in layers:
            change(layer)
        agree(layers, x, edges)


def test_a_cache_that_was_filled_before_accelerate(layers, inputs):
    x, edges, other = inputs
    layers[1](x, edges)
    agree([accelerate(copy.deepcopy(layers[1])), layers[1]], x, other)


def test_a_call_that_needs_messages_shares_the_cache(layers, inputs):
    x, edges, other = inputs
    first = layers[0](x, edges)
    with layers[0].register_message_forward_hook(lambda *_: None):
        assert_close(layers[0](x, other), first)


def test_a_compiled_call_fills_it():
    reference, x, edges = pyg.GCNConv(WIDTH, 3, cached=True), torch.randn(9, 4), loopless_edges()
    layer = accelerate(copy.deepcopy(reference))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for given in (edges, edges.flip(0)):
        assert_close(compiled(x, given), reference(x, given))
    torch.testing.assert_close(layer._cached_edge_index, reference._cached_edge_index)


def test_an_export_and_a_graph_leave_it_empty():
    layer, x, edges = gcnkern.pyg.GCNConv(4, 3, cached=True), torch.randn(9, 4), loopless_edges()
    out = torch.export.export(layer, (x, edges)).module()(x, edges)
    assert_close(layer(x, gcnkern.Graph.from_edge_index(edges, num_nodes=9)), out)
    assert layer._cached_edge_index is None


@pytest.mark.parametrize("evaluate_first", [False, True])
def test_weights_that_learn_end_the_caching(device, inputs, evaluate_first):
    (x, edges, _), logits = inputs, features(24, device=device)
    reference = pyg.GCNConv(WIDTH, 3).to(x)
    layer = accelerate(copy.deepcopy(reference))
    layer.cached = True

    def call(conv):
        return conv(x, edges, logits.sigmoid())

    if evaluate_first:
        torch.no_grad()(call)(layer)
    for _ in range(2):
        assert_same_results(layer, reference, call, [logits])
        logits.data += 0.5
        with torch.no_grad():
            assert_close(call(layer), call(reference))


def test_training_after_inference_mode_and_after_a_move(device, inputs):
    x, edges, _ = inputs
    reference = pyg.GCNConv(WIDTH, 3, cached=True).double()
    layer = accelerate(copy.deepcopy(reference))
    with torch.inference_mode():
        layer(x.cpu(), edges.cpu())
    assert_same_results(layer.to(device), reference.to(device), lambda conv: conv(x, edges), [x])
    assert layer.to("meta")(x.to("meta"), edges).is_meta


def test_the_caches_that_a_release_pickled_still_answer():
    stored = torch.load(Path(__file__).parent / "cached_c41c6b9.pt", weights_only=False)
    for name, layer in stored["layers"].items():
        assert not hasattr(layer, "_cached_graph")
        for one in (layer, pickle.loads(pickle.dumps(layer))):
            assert_close(one(*stored["inputs"]), stored["outputs"][name])
