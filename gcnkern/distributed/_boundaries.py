"""Choosing and checking the ranges of nodes that the ranks own."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern.distributed._ranks import Ranks


def balanced_boundaries(
    edge_index: Tensor, num_nodes: int, *, node_cost: int = 0, group: Any = None
) -> list[int]:
    """Boundaries at which each rank of `group` receives about the same number of edges.

    Every rank calls this with any share of the edges, in global ids, and gets the same list. Each
    node counts as `node_cost` further edges. No rank allocates anything of size `num_nodes`.
    """
    ranks = Ranks(group)
    with ranks.together("balanced_boundaries") as facts:
        edge_index = _checks.check_edge_index(edge_index)
        facts["num_nodes"] = num_nodes = _checks.check_integer(num_nodes, "num_nodes", 0)
        facts["node_cost"] = node_cost = _checks.check_integer(node_cost, "node_cost", 0)
        _checks.check_range([edge_index], [num_nodes], "edge_index")
        receivers = torch.from_numpy(np.sort(edge_index[1].cpu().numpy())).long()

    def cost_below(nodes: Tensor) -> Tensor:
        return ranks.sum(torch.searchsorted(receivers, nodes)) + node_cost * nodes

    total = int(cost_below(receivers.new_tensor([num_nodes])))
    if total == 0:
        return [num_nodes * rank // ranks.size for rank in range(ranks.size + 1)]

    # Bisects for all boundaries at once. Costs are multiplied by the ranks to stay integers.
    targets = receivers.new_tensor([total * rank for rank in range(ranks.size)])
    low, high = torch.zeros_like(targets), torch.full_like(targets, num_nodes)
    for _ in range(num_nodes.bit_length()):
        middle = (low + high) // 2
        is_short = cost_below(middle) * ranks.size < targets
        low, high = torch.where(is_short, middle, low), torch.where(is_short, high, middle)
    low_is_nearer = (cost_below(low) + cost_below(high)) * ranks.size > 2 * targets
    return [*torch.where(low_is_nearer, low, high).tolist(), num_nodes]


def check_boundaries(boundaries: Any, ranks: int) -> tuple[int, ...]:
    values = boundaries.tolist() if isinstance(boundaries, Tensor | np.ndarray) else boundaries
    if not isinstance(values, list | tuple | range):
        raise TypeError(f"boundaries must be a sequence of integers, got {boundaries!r}")
    checked = tuple(_checks.check_integer(value, "each of boundaries", 0) for value in values)
    if len(checked) != ranks + 1:
        raise ValueError(f"boundaries must have {ranks + 1} items for {ranks} ranks, got {values}")
    if checked[0] != 0 or any(low > high for low, high in itertools.pairwise(checked)):
        raise ValueError(f"boundaries must start at 0 and never decrease, got {values}")
    return checked
