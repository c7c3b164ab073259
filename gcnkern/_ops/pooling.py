"""Reductions over the rows that share an index, with the derivatives of torch's scatter."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._ops import products, reductions
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, identity_pattern, prepare


def operator_of(index: Tensor, count: int, dtype: torch.dtype) -> Operator:
    """Adds row `i` to row `index[i]`. One serves all the pools of a batch."""
    dtype = accumulation_dtype(dtype)
    # A model may scatter by each row of one edge list, so the second row gets another key.
    owners = index.untyped_storage(), _operator if index.storage_offset() else operator_of
    stamp = count, dtype, devices.stream_of(index)
    return _cache.recall(owners, stamp, [index], _operator, index, count, dtype)


def _operator(index: Tensor, count: int, dtype: torch.dtype) -> Operator:
    each = identity_pattern(len(index), index.device).by_row
    ends = each.columns.to(index.dtype), index
    by_row = prepare(ends, (count, len(index)), "index", transposes=False).by_row
    ones = torch.ones_like(index, dtype=dtype)
    return Operator(
        Pattern(by_row, each._replace(columns=index.to(torch.int32, copy=True))),
        ones,
        None,
        ones,
        ones,
    )


class _Extremum(torch.autograd.Function):
    """Equal rows share the gradient. As in torch, so does an equal `start`, which gets none."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, x: Tensor, start: Tensor, smallest: bool) -> Tensor:
        found = reductions.reduce(operator, x, "min" if smallest else "max")
        found = torch.where(operator.pattern.row_sizes().unsqueeze(1) > 0, found, start)
        ctx.operator = operator
        ctx.save_for_backward(x, start, found)
        return found

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, start, found = ctx.saved_tensors
        index = ctx.operator.pattern.by_column.columns
        has_won = torch.eq(
            x.detach(), found.detach().index_select(0, index), out=torch.empty_like(x)
        )
        shares = grad / (products.spmm(ctx.operator, has_won) + (start == found))
        return None, has_won * shares.index_select(0, index), None, None


extremum = _Extremum.apply
