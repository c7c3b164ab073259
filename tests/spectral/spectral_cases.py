"""Small undirected graphs as SciPy matrices, and dense float64 formulas on them."""

import numpy as np
import scipy.sparse
import torch

import gcnkern
from gcnkern import reference


def undirected(first, second, nodes, weight=None):
    weight = np.ones(len(first)) if weight is None else weight
    half = scipy.sparse.csr_array((weight, (first, second)), (nodes, nodes))
    return half + half.T


def path(nodes):
    return undirected(np.arange(nodes - 1), np.arange(1, nodes), nodes)


def ring(nodes):
    return undirected(np.arange(nodes), np.roll(np.arange(nodes), 1), nodes)


def spider(legs, length):
    """Equal paths from one hub, so most eigenvalues have legs - 1 copies."""
    outer = np.arange(1, legs * length + 1)
    return undirected(np.maximum(outer - legs, 0), outer, len(outer) + 1)


def irregular(nodes=14, low=0.5):
    """Connected and weighted, with no repeated eigenvalue."""
    random = np.random.default_rng(0)
    first = np.tile(np.arange(nodes), 2)
    steps = np.concatenate([np.ones(nodes, int), random.integers(2, nodes - 1, nodes)])
    return undirected(first, (first + steps) % nodes, nodes, random.uniform(low, 2, 2 * nodes))


def cotangent(side):
    """The cotangent Laplacian of a crumpled sheet, which has obtuse triangles."""
    grid = np.stack([*np.indices((side, side)).reshape(2, -1), np.zeros(side**2)], 1)
    points = grid + np.random.default_rng(0).uniform(-0.3, 0.3, grid.shape)
    corners = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    triangles = np.vstack([corners + [0, 1, side + 1], corners + [0, side, side + 1]])
    apex, first, second = (np.roll(triangles, turn, 1).ravel() for turn in range(3))
    one, other = points[first] - points[apex], points[second] - points[apex]
    weight = (one * other).sum(1) / np.linalg.norm(np.cross(one, other), axis=1) / 2
    return reference.laplacian(undirected(first, second, side**2, weight), None)


def laplacian(adjacency, normalization="sym"):
    return gcnkern.laplacian(gcnkern.Graph.from_scipy(adjacency), normalization)


def dense_laplacian(adjacency, normalization="sym"):
    return torch.from_numpy(reference.laplacian(adjacency, normalization).toarray())


def signals(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_near(found, expected, tolerance=1e-11):
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=tolerance)
