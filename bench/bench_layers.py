"""A training step of each layer, against PyG's."""

from functools import partial

import pytest
import torch
import torch_geometric.nn

import gcnkern
from bench import graphs, layers, memory, peers
from bench.case import Case, data_or_skip, matches
from bench.graphs import EdgeList
from gcnkern import reference

pytestmark = pytest.mark.usefixtures("plans_at_once")


@pytest.mark.parametrize("name", layers.ARGUMENTS)
def bench_layer(case: Case, edges: EdgeList, name: str) -> None:
    ours, theirs = layers.pair(name, case.device)
    operands = layers.operands(edges.num_nodes, case.device)
    rivals = {"PyG": partial(layers.train_step, theirs, *operands, edges.edge_index)}
    if name == "GCNConv":
        plain = torch_geometric.nn.GCNConv(*layers.ARGUMENTS[name], normalize=False)
        plain.to(case.device).load_state_dict(ours.state_dict())
        matrix = peers.torch_csr(reference.gcn_normalize(peers.adjacency(edges)), case.device)
        rivals["PyG CSR"] = partial(layers.train_step, plain, *operands, matrix)
    step = partial(layers.train_step, ours, *operands, edges.edge_index)
    case.race(name, step, rivals, matches(layers.expected(ours, operands[0], edges)))
    case.note(width=layers.WIDTH)


@pytest.mark.parametrize(
    ("graph", "signals", "width", "terms"),
    [("metr_la", 64, 64, 3), ("28x28 grid", 20, 32, 25), ("mesh_bunny", 2, 32, 6)],
)
def bench_many_signals(case: Case, graph: str, signals: int, width: int, terms: int) -> None:
    """As traffic, image and mesh models call ChebConv."""
    edge_index, nodes = graphs.grid(28) if "grid" in graph else graphs.load(data_or_skip(graph))
    ours, theirs = (
        nn.ChebConv(width, width, terms).to(case.device) for nn in (gcnkern.nn, torch_geometric.nn)
    )
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(signals, nodes, width, device=case.device, requires_grad=True)
    operands = x, torch.randn_like(x), edge_index.to(case.device)
    step, rival = (partial(layers.train_step, layer, *operands) for layer in (ours, theirs))
    check = matches(theirs(x, operands[2]).detach().cpu().numpy())
    case.race("ChebConv on many signals", step, {"PyG": rival}, check)
    case.note(graph=f"{signals} x {graph}, K={terms}", real="grid" not in graph, width=width)
    case.note(peak_bytes=memory.peak_bytes(step, case.device))
