"""Hamilton, Ying and Leskovec's GraphSAGE on Pubmed, trained on sampled neighbourhoods.

Reads pubmed.npz from the folder GCNKERN_DATA if that is set, and otherwise gets the data through
PyG's Planetoid.
"""

import argparse
import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from citation import Dataset, load, parse_with_run_options
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from gcnkern.nn import SAGEConv

FANOUTS = 10, 10  # neighbours drawn at the first and at the second hop
HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY, BATCH_SIZE = 32, 0.5, 0.01, 5e-4, 20


class Block(NamedTuple):
    """One layer's bipartite graph. Its targets are the first of its sources."""

    edge_index: Tensor
    targets: int


def sample(
    adjacency: scipy.sparse.csr_array, seeds: Tensor, fanouts: Sequence[int | None]
) -> tuple[Tensor, list[Block]]:
    """The nodes whose features the seeds need, and the layers' blocks. None takes all edges."""
    nodes, blocks = seeds.cpu(), []
    for fanout in fanouts:
        rows = adjacency[nodes.numpy()].tocoo()
        receivers, senders = torch.from_numpy(np.stack([rows.row, rows.col])).long()
        if fanout is not None:
            # Shuffles the edges within each row, and keeps the first few.
            shuffled = (receivers + torch.rand(len(receivers), dtype=torch.float64)).argsort()
            place = torch.arange(len(receivers)) - torch.searchsorted(receivers, receivers)
            kept = shuffled[place < fanout]
            receivers, senders = receivers[kept], senders[kept]
        sources = torch.cat([nodes, senders[~torch.isin(senders, nodes)].unique()])
        ordered, order = sources.sort()
        edge_index = torch.stack([order[torch.searchsorted(ordered, senders)], receivers])
        blocks.append(Block(edge_index.to(seeds.device), len(nodes)))
        nodes = sources
    return nodes.to(seeds.device), blocks[::-1]


class Network(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first = SAGEConv(features, HIDDEN)
        self.second = SAGEConv(HIDDEN, classes)

    def forward(self, x: Tensor, blocks: list[Block]) -> Tensor:
        outer, inner = blocks
        hidden = self.first((x, x[: outer.targets]), outer.edge_index).relu()
        hidden = dropout(hidden, DROPOUT, self.training)
        return self.second((hidden, hidden[: inner.targets]), inner.edge_index)


def train_and_test(data: Dataset, epochs: int, seed: int) -> float:
    """The test accuracy in percent, after the epoch with the least validation loss."""
    torch.manual_seed(seed)
    x, adjacency = data.x.to_dense(), data.graph.to_scipy()
    train, validation, test = (mask.nonzero()[:, 0] for mask in data[-3:])
    model = Network(x.shape[1], int(data.y.max()) + 1).to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def inputs(seeds: Tensor, fanouts: Sequence[int | None]) -> tuple[Tensor, list[Block]]:
        nodes, blocks = sample(adjacency, seeds, fanouts)
        return x.index_select(0, nodes), blocks

    validation_inputs = inputs(validation, (None, None))
    least_loss, best_state = math.inf, model.state_dict()
    for epoch in range(1, epochs + 1):
        model.train()
        for seeds in train[torch.randperm(len(train))].split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(model(*inputs(seeds, FANOUTS)), data.y[seeds]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = cross_entropy(model.eval()(*validation_inputs), data.y[validation]).item()
        if loss < least_loss:
            least_loss, best_state = loss, copy.deepcopy(model.state_dict())
        if epoch % 10 == 0:
            print(f"seed {seed} epoch {epoch}: validation loss {loss:.3f}", flush=True)
    model.load_state_dict(best_state)
    is_right = model(*inputs(test, (None, None))).argmax(1) == data.y[test]
    return 100 * is_right.float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="for each run (default: 30)")
    options = parse_with_run_options(parser, argv, seeds=5)
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    try:
        data = load("pubmed", options.root, torch.device(options.device))
    except (ImportError, OSError) as error:
        parser.exit(1, f"cannot load pubmed: {error}\n\n{__doc__}")

    accuracies = []
    for seed in range(options.seeds):
        accuracies.append(train_and_test(data, options.epochs, seed))
        print(f"seed {seed}: {accuracies[-1]:.1f}%", flush=True)
    mean, deviation = np.mean(accuracies), np.std(accuracies)
    print(f"\nTest accuracy (%) over {options.seeds} seeds: {mean:.1f} +- {deviation:.1f}")


if __name__ == "__main__":
    main()
