"""Backward saves only what it needs, and frees that when it ends."""

import gc

import pytest
import torch
from sample_calls import SAMPLES, prepared
from tooling_cases import assert_same, learners, loss_of

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph, SAGEConv

# Sizes that nothing else in the process has.
NODES, EDGES = 601, 3011


def live_tensors_of(size):
    return sum(type(one) is torch.Tensor and one.shape == (size,) for one in gc.get_objects())


@pytest.mark.parametrize("learns", [False, True], ids=["fixed", "learned"])
def test_a_kept_loss_keeps_no_graph(learns, device):
    layers = [GCNConv(8, 8), GCNConv(8, 12), ChebConv(8, 4, 3), ChebConv(8, 12, 3)]
    x = torch.randn(NODES, 8, device=device, requires_grad=True)
    logits = torch.zeros(EDGES, 1, device=device, requires_grad=learns)

    def loss():
        edges, weight = torch.randint(NODES, (2, EDGES), device=device), logits.sigmoid()[:, 0]
        graph = Graph.from_edge_index(edges, weight, NODES)
        outputs = [layer.to(device)(x, edges, weight) for layer in layers]
        outputs += [gcnkern.spmm(graph, x, reduce=reduce) for reduce in ("mean", "max")]
        outputs += [gcnkern.sddmm(graph, x, x), gcnkern.chebyshev_filter(graph, x, x[0])]
        return sum(output.sum() for output in outputs)

    before, kept = live_tensors_of(EDGES), loss()
    assert live_tensors_of(EDGES) > before
    kept.backward()
    assert live_tensors_of(EDGES) == before


@pytest.mark.parametrize("name", SAMPLES)
def test_only_a_retained_graph_runs_backward_again(name, device):
    model, args = prepared(SAMPLES[name], device)
    y, inputs = model(*args), list(learners(model, args).values())
    first = torch.autograd.grad(y, inputs, y.detach(), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, y.detach()), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(y, inputs, y.detach())


LAYERS = {
    "sage": lambda: SAGEConv(64, 64),
    "sage max": lambda: SAGEConv(64, 64, "max"),
    "gcn": lambda: GCNConv(64, 64),
    "cheb": lambda: ChebConv(64, 64, 3),
}


@pytest.mark.parametrize("nodes", [30, NODES])
@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_layer_allows_a_residual_in_place(name, nodes, device):
    layer, edges = LAYERS[name]().requires_grad_(False).to(device), torch.randint(nodes, (2, 900))
    x, edges = torch.randn(nodes, 64, device=device, requires_grad=True), edges.to(device)
    hidden = x * 1
    hidden += layer(hidden, edges)
    assert_same(*(torch.autograd.grad(loss_of(y), x) for y in (hidden, x + layer(x, edges))))


def test_so_does_a_chebyshev_layer_whose_first_weight_is_frozen():
    layer, edges, x = ChebConv(8, 8, 3), torch.randint(30, (2, 90)), torch.randn(30, 8)
    layer.lins[0].requires_grad_(False)
    hidden, learners = x.requires_grad_() * 1, (x, layer.lins[1].weight)
    hidden += layer(hidden, edges)
    assert_same(*(torch.autograd.grad(loss_of(y), learners) for y in (hidden, x + layer(x, edges))))


@pytest.mark.parametrize("nodes", [30, NODES])
@pytest.mark.parametrize("name", LAYERS)
def test_a_first_layers_weights_may_change_before_backward(name, nodes):
    layer, edges, x = LAYERS[name](), torch.randint(nodes, (2, 900)), torch.randn(nodes, 64)
    expected = torch.autograd.grad(loss_of(layer(x, edges)), list(layer.parameters()))
    loss = loss_of(layer(x, edges))
    for parameter in layer.parameters():
        parameter.detach().add_(1)
    assert_same(torch.autograd.grad(loss, list(layer.parameters())), expected)


def test_the_input_of_a_narrowing_sage_layer_with_no_root_may_change(device):
    layer, x = SAGEConv(8, 2, root_weight=False).to(device), torch.randn(9, 8, device=device)
    edges = torch.randint(9, (2, 30), device=device)
    expected = torch.autograd.grad(loss_of(layer(x, edges)), layer.lin_l.weight)
    loss = loss_of(layer(x, edges))
    x += 1
    assert_same(torch.autograd.grad(loss, layer.lin_l.weight), expected)


@pytest.mark.parametrize("learns", [False, True], ids=["fixed", "learned"])
@pytest.mark.parametrize("shape", [(30,), (30, 1)], ids=str)
@pytest.mark.parametrize("name", ["gcn", "cheb"])
def test_edge_weights_may_be_clamped_before_backward(name, shape, learns, device):
    # Without self-loops, whose removal would copy the weights.
    layer, senders = LAYERS[name]().to(device), torch.randint(9, (30,), device=device)
    edges = torch.stack([senders, (senders + torch.randint_like(senders, 1, 9)) % 9])
    x = torch.randn(9, 64, device=device, requires_grad=True)
    weight = torch.rand(shape, device=device, requires_grad=learns)
    inputs = [x, weight][: 1 + learns]
    expected = torch.autograd.grad(loss_of(layer(x, edges, weight)), inputs)
    loss = loss_of(layer(x, edges, weight))
    weight.detach().clamp_(0.4, 0.6)
    assert_same(torch.autograd.grad(loss, inputs), expected)
