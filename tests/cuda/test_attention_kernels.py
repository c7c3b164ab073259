"""The kernels of attention and edge features, through the operations that call them."""

import pytest
import torch
from attention_cases import Edges, check_edge_features, check_products, check_softmax
from cuda_cases import NEVER, TYPE_NAMES, variant_id

import gcnkern
from gcnkern._backend import kernels as native

FAMILIES = "head", "feature", "leaky", "gated"
OPS = [f"{family}_{walk}" for family in FAMILIES for walk in ("spmm", "sddmm")]
OPS += ["softmax_sums", "softmax_shares", "softmax_changes", "prepare"]


@pytest.fixture(autouse=True)
def on_target(kernels, monkeypatch, tune):
    """Preparing there too gives the pattern its plan."""
    for name in OPS:
        monkeypatch.setattr(native, name, getattr(kernels, name))


def check_all(edges, heads, width, dtype=torch.float32):
    check_products(edges, heads, width, "cpu", dtype)
    check_products(edges, width, width, "cpu", dtype)
    check_edge_features(edges, heads, width, "cpu", dtype)


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
@pytest.mark.parametrize(("heads", "width"), [(3, 24), (3, 9)], ids=["packs", "elements"])
def test_every_variant(tune, dtype, heads, width):
    tune(min_split_row=64, long_row_per_split=1)  # so that each join runs too
    check_all(Edges("cpu", 12, hub=70), heads, width, dtype)


@pytest.mark.parametrize("busy_threads", [0, NEVER])
@pytest.mark.parametrize(("heads", "width"), [(1, 2), (4, 8), (1, 136), (35, 140)])
def test_team_shapes(tune, busy_threads, heads, width):
    tune(busy_threads=busy_threads, block_warps=3)
    check_products(Edges("cpu", 12), heads, width, "cpu", torch.float32, batch=(2,))


def test_long_and_split_rows(tune):
    tune(min_split_row=64, long_row_per_split=1)
    check_all(Edges("cpu", 12, hub=70), 2, 8)
    check_all(Edges("cpu", 12, hub=35), 1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=variant_id)
@pytest.mark.parametrize("heads", [1, 3, 8])
def test_the_softmax_joins_masked_and_distant_parts(tune, dtype, heads):
    tune(min_split_row=64, long_row_per_split=1)
    edges = Edges("cpu", 12, hub=140)
    scores = torch.randn(edges.count, heads)
    scores[:200, 0], scores[100:, 1:2], scores[:, 2:3] = -torch.inf, -1e4, -torch.inf
    check_softmax(edges, scores, "cpu", dtype)


def test_a_hub_is_shared_among_blocks(kernels):
    graph = gcnkern.Graph.from_edge_index(torch.zeros(2, 4096, dtype=torch.long))
    shares, x = gcnkern.edge_softmax(graph, torch.ones(4096, 2)), torch.ones(1, 8)
    assert torch.equal(gcnkern.spmm(graph, x, edge_weight=shares), x)
    if kernels.launches is not None:
        rows, _ = kernels.launches
        assert rows.grid[0] > 4096 // 256
