"""A whole training step of five kinds of model, optimiser included, on our own layers."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, l1_loss, normalize, one_hot

from bench import datasets, models, training
from bench.case import Case
from bench.training import Batch

_GRAPHS_IN_BATCH, _BATCHES = 128, 8


def _load(case: Case, name: str) -> dict[str, Tensor]:
    case.note(**datasets.describe(name))
    return datasets.load(name, case.device)


def _loss_on(nodes: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda out: cross_entropy(out[nodes], y[nodes])


@pytest.mark.parametrize("name", ["cora", "pubmed"])
def bench_kipf(case: Case, name: str) -> None:
    data = _load(case, name)
    features, classes = data["x"].shape[1], int(data["y"].max()) + 1
    loss = _loss_on(data["train_mask"].nonzero()[:, 0], data["y"])
    batch = Batch(normalize(data["x"], p=1), data["edge_index"], None, loss)
    build = partial(models.Kipf, features=features, classes=classes)
    training.race(case, "Kipf's GCN", "GCNConv", build, [batch])


@pytest.mark.parametrize("name", ["pubmed", "amazon_computers"])
@pytest.mark.parametrize("kind", ["GCN", "SAGE"])
def bench_deep(case: Case, kind: str, name: str) -> None:
    """With random features and labels, as many as ogbn-arxiv has, and half the nodes labelled."""
    data = _load(case, name)
    nodes = int(data["num_nodes"])
    x = torch.randn(nodes, 128, device=case.device)
    y = torch.randint(40, (nodes,), device=case.device)
    batch = Batch(x, data["edge_index"], None, _loss_on(torch.arange(0, nodes, 2).to(y), y))
    build = partial(models.Deep, features=128, classes=40)
    training.race(case, f"3 x 256 {kind}", f"{kind}Conv", build, [batch])


def bench_molecules(case: Case) -> None:
    data = _load(case, "tu_nci1")
    x, edges, starts = one_hot(data["node_label"]).float(), data["edge_index"], data["graph_ptr"]
    batches = []
    for first, end in pairwise(range(0, _GRAPHS_IN_BATCH * _BATCHES + 1, _GRAPHS_IN_BATCH)):
        low, high = starts[first], starts[end]
        inside = edges[:, (edges[0] >= low) & (edges[0] < high)] - low
        # The file is sorted by class, and a shuffled batch would hold both.
        loss = partial(cross_entropy, target=data["y"][torch.randperm(len(data["y"]))[first:end]])
        graph_of_node = torch.repeat_interleave(starts[first : end + 1].diff())
        batches.append(Batch(x[low:high].clone(), inside, None, loss, (graph_of_node,)))
    build = partial(models.GraphClassifier, features=x.shape[1], classes=2, graphs=_GRAPHS_IN_BATCH)
    training.race(case, f"{_BATCHES} mini-batches", "GCNConv", build, batches)


def bench_traffic(case: Case) -> None:
    """A batch of 16 windows of 12 random readings, from which to predict the next 12."""
    data = _load(case, "metr_la")
    x = torch.randn(12, 16, int(data["num_nodes"]), 2, device=case.device)
    loss = partial(l1_loss, target=torch.randn(*x.shape[1:3], 12, device=case.device))
    batch = Batch(x, data["edge_index"], data["edge_weight"], loss)
    build = partial(models.Gru, features=2, horizon=12)
    training.race(case, "ChebConv GRU", "ChebConv", build, [batch])


def bench_meshes(case: Case) -> None:
    """Four noisy shapes on one mesh, from which to recover the clean ones."""
    data = _load(case, "mesh_bunny")
    clean = torch.randn(4, int(data["num_nodes"]), 3, device=case.device)
    noisy = clean + 0.1 * torch.randn_like(clean)
    batch = Batch(noisy, data["edge_index"], None, partial(l1_loss, target=clean))
    build = partial(models.ChebNet, features=3, outputs=3)
    training.race(case, "ChebNet", "ChebConv", build, [batch])
