"""The normalisations made of products and torch's ops: for weights that learn, and for shards.

Sums and gathers over edges go through our own products, so that values and gradients repeat
bit for bit; torch's index_add and the backward of its indexing do not.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices, kernels
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern
from gcnkern._ops.products import sddmm, spmm
from gcnkern._ops.repeatable import broadcast

# What adding self-loops does to a node that has some: keep its last one, add to them, replace
# them; or no loops are added at all.
LoopRule = Literal["keep", "add", "replace", "none"]


class Formula(NamedTuple):
    """What a normaliser computes. `csrc/common/normalization.h` holds the same choices.

    A Laplacian replaces each self-loop with one of weight zero.
    """

    kind: str  # "gcn", or the Laplacians "sym", "rw" and "unnormalized"
    loops: LoopRule
    loop_weight: float
    by_column: bool = False  # a degree sums the edges that a node sends
    # The lambda_max in 2 L / lambda_max - I: "none" for L itself, the "given" number, twice the
    # largest "entry", or the bound of "gershgorin".
    bound: str = "none"
    lambda_max: float = 0.0


class _Loops(NamedTuple):
    is_loop: Tensor  # for each edge
    is_superseded: Tensor  # for each edge: a loop, but not its node's last one
    has_loop: Tensor  # for each node


def normalize(
    pattern: Pattern, weight: Tensor | None, dtype: torch.dtype, formula: Formula
) -> Operator:
    if weight is None:
        weight = torch.ones_like(pattern.by_row.order, dtype=dtype)
    elif weight.requires_grad:
        weight = weight.clone()  # as with PyG, its owner may edit it before backward
    loops = _loops_of(pattern) if formula.loops in ("keep", "replace") else None
    adjacency = _with_loops(pattern.t() if formula.by_column else pattern, weight, loops, formula)
    degree = _row_sums(adjacency)
    operator = _scaled_by_degree(adjacency, degree, formula.kind)
    if not kernels.has_diagonal(formula.kind, formula.loops, formula.bound, formula.lambda_max):
        operator = Operator(operator.pattern, operator.weight)
    elif formula.bound == "given":
        operator = rescale(operator, formula.lambda_max)
    elif formula.bound == "entry":
        operator = rescale(operator, 2 * _largest_entry(operator, loops))
    elif formula.bound == "gershgorin":
        operator = rescale(operator, _gershgorin_bound(adjacency, degree, formula.kind))
    return operator.t() if formula.by_column else operator


def rescale(laplacian: Operator, lambda_max: float | Tensor, per_node: bool = False) -> Operator:
    """2 L / lambda_max - I. With `per_node`, each column has its own lambda_max."""
    pattern, weight, diagonal, _, _ = laplacian
    assert diagonal is not None
    if not isinstance(lambda_max, Tensor):
        return Operator(pattern, weight * (2 / lambda_max), diagonal * (2 / lambda_max) - 1)
    # An edgeless graph has L = 0 and may have lambda_max = 0; any scale then gives -I.
    by_node = 2 * _inverse(lambda_max)
    if per_node:
        by_edge = edge_factors(pattern.t(), by_node)
    else:
        by_edge = broadcast(by_node.reshape(()), weight.shape[0])
        by_node = broadcast(by_node.reshape(()), diagonal.shape[0])
    return Operator(pattern, weight * by_edge, diagonal * by_node - 1)


def edge_factors(pattern: Pattern, by_row: Tensor, by_column: Tensor | None = None) -> Tensor:
    """by_row[row] * by_column[column] for each edge."""
    if by_column is None:
        by_column = by_row.new_ones(pattern.shape[1])
    return sddmm(pattern, by_row.unsqueeze(-1), by_column.unsqueeze(-1))


def _loops_of(pattern: Pattern) -> _Loops | None:
    if not pattern.has_loops:
        return None
    anchor = pattern.by_row.order
    if not devices.has_values(anchor):
        return _find_loops(pattern)
    return _cache.recall((anchor,), devices.stream_of(anchor), (), _find_loops, pattern)


def _find_loops(pattern: Pattern) -> _Loops:
    rows, columns = pattern.edges()
    is_loop = rows == columns
    rows = torch.where(is_loop, rows.long(), 0)  # a shard's other edges may end on other ranks
    place = torch.where(is_loop, torch.arange(rows.shape[0], device=rows.device), -1)
    last = place.new_full((pattern.shape[0],), -1).scatter_reduce(0, rows, place, "amax")
    return _Loops(is_loop, is_loop & (place != last.index_select(0, rows)), last >= 0)


def _with_loops(pattern: Pattern, weight: Tensor, loops: _Loops | None, formula: Formula) -> Any:
    added = None
    if formula.kind == "gcn" and formula.loops != "none":
        added = weight.new_full((pattern.shape[0],), formula.loop_weight)
    if loops is None:
        return Operator(pattern, weight, added)
    if formula.loops == "keep" and added is not None:
        added = torch.where(loops.has_loop, 0.0, added)
        return Operator(pattern, torch.where(loops.is_superseded, 0.0, weight), added)
    return Operator(pattern, torch.where(loops.is_loop, 0.0, weight), added)


def _row_sums(operator: Operator) -> Tensor:
    return spmm(operator, operator.weight.new_ones((operator.pattern.shape[1], 1))).squeeze(-1)


def _scaled_by_degree(adjacency: Operator, degree: Tensor, kind: str) -> Operator:
    pattern, weight, added, _, _ = adjacency
    if kind == "unnormalized":
        return Operator(pattern, -weight, degree)
    if kind == "rw":
        factors = edge_factors(pattern, -_inverse(degree))
        return Operator(pattern, weight * factors, torch.ones_like(degree))
    scale = _inverse_sqrt(pattern, degree)
    if kind == "sym":
        factors = edge_factors(pattern, -scale, scale)
        return Operator(pattern, weight * factors, torch.ones_like(degree))
    diagonal = None if added is None else added * scale * scale
    return Operator(pattern, weight * edge_factors(pattern, scale, scale), diagonal)


def _largest_entry(laplacian: Operator, loops: _Loops | None) -> Tensor:
    pattern, entries, diagonal, _, _ = laplacian
    assert diagonal is not None
    if loops is not None:
        entries = torch.where(loops.is_loop, -math.inf, entries)
    return pattern.largest([entries, diagonal], -math.inf)


def _gershgorin_bound(adjacency: Operator, degree: Tensor, kind: str) -> Tensor:
    """The "sym" Laplacian has the eigenvalues of "rw", so one bound serves both."""
    pattern, weight = adjacency.pattern, adjacency.weight
    negative = _row_sums(Operator(pattern, torch.where(weight < 0, -weight, 0.0)))
    if kind == "unnormalized":
        radii = degree.abs() + degree + 2 * negative
    else:
        # 1 + sum|a| / |d|, arranged to be exactly 2 when no weight is negative.
        radii = 2 + 2 * (negative + degree.clamp(max=0)) * _inverse(degree.abs())
    return pattern.largest([radii], 0.0)


def _inverse(values: Tensor) -> Tensor:
    """1 / values, with zero for zero and a finite gradient there."""
    nonzero = values != 0
    return torch.where(nonzero, torch.where(nonzero, values, 1.0).reciprocal(), 0.0)


def _inverse_sqrt(pattern: Pattern, degree: Tensor) -> Tensor:
    """As `_inverse`. On the CPU a negative degree raises; elsewhere looking would stall the GPU."""
    if devices.is_host(degree) and not torch.onnx.is_in_onnx_export():
        pattern.check_degrees(degree)
        nonzero = torch.ops.gcnkern.nonzero_degrees(degree.detach())
    else:
        nonzero = degree != 0
    return torch.where(nonzero, torch.where(nonzero, degree, 1.0).rsqrt(), 0.0)


def nonzero_degrees(degree: Tensor, first_node: int = 0) -> Tensor:
    negative = degree < 0
    if negative.any():
        place = tuple(negative.nonzero()[0])
        raise ValueError(
            f"node {first_node + int(place[-1])} has the negative degree {float(degree[place]):g},"
            " which has no square root: the edge weights at each node must not sum to less than"
            " zero"
        )
    return degree != 0


def _vmap_nonzero_degrees(info: Any, dims: Any, degree: Tensor) -> tuple[Tensor, int]:
    return torch.ops.gcnkern.nonzero_degrees(degree.movedim(dims[0], 0)), 0


# An op, so that the check also runs in compiled code and under vmap.
_OP = "gcnkern::nonzero_degrees"
kernels.library.define("nonzero_degrees(Tensor degree) -> Tensor")
kernels.library.impl(_OP, nonzero_degrees, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda degree: degree != 0, lib=kernels.library)
torch.library.register_vmap(_OP, _vmap_nonzero_degrees, lib=kernels.library)
