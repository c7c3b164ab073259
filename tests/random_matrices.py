"""Random sparse matrices, as edge lists for gcnkern and as SciPy matrices for the reference."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch

from gcnkern import Graph
from gcnkern._graph.graph import finished, graph_of

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def as_array(tensor):
    return tensor.detach().cpu().double().numpy()


class Matrix(NamedTuple):
    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    diagonal: np.ndarray | None = None

    def coo(self):
        """Keeps duplicates, and lists the diagonal as further entries."""
        entries = [(self.weights, self.rows, self.columns)]
        if self.diagonal is not None:
            entries.append((self.diagonal, *[np.arange(self.shape[0])] * 2))
        weights, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return scipy.sparse.coo_array((weights, (rows, columns)), self.shape)

    def edge_index(self, device="cpu"):
        return torch.tensor(np.stack([self.columns, self.rows]), device=device)

    def graph(self, device="cpu"):
        graph = Graph.from_scipy(self._replace(diagonal=None).coo())
        if self.diagonal is not None:
            operator = graph._matrix.own._replace(diagonal=torch.tensor(self.diagonal))
            graph = graph_of(finished(operator, True, "scaled_laplacian"))
        return graph.to(device)


def random_matrix(rng, shape, edges, hub=0):
    """A directed graph with positive weights, duplicates, and some empty rows and columns.

    `hub` further edges go into one row, and as many come from one column.
    """
    if 0 in shape:
        return Matrix(shape, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    rows, columns = (
        rng.choice(rng.permutation(size)[: size - size // 5], edges + 2 * hub) for size in shape
    )
    rows[:hub], columns[hub : 2 * hub] = rows[:1], columns[-1:]
    picks = rng.permutation(np.concatenate([np.arange(len(rows)), np.arange(0, len(rows), 7)]))
    return Matrix(shape, rows[picks], columns[picks], rng.uniform(0.25, 2, len(picks)))
