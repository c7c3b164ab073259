"""Kipf and Welling's networks train on Cora with the CUDA kernels, to the CPU's losses."""

from contextlib import ExitStack
from functools import cache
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

HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 16, 0.5, 0.01, 5e-4
EPOCHS = {"emulated": 80, "cuda": 200}
LAYERS = {"GCNConv": {}, "ChebConv": {"K": 3}}


class Cora(NamedTuple):
    x: torch.Tensor
    edge_index: torch.Tensor
    y: torch.Tensor
    train_mask: torch.Tensor
    test_mask: torch.Tensor


class Network(torch.nn.Module):
    def __init__(self, package, name):
        super().__init__()
        self.first = getattr(package, name)(1433, HIDDEN, **LAYERS[name])
        self.second = getattr(package, name)(HIDDEN, 7, **LAYERS[name])

    def forward(self, x, edge_index, drop):
        return self.second(drop(self.first(x, edge_index).relu()), edge_index)


def train(model, cora, epochs, device):
    """Yields each epoch's loss, and then the accuracy on the test nodes."""
    x, edge_index, y, train_mask, test_mask = (part.to(device, copy=True) for part in cora)
    optimizer = torch.optim.Adam(
        model.to(device).parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY
    )
    # Masks come from the CPU's generator, so that they are the same on every device.
    random = torch.Generator().manual_seed(1)

    def drop(values):
        kept = torch.rand(values.shape, generator=random) >= DROPOUT
        return values * kept.to(device) / (1 - DROPOUT)

    words, dropped = x.nonzero(as_tuple=True), torch.zeros_like(x)
    for _ in range(epochs):
        dropped[words] = drop(x[words])
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(dropped, edge_index, drop)[train_mask], y[train_mask])
        loss.backward()
        optimizer.step()
        yield loss.item()
    is_right = model(x, edge_index, lambda values: values).argmax(1) == y
    yield is_right[test_mask].float().mean().item()


@pytest.fixture(scope="module")
def cora(data_folder):
    with np.load(data_folder / "cora.npz") as data:
        parts = data["x_data"], data["x_indices"], data["x_indptr"]
        x = torch.from_numpy(scipy.sparse.csr_array(parts, data["x_shape"]).toarray())
        others = [torch.from_numpy(data[name]) for name in Cora._fields[1:]]
    return Cora(functional.normalize(x, p=1), *others)


@cache
def on_the_cpu(name, cora, epochs):
    """The first parameters, and the results."""
    torch.manual_seed(0)
    model = Network(gcnkern.nn, name)
    start = {key: value.clone() for key, value in model.state_dict().items()}
    return start, list(train(model, cora, epochs, "cpu"))


def network_of(layers, name):
    if layers == "nn":
        return Network(gcnkern.nn, name)
    model = Network(pytest.importorskip("torch_geometric.nn"), name)
    pytest.importorskip("gcnkern.pyg").accelerate(model)
    return model


@pytest.mark.parametrize("where", ["emulated", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("layers", ["nn", "accelerated"])
@pytest.mark.parametrize("name", LAYERS)
def test_training_gives_the_cpus_losses_and_accuracy(cora, name, layers, where):
    epochs, model = EPOCHS[where], network_of(layers, name)
    start, (*expected_losses, expected_accuracy) = on_the_cpu(name, cora, epochs)
    model.load_state_dict(start)
    with ExitStack() as stack:
        if where == "emulated":
            device = stack.enter_context(emulated_kernels())
            stack.enter_context(gpu_answers())
        results = train(model, cora, epochs, "cuda" if where == "cuda" else "cpu")
        with torch_costs() as costs:
            first_loss = next(results)
        *losses, accuracy = first_loss, *results
        if where == "emulated":
            assert all(map(is_emulated, costs.native_ops)), "an op ran that CUDA does not have"
            # Two layers, forward and backward.
            assert sum("float" in launch.kernel for launch in device.queue) >= 4 * epochs
    product = "csr_spmm" if name == "GCNConv" else "csr_clenshaw"
    assert {"gcnkern::csr_prepare", f"gcnkern::{product}"} <= costs.native_ops
    assert not [op for op in costs.launches if op.startswith(("scatter", "index_add"))]
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert accuracy == pytest.approx(expected_accuracy, abs=0.002)
    assert accuracy > 0.75
