"""Models on `torch.sparse.mm`, which use neither PyG nor gcnkern."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Chebyshev(nn.Module):
    def __init__(self, features: int, outputs: int, terms: int = 6) -> None:
        super().__init__()
        self.terms, self.mix = terms, nn.Linear(terms * features, outputs)

    def forward(self, laplacian: Tensor, x: Tensor) -> Any:
        shapes, vertices, features = x.shape
        terms = [x.permute(1, 2, 0).reshape(vertices, -1)]
        terms.append(torch.sparse.mm(laplacian, terms[0]))
        while len(terms) < self.terms:
            terms.append(2 * torch.sparse.mm(laplacian, terms[-1]) - terms[-2])
        stack = torch.stack(terms).view(self.terms, vertices, features, shapes)
        return self.mix(stack.permute(3, 1, 2, 0).reshape(shapes, vertices, -1))


class ChebNet(nn.Module):
    """Defferrard et al. (2016) in their layout: three filters of K=6, on [shapes, vertices, 3]."""

    def __init__(self, laplacian: Tensor) -> None:
        super().__init__()
        self.register_buffer("laplacian", laplacian, persistent=False)
        self.filters = nn.ModuleList(_Chebyshev(*sizes) for sizes in ((3, 16), (16, 16), (16, 32)))
        self.head = nn.Linear(32, 3)

    def forward(self, x: Tensor) -> Any:
        for one in self.filters:
            x = F.relu(one(self.laplacian, x))
        return self.head(x)


class LightGcn(nn.Module):
    """He et al. (2020): embeddings of width 64, averaged over three hops. It scores pairs."""

    def __init__(self, adjacency: Tensor) -> None:
        super().__init__()
        self.adjacency, self.table = adjacency, nn.Embedding(adjacency.shape[0], 64)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, users: Tensor, liked: Tensor, others: Tensor) -> Tensor:
        hops: list[Tensor] = [self.table.weight]
        for _ in range(3):
            hops.append(torch.sparse.mm(self.adjacency, hops[-1]))
        x = torch.stack(hops, 1).mean(1)
        return (x[users] * (x[liked] - x[others])).sum(1)
