"""Cuts a rank's edges into those from its own nodes and those from its halo.

The halo is the other ranks' nodes that send to this one. All lists are computed once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gcnkern._ops.pattern import Pattern, build_pattern
from gcnkern.distributed._ranks import Ranks


class Blocks(NamedTuple):
    """What a rank can work out alone."""

    inner: Pattern  # own nodes x own nodes
    outer: Pattern  # importers x halo
    is_inner: Tensor  # for each edge
    importers: Tensor  # the own nodes that receive from the halo
    # Each entry's place in the edge list: those of `inner`, then those of `outer`.
    order_by_row: Tensor
    order_by_column: Tensor

    def to(self, device: torch.device) -> "Blocks":
        return Blocks._make(part.to(device) for part in self)


class Routes(NamedTuple):
    """Which rows travel in a product. The transposed product sends sums the opposite way."""

    sent: list[int]  # the number of rows for each rank
    received: list[int]  # the number from each rank; together they are the halo
    exports: Tensor  # the own node of each row sent
    exporters: Tensor  # the same nodes, once each
    fold: Pattern  # exporters x exports

    def to(self, device: torch.device) -> "Routes":
        exports, exporters = self.exports.to(device), self.exporters.to(device)
        return Routes(self.sent, self.received, exports, exporters, self.fold.to(device))


def cut_into_blocks(edge_index: Tensor, own: range) -> tuple[Blocks, Tensor]:
    """Also returns the halo, as sorted global ids."""
    senders, receivers = edge_index.long()
    is_inner = (senders >= own.start) & (senders < own.stop)
    near, far = is_inner.nonzero().flatten(), (~is_inner).nonzero().flatten()
    shape = len(own), len(own)
    inner = build_pattern(
        (senders[near].sub_(own.start), receivers[near].sub_(own.start)), shape, "edge_index"
    )
    importers, rows = torch.unique(receivers[far] - own.start, return_inverse=True)
    halo, columns = torch.unique(senders[far], return_inverse=True)
    outer = build_pattern((columns, rows), (len(importers), len(halo)), "edge_index")
    by_row, by_column = (
        torch.cat([near.int().index_select(0, a.order), far.int().index_select(0, b.order)])
        for a, b in ((inner.by_row, outer.by_row), (inner.by_column, outer.by_column))
    )
    return Blocks(inner, outer, is_inner, importers, by_row, by_column), halo


def find_routes(halo: Tensor, boundaries: tuple[int, ...], ranks: Ranks) -> Routes:
    """Tells each rank which of its rows this one needs."""
    counts = torch.searchsorted(halo, halo.new_tensor(boundaries)).diff()
    one_each, received = [1] * ranks.size, counts.tolist()
    sent = ranks.start_exchange(counts[:, None], one_each, one_each)().flatten().tolist()
    asked = ranks.start_exchange(halo[:, None], received, sent)()
    exports = asked.flatten() - boundaries[ranks.rank]
    exporters, rows = torch.unique(exports, return_inverse=True)
    columns = torch.arange(len(exports), device=halo.device)
    fold = build_pattern((columns, rows), (len(exporters), len(exports)), "the rows to send")
    return Routes(sent, received, exports, exporters, fold)
