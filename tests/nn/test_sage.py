"""SAGEConv against PyG's."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from layer_cases import adjacency, assert_close, assert_same_results, messy_edges, weights_for
from torch.nn.utils import prune

import gcnkern
from gcnkern import Graph
from gcnkern._graph import reuse
from gcnkern.nn import SAGEConv

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor", "ignore:Sparse .* beta")

each_aggregation = pytest.mark.parametrize("aggr", ["mean", "sum", "max", "min"])
each_order_of_products = pytest.mark.parametrize("out_channels", [3, 6])


def twins(*args, device="cpu", **kwargs):
    layer, reference = (kind(*args, **kwargs).to(device) for kind in (SAGEConv, pyg.nn.SAGEConv))
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def features(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def bipartite_edges(device="cpu"):
    """From 9 sources to 5 targets, with duplicates. The last of each has no edge."""
    return torch.stack([torch.randint(8, (40,)), torch.randint(4, (40,))]).to(device)


def assert_same_state(layer, reference):
    assert list(layer.state_dict()) == list(reference.state_dict())
    torch.testing.assert_close(layer.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_signatures_are_pygs():
    assert gcnkern.SAGEConv is SAGEConv
    for method in ("__init__", "forward"):
        ours, theirs = (
            inspect.signature(getattr(kind, method)).parameters.values()
            for kind in (SAGEConv, pyg.nn.SAGEConv)
        )
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    "in_channels, options",
    [
        (4, {}),
        (4, {"project": True, "aggr": "add"}),
        ((4, 4), {"bias": False, "root_weight": False}),
        (-1, {}),
        ((4, -1), {"project": True}),
    ],
)
def test_a_seed_gives_pygs_weights(in_channels, options):
    x, edges, layers = features(9, 4), messy_edges(), []
    for kind in (SAGEConv, pyg.nn.SAGEConv):
        torch.manual_seed(3)
        layers.append(kind(in_channels, 3, **options))
        layers[-1](x, edges)
    assert_same_state(*layers)
    assert repr(layers[0]) == repr(layers[1])
    for layer in layers:
        torch.manual_seed(4)
        layer.reset_parameters()
    assert_same_state(*layers)


def test_checkpoints_load_into_lazy_layers_and_pickle():
    x, edges, reference = features(9, 4), messy_edges(), pyg.nn.SAGEConv(4, 3)
    layer = copy.deepcopy(SAGEConv(-1, 3))
    layer.load_state_dict(reference.state_dict())
    assert_close(layer(x, edges), reference(x, edges))
    assert_close(pickle.loads(pickle.dumps(layer))(x, edges), reference(x, edges))


@each_aggregation
@each_order_of_products
def test_every_backend(backend, aggr, out_channels):
    x, edges = features(9, 4, device=backend), messy_edges(device=backend)
    layers = twins(4, out_channels, aggr, device=backend)
    assert_same_results(*layers, lambda layer: layer(x, edges), [x])


@each_order_of_products
@pytest.mark.parametrize(
    "options",
    [
        {"normalize": True},
        {"root_weight": False},
        {"project": True},
        {"bias": False},
        {"flow": "target_to_source"},
        {"flow": "target_to_source", "project": True, "aggr": "sum"},
        {"node_dim": 0, "normalize": True},
    ],
    ids=str,
)
def test_options_on_batched_float64_features(device, out_channels, options):
    x, edges = features(9, 9, 4, device=device).double(), messy_edges(device=device)
    layers = (layer.double() for layer in twins(4, out_channels, device=device, **options))
    assert_same_results(*layers, lambda layer: layer(x, edges), [x])


@each_aggregation
@pytest.mark.parametrize("options", [{}, {"project": True}, {"root_weight": False}], ids=str)
def test_bipartite_input(device, aggr, options):
    source, target = features(9, 4, device=device), features(5, 2, device=device)
    edges, layers = bipartite_edges(device), twins((4, 2), 3, aggr, device=device, **options)
    for call in (
        lambda layer: layer((source, target), edges),
        lambda layer: layer((source, target), edges, size=(9, 5)),
        lambda layer: layer((source, None), edges, size=(None, 5)),
        lambda layer: layer((source, None), edges),
        lambda layer: layer((source, None), pyg.EdgeIndex(edges, sparse_size=(9, 6))),
        lambda layer: layer((source, target), edges[:, :0]),
    ):
        assert_same_results(*layers, call, [source, target])


def test_bipartite_input_with_the_flow_reversed():
    x, edges = (features(9, 4), features(9, 2)), bipartite_edges()
    layers = twins((4, 2), 3, flow="target_to_source")
    assert_same_results(*layers, lambda layer: layer(x, edges), x)
    with pytest.raises(ValueError, match="as many source as target nodes, got 9 and 5"):
        layers[0]((x[0], x[1][:5]), edges)


@each_aggregation
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, None])
def test_sparse_adjacency_and_its_values(aggr, layout):
    x, edges = (features(9, 4), features(5, 2)), bipartite_edges()
    values = weights_for(edges)
    if layout is None:
        matrix = torch.sparse_coo_tensor(edges.flip(0), values, (5, 9), check_invariants=True)
    else:
        matrix = adjacency(edges, values, (5, 9), layout)
    assert_same_results(*twins((4, 2), 3, aggr), lambda layer: layer(x, matrix), x)


def test_the_values_of_a_torch_sparse_matrix_are_ignored():
    x, edges, layer = features(9, 4), messy_edges(), SAGEConv(4, 3)
    parts = edges[1], edges[0], weights_for(edges)
    matrix = SimpleNamespace(coo=lambda: parts, sparse_sizes=lambda: (9, 9))
    assert_close(layer(x, matrix), layer(x, edges))


@each_aggregation
def test_graphs(aggr):
    x, edges = features(9, 4), messy_edges()
    layer, reference = twins(4, 3, aggr)
    assert_close(layer(x, Graph.from_edge_index(edges, num_nodes=9)), reference(x, edges))
    edges = bipartite_edges()
    matrix = adjacency(edges, weights_for(edges), (5, 9), torch.sparse_csr)
    assert_close(layer((x, x[:5]), Graph.from_torch(matrix)), reference((x, x[:5]), matrix))


@each_aggregation
def test_gradients_reach_a_graphs_weights(aggr):
    x, edges, layer = features(9, 4).double(), messy_edges(), SAGEConv(4, 3, aggr).double()
    weights = weights_for(edges, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda weights: layer(x, Graph.from_edge_index(edges, weights, 9)), weights, fast_mode=True
    )


def test_the_first_of_equal_maxima_takes_the_gradient_which_pyg_shares():
    edges, gradients = torch.tensor([[2, 1], [0, 0]]), []
    for layer in twins(1, 1, "max", root_weight=False):
        torch.nn.init.ones_(layer.lin_l.weight)
        x = torch.ones(3, 1, requires_grad=True)
        gradients += torch.autograd.grad(layer(x, edges).sum(), x)
    assert [gradient.flatten().tolist() for gradient in gradients] == [[0, 0, 1], [0, 0.5, 0.5]]


def test_the_maximum_of_sparse_features():
    x, edges, layer = torch.randn(9, 4).relu(), messy_edges(), SAGEConv(4, 3, "max")
    assert_close(layer(x.to_sparse(), edges), layer(x, edges))


@pytest.mark.parametrize("project", [False, True])
def test_sparse_features(device, project):
    x, edges = torch.randn(9, 4, device=device).relu(), messy_edges(device=device)
    layer, reference = twins(4, 6, project=project, device=device)
    sparse = x.to_sparse()
    assert_same_results(layer, reference, lambda one: one(sparse if one is layer else x, edges))
    edges = bipartite_edges(device)
    assert_close(layer((sparse, x[:5]), edges), reference((x, x[:5]), edges))


def test_pruned_weights_are_used():
    x, edges, layers = features(9, 4), messy_edges(), twins(4, 3, project=True)
    for layer in layers:
        for linear in (layer.lin, layer.lin_l, layer.lin_r):
            prune.l1_unstructured(linear, "weight", 0.5)
    assert_same_results(*layers, lambda layer: layer(x, edges), [x])


@each_aggregation
@each_order_of_products
def test_autocast(device, aggr, out_channels):
    x, edges = features(9, 4, device=device), messy_edges(device=device)
    layer, reference = twins(4, out_channels, aggr, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(layer(x, edges), reference(x, edges), torch.bfloat16)


def test_an_edge_list_is_sorted_once_until_it_changes(monkeypatch):
    builds, build = [], reuse.prepare
    monkeypatch.setattr(reuse, "prepare", lambda *args: builds.append(1) or build(*args))
    x, edges = features(9, 4), messy_edges()
    layer, reference = twins(4, 3)
    for conv in (layer, layer, gcnkern.GCNConv(4, 3)):
        conv(x, edges)
    assert len(builds) == 1
    edges[1, 0] = 8
    assert_close(layer(x, edges), reference(x, edges))


def test_hetero_conv():
    x, key = {"a": features(9, 4), "b": features(5, 2)}, ("a", "to", "b")
    edges = {key: bipartite_edges(), ("a", "to", "a"): messy_edges()}
    outputs = []
    for kind in (SAGEConv, pyg.nn.SAGEConv):
        torch.manual_seed(1)
        outputs.append(pyg.nn.HeteroConv({name: kind((-1, -1), 3) for name in edges})(x, edges))
    for name in x:
        assert_close(outputs[0][name], outputs[1][name])


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.slow
def test_compiles_without_graph_breaks(device, bipartite):
    x, edges = features(9, 4, device=device), bipartite_edges(device)
    arguments = ((x, features(5, 4, device=device)), edges, (9, 5)) if bipartite else (x, edges)
    layer, reference = twins(4, 3, normalize=True, project=bipartite, device=device)
    torch.compiler.reset()
    layer.compile(backend="aot_eager", fullgraph=True)
    assert_same_results(layer, reference, lambda one: one(*arguments), [x])


@pytest.mark.parametrize(
    "in_channels, options, message",
    [
        (4, {"aggr": "lstm"}, "aggr must be .* got 'lstm'"),
        (4, {"aggr": ["mean", "sum"]}, r"got \['mean', 'sum'\]"),
        (4, {"aggr_kwargs": {"learn": True}}, "takes no aggr_kwargs"),
        (-1, {"project": True}, "project=True .* in_channels=-1"),
        ((4, 4, 4), {}, "in_channels .* got 3 items"),
    ],
)
def test_bad_options(in_channels, options, message):
    with pytest.raises(ValueError, match=message):
        SAGEConv(in_channels, 3, **options)


def test_bad_calls():
    x, edges, layer = features(9, 4), bipartite_edges(), SAGEConv(4, 3)
    graph = Graph.from_edge_index(edges, num_nodes=9)
    for error, message, arguments in [
        (ValueError, "3 features .* in_channels is 4", ((x[:, :3], x), edges)),
        (ValueError, "3 features .* in_channels is 4", ((x, x[:, :3]), edges)),
        (TypeError, "got NoneType", ((None, x), edges)),
        (IndexError, "index 3, out of range for 2 nodes", ((x, x[:2]), edges)),
        (ValueError, r"size\[1\] is 5, but the target features have 9", (x, edges, (9, 5))),
        (TypeError, r"size must be .* tensor of shape \[40\]", (x, edges, weights_for(edges))),
        (ValueError, r"size is \(9, 5\), but the graph", (x, graph, (9, 5))),
        (ValueError, "target features have 5 nodes", ((x, x[:5]), graph)),
        (ValueError, "result of gcn_normalize", (x, gcnkern.gcn_normalize(graph))),
        (TypeError, "edge_index must be a torch.Tensor", (x, edges.tolist())),
    ]:
        with pytest.raises(error, match=message):
            layer(*arguments)
