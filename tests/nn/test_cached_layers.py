"""GCNConv(cached=True): PyG's reuse of the first graph, without its silent failures."""

import copy
import io
import pickle

import pytest
import torch
from layer_cases import (
    adjacency,
    assert_close,
    assert_same_results,
    dense_gcn,
    loopless_edges,
    weights_for,
)

from gcnkern import GCNConv, Graph, gcn_normalize
from gcnkern._backend import devices
from gcnkern.nn import _cached

pytestmark = pytest.mark.filterwarnings("error:GCNConv")


@pytest.fixture
def layer(device):
    return GCNConv(4, 3, cached=True).to(device)


@pytest.fixture
def x(device):
    return torch.randn(9, 4).to(device)


@pytest.fixture
def edges(device):
    return loopless_edges(device=device)


@pytest.fixture
def other(device, edges):
    return loopless_edges(device=device)


def warns():
    return pytest.warns(UserWarning, match="cached=True.* another graph")


def test_the_first_graph_answers_and_another_warns_once(layer, x, edges, other):
    first = layer(x, edges)
    with warns():
        assert torch.equal(layer(x, other), first)
    assert torch.equal(layer(x, other[:, :5]), first)


def test_an_equal_graph_in_a_new_tensor_does_not_warn(layer, x, edges):
    weight = weights_for(edges)
    first = layer(x, edges.clone(), weight.clone())
    for again in (edges, edges, edges.int()):
        assert torch.equal(layer(x, again, weight.clone()), first)


def test_an_edit_in_place_warns(layer, x, edges, other):
    first = layer(x, edges)
    edges.copy_(other)
    with warns():
        assert torch.equal(layer(x, edges), first)


def test_later_weights_are_ignored(layer, x, edges):
    weight = weights_for(edges)
    first = layer(x, edges, weight)
    weight.mul_(2)
    with warns():
        assert torch.equal(layer(x, edges, weight), first)
    assert torch.equal(layer(x, edges, weight), first)


def test_weights_after_an_unweighted_graph_warn(layer, x, edges):
    first = layer(x, edges)
    with warns():
        assert torch.equal(layer(x, edges, weights_for(edges)), first)


@pytest.mark.parametrize("nodes", [5, 12])
def test_another_node_count_raises(layer, x, edges, nodes):
    layer(x, edges)
    with pytest.raises(ValueError, match=f"cached=True holds a graph of 9 nodes.* {nodes}"):
        layer(x.new_ones(nodes, 4), edges % 5)


@pytest.mark.parametrize("attribute", [None, "_cached_edge_index", "_cached_adj_t"])
def test_emptying_the_cache(layer, x, edges, other, attribute):
    layer(x, edges)
    layer.reset_parameters() if attribute is None else setattr(layer, attribute, None)
    assert_close(layer(x, other), dense_gcn(layer, x, other))
    with warns():
        layer(x, edges)


def test_another_value_for_pygs_attribute_is_refused(x, edges):
    with pytest.raises(AttributeError, match="can only be set to None.*gcnkern.pyg.GCNConv"):
        GCNConv(4, 3, cached=True)._cached_edge_index = edges, weights_for(edges)


def test_switching_it_off(layer, x, edges, other):
    layer(x, edges)
    layer.cached = False
    assert_close(layer(x, other), dense_gcn(layer, x, other))


def test_it_does_nothing_without_normalisation(x, edges, other):
    layer = GCNConv(4, 3, cached=True, normalize=False).to(x.device)
    fresh = copy.deepcopy(layer)
    layer(x, edges)
    assert torch.equal(layer(x, other), fresh(x, other))


def test_a_refused_graph_is_not_cached(layer, x, edges):
    with pytest.raises(ValueError, match="square"):
        layer(x, adjacency(edges, weights_for(edges), (12, 9)))
    if devices.is_host(x):
        with pytest.raises(ValueError, match="negative degree"):
            layer(x, edges, -9 * weights_for(edges))
    assert_close(layer(x, edges), dense_gcn(layer, x, edges))


@pytest.mark.parametrize("form", ["sparse", "graph", "normalised"])
def test_other_forms_of_graph(layer, x, edges, other, form):
    def make(edges):
        weight = torch.linspace(1, 2, 24, device=x.device)
        if form == "sparse":  # with a loop, whose rule the cache must keep too
            return adjacency(torch.cat([edges[:, 1:], edges[:, :1] * 0], 1), weight, (9, 9))
        graph = Graph.from_edge_index(edges, weight, 9)
        return graph if form == "graph" else gcn_normalize(graph)

    first = layer(x, make(edges))
    assert torch.equal(layer(x, make(edges)), first)
    with warns():
        assert torch.equal(layer(x, make(other)), first)


@pytest.mark.parametrize("form", ["edges", "sparse", "graph"])
@pytest.mark.parametrize("evaluate_first", [False, True])
def test_weights_that_learn_are_never_cached(layer, x, edges, form, evaluate_first):
    logits = torch.randn(24).to(x.device).requires_grad_()
    uncached = copy.deepcopy(layer)
    uncached.cached = False

    def call(conv):
        weight = logits.sigmoid()
        if form == "edges":
            return conv(x, edges, weight)
        if form == "sparse":
            return conv(x, adjacency(edges, weight, (9, 9)))
        return conv(x, Graph.from_edge_index(edges, weight, 9))

    if evaluate_first:
        torch.no_grad()(call)(layer)
    for _ in range(3):
        logits.data += 0.5
        assert_same_results(layer, uncached, call, [logits])
        logits.data *= -1
        with torch.no_grad():
            assert torch.equal(call(layer), call(uncached))


@pytest.mark.parametrize("form", ["edges", "weighted", "graph", "normalised"])
def test_training_after_inference_mode(layer, x, edges, form):
    def arguments():
        weight = None if form == "edges" else torch.linspace(1, 2, 24, device=x.device)
        if form in ("edges", "weighted"):
            return edges.clone(), weight
        graph = Graph.from_edge_index(edges, weight, 9)
        return graph if form == "graph" else gcn_normalize(graph), None

    fresh = copy.deepcopy(layer)
    with torch.inference_mode():
        layer(x, *arguments())
    x.requires_grad_()
    assert_same_results(layer, fresh, lambda conv: conv(x, *arguments()), [x])


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_copies_keep_the_cache_and_state_dicts_do_not(layer, x, edges, other, duplicate):
    weight = weights_for(edges)
    first = layer(x, edges, weight)
    twin = duplicate(layer)
    assert torch.equal(twin(x, edges, weight), first)
    with warns():
        assert torch.equal(twin(x, other, weight), first)
    assert list(layer.state_dict()) == ["bias", "lin.weight"]


def test_it_follows_a_change_of_dtype(layer, x, edges):
    weight = weights_for(edges)
    layer(x, edges, weight)
    x, weight = x.double(), weight.double()
    assert_close(layer.double()(x, edges, weight), dense_gcn(layer, x, edges, weight))


def test_it_follows_a_change_of_device(layer, x, edges, other):
    weight = weights_for(edges)
    expected = dense_gcn(layer, x, edges, weight)
    layer.cpu()(x.cpu(), edges.cpu(), weight.cpu())
    layer.to(x.device)
    # As in PyG, the graph that is passed need not have moved.
    for graph in ((edges, weight), (edges.cpu(), weight.cpu())):
        assert_close(layer(x, *graph), expected)
    with warns():
        layer(x, other.cpu(), weight.cpu())


def test_the_meta_device_empties_it(layer, x, edges, other):
    state = layer.state_dict()
    layer(x, edges)
    layer.to("meta").to_empty(device=x.device).load_state_dict(state)
    assert_close(layer(x, other), dense_gcn(layer, x, other))


def test_an_equal_graph_is_compared_once(x, edges, monkeypatch):
    cached, equal = (Graph.from_edge_index(edges, num_nodes=9)._matrix for _ in range(2))
    assert not _cached._differ(cached, equal)
    monkeypatch.delattr(_cached, "_same")
    assert not _cached._differ(cached, equal)
