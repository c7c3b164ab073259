"""Models that classify the nodes of one graph. None knows of gcnkern."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg


class Kipf(nn.Module):
    """Kipf and Welling (2017): 16 hidden units, and dropout before each of two layers."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = pyg.GCNConv(features, 16), pyg.GCNConv(16, classes)

    def forward(self, data: Any) -> Any:
        x = F.dropout(data.x, 0.5, self.training)
        x = self.first(x, data.edge_index).relu()
        return self.second(F.dropout(x, 0.5, self.training), data.edge_index)


class Deep(nn.Module):
    """The Open Graph Benchmark's baselines: three layers of width 256 with batch norm."""

    def __init__(self, conv: Any, features: int, classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(*pair) for pair in pairwise([features, 256, 256, classes]))
        self.norms = nn.ModuleList(nn.BatchNorm1d(256) for _ in range(2))

    def forward(self, data: Any) -> Any:
        x = data.x
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = F.dropout(F.relu(norm(conv(x, data.edge_index))), 0.5, self.training)
        return self.convs[-1](x, data.edge_index)


class Attention(nn.Module):
    """Veličković et al. (2018): 8 heads of 8, with dropout on features and on attention."""

    def __init__(self, conv: Any, features: int, classes: int) -> None:
        super().__init__()
        self.first = conv(features, 8, heads=8, dropout=0.6)
        self.second = conv(64, classes, heads=1, concat=False, dropout=0.6)

    def forward(self, data: Any) -> Any:
        x = F.elu(self.first(F.dropout(data.x, 0.6, self.training), data.edge_index))
        return self.second(F.dropout(x, 0.6, self.training), data.edge_index)


class Transformer(nn.Module):
    """The layers of Shi et al. (2021) at the size of PyG's example: 3 x 64, 2 heads, gated."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        options = {"heads": 2, "beta": True, "dropout": 0.3}
        self.convs = nn.ModuleList(
            pyg.TransformerConv(width, 32, **options) for width in (features, 64)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(2))
        self.last = pyg.TransformerConv(64, classes, concat=False, **options)

    def forward(self, data: Any) -> Any:
        x = data.x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, data.edge_index)).relu()
        return self.last(x, data.edge_index)


class Gcnii(nn.Module):
    """Chen et al. (2020) for Cora: 64 layers of width 64, on a graph normalised beforehand."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, 64), nn.Linear(64, classes)
        self.convs = nn.ModuleList(
            pyg.GCN2Conv(64, alpha=0.1, theta=0.5, layer=layer + 1, normalize=False)
            for layer in range(64)
        )

    def forward(self, data: Any) -> Any:
        x = start = self.first(F.dropout(data.x, 0.6, self.training)).relu()
        for conv in self.convs:
            x = F.dropout(x, 0.6, self.training)
            x = conv(x, start, data.edge_index, data.edge_weight).relu()
        return self.last(F.dropout(x, 0.6, self.training))
