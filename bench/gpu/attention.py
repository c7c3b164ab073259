"""PyG's layers with attention or edge features after `accelerate`, against the same before."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bench.gpu.contenders import Contest
from bench.gpu.problems import Problem

ATTENTION = ("GATConv", "GATv2Conv", "TransformerConv")
WITH_EDGE_FEATURES = ("GINEConv", "continuous filter")
IN_CHANNELS = 64
HAS_PYG = find_spec("torch_geometric") is not None


def attention(name: str, problem: Problem, width: int) -> Contest:
    """8 heads of 8 at width 64, and 4 heads of 64 at width 256."""
    heads = 8 if width == 64 else 4
    layer = getattr(import_module("torch_geometric.nn"), name)(IN_CHANNELS, width // heads, heads)
    return _contest(layer, problem, width)


def with_edge_features(name: str, problem: Problem, _: int) -> Contest:
    layer = import_module("bench.bench_attention").WITH_EDGE_FEATURES[name]()
    edge_attr = problem.weights.new_empty(len(problem.weights), IN_CHANNELS).normal_()
    return _contest(layer, problem, IN_CHANNELS, edge_attr.requires_grad_())


def _contest(layer: Any, problem: Problem, width: int, *edge_attr: Tensor) -> Contest:
    """Forward and backward."""
    x, upstream = problem.features(IN_CHANNELS).requires_grad_(), problem.features(width)

    def step(module: Any) -> Tensor:
        y = module(x, problem.edge_index, *edge_attr)
        return torch.autograd.grad(y, (x, *edge_attr, *module.parameters()), upstream)[0]

    theirs = layer.to(x.device)
    ours = import_module("gcnkern.pyg").accelerate(copy.deepcopy(theirs))
    rivals: dict[str, Callable[[], Any]] = {"PyG": lambda: partial(step, theirs)}
    return Contest(partial(step, ours), rivals, with_host=True)
