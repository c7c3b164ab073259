"""Our layers beside PyG's, with the same weights, and their outputs according to SciPy."""

from typing import Any

import numpy as np
import torch
import torch_geometric.nn
from numpy.typing import NDArray
from torch import Tensor

import gcnkern
from bench import peers
from bench.graphs import EdgeList
from gcnkern import reference

WIDTH = 64
ARGUMENTS = {"GCNConv": (WIDTH, WIDTH), "ChebConv": (WIDTH, WIDTH, 5)}


def pair(name: str, device: torch.device) -> tuple[Any, Any]:
    ours, theirs = (getattr(nn, name)(*ARGUMENTS[name]) for nn in (gcnkern.nn, torch_geometric.nn))
    theirs.load_state_dict(ours.state_dict())
    return ours.to(device), theirs.to(device)


def mlp(width: int = WIDTH) -> torch.nn.Module:
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(width, WIDTH), torch.nn.ReLU(), linear(WIDTH, WIDTH))


def train_step(layer: Any, x: Tensor, gradient: Tensor, *graph: Any) -> Tensor:
    """Forward and backward of a hidden layer: gradients reach `x` as well as the parameters."""
    out: Tensor = layer(x, *graph)
    inputs = [x, *layer.parameters(), *(tensor for tensor in graph if tensor.requires_grad)]
    torch.autograd.grad(out, inputs, gradient)
    return out


def operands(nodes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Features, and the gradient of the output."""
    x = torch.randn(nodes, WIDTH, device=device, requires_grad=True)
    return x, torch.randn_like(x)


def expected(layer: Any, x: Tensor, edges: EdgeList) -> NDArray[np.float64]:
    """The output of a new layer, whose bias is zero."""
    matrix, features = peers.adjacency(edges), x.detach().cpu().numpy()
    weights = [w.detach().cpu().double().numpy().T for w in layer.parameters() if w.dim() == 2]
    if isinstance(layer, gcnkern.GCNConv):
        return reference.spmm(reference.gcn_normalize(matrix), features @ weights[0])
    # ChebConv sums degrees over the senders.
    terms = reference.chebyshev_basis(
        reference.scaled_laplacian(matrix.T).T, features, len(weights)
    )
    return np.asarray(sum(term @ weight for term, weight in zip(terms, weights, strict=True)))
