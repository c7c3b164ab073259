"""Runs a long filter with neighbours numbered close together, so that its gathers stay in cache.

Each row keeps its entries in the same order, so the result has the same bits. This lies below
autograd, so it does not change what a call saves either.
"""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices, kernels
from gcnkern._backend.torch_internals import is_batched_gradient
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import prepare

# Fewer products do not repay moving x there and back, and less of x stays in cache anyway.
_FEWEST_TERMS = 8
_FEWEST_ELEMENTS = 2**18
# The search takes about as long as products over this many feature columns, all told.
_COLUMNS_TO_REPAY = 4096


class _Trial:
    """What the cache keeps for an operator: its use so far, and then the outcome of the search."""

    columns = 0
    is_settled = False
    renumbered: tuple[Operator, Tensor, Tensor] | None = None


def filter(operator: Operator, x: Tensor, coefficients: Tensor, monomial: bool) -> Any:
    found = _renumbered(operator, x, coefficients.shape[0])
    if found is None:
        return kernels.filter(*operator.kernel_arguments(), x, coefficients, monomial)
    renumbered, old_of_new, new_of_old = found
    moved = x.index_select(0, old_of_new)
    y = kernels.filter(*renumbered.kernel_arguments(), moved, coefficients, monomial)
    return y.index_select(0, new_of_old)


def _renumbered(operator: Operator, x: Tensor, terms: int) -> Any:
    suits = (
        devices.is_free_to_read(x)
        and not is_batched_gradient(x)
        and operator.weight_by_row is not None  # only numbers that are final are kept sorted
        and x.dim() == 2
        and x.numel() >= _FEWEST_ELEMENTS
        and terms >= _FEWEST_TERMS
    )
    if not suits:
        return None
    # An unweighted graph and its transpose have the same sorted weights.
    owners = operator.weight_by_row, operator.pattern.by_row.offsets
    trial = _cache.recall(owners, None, (), _Trial)
    if not trial.is_settled and trial.columns > _COLUMNS_TO_REPAY:
        trial.renumbered, trial.is_settled = _search(operator), True
    trial.columns += terms * x.shape[1]
    return trial.renumbered


def _search(operator: Operator) -> tuple[Operator, Tensor, Tensor] | None:
    """None unless the new numbers halve the typical distance between an edge's ends."""
    pattern, weight, diagonal, _, _ = operator
    offsets, columns, _, _ = (part.numpy() for part in pattern.by_row)
    links = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, offsets), pattern.shape)
    old_of_new = torch.from_numpy(reverse_cuthill_mckee(links, symmetric_mode=True).copy()).long()
    new_of_old = old_of_new.argsort()
    old = torch.stack(pattern.edges()[::-1])
    new = new_of_old[old]
    before, after = ((ends[0] - ends[1]).abs().add(1).log2().mean() for ends in (old, new))
    if not after <= before - 1:
        return None
    diagonal = None if diagonal is None else diagonal[old_of_new]
    moved = prepare(new, pattern.shape, "the graph", transposes=False)
    # What is kept must not hold on to its owners, of which `weight` may be one.
    values = weight.index_select(0, moved.by_row.order)
    return Operator(moved, values, diagonal, values), old_of_new, new_of_old
