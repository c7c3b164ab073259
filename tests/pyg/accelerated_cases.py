"""Comparing a layer with its accelerated copy."""

import copy

import pytest
import torch
import torch_geometric
from layer_cases import assert_same_results

from gcnkern.pyg import accelerate, report

NODES, WIDTH = 9, 4
needs_to_hetero = pytest.mark.skipif(
    torch_geometric.__version__.startswith("2.6."), reason="its to_hetero needs an older torch"
)


def features(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape or (NODES, WIDTH), dtype=dtype).to(device).requires_grad_()


def verdicts(model):
    """The report's "yes", "partly" or "no" for each layer."""
    rows = [line.split() for line in report(model).splitlines()[1:]]
    return [row[2] for row in rows if row[1] != "function"]


def compare(reference, call, inputs=()):
    """Checks outputs and gradients, with equal random numbers. Returns the accelerated copy."""

    def seeded(layer):
        torch.manual_seed(2)
        return call(layer)

    layer = accelerate(copy.deepcopy(reference))
    assert_same_results(layer, reference, seeded, inputs)
    return layer
