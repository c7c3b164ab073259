"""The plain product, against every peer and across dtypes."""

from functools import partial

import pytest
import torch

import gcnkern
from bench import limit, memory, peers
from bench.case import Case, matches
from bench.graphs import EdgeList
from gcnkern import reference

pytestmark = pytest.mark.usefixtures("plans_at_once")


def _weighted(edges: EdgeList) -> gcnkern.Graph:
    weight = torch.rand(edges.edge_index.shape[1], device=edges.edge_index.device)
    return gcnkern.Graph.from_edge_index(edges.edge_index, weight, edges.num_nodes)


@pytest.mark.parametrize("width", [7, 16, 64, 256])
def bench_spmm(case: Case, edges: EdgeList, width: int) -> None:
    graph = _weighted(edges)
    matrix = graph.to_scipy()
    x = torch.randn(edges.num_nodes, width, device=case.device)
    rivals = {name: partial(run, x) for name, run in peers.products(matrix, case.device).items()}
    check = matches(reference.spmm(matrix, x.cpu()))
    traffic = limit.of_product(graph, x)
    seconds = case.race("spmm", lambda: gcnkern.spmm(graph, x), rivals, check, limit=traffic)
    case.note(width=width)
    if traffic is None:
        least_bytes = 2 * x.nbytes + 8 * matrix.nnz + 4 * edges.num_nodes
        case.note(bandwidth=least_bytes / seconds / memory.copy_bandwidth(case.device))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def bench_half_types(case: Case, edges: EdgeList, dtype: str) -> None:
    graph = _weighted(edges)
    half = torch.randn(edges.num_nodes, 64, device=case.device).to(getattr(torch, dtype))
    x = half.float()
    check = matches(reference.spmm(graph.to_scipy(), x.cpu()), torch.finfo(half.dtype).eps)
    rivals = {"own float32": lambda: gcnkern.spmm(graph, x)}
    case.race(f"spmm in {dtype}", lambda: gcnkern.spmm(graph, half), rivals, check)
    case.note(width=64)
