"""Trains two-layer networks to recover a generated graph's communities from noisy features."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from gcnkern._cli.verify import Verdict
from gcnkern._files.entries import Entries
from gcnkern.nn import ChebConv, GCNConv

NODES, CLASSES, LABELLED, EPOCHS = 2000, 4, 400, 60
_FEATURES = _HIDDEN = 16
_LAYERS: dict[str, Callable] = {"GCN": GCNConv, "ChebNet": partial(ChebConv, K=3)}


def community_graph(nodes: int, degree: int, classes: int) -> tuple[Entries, NDArray[np.int64]]:
    """An undirected graph and each node's community, within which most of its edges stay."""
    rng = np.random.default_rng(0)
    pairs = nodes * degree // 2
    first = rng.integers(nodes, size=pairs)
    community = np.where(rng.random(pairs) < 0.8, first, rng.integers(nodes, size=pairs)) % classes
    # Squaring favours the first members of each community, which become hubs.
    member = (rng.random(pairs) ** 2 * (nodes // classes)).astype(np.int64)
    second = member * classes + community
    first, second = first[first != second], second[first != second]
    keys = np.unique(np.concatenate([first * nodes + second, second * nodes + first]))
    return Entries(keys // nodes, keys % nodes, None, (nodes, nodes)), np.arange(nodes) % classes


def train_networks(device: torch.device) -> Iterator[Verdict]:
    torch.manual_seed(0)
    entries, communities = community_graph(NODES, 12, CLASSES)
    graph, labels = entries.to_graph().to(device), torch.from_numpy(communities)
    x = torch.randn(NODES, _FEATURES) + functional.one_hot(labels, _FEATURES)
    x, labels = x.to(device), labels.to(device)

    for name, layer in _LAYERS.items():
        first, second = layer(_FEATURES, _HIDDEN), layer(_HIDDEN, CLASSES)
        layers = torch.nn.ModuleList([first, second]).to(device)
        optimizer = torch.optim.Adam(layers.parameters(), lr=0.02, weight_decay=5e-3)
        losses = []
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            scores = second(first(x, graph).relu(), graph)
            loss = functional.cross_entropy(scores[-LABELLED:], labels[-LABELLED:])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        accuracy = (scores.argmax(1) == labels)[:-LABELLED].float().mean().item()
        learned = losses[-1] < losses[0] and accuracy > 2 / CLASSES
        result = f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, held-out accuracy {accuracy:.1%}"
        yield name, result if learned else f"{result}, DID NOT LEARN", learned
