"""Attention and edge features after `accelerate`, against the same layers before it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch_geometric import nn as pyg

from bench import graphs, layers, memory
from bench.case import Case, data_or_skip, matches
from bench.layers import WIDTH
from gcnkern.pyg import accelerate

on_real_graphs = pytest.mark.parametrize("graph", ["pubmed", "amazon_computers"])


class ContinuousFilter(pyg.MessagePassing):
    """SchNet's CFConv without the network that makes its filters, which the caller gives."""

    def __init__(self) -> None:
        super().__init__()
        self.before = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.after = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, edge_index: Tensor, filters: Tensor) -> Any:
        return self.after(self.propagate(edge_index, x=self.before(x), filters=filters))

    def message(self, x_j: Tensor, filters: Tensor) -> Tensor:
        return x_j * filters


WITH_EDGE_FEATURES: dict[str, Callable[[], Any]] = {
    "GINEConv": lambda: pyg.GINEConv(layers.mlp()),
    "continuous filter": ContinuousFilter,
}


@pytest.mark.parametrize("heads, channels", [(8, 8), (4, 64)])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
@on_real_graphs
def bench_attention_layer(case: Case, graph: str, name: str, heads: int, channels: int) -> None:
    edge_index, nodes = graphs.load(data_or_skip(graph))
    layer = getattr(pyg, name)(WIDTH, channels, heads=heads)
    _race(case, "attention", layer, graph, nodes, heads * channels, edge_index.to(case.device))
    case.note(graph=f"{graph}, {name}, {heads} heads of {channels}")


@pytest.mark.parametrize("name", WITH_EDGE_FEATURES)
@on_real_graphs
def bench_edge_features(case: Case, graph: str, name: str) -> None:
    edge_index, nodes = graphs.load(data_or_skip(graph))
    # They come from an encoder, so they need their gradient.
    edge_attr = torch.randn(edge_index.shape[1], WIDTH, device=case.device, requires_grad=True)
    layer, edges = WITH_EDGE_FEATURES[name](), edge_index.to(case.device)
    _race(case, "edge features", layer, graph, nodes, WIDTH, edges, edge_attr)
    case.note(graph=f"{graph}, {name}")


def _race(
    case: Case, work: str, layer: Any, graph: str, nodes: int, width: int, *edges: Tensor
) -> None:
    x = torch.randn(nodes, WIDTH, device=case.device, requires_grad=True)
    gradient, layer = torch.randn(nodes, width, device=case.device), layer.to(case.device)
    ours, theirs = (
        partial(layers.train_step, one, x, gradient, *edges)
        for one in (accelerate(copy.deepcopy(layer)), layer)
    )
    with torch.no_grad():
        check = matches(layer(x, *edges).cpu().double().numpy())
    case.race(f"accelerate, {work}", ours, {"PyG": theirs}, check)
    case.note(real=True, width=width)
    if graph == "amazon_computers":
        case.note(
            peak_bytes=memory.peak_bytes(ours, case.device),
            peer_peak_bytes=memory.peak_bytes(theirs, case.device),
        )
