"""An accelerated layer normalises and sorts a graph once, and never answers for another one."""

import copy
import gc

import pytest
import torch
from layer_cases import adjacency, assert_close, loopless_edges

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, compare, features, verdicts
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import gcn_conv, sg_conv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, degree

from gcnkern import _cache
from gcnkern._graph import reuse
from gcnkern._ops import recurrences
from gcnkern.pyg import _substitutes, accelerate

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]

SCALE = 1


class Tutorial(pyg.MessagePassing):
    """Builds a new edge list in each call, as in PyG's guide to writing a layer."""

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        scale = degree(edge_index[1], x.size(0), x.dtype).rsqrt()
        return self.propagate(edge_index, x=x, norm=scale[edge_index[0]] * scale[edge_index[1]])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Subclass(pyg.GCNConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).tanh()

    def update(self, inputs):
        return 2 * inputs


class Edits(Tutorial):
    def forward(self, x, edge_index):
        first, norm = gcn_norm(edge_index, num_nodes=x.size(0), dtype=x.dtype)
        second, other = gcn_norm(edge_index, num_nodes=x.size(0), dtype=x.dtype)
        second[0] = 0
        other *= 3 * SCALE
        return self.propagate(first, x=x, norm=norm) + self.propagate(second, x=x, norm=other)


LAYERS = {
    "SGConv": lambda: pyg.SGConv(WIDTH, WIDTH, 3),
    "LGConv": pyg.LGConv,
    "APPNP": lambda: pyg.APPNP(5, 0.1),
    "Subclass": lambda: Subclass(WIDTH, WIDTH),
    "Tutorial": Tutorial,
}


@pytest.fixture
def work(monkeypatch):
    """Each normalisation, sort and polynomial filter, in order."""
    done = []

    def record(module, name, label):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, **k: (done.append(label), function(*a, **k))[1]
        )

    def kept_norm(function, *args, **kwargs):
        return _substitutes._kept_norm(
            lambda *a, **k: (done.append("normalize"), function(*a, **k))[1], *args, **kwargs
        )

    counted = _substitutes._in_place_of("gcn_norm", kept_norm, 0, "edge_index", rows=2)
    monkeypatch.setattr(_substitutes, "gcn_norm", counted)
    monkeypatch.setitem(_substitutes.SUBSTITUTES, "gcn_norm", counted)
    record(reuse, "prepare", "sort")
    record(recurrences, "filter", "filter")
    return done


@pytest.fixture
def graph(device):
    ring = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
    edges = torch.cat([loopless_edges(), ring], 1).to(device)
    return features(device=device), edges, (torch.rand(edges.shape[1]).double() + 0.5).to(device)


def pair(name, device):
    reference = LAYERS[name]().to(device, torch.float64)
    return accelerate(copy.deepcopy(reference)), reference


@pytest.mark.parametrize("name", LAYERS)
def test_the_same_edges_are_prepared_once(device, graph, work, name):
    (layer, reference), (x, edges, _) = pair(name, device), graph
    for _ in range(3):
        assert_close(layer(x, edges), reference(x, edges))
    assert (work.count("normalize"), work.count("sort")) == (name != "Tutorial", 1)
    assert verdicts(layer) == ["yes"]


def test_so_is_a_sparse_adjacency(device, graph, work):
    (layer, reference), (x, edges, weight) = pair("SGConv", device), graph
    matrix = adjacency(edges, weight, (NODES, NODES), torch.sparse_csr)
    for _ in range(2):
        assert_close(layer(x, matrix), reference(x, matrix))
    assert work == ["normalize", "sort"]
    matrix.values()[0] = 7
    assert_close(layer(x, matrix), reference(x, matrix))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wrap", [torch.clone, EdgeIndex])
def test_edits_between_calls(device, graph, name, wrap):
    (layer, reference), (x, edges, _) = pair(name, device), graph
    x, edges = x.detach(), wrap(edges)
    edits = [lambda: edges.copy_(edges.flip(0)), lambda: edges[0, :5].zero_(), x.sin_]
    if wrap is EdgeIndex:
        edits = [lambda: edges.as_tensor()[0, :5].zero_(), x.sin_]
    else:
        edits.append(lambda: edges.data[1, :3].fill_(2))
    for edit in edits:
        layer(x, edges)
        edit()
        assert_close(layer(x, edges), reference(x, edges))


@pytest.mark.parametrize("name", ["SGConv", "LGConv", "APPNP"])
def test_other_weights_nodes_dtypes_and_options(device, graph, name):
    (layer, reference), (x, edges, weight) = pair(name, device), graph

    def check(*arguments):
        assert_close(layer(*arguments), reference(*arguments))

    for given in (None, weight, weight.flip(0), weight, None):
        check(x, edges, given)
    check(x, edges, weight)
    weight.data[0] = 9
    check(x, edges, weight)
    check(torch.cat([x, x]), edges)
    check(x, edges)
    for option, value in (("add_self_loops", False), ("flow", "target_to_source")):
        setattr(layer, option, value), setattr(reference, option, value)
        check(x, edges)
    layer.float(), reference.float()
    check(x.float(), edges)


@pytest.mark.parametrize("name", ["SGConv", "LGConv", "APPNP"])
def test_weights_that_learn_keep_their_gradient_and_are_sorted_once(device, graph, work, name):
    reference, (x, edges, weight) = pair(name, device)[1], graph
    with torch.inference_mode():
        accelerate(copy.deepcopy(reference))(x, edges, weight)
    weight.requires_grad_()
    for _ in range(2):
        compare(reference, lambda layer: layer(x, edges, weight), [x, weight])
        weight.data.mul_(weight.data)
    assert work.count("sort") == 1


@pytest.mark.parametrize("name", LAYERS)
def test_training_after_inference_mode(device, graph, name):
    (layer, reference), (x, edges, _) = pair(name, device), graph
    with torch.inference_mode():
        for given in (edges, edges.clone()):
            assert_close(layer(x, given), reference(x, given))
    compare(reference, lambda layer: layer(x, edges), [x])


def test_a_layer_may_edit_its_normalisation_and_sees_its_globals(graph, monkeypatch):
    x, edges, _ = graph
    layer = accelerate(Edits())
    for scale in (1, 2):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_close(layer(x, edges), Edits()(x, edges))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("sparse", [False, True])
def test_what_is_kept_goes_with_the_edges(device, graph, name, sparse):
    layer, (x, edges, weight) = pair(name, device)[0], graph
    gc.collect()
    before = set(_cache.entries)
    is_matrix = sparse and name != "Tutorial"
    given = adjacency(edges, weight, (NODES, NODES)) if is_matrix else edges.clone()
    layer(x, given)
    assert set(_cache.entries) - before
    del given
    assert not set(_cache.entries) - before


def test_nothing_of_pygs_is_patched(graph, work):
    before = dict(vars(pyg.SGConv(1, 1).__class__)), dict(vars(pyg.MessagePassing))
    accelerate(pyg.SGConv(WIDTH, 1).to(graph[0]))(*graph)
    assert before == (dict(vars(pyg.SGConv)), dict(vars(pyg.MessagePassing)))
    assert sg_conv.gcn_norm is gcn_conv.gcn_norm is gcn_norm


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cached": True},
        {"normalize": False},
        {"add_self_loops": False, "flow": "target_to_source"},
        {"alpha": 0},
        {"alpha": 1.0},
        {"K": 1},
    ],
    ids=str,
)
def test_appnp_is_one_filter(graph, work, options):
    x, edges, weight = graph
    reference, batch = pyg.APPNP(**{"K": 6, "alpha": 0.2} | options), torch.stack([x, x.cos()])
    calls = [lambda layer: layer(x, edges, weight), lambda layer: layer(x, edges.flip(0))]
    if "flow" not in options:
        calls.append(lambda layer: layer(x, adjacency(edges, weight, (NODES, NODES))))
    for call in calls:
        work.clear()
        layer = compare(reference, call, [x])
        assert "filter" in work and verdicts(layer) == ["yes"]
    assert_close(layer(batch, edges), reference(batch, edges))


def test_appnp_lets_the_model_edit_x_and_the_output(graph):
    x, edges, weight = graph

    def call(layer):
        hidden = x.clone()
        hidden += layer(hidden, edges, weight).relu_()
        return hidden

    compare(pyg.APPNP(4, 0.1), call, [x])
    compare(pyg.APPNP(4, 0.1), call, [x, weight.requires_grad_()])


def test_appnp_makes_its_coefficients_once(graph, monkeypatch):
    """Making them on a GPU is a copy from the host, which waits."""
    (x, edges, _), layer, seen = graph, accelerate(pyg.APPNP(4, 0.123)), []
    monkeypatch.setattr(
        recurrences, "filter", lambda _, x, given, *rest: (seen.append(given), x)[1]
    )
    with torch.inference_mode():
        layer(x, edges)
    layer(x, edges.flip(0))
    assert seen[0] is seen[1] and not seen[0].is_inference()
    monkeypatch.undo()
    layer.alpha = 0.3
    assert_close(layer(x, edges), pyg.APPNP(4, 0.3)(x, edges))


class Doubled(pyg.APPNP):
    def update(self, inputs):
        return 2 * inputs


def test_appnp_goes_hop_by_hop_where_it_is_no_filter(graph, work):
    x, edges, weight = graph
    dropping = pyg.APPNP(4, 0.1, dropout=0.5)
    learning = pyg.APPNP(4, torch.nn.Parameter(torch.tensor(0.1, dtype=torch.float64)))
    for reference in (dropping, learning, Doubled(4, 0.1), pyg.APPNP(4, 0.1, aggr="mean")):
        layer = compare(reference.to(x.device), lambda layer: layer(x, edges, weight), [x])
        assert verdicts(layer) == ["yes"] and "filter" not in work
    compare(dropping.eval(), lambda layer: layer(x, edges, weight), [x])
    assert "filter" in work
