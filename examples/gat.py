"""The graph attention network of Velickovic et al. on Cora, in PyG's layers after `accelerate`.

Reads cora.npz from the folder GCNKERN_DATA if that is set, and otherwise gets the data through
PyG's Planetoid.
"""

import argparse
import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from citation import Dataset, load, parse_with_run_options
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout, elu
from torch_geometric.nn import GATConv

from gcnkern.pyg import accelerate, report

HEADS, CHANNELS, DROPOUT, LEARNING_RATE, WEIGHT_DECAY, PATIENCE = 8, 8, 0.6, 0.005, 5e-4, 100
MOST_EPOCHS = 100_000


class Network(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first = GATConv(features, CHANNELS, HEADS, dropout=DROPOUT)
        self.second = GATConv(HEADS * CHANNELS, classes, dropout=DROPOUT)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        if self.training:
            kept = dropout(x.values(), DROPOUT)
            x = torch.sparse_coo_tensor(x.indices(), kept, x.shape, check_invariants=False)
        hidden = dropout(elu(self.first(x, edge_index)), DROPOUT, self.training)
        return self.second(hidden, edge_index)


def train(data: Dataset, seed: int) -> tuple[Network, int]:
    """The model as it last was best in both validation scores, and the number of epochs trained."""
    torch.manual_seed(seed)
    model = accelerate(Network(data.x.shape[1], int(data.y.max()) + 1).to(data.y.device))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    edge_index = data.graph.edge_index
    lowest_loss, highest_accuracy, epoch, last_gain = math.inf, 0.0, 0, 0
    while epoch < min(last_gain + PATIENCE, MOST_EPOCHS):
        epoch += 1
        optimizer.zero_grad()
        cross_entropy(model.train()(data.x, edge_index)[data.train], data.y[data.train]).backward()
        optimizer.step()
        loss, accuracy = evaluate(model, data, data.validation)
        gains = loss <= lowest_loss, accuracy >= highest_accuracy
        if all(gains):
            best = copy.deepcopy(model.state_dict())
        if any(gains):
            last_gain = epoch
        lowest_loss, highest_accuracy = min(loss, lowest_loss), max(accuracy, highest_accuracy)
    model.load_state_dict(best)
    return model, epoch


@torch.no_grad()
def evaluate(model: Network, data: Dataset, nodes: Tensor) -> tuple[float, float]:
    """The loss, and the accuracy in percent."""
    scores, y = model.eval()(data.x, data.graph.edge_index)[nodes], data.y[nodes]
    return cross_entropy(scores, y).item(), 100 * (scores.argmax(1) == y).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments = parse_with_run_options(parser, argv, seeds=5)
    try:
        data = load("cora", arguments.root, torch.device(arguments.device))
    except OSError as error:
        parser.exit(1, f"cannot load cora: {error}\n\n{__doc__}")

    accuracies = []
    for seed in range(arguments.seeds):
        model, epochs = train(data, seed)
        accuracies.append(evaluate(model, data, data.test)[1])
        print(f"seed {seed}: {accuracies[-1]:.1f}% in {epochs} epochs", flush=True)
    print(f"\n{report(model)}\n\nTest accuracy (%) over {arguments.seeds} seeds")
    print(f"{np.mean(accuracies):.1f} +- {np.std(accuracies):.1f} (published: 83.0 +- 0.7)")


if __name__ == "__main__":
    main()
