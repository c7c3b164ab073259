"""Kipf and Welling's semi-supervised node classification, with GCNConv and with ChebConv.

Reads cora.npz, citeseer.npz and pubmed.npz from the folder GCNKERN_DATA if that is set, and
otherwise gets the data through PyG's Planetoid.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from gcnkern import ChebConv, GCNConv, Graph

DATASETS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
# K counts terms, so this ChebConv is the paper's filter of order 2.
LAYERS: dict[str, Callable[..., torch.nn.Module]] = {"gcn": GCNConv, "cheb": partial(ChebConv, K=3)}
HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY, EPOCHS, PATIENCE = 16, 0.5, 0.01, 5e-4, 200, 10


class Dataset(NamedTuple):
    graph: Graph
    x: Tensor  # sparse, so the first layer multiplies it with gcnkern's SpMM
    y: Tensor
    train: Tensor
    validation: Tensor
    test: Tensor


def load(name: str, root: Path, device: torch.device) -> Dataset:
    if folder := os.environ.get("GCNKERN_DATA"):
        data = dict(np.load(Path(folder) / f"{name}.npz"))
        parts = data["x_data"], data["x_indices"], data["x_indptr"]
        features = scipy.sparse.csr_array(parts, tuple(data["x_shape"])).toarray()
    else:
        from torch_geometric.datasets import Planetoid

        data = {key: value.numpy() for key, value in Planetoid(str(root), DATASETS[name])[0]}
        features = data["x"]
    x = torch.nn.functional.normalize(torch.from_numpy(features), p=1, dim=1).to_sparse()
    edge_index, y, *masks = (
        torch.from_numpy(data[key]).to(device)
        for key in ("edge_index", "y", "train_mask", "val_mask", "test_mask")
    )
    return Dataset(Graph.from_edge_index(edge_index, num_nodes=len(y)), x.to(device), y, *masks)


class Network(torch.nn.Module):
    def __init__(self, layer: str, features: int, classes: int) -> None:
        super().__init__()
        self.first = LAYERS[layer](features, HIDDEN, bias=False)
        self.second = LAYERS[layer](HIDDEN, classes, bias=False)

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        if self.training:
            kept = dropout(x.values(), DROPOUT)
            x = torch.sparse_coo_tensor(x.indices(), kept, x.shape, check_invariants=False)
        hidden = dropout(self.first(x, graph).relu(), DROPOUT, self.training)
        return self.second(hidden, graph)


def train_and_test(layer: str, data: Dataset, seed: int) -> tuple[float, int]:
    """The test accuracy in percent, and the number of epochs trained."""
    torch.manual_seed(seed)
    model = Network(layer, data.x.shape[1], int(data.y.max()) + 1).to(data.y.device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def loss_on(nodes: Tensor) -> Tensor:
        # Only the first layer's weights decay.
        squares = sum(weight.square().sum() for weight in model.first.parameters())
        scores = model(data.x, data.graph)
        return cross_entropy(scores[nodes], data.y[nodes]) + WEIGHT_DECAY / 2 * squares

    losses: list[float] = []
    for epoch in range(EPOCHS):
        model.train()
        optimizer.zero_grad()
        loss_on(data.train).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            losses.append(loss_on(data.validation).item())
        if epoch > PATIENCE and losses[-1] > statistics.fmean(losses[-PATIENCE - 1 : -1]):
            break
    is_right = model(data.x, data.graph).argmax(1) == data.y
    return 100 * is_right[data.test].float().mean().item(), len(losses)


def parse_with_run_options(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, seeds: int
) -> argparse.Namespace:
    parser.add_argument(
        "--seeds", type=int, default=seeds, help=f"the number of runs (default: {seeds})"
    )
    parser.add_argument("--device", default="cpu", help="such as cpu (the default) or cuda")
    parser.add_argument(
        "--root", type=Path, default=Path.home() / ".cache/planetoid", help="where PyG keeps data"
    )
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {arguments.seeds}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    arguments = parse_with_run_options(parser, argv, seeds=10)

    summary = []
    for name in arguments.datasets:
        try:
            data = load(name, arguments.root, torch.device(arguments.device))
        except (ImportError, OSError) as error:
            parser.exit(1, f"cannot load {name}: {error}\n\n{__doc__}")
        for layer in arguments.layers:
            accuracies = []
            for seed in range(arguments.seeds):
                accuracy, epochs = train_and_test(layer, data, seed)
                accuracies.append(accuracy)
                print(f"{name} {layer} seed {seed}: {accuracy:.1f}% in {epochs} epochs", flush=True)
            mean, deviation = np.mean(accuracies), np.std(accuracies)
            summary.append(f"{name:<10}{layer:<6}{mean:.1f} +- {deviation:.1f}")
    print(f"\nTest accuracy (%) over {arguments.seeds} seeds", *summary, sep="\n")


if __name__ == "__main__":
    main()
