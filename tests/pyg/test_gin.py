"""GINConv adds a node's own features in the product that sums its neighbours'."""

from unittest import mock

import pytest
import torch

pytest.importorskip("torch_geometric")

from accelerated_cases import compare, features, verdicts
from torch_geometric import nn as pyg

from gcnkern import Graph
from gcnkern._backend import kernels
from gcnkern.pyg import accelerate, report

NODES, WIDTH = 40, 6


def gin(kind=pyg.GINConv, **options):
    return kind(pyg.Linear(WIDTH, 3), eps=0.25, **options).double()


def edge_list(device="cpu"):
    """With self-loops, repeated edges and lone nodes."""
    edges = torch.randint(NODES - 2, (2, 150))
    return torch.cat([edges, edges[:, :9], edges[:1, :5].expand(2, -1)], 1).to(device)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("train_eps", [False, True])
def test_results_and_gradients_are_pygs(device, train_eps, flow):
    x, edges = features(NODES, WIDTH, device=device), edge_list(device)
    layer = compare(gin(train_eps=train_eps, flow=flow).to(device), lambda one: one(x, edges), [x])
    assert verdicts(layer) == ["yes"]


def test_it_is_one_product():
    with mock.patch.object(kernels, "spmm", wraps=kernels.spmm) as products:
        accelerate(gin())(features(NODES, WIDTH), edge_list())
    (call,) = products.call_args_list
    assert call.args[4].tolist() == [1.25] * NODES


def test_the_model_may_edit_x_and_eps():
    x, edges = features(NODES, WIDTH), edge_list()

    def call(layer):
        out = layer(own := x * 1, edges)
        own.zero_()
        layer.eps.add_(1)
        return out + layer(x, edges)

    compare(gin(), call, [x])


def with_eps(value):
    layer = gin()
    del layer.eps
    layer.eps = value
    return layer


class Doubled(pyg.GINConv):
    def message(self, x_j):
        return 2 * x_j


OTHER_CALLS = {
    "a mean": lambda x, edges: (gin(aggr="mean"), x, edges),
    "another message": lambda x, edges: (gin(Doubled), x, edges),
    "a number": lambda x, edges: (with_eps(0.5), x, edges),
    "one for each feature": lambda x, edges: (with_eps(torch.rand(WIDTH).double()), x, edges),
    "a pair": lambda x, edges: (gin(), (x, x.cos()), edges),
    "a size": lambda x, edges: (gin(), x, edges, (NODES, NODES)),
    "a batch": lambda x, edges: (gin(), torch.stack([x, x.cos()]), edges),
    "no edges": lambda x, edges: (gin(), x, edges[:, :0]),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_are_pygs_too(name):
    layer, *arguments = OTHER_CALLS[name](features(NODES, WIDTH).detach(), edge_list())
    compare(layer, lambda one: one(*arguments))


def test_a_hook_sees_the_sum_of_the_neighbours_alone():
    x, edges, seen = features(NODES, WIDTH), edge_list(), []
    for layer in gin(), accelerate(gin()):
        layer.register_propagate_forward_hook(lambda _, __, out: seen.append(out))
        layer(x, edges)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("index", [-1, NODES])
def test_errors_are_pygs(index):
    x, edges = features(NODES, WIDTH), edge_list()
    edges[0, 0] = index
    with pytest.raises((IndexError, ValueError)) as pygs:
        gin()(x, edges)
    with pytest.raises(pygs.type) as ours:
        accelerate(gin())(x, edges)
    assert str(ours.value) == str(pygs.value)


def test_a_hook_on_the_aggregation_sees_the_messages():
    layer, seen = accelerate(gin()), []
    layer.lins = torch.nn.ModuleDict()  # as ChebConv names its weights
    layer.aggr_module.register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    layer(features(NODES, WIDTH), edges := edge_list())
    assert seen == [edges.shape[1]]


def test_a_graph_is_refused_with_the_reason():
    with pytest.raises(TypeError, match="only PyG's forms"):
        accelerate(gin())(features(NODES, WIDTH), Graph.from_edge_index(edge_list()))


def test_its_network_is_watched():
    layer = accelerate(pyg.GINConv(pyg.MLP([64, 64, 64], dropout=0.5)), dropout=True)
    layer(torch.randn(3000, 64), torch.randint(3000, (2, 6000)))
    assert "F.dropout function yes" in " ".join(report(layer).split())
