"""Gives a graph that is used often a plan, which has its rows in an order that runs faster.

Each row keeps its entries in the same order, so results have the same bits. This lies below
autograd, so it does not change what a call saves either.
"""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices, kernels
from gcnkern._backend.torch_internals import is_batched_gradient
from gcnkern._ops.operator import Operator

# A smaller graph gains less than the lookup costs.
_FEWEST_EDGES = 2**15
# Only wider rows, or as many products in one call, repay the search for neighbours.
_NARROW_BYTES, _LONG_FILTER = 64, 5
# A plan takes one thread as long as about this many columns of products, without and with a search.
COLUMNS_TO_REPAY = 128, 2048


class Trial:
    """What the cache keeps for an operator: its use so far, and then its plan."""

    columns = 0
    plan: Tensor | None = None


def _new_trials() -> tuple[Trial, Trial]:
    return Trial(), Trial()


def planned(operator: Operator, x: Tensor, products: int = 1) -> tuple[Any, ...]:
    """The operator's `kernel_arguments` for this many products with features like `x`."""
    offsets, columns, _, values, diagonal = arguments = operator.kernel_arguments()
    if (
        type(columns) is not Tensor  # comparing a symbolic size would bound it
        or columns.shape[0] < _FEWEST_EDGES
        or values is not operator.weight_by_row  # only numbers that are final are kept sorted
        or operator.weight.requires_grad
        or not devices.is_free_to_read(x)
    ):
        return arguments
    searches = x.shape[-1] * x.itemsize > _NARROW_BYTES or products >= _LONG_FILTER
    # An unweighted graph and its transpose have the same sorted weights.
    trial = _cache.recall((values, offsets), None, (), _new_trials)[searches]
    if trial.plan is None:
        if is_batched_gradient(x):
            return arguments
        if trial.columns <= COLUMNS_TO_REPAY[searches] * torch.get_num_threads():
            trial.columns += products * x.numel() // max(x.shape[-2], 1)
            return arguments
        trial.plan = kernels.schedule(*arguments, x, searches)
    return offsets, columns, trial.plan, values, diagonal
