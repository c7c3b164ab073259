"""A propagate that only sums runs in one piece, on the kernels or, if small, on torch's ops."""

from unittest import mock

import pytest
import torch

pytest.importorskip("torch_geometric")

from accelerated_cases import compare, features, verdicts
from torch_geometric import nn as pyg

from gcnkern._backend import kernels
from gcnkern.pyg import _lazy, accelerate

NODES = 300
SIZES = {"no": 40, "yes": 1200}


class Normed(pyg.MessagePassing):
    def forward(self, x, edge_index, norm):
        return self.propagate(edge_index, x=x, norm=norm)

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class OtherFactor(Normed):
    def message(self, x_j, norm):
        return norm.view(1, -1) * x_j


@pytest.fixture(autouse=True)
def no_stand_in():
    with mock.patch.object(_lazy, "gather", side_effect=AssertionError):
        yield


@pytest.mark.parametrize("verdict", SIZES)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_weights_that_learn_under_any_name(device, aggr, verdict):
    x, norm = features(NODES, 32, device=device), features(SIZES[verdict], device=device)
    edges = torch.randint(NODES, (2, len(norm))).to(device)
    layer = compare(Normed(aggr), lambda layer: layer(x, edges, norm), [x, norm])
    assert verdicts(layer) == [verdict]


@pytest.mark.parametrize("verdict", SIZES)
@pytest.mark.parametrize("receivers", [None, 7, 400])
def test_two_sets_of_nodes(receivers, verdict):
    x, other = features(NODES, 32), receivers and features(receivers, 32)
    edges = torch.stack([torch.randint(size, (SIZES[verdict],)) for size in (NODES, 7)])
    layer = compare(pyg.SAGEConv(32, 3).double(), lambda layer: layer((x, other), edges), [x])
    assert verdicts(layer) == [verdict]


def test_a_message_that_only_looks_alike():
    x, norm, edges = features(NODES, 32), features(32), torch.randint(NODES, (2, 32))
    compare(OtherFactor(), lambda layer: layer(x, edges, norm), [x, norm])


@pytest.mark.parametrize("count", SIZES.values())
@pytest.mark.parametrize("fault", ["sender", "receiver", "negative", "no weights"])
def test_errors_are_pygs(fault, count):
    edges, norm = torch.randint(NODES, (2, count)), features(count)
    edges[int(fault == "receiver"), 0] = {"negative": -1, "no weights": 0}.get(fault, NODES)
    arguments = features(NODES, 32), edges, None if fault == "no weights" else norm
    with pytest.raises((IndexError, ValueError, RuntimeError, AttributeError)) as pygs:
        Normed()(*arguments)
    with pytest.raises(pygs.type) as ours:
        accelerate(Normed())(*arguments)
    assert str(ours.value) == str(pygs.value)


def test_one_sort_serves_all_the_layers():
    model, edges = accelerate(pyg.GIN(32, 32, 4)), torch.randint(NODES, (2, 1200))
    with mock.patch.object(kernels, "prepare", wraps=kernels.prepare) as sorts:
        model(torch.randn(NODES, 32), edges).sum().backward()
    assert sorts.call_count == 1 and verdicts(model) == ["yes"] * 4
