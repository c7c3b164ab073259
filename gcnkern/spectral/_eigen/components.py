"""Solves each connected component by itself, and merges the lowest pairs of all."""

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

from gcnkern.spectral._eigen import lanczos, sparse
from gcnkern.spectral._eigen.canonical import (
    TIE,
    Floats,
    canonical_vectors,
    eigenspace_starts,
    row_norms,
)

Integers = NDArray[np.intp]

_TINY_NODES = 32  # components up to this size may come by the million, so they are batched
_DENSE_NODES = 600
_DENSE_SHARE = 8  # Lanczos is the slower way to more than one eigenpair in this many


def lowest_pairs(matrix: csr_array, count: int, dtype: Any) -> tuple[Floats, NDArray[Any]]:
    """Ascending eigenvalues and their vectors in `dtype`, which the entries were rounded to.

    Each vector lies in one component. At equal eigenvalues, larger components come first.
    """
    if count == 0:
        return np.empty(0), np.empty((matrix.shape[0], 0), dtype)
    nodes, sizes = _by_component(matrix)
    _check_memory(len(nodes), sizes, count, np.dtype(dtype).itemsize)
    matrix = matrix[nodes][:, nodes]
    starts = np.cumsum(sizes) - sizes
    norms = np.maximum.reduceat(row_norms(matrix), starts)
    counts = np.minimum(sizes, count)
    precision = max(4 * float(np.finfo(dtype).eps), TIE)

    def solve(component: int) -> tuple[Floats, Floats]:
        span = slice(starts[component], starts[component] + sizes[component])
        return _connected_pairs(matrix[span, span], counts[component], norms[component], precision)

    tiny = [np.empty(0)]
    for size in np.unique(sizes[sizes <= _TINY_NODES])[::-1]:
        first, last = starts[sizes == size][[0, -1]]
        span = slice(first, last + size)
        tiny.append(_values_of_blocks(matrix[span, span], size)[:, :count].ravel())

    # The tiny components' zeros take places that no positive eigenvalue needs solving for.
    large = np.count_nonzero(sizes > _TINY_NODES)
    tiny_norms = np.repeat(norms[large:], counts[large:])
    zeros = np.count_nonzero(np.concatenate(tiny) <= precision * tiny_norms)
    solved = []
    for component in range(large):
        most = counts[component]
        counts[component] = min(most, max(count - zeros, 2))
        pairs = solve(component)
        if counts[component] < most and pairs[0][-1] <= precision * norms.max():
            counts[component] = most
            pairs = solve(component)
        solved.append(pairs)
    values = np.concatenate([values for values, _ in solved] + tiny)
    owner = np.repeat(np.arange(len(sizes)), counts)
    rank = np.arange(len(values)) - (np.cumsum(counts) - counts)[owner]

    # A response such as the square root needs a Laplacian's zeros to be exact.
    rounding = precision * norms[owner]
    values[(abs(values) <= rounding) & ((rank == 0) | (values < 0))] = 0

    order = np.argsort(values, kind="stable")
    eigenspace = np.cumsum(eigenspace_starts(values[order], norms.max()))
    chosen = order[np.lexsort((order, eigenspace))][:count]
    vectors = np.zeros((len(nodes), count), dtype)
    for component in np.unique(owner[chosen]):
        _, local = solved[component] if component < len(solved) else solve(component)
        columns = np.flatnonzero(owner[chosen] == component)
        rows = nodes[starts[component] :][: sizes[component]]
        vectors[np.ix_(rows, columns)] = local[:, : len(columns)]
    return values[order[:count]], vectors


def _by_component(matrix: csr_array) -> tuple[Integers, Integers]:
    """The nodes in order of their components, largest first, and the components' sizes."""
    _, label = csgraph.connected_components(matrix, directed=False)
    _, first_node, sizes = np.unique(label, return_index=True, return_counts=True)
    return np.lexsort((first_node[label], -sizes[label])), np.sort(sizes)[::-1]


def _is_dense(size: int, count: int) -> bool:
    return size <= max(_DENSE_NODES, _DENSE_SHARE * count)


def _connected_pairs(
    matrix: csr_array, count: int, norm: float, precision: float
) -> tuple[Floats, Floats]:
    if _is_dense(matrix.shape[0], count):
        dense = torch.from_numpy(matrix.toarray())
        values, vectors = (part.numpy() for part in torch.linalg.eigh(dense))
    else:
        values, vectors = sparse.lowest_pairs(matrix / norm, int(count), precision)
        values = values * norm
    return values[:count], canonical_vectors(values, vectors, count, norm)


def _values_of_blocks(matrix: csr_array, size: int) -> Floats:
    entries = matrix.tocoo()
    blocks = np.zeros((matrix.shape[0], size))
    blocks[entries.row, entries.col % size] = entries.data
    return np.linalg.eigvalsh(blocks.reshape(-1, size, size))


def _check_memory(nodes: int, sizes: Integers, count: int, itemsize: int) -> None:
    def workspace(size: int) -> int:
        # LAPACK holds the matrix, the vectors and twice as much again.
        return size * (4 * size if _is_dense(size, count) else 6 * (count + lanczos.SPARE_COPIES))

    kept = int(sizes @ np.minimum(sizes, count))
    needed = nodes * count * itemsize + 8 * (kept + max(map(workspace, np.unique(sizes).tolist())))
    memory = physical_memory()
    if needed > memory / 2:
        raise MemoryError(
            f"{count} frequencies of {nodes} nodes need about {needed / 1e9:.3g} GB, over half of"
            f" this machine's {memory / 1e9:.3g} GB; pass a smaller num_frequencies, or filter"
            " with a ChebyshevSeries, which needs no basis"
        )


def physical_memory() -> float:
    if not hasattr(os, "sysconf"):  # Windows, which refuses memory that it does not have
        return np.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
