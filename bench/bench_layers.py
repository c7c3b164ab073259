"""A training step of each layer, against PyG's."""

from functools import partial

import pytest
import torch_geometric.nn

from bench import layers, peers
from bench.case import Case, matches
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
