"""The blocks of attention against formulas on gathered rows, in results and gradients.

Products take small integers, on which any order of summation must give the exact result.
"""

from functools import partial

import numpy as np
import torch
from random_matrices import random_matrix
from torch.nn.functional import leaky_relu

import gcnkern
from gcnkern import Graph
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import attention, leaky

# (heads, features in each), which fill, straddle and overhang the vectors of every back end.
HEADS = [(1, 5), (8, 8), (3, 7), (5, 16), (2, 67), (37, 1), (19, 2), (6, 4)]
ROWS, COLUMNS = 13, 9


class Edges:
    """A graph with duplicates and empty rows and columns, and what the formulas need of it."""

    def __init__(self, device, edges=30, hub=0, shape=(ROWS, COLUMNS)):
        matrix = random_matrix(np.random.default_rng(0), shape, edges, hub)
        self.columns, self.rows = matrix.edge_index(device)
        self.graph = Graph.from_edge_index(matrix.edge_index(device), shape=shape)
        self.pattern, self.count = matrix_of(self.graph).pattern, len(self.rows)

    def summed(self, messages):
        sums = messages.new_zeros(*messages.shape[:-2], self.graph.shape[0], messages.shape[-1])
        return sums.index_add(-2, self.rows, messages)

    def softmax(self, scores):
        shares = torch.zeros_like(scores)
        for row in self.rows.unique():
            own = scores[self.rows == row]
            is_masked = (own == -torch.inf).all(0)
            shares[self.rows == row] = own.masked_fill(is_masked, 0).softmax(0) * ~is_masked
        return shares


def additive_scores(pattern, left, right, addend, vector, slope, heads):
    return leaky.derivative(
        pattern, right, left, addend, None, vector[None], slope, heads, "weight"
    )


def integers(*shape):
    return torch.randint(-2, 3, shape).double()


def spread(weight, width):
    return weight.repeat_interleave(width // weight.shape[1], 1)


def by_head(products, heads):
    return products.unflatten(-1, (heads, -1)).sum(-1)


def outcome(function, inputs, seed, device, dtype):
    inputs = [one.to(device, dtype, copy=True).requires_grad_() for one in inputs]
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, seed(y).to(y))


def assert_agree(function, formula, inputs, device, dtype, **tolerance):
    """In the result and in each gradient, once those of the formula are rounded."""

    def seed(y):
        return torch.randint(-2, 3, y.shape, generator=torch.Generator().manual_seed(1))

    found = outcome(function, inputs, seed, device, dtype)
    expected = outcome(formula, inputs, seed, device, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours), **tolerance or {"rtol": 0, "atol": 0})


def check_products(edges, heads, width, device, dtype, batch=()):
    x, left = integers(*batch, COLUMNS, width), integers(*batch, ROWS, width)
    assert_agree(
        lambda x, w: gcnkern.spmm(edges.graph, x, edge_weight=w),
        lambda x, w: edges.summed(x[..., edges.columns, :] * spread(w, width)),
        (x, integers(edges.count, heads)),
        device,
        dtype,
    )
    assert_agree(
        lambda a, b: gcnkern.sddmm(edges.graph, a, b, heads=heads),
        lambda a, b: by_head(a[..., edges.rows, :] * b[..., edges.columns, :], heads).sum_to_size(
            edges.count, heads
        ),
        (left, x),
        device,
        dtype,
    )


def check_edge_features(edges, heads, width, device, dtype):
    pattern, rows, columns = edges.pattern, edges.rows, edges.columns
    left, x, addend = (integers(count, width) for count in (ROWS, COLUMNS, edges.count))
    for relu, act in [(True, torch.relu), (False, torch.clone)]:
        assert_agree(
            lambda x, w, e, relu=relu: attention.summed_messages(pattern, x, w, e, relu),
            lambda x, w, e, act=act: edges.summed(act(x[columns] + e) * spread(w, width)),
            (x, integers(edges.count, heads), addend),
            device,
            dtype,
        )
    assert_agree(
        lambda a, b, e: leaky.derivative(pattern, b, None, e, None, a, 1.0, heads, "weight"),
        lambda a, b, e: by_head(a[rows] * (b[columns] + e), heads),
        (left, x, addend),
        device,
        dtype,
    )
    assert_agree(
        lambda a, b, e, v: additive_scores(pattern, a, b, e, v, 0.5, heads),
        lambda a, b, e, v: by_head(leaky_relu(a[rows] + b[columns] + e, 0.5) * v, heads),
        (left, x, addend, integers(width)),
        device,
        dtype,
    )


def check_softmax(edges, scores, device, dtype, roundings=8):
    eps, ours = torch.finfo(dtype).eps, partial(gcnkern.edge_softmax, edges.graph)
    # A gradient is the difference of two terms of up to 2, in float32 for the half types.
    absolute = 16 * min(eps, torch.finfo(torch.float32).eps)
    tolerance = {"rtol": roundings * eps if dtype.itemsize > 2 else eps, "atol": absolute}
    assert_agree(ours, edges.softmax, [scores.to(dtype)], device, dtype, **tolerance)
