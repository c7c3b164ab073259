"""What an accelerated call saves depends on its arguments alone, and PyG's edits stay allowed."""

import copy
import weakref

import pytest
import torch
from layer_cases import adjacency, assert_close, assert_same_results, loopless_edges, weights_for
from torch.utils.checkpoint import checkpoint

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, features, verdicts
from torch_geometric import nn as pyg

from gcnkern import _cache
from gcnkern.pyg import accelerate

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]


class Gated(pyg.MessagePassing):
    """Its message calls other code, so its stand-ins carry gradients."""

    def forward(self, x, edge_index, edge_weight):
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j, edge_weight):
        return torch.sigmoid(edge_weight).view(-1, 1) * x_j


class Squared(Gated):
    """Hands its stand-in to a Function, which takes it as it is."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    def message(self, x_j, edge_weight):
        return self.Square.apply(edge_weight.view(-1, 1) * x_j)


LAYERS = {
    "GCNConv": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "cached GCNConv": lambda: pyg.GCNConv(WIDTH, WIDTH, cached=True),
    "ChebConv": lambda: pyg.ChebConv(WIDTH, WIDTH, 3),
    "APPNP": lambda: pyg.APPNP(4, 0.1),
    "cached APPNP": lambda: pyg.APPNP(4, 0.1, cached=True),
    "SGConv": lambda: pyg.SGConv(WIDTH, WIDTH, 2),
    "SGConv on a matrix": lambda: pyg.SGConv(WIDTH, WIDTH, 2),
    "GraphConv": lambda: pyg.GraphConv(WIDTH, WIDTH, "max"),
    "Gated": Gated,
    "Squared": Squared,
}


@pytest.fixture
def graph(device):
    ring = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
    edges = torch.cat([loopless_edges(), ring], 1).unique(dim=1).to(device)
    return features(device=device), edges, weights_for(edges, torch.float64)


def pair(name, like):
    reference = LAYERS[name]().to(like)
    return accelerate(copy.deepcopy(reference)), reference


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_checkpoints_with_the_cache_cold_warm_and_emptied(graph, name, reentrant):
    x, edges, weight = graph
    layer, reference = pair(name, x)
    if name.endswith("matrix"):
        edges, weight = adjacency(edges, weight, (NODES, NODES), torch.sparse_csr), None
    expected = torch.autograd.grad(reference(x, edges, weight).sin().sum(), x)[0]
    gradients = []
    for state in ("cold", "warm", "emptied"):
        if state == "cold":
            _cache.entries.clear()
        out = checkpoint(lambda x: layer(x, edges, weight), x, use_reentrant=reentrant)
        if state == "emptied":
            _cache.entries.clear()
        x.grad = None
        out.sin().sum().backward()
        gradients.append(x.grad)
        assert torch.equal(x.grad, gradients[0])
    assert_close(gradients[0], expected)
    assert verdicts(layer) == ["no" if name == "Squared" else "yes"]


@pytest.mark.parametrize("name", [name for name in LAYERS if " " not in name])
def test_a_finished_backward_frees_what_it_saved(graph, name):
    x, edges, weight = graph
    layer, edges, hidden = pair(name, x)[0], edges.clone(), x.sin()
    learned = weight.requires_grad_().sin()
    storages = [weakref.ref(one.untyped_storage()) for one in (edges, hidden, learned)]
    loss = layer(hidden, edges, learned).sum()
    del edges, hidden, learned
    loss.backward(retain_graph=True)
    loss.backward()
    assert [storage() for storage in storages] == [None] * 3
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [one for one, _ in node.next_functions if one is not None and one not in nodes]
        held = torch.utils._pytree.tree_leaves(getattr(node, "__dict__", {}))
        assert not any(isinstance(one, torch.Tensor) and not one.is_meta for one in held), node


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", [name for name in LAYERS if " " not in name])
def test_a_residual_in_place_with_frozen_weights(graph, name, learns):
    x, edges, weight = graph
    layers = [layer.requires_grad_(False) for layer in pair(name, x)]
    leaves, gradients = [x, weight.requires_grad_()] if learns else [x], []
    for layer in layers:
        hidden = x.clone()
        hidden += layer(hidden, edges, weight)
        gradients.append(torch.autograd.grad(hidden.sin().sum(), leaves))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected)


def test_the_same_on_our_dense_kernel():
    x, edges = features(2100, 64, dtype=torch.float32), torch.randint(2100, (2, 2**13))
    reference, gradients = pyg.SAGEConv(64, 64).requires_grad_(False), []
    for layer in (accelerate(copy.deepcopy(reference)), reference):
        hidden = x.clone()
        hidden += layer(hidden, edges)
        gradients += torch.autograd.grad(hidden.sin().sum(), x)
    assert_close(*gradients)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", ["GCNConv", "ChebConv", "APPNP", "SGConv", "Gated"])
def test_weights_clamped_between_forward_and_backward(graph, name, learns):
    x, edges, weight = graph
    weight.requires_grad_(learns)

    def call(layer):
        given = weight.clone()
        out = layer(x, edges, given)
        with torch.no_grad():
            given.clamp_(max=1)
        return out

    assert_same_results(*pair(name, x), call, [x, weight] if learns else [x])
