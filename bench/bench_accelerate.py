"""PyG's layers after `accelerate`, against the same layers before it."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor
from torch_geometric import nn as pyg

from bench import graphs, layers, memory
from bench.case import Call, Case, data_or_skip, matches
from bench.layers import WIDTH
from gcnkern.pyg import accelerate

SUMS: dict[str, Callable[[], Any]] = {
    "APPNP": lambda: pyg.APPNP(K=10, alpha=0.1),
    "SGConv": lambda: pyg.SGConv(WIDTH, WIDTH, K=2),
    "SSGConv": lambda: pyg.SSGConv(WIDTH, WIDTH, alpha=0.1, K=3),
    "TAGConv": lambda: pyg.TAGConv(WIDTH, WIDTH, K=3),
    "LGConv": pyg.LGConv,
    "GINConv": lambda: pyg.GINConv(layers.mlp()),
    "GraphConv": lambda: pyg.GraphConv(WIDTH, WIDTH),
    "SAGEConv": lambda: pyg.SAGEConv(WIDTH, WIDTH),
}
# EdgeConv needs real messages, and bench_attention.py has GATConv on large graphs.
OTHERS: dict[str, Callable[[], Any]] = {
    "EdgeConv": lambda: pyg.EdgeConv(layers.mlp(2 * WIDTH)),
    "GATConv": lambda: pyg.GATConv(WIDTH, WIDTH // 4, heads=4),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("graph", ["pubmed", "amazon_computers"])
def bench_accelerated_layer(case: Case, graph: str, name: str) -> None:
    edge_index, nodes = graphs.load(data_or_skip(graph))
    edge_index, pair = edge_index.to(case.device), _pair(name, case.device)
    operands = layers.operands(nodes, case.device)
    ours, theirs = (partial(layers.train_step, layer, *operands) for layer in pair)
    _race(case, "accelerate", partial(ours, edge_index), partial(theirs, edge_index))
    case.note(graph=f"{graph}, {name}", real=True, width=WIDTH)
    if graph == "amazon_computers":
        case.note(
            peak_bytes=memory.peak_bytes(partial(ours, edge_index), case.device),
            peer_peak_bytes=memory.peak_bytes(partial(theirs, edge_index), case.device),
            # A new edge list, so that all that is kept for it counts too.
            first_peak_bytes=memory.peak_bytes(partial(ours, edge_index.clone()), case.device),
        )


@pytest.mark.parametrize("name", SUMS | OTHERS)
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("molecules", [1, 32, 80, 256])
def bench_accelerated_new_molecules(case: Case, molecules: int, trains: bool, name: str) -> None:
    batches = _batches(molecules, case.device)
    operands = [layers.operands(batch.num_nodes, case.device) for batch in batches]

    def epoch(layer: Any) -> Tensor:
        with torch.set_grad_enabled(trains):
            for batch, (x, gradient) in zip(batches, operands, strict=True):
                edges = batch.edge_index.clone()  # which the layer has not seen
                out = layers.train_step(layer, x, gradient, edges) if trains else layer(x, edges)
        return out

    work = f"accelerate, {'training' if trains else 'inference'} on new graphs"
    _race(case, work, *(partial(epoch, layer) for layer in _pair(name, case.device)))
    case.note(graph=f"{molecules} of NCI1, {name}", real=True, width=WIDTH)


def _pair(name: str, device: torch.device) -> tuple[Any, Any]:
    theirs = (SUMS | OTHERS)[name]().to(device)
    return accelerate(copy.deepcopy(theirs)), theirs


def _race(case: Case, work: str, ours: Call, theirs: Call) -> None:
    case.race(work, ours, {"PyG": theirs}, matches(theirs().detach().cpu().double().numpy()))


def _batches(molecules: int, device: torch.device) -> list[graphs.EdgeList]:
    with np.load(data_or_skip("tu_nci1")) as arrays:
        edge_index, starts = torch.from_numpy(arrays["edge_index"]).long(), arrays["graph_ptr"]
    batches = []
    for first, end in itertools.pairwise(starts[::molecules][:3].tolist()):
        inside = (edge_index[0] >= first) & (edge_index[0] < end)
        batches.append(graphs.EdgeList((edge_index[:, inside] - first).to(device), end - first))
    return batches
