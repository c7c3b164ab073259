"""What every reader produces: a matrix as a list of entries, with a bounded number of nodes."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from gcnkern._checks import MAX_SIZE, check_size
from gcnkern._files.cells import RELABEL, relabelled
from gcnkern._graph.graph import Graph, graph_over
from gcnkern._ops.pattern import build_pattern

_HASH = 1_640_531_527  # any large odd number; the products may wrap


class Entries(NamedTuple):
    """Duplicates and order are kept, and no weights is not the same as weights of one."""

    receivers: np.ndarray
    senders: np.ndarray
    weights: np.ndarray | None
    shape: tuple[int, int]
    ids: Any = None  # what the file calls each node, or a pair for the receivers and the senders

    def to_graph(self) -> Graph:
        rows, columns = (torch.from_numpy(ids.astype(np.int64)) for ids in self[:2])
        pattern = build_pattern((columns, rows), self.shape, "the graph")
        if self.weights is None:
            return graph_over(pattern, None)
        is_narrow = self.weights.dtype.kind == "f" and self.weights.dtype.itemsize <= 4
        weights = torch.from_numpy(self.weights.astype(np.float32 if is_narrow else np.float64))
        return graph_over(pattern, weights, "the weights")

    def values(self) -> np.ndarray:
        return np.ones(len(self.senders)) if self.weights is None else self.weights.astype(float)

    def to_scipy(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((self.values(), (self.receivers, self.senders)), self.shape)

    def has_reverse(self, among: np.ndarray) -> np.ndarray:
        """Which of the chosen entries have their mirror image among them. A loop has."""
        # A table of hashes rules most entries out, several times faster than sorting them.
        rows, columns = self.receivers, self.senders
        mask = 2 ** min((4 * len(rows)).bit_length(), 30) - 1
        is_taken = np.zeros(mask + 1, bool)
        is_taken[(rows * _HASH + columns) & mask] = True
        found = among & is_taken.take((columns * _HASH + rows) & mask)
        if len(left := np.flatnonzero(found)):
            matrix = Entries(rows[left], columns[left], None, self.shape).to_scipy()
            found[left] = matrix[columns[left], rows[left]] > 0
        return found

    def mirrored(self, chosen: np.ndarray, sign: int = 1) -> "Entries":
        """These entries, followed by the mirror images of the chosen ones."""
        weights = self.weights
        return self._replace(
            receivers=np.concatenate([self.receivers, self.senders[chosen]]),
            senders=np.concatenate([self.senders, self.receivers[chosen]]),
            weights=None if weights is None else np.concatenate([weights, sign * weights[chosen]]),
        )


def number_nodes(ids: np.ndarray, relabel: bool) -> tuple[np.ndarray, np.ndarray]:
    """The node of each id, and the id of each node. Relabelling keeps the ids' order."""
    if relabel and ids.dtype == object:
        return relabelled(ids)
    if relabel:
        distinct, nodes = np.unique(ids, return_inverse=True)
        return nodes.reshape(ids.shape), distinct
    least, largest = (int(ids.min()), int(ids.max())) if ids.size else (0, -1)
    if least < 0:
        raise ValueError(f"the id {least} is negative; {RELABEL}")
    if largest < min(100 * ids.size + 1, MAX_SIZE):
        is_used = np.zeros(largest + 1, bool)
        is_used[ids.astype(np.intp, copy=False)] = True
        if largest <= 100 * np.count_nonzero(is_used):
            return ids.astype(np.int32), np.arange(largest + 1)
    raise ValueError(f"under 1% of the ids up to {largest} are in use; {RELABEL}")


def stated_ids(shape: tuple[int, int], entries: int, first: int) -> Any:
    """The ids of a matrix whose shape a file states, before any memory is spent on it."""
    check_size(nodes := max(shape), "the number of nodes")
    if nodes > 2**25 + 100 * entries:
        raise ValueError(f"{nodes} nodes are above the limit of 2**25 plus 100 for each entry")
    ids = np.arange(first, first + nodes)
    return ids if shape[0] == shape[1] else (ids[: shape[0]], ids[: shape[1]])
