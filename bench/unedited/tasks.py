"""Each model with its data, its loss and its training step."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric import transforms
from torch_geometric.data import Batch, Data

from bench import datasets
from bench.unedited import molecules, nodes, sparse
from gcnkern import accelerate

_BATCHES = 4
_BOND_LENGTH, _FARTHEST_BONDS = 1.5, 3


class Example(NamedTuple):
    arguments: Callable[[], tuple[Any, ...]]  # the model's
    loss: Callable[[Tensor], Tensor]  # of its output


class Task(NamedTuple):
    model: nn.Module
    examples: Sequence[Example]


class Recipe(NamedTuple):
    """`make` takes the data and whether to cut it down to the size of one molecule."""

    data: str
    make: Callable[[dict[str, Tensor], bool], Task]

    def task(self, device: torch.device, is_tiny: bool = False) -> Task:
        torch.manual_seed(0)
        task = self.make(datasets.load(self.data, device), is_tiny)
        task.model.to(device)
        return task


def steps(model: nn.Module, examples: Sequence[Example]) -> Callable[[], Tensor]:
    """A function that takes one step of Adam on each example, and returns the last loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def run() -> Tensor:
        for example in examples:
            optimizer.zero_grad()
            loss = example.loss(model(*example.arguments()))
            loss.backward()
            optimizer.step()
        return loss.detach()

    return run


def check_accelerated(task: Task) -> None:
    """With torch's dropout, a seed must give the plain model's loss and gradients."""
    plain, ours = copy.deepcopy(task.model), accelerate(copy.deepcopy(task.model))
    pairs = zip(*(_results(model, task.examples[0]) for model in (plain, ours)), strict=True)
    # A rounding error can flip a ReLU, which the gradients feel and the loss does not.
    for (expected, found), tolerance in zip(pairs, (1e-5, 2e-3), strict=True):
        error = float((found - expected).norm() / expected.norm())
        assert error < tolerance, f"the accelerated model differs by {error:.1e}"


def _results(model: nn.Module, example: Example) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    out = model(*example.arguments())
    # Of all the outputs: in a loss over 60 nodes, one flipped ReLU moves the gradient by 1%.
    gradients = torch.autograd.grad(out.square().mean(), list(model.parameters()))
    return example.loss(out).detach(), torch.cat([one.flatten() for one in gradients])


def _graph(arrays: dict[str, Tensor], is_tiny: bool) -> Any:
    """A tiny one is a ring of 30 nodes."""
    if not is_tiny:
        return Data(edge_index=arrays["edge_index"], num_nodes=int(arrays["num_nodes"]))
    ids = torch.arange(30, device=arrays["edge_index"].device)
    pairs = torch.stack([ids, ids.roll(1)])
    return Data(edge_index=torch.cat([pairs, pairs.flip(0)], 1), num_nodes=30)


def _classify_nodes(
    build: Any, arrays: dict[str, Tensor], is_tiny: bool, is_normalized: bool = False
) -> Task:
    data = _graph(arrays, is_tiny)
    data.x = F.normalize(arrays["x"][: data.num_nodes], p=1)
    data = transforms.GCNNorm()(data) if is_normalized else data
    known, y = arrays["train_mask"][: data.num_nodes].nonzero()[:, 0], arrays["y"]
    example = Example(lambda: (data,), lambda out: F.cross_entropy(out[known], y[known]))
    return Task(build(data.x.shape[1], int(y.max()) + 1), [example])


def _molecule(arrays: dict[str, Tensor], number: int) -> Any:
    """NCI1 has no bond types or positions. Atom types and counts of bonds stand in for them."""
    first, end = arrays["graph_ptr"][number : number + 2].tolist()
    edges, z = arrays["edge_index"], arrays["node_label"][first:end]
    edges = edges[:, (edges[0] >= first) & (edges[0] < end)] - first
    reached = torch.eye(len(z), device=z.device)
    step, bonds_apart = reached.index_put(tuple(edges), reached.new_ones(())), 0 * reached
    for _ in range(_FARTHEST_BONDS + 1):
        bonds_apart, reached = bonds_apart + (reached == 0), reached @ step
    is_near = (bonds_apart > 0) & (bonds_apart <= _FARTHEST_BONDS)
    return Data(
        x=F.one_hot(z, int(arrays["node_label"].max()) + 1).float(),
        z=z,
        edge_index=edges,
        bond=z[edges].sum(0) % molecules.BOND_KINDS,
        near_index=is_near.nonzero().T,
        distance=_BOND_LENGTH * bonds_apart[is_near],
        y=arrays["y"][number : number + 1],
    )


def _classify_molecules(build: Any, size: int, arrays: dict[str, Tensor], is_tiny: bool) -> Task:
    def example(numbers: Tensor) -> Example:
        batch = Batch.from_data_list([_molecule(arrays, number) for number in numbers.tolist()])
        # A loader makes each batch anew, so nothing that was prepared for it can be reused.
        return Example(lambda: (batch.clone(),), partial(F.cross_entropy, target=batch.y))

    chosen = torch.randperm(len(arrays["y"])).split(1 if is_tiny else size)[:_BATCHES]
    return Task(build(int(arrays["node_label"].max()) + 1, 2), list(map(example, chosen)))


def _normalized_adjacency(arrays: dict[str, Tensor], is_tiny: bool) -> Tensor:
    data = transforms.GCNNorm(add_self_loops=False)(_graph(arrays, is_tiny))
    shape = data.num_nodes, data.num_nodes
    return torch.sparse_coo_tensor(
        data.edge_index, data.edge_weight, shape, check_invariants=True
    ).coalesce()


def _denoise_shapes(arrays: dict[str, Tensor], is_tiny: bool) -> Task:
    laplacian = -_normalized_adjacency(arrays, is_tiny)  # scaled for a largest eigenvalue of 2
    clean = torch.randn(4, laplacian.shape[0], 3, device=laplacian.device)
    noisy = clean + 0.1 * torch.randn_like(clean)
    example = Example(lambda: (noisy,), partial(F.l1_loss, target=clean))
    return Task(sparse.ChebNet(laplacian), [example])


def _rank_products(arrays: dict[str, Tensor], is_tiny: bool) -> Task:
    adjacency = _normalized_adjacency(arrays, is_tiny)
    pairs = adjacency.indices()
    users, liked = pairs[:, torch.randperm(pairs.shape[1])[:2048]]
    others = torch.randint_like(users, adjacency.shape[0])
    example = Example(lambda: (users, liked, others), lambda lead: F.softplus(-lead).mean())
    return Task(sparse.LightGcn(adjacency), [example])


def _on_nodes(data: str, build: Any, *arguments: Any, **options: Any) -> Recipe:
    return Recipe(data, partial(_classify_nodes, partial(build, *arguments), **options))


RECIPES = {
    "Kipf's GCN": _on_nodes("cora", nodes.Kipf),
    "3 x 256 GCN": _on_nodes("pubmed", nodes.Deep, partial(pyg.GCNConv, cached=True)),
    "3 x 256 GraphSAGE": _on_nodes("pubmed", nodes.Deep, pyg.SAGEConv),
    "GAT": _on_nodes("cora", nodes.Attention, pyg.GATConv),
    "GATv2": _on_nodes("pubmed", nodes.Attention, pyg.GATv2Conv),
    "Transformer": _on_nodes("pubmed", nodes.Transformer),
    "GCNII": _on_nodes("cora", nodes.Gcnii, is_normalized=True),
    "GIN": Recipe("tu_nci1", partial(_classify_molecules, molecules.Gin, 128)),
    "GINE": Recipe("tu_nci1", partial(_classify_molecules, molecules.Gine, 32)),
    "SchNet": Recipe("tu_nci1", partial(_classify_molecules, molecules.SchNet, 32)),
    "ChebNet": Recipe("mesh_bunny", _denoise_shapes),
    "LightGCN": Recipe("amazon_computers", _rank_products),
}
