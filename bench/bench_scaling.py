"""Time and memory as the graph grows tenfold."""

from functools import partial

import pytest
import torch

import gcnkern
from bench import graphs, layers, memory, peers
from bench.case import Case, matches
from bench.graphs import EdgeList
from gcnkern import reference


@pytest.fixture(params=[1, 10])
def copies(request: pytest.FixtureRequest, case: Case) -> EdgeList:
    """Copies of one graph, with a hundredth of the edges sent from any node at all."""
    path = graphs.data_file("web_cnr2000")
    one, count = graphs.load(path) if path else graphs.block_model(325_000, 10), request.param
    edge_index = torch.cat([one.edge_index + copy * one.num_nodes for copy in range(count)], 1)
    edge_index[0, ::100].random_(count * one.num_nodes)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    case.note(graph=f"{count} x {path.stem if path else 'block_model'}", real=path is not None)
    return EdgeList(edge_index.to(case.device), count * one.num_nodes)


def bench_growth_of_spmm(case: Case, copies: EdgeList) -> None:
    """Preparation included."""
    x = torch.randn(copies.num_nodes, layers.WIDTH, device=case.device)

    def run() -> torch.Tensor:
        return gcnkern.spmm(gcnkern.Graph.from_edge_index(copies.edge_index, None, len(x)), x)

    check = matches(reference.spmm(peers.adjacency(copies), x.cpu()))
    case.race("preparation and spmm", run, {}, check)
    case.note(width=layers.WIDTH, peak_bytes=memory.peak_bytes(run, case.device))


def bench_growth_of_gcn(case: Case, copies: EdgeList) -> None:
    layer = layers.pair("GCNConv", case.device)[0]
    operands = layers.operands(copies.num_nodes, case.device)
    step = partial(layers.train_step, layer, *operands, copies.edge_index)
    case.race("GCNConv", step, {}, matches(layers.expected(layer, operands[0], copies)))
    case.note(width=layers.WIDTH, peak_bytes=memory.peak_bytes(step, case.device))
