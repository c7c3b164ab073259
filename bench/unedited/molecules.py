"""Models that give one result for each molecule of a batch. None knows of gcnkern."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.nn.models import schnet

BOND_KINDS = 4


class Gin(nn.Module):
    """Xu et al. (2019) at the size of PyG's example: five layers of width 32, and a sum."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.GINConv(pyg.MLP([width, 32, 32])) for width in (features, 32, 32, 32, 32)
        )
        self.head = pyg.MLP([32, 32, classes], norm=None, dropout=0.5)

    def forward(self, data: Any) -> Any:
        x = data.x
        for conv in self.convs:
            x = conv(x, data.edge_index).relu()
        return self.head(pyg.global_add_pool(x, data.batch, data.num_graphs))


class Gine(nn.Module):
    """Hu et al. (2020): five layers of width 300 that each embed the bonds, and a mean."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.atoms, self.head = nn.Embedding(features, 300), nn.Linear(300, classes)
        self.bonds = nn.ModuleList(nn.Embedding(BOND_KINDS, 300) for _ in range(5))
        self.norms = nn.ModuleList(nn.BatchNorm1d(300) for _ in range(5))
        self.convs = nn.ModuleList(
            pyg.GINEConv(nn.Sequential(nn.Linear(300, 600), nn.ReLU(), nn.Linear(600, 300)))
            for _ in range(5)
        )

    def forward(self, data: Any) -> Any:
        x = self.atoms(data.z)
        for conv, bonds, norm in zip(self.convs, self.bonds, self.norms, strict=True):
            x = norm(conv(x, data.edge_index, bonds(data.bond)))
            x = F.dropout(x if conv is self.convs[-1] else F.relu(x), 0.5, self.training)
        return self.head(pyg.global_mean_pool(x, data.batch, data.num_graphs))


class SchNet(nn.Module):
    """Schütt et al. (2017) from PyG's blocks: three continuous filters of width 64."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.atoms, self.expand = nn.Embedding(features, 64), schnet.GaussianSmearing(0, 5, 50)
        self.blocks = nn.ModuleList(schnet.InteractionBlock(64, 50, 64, 5.0) for _ in range(3))
        self.head = nn.Sequential(
            nn.Linear(64, 32), schnet.ShiftedSoftplus(), nn.Linear(32, classes)
        )

    def forward(self, data: Any) -> Any:
        x, expanded = self.atoms(data.z), self.expand(data.distance)
        for block in self.blocks:
            x = x + block(x, data.near_index, data.distance, expanded)
        return pyg.global_add_pool(self.head(x), data.batch, data.num_graphs)
