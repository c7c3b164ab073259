"""Training through Python's GPU branches, the op bodies, the plan and the CUDA source together."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
import torch
from emulator.library import emulated_kernels, is_emulated
from emulator.torch_costs import torch_costs
from gpu_answers import gpu_answers
from torch.nn import functional

import gcnkern
from bench import graphs

STEPS = 3
LAYERS = {"GCNConv": gcnkern.GCNConv, "ChebConv": partial(gcnkern.ChebConv, K=3)}


class Batch(NamedTuple):
    x: torch.Tensor
    edge_index: torch.Tensor
    readout: torch.Tensor  # from the nodes' outputs to one row for each label
    labels: torch.Tensor


def cora():
    if path := graphs.data_file("cora"):
        with np.load(path) as data:
            arrays = data["x_data"], data["x_indices"], data["x_indptr"]
            x = torch.from_numpy(scipy.sparse.csr_array(arrays, data["x_shape"]).toarray())
            labels, known = torch.from_numpy(data["y"]), torch.from_numpy(data["train_mask"])
        edge_index = graphs.load(path).edge_index
    else:
        x, labels = torch.rand(2708, 1433).lt(0.013).float(), torch.randint(7, (2708,))
        edge_index, known = graphs.power_law(2708, 4).edge_index, torch.arange(2708) < 140
    readout = functional.one_hot(known.nonzero()[:, 0], len(x)).float()
    return [Batch(x, edge_index, readout, labels[known])] * STEPS


def mutag():
    """A new batch of molecules for each step."""
    if path := graphs.data_file("tu_mutag"):
        with np.load(path) as data:
            keys = "edge_index", "node_label", "batch", "y"
            edge_index, atoms, molecule, labels = (torch.from_numpy(data[k]).long() for k in keys)
    else:
        molecule = torch.arange(188).repeat_interleave(torch.randint(10, 29, (188,)))
        atoms, labels = torch.randint_like(molecule, 7), torch.randint(2, (188,))
        bonded = (molecule.diff() == 0).nonzero().T
        edge_index = torch.cat(
            (torch.cat((bonded, bonded + 1)), torch.cat((bonded + 1, bonded))), 1
        )
    batches = []
    for chosen in torch.randperm(len(labels)).split(32)[:STEPS]:
        members = chosen[:, None] == molecule
        kept = members.any(0)
        edges = (kept.cumsum(0) - 1)[edge_index[:, kept[edge_index[0]]]]
        means = members[:, kept] / members.sum(1, keepdim=True)
        batches.append(
            Batch(functional.one_hot(atoms[kept], 7).float(), edges, means, labels[chosen])
        )
    return batches


class Network(torch.nn.Module):
    def __init__(self, layer, widths, learns_edges):
        super().__init__()
        self.layers = torch.nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        # No bias: the layers cancel a common scale, so its gradient would be mostly rounding.
        self.gate = torch.nn.Linear(widths[0], 1, bias=False) if learns_edges else None

    def forward(self, x, edge_index):
        weights = self.gate and self.gate(x)[edge_index, 0].sum(0).sigmoid()
        for layer in self.layers[:-1]:
            # Unlike ReLU's, its gradient does not jump where rounding changes a sign.
            x = functional.elu(layer(x, edge_index, weights))
        return self.layers[-1](x, edge_index, weights)


def train(layer, batches, learns_edges):
    """Yields each step's loss and gradients."""
    torch.manual_seed(1)
    widths = batches[0].x.shape[1], 16, 16, max(int(batch.labels.max()) for batch in batches) + 1
    model = Network(layer, widths, learns_edges)
    # Copies, so that no run finds the graphs that another has prepared.
    own = {id(batch): batch.edge_index.clone() for batch in batches}
    for batch in batches:
        logits = batch.readout @ model(batch.x, own[id(batch)])
        loss = functional.cross_entropy(logits, batch.labels)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.detach().sub_(gradient, alpha=0.5)
        yield loss.detach(), *gradients


@contextmanager
def as_on_a_gpu():
    with emulated_kernels() as device, gpu_answers():
        yield device


@pytest.mark.parametrize("learns_edges", [False, True], ids=["fixed", "learned"])
@pytest.mark.parametrize("load", [cora, mutag])
@pytest.mark.parametrize("name", LAYERS)
def test_training_gives_the_cpus_losses_and_gradients(name, load, learns_edges):
    batches = load()
    expected = list(train(LAYERS[name], batches, learns_edges))
    with as_on_a_gpu() as device, torch_costs() as costs:
        actual = []
        for step in train(LAYERS[name], batches, learns_edges):
            assert device.launches >= 5  # three layers forward, and at least two backward
            device.reset()
            actual.append(step)
    with emulated_kernels():
        assert all(map(is_emulated, costs.native_ops)), "an op ran that CUDA does not have"
    assert "gcnkern::csr_prepare" in costs.native_ops
    assert ("gcnkern::csr_sddmm" if learns_edges else "gcnkern::csr_normalize") in costs.native_ops
    for ours, theirs in zip(sum(actual, ()), sum(expected, ()), strict=True):
        scale = float(theirs.abs().max())
        assert scale > 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * scale)


def larger_than_a_block():
    edge_index, nodes = graphs.power_law(5000, 8)
    return torch.randn(nodes, 7), edge_index[:, torch.randperm(edge_index.shape[1])]


@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("width", [4, 16], ids=["narrowing", "widening"])
@pytest.mark.parametrize(
    "load", [lambda: mutag()[0][:2], larger_than_a_block], ids=["mutag", "large"]
)
def test_a_new_edge_list_costs_few_launches_and_one_wait(load, width, weighted):
    x, edge_index = load()
    layer, upstream = gcnkern.GCNConv(x.shape[1], width), torch.randn(len(x), width)
    weights = torch.rand(edge_index.shape[1]) if weighted else None
    inputs = x.requires_grad_(), *layer.parameters()
    with as_on_a_gpu() as device, torch_costs() as costs:
        torch.autograd.grad(layer(x, edge_index, weights), inputs, upstream)
    assert device.launches >= 4  # to prepare, to normalise, forward and backward
    assert device.launches + len(costs.launches) <= 25, (device.launches, costs.launches)
    assert device.waits + len(costs.waits) <= 1, (device.waits, costs.waits)


def test_the_count_sees_torchs_launches_and_waits():
    x = torch.ones(3, 3)
    with torch_costs() as costs:
        x.T[1:].unsqueeze(0).detach().to(x.dtype), x.new_empty(4)
    assert (costs.launches, costs.waits) == ([], [])
    with torch_costs() as costs:
        functional.linear(x, x).sum(0).double(), x.T.contiguous()
    assert (len(costs.launches), costs.waits) == (4, [])
    with torch_costs() as costs:
        int(x[0, 0]), bool(x[0, 0]), x.tolist(), x.equal(x), x.nonzero(), x[x > 0], x.numpy()
    assert len(costs.waits) == 7
