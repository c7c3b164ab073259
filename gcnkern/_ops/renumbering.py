"""Gives a graph that is used often a plan, which has its rows in an order that runs faster.

Each row keeps its entries in the same order, so results have the same bits. This lies below
autograd, so it does not change what a call saves either.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices, kernels
from gcnkern._backend.torch_internals import dispatch_modes, is_batched_gradient
from gcnkern._ops.operator import Operator

# A smaller graph gains less than the lookup costs.
_FEWEST_EDGES = 2**13
# Only wider rows, or as many products in one call, repay the search for neighbours.
_NARROW_BYTES, _LONG_FILTER = 64, 5
# A plan takes one thread as long as about this many columns of products, without and with a search.
COLUMNS_TO_REPAY = 128, 2048


class Trial:
    """An operator's use so far, and then its plan. It goes when either of the `owners` does."""

    columns = 0
    plan: Tensor | None = None

    def __init__(self, key: Any, *owners: Tensor) -> None:
        forget = partial(trials.pop, key)  # the dead reference is pop's default
        self.watches = [weakref.ref(owner, forget) for owner in owners]


trials: dict[tuple[int, int, bool], Trial] = {}


def planned(operator: Operator, x: Tensor, products: int = 1) -> tuple[Any, ...]:
    """The operator's `kernel_arguments` for this many products with features like `x`."""
    pattern, weight, diagonal, values, _ = operator
    if values is None:  # only numbers that are final are kept sorted
        return operator.kernel_arguments()
    offsets, columns, given, _ = pattern.by_row
    # Comparing a symbolic size would bound it.
    if type(columns) is not Tensor or columns.numel() < _FEWEST_EDGES or dispatch_modes():
        return offsets, columns, given, values, diagonal
    searches = x.shape[-1] * x.itemsize > _NARROW_BYTES or products >= _LONG_FILTER
    # An unweighted graph and its transpose have the same sorted weights.
    key = id(values), id(offsets), searches
    trial = trials.get(key)
    if trial is not None and trial.plan is not None:
        return offsets, columns, trial.plan, values, diagonal
    if weight.requires_grad or not devices.is_free_to_read(x) or is_batched_gradient(x):
        return offsets, columns, given, values, diagonal
    trial = trials[key] = trial or Trial(key, values, offsets)
    if trial.columns <= COLUMNS_TO_REPAY[searches] * torch.get_num_threads():
        trial.columns += products * x.numel() // max(x.shape[-2], 1)
    else:
        given = trial.plan = kernels.schedule(
            offsets, columns, given, values, diagonal, x, searches
        )
    return offsets, columns, given, values, diagonal


def is_final(operator: Operator, arguments: tuple[Any, ...]) -> bool:
    """Whether more use would leave these arguments, which were `planned`, as they are."""
    _, columns, given, _ = operator.pattern.by_row
    return arguments[2] is not given or columns.numel() < _FEWEST_EDGES
