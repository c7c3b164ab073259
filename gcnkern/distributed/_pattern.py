"""The two products on one rank's rows, each with its exchange.

Their gradients are those of `gcnkern._ops.products`. Every rank records the same autograd nodes for
them, even if it is empty, and autograd runs nodes in the reverse of their order of creation. So
in backward too the ranks make the same exchanges in the same order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcnkern._backend import kernels, selection
from gcnkern._backend.torch_internals import is_batched_gradient
from gcnkern._graph.differentiable import nonzero_degrees
from gcnkern._graph.matrix import ones_on
from gcnkern._ops import products
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern
from gcnkern._ops.stepwise import growth
from gcnkern.distributed._layout import Blocks, Routes
from gcnkern.distributed._ranks import Ranks


class Shard(NamedTuple):
    ranks: Ranks
    boundaries: tuple[int, ...]
    serial: int  # the same on all ranks, and different for each structure in a group
    blocks: Blocks
    routes: Routes


class _Side(NamedTuple):
    """What Graph and Operator read of a Csr. It is not one, so no kernel can take it for one."""

    offsets: Tensor
    order: Tensor


class RankRows(Pattern):
    """One rank's rows of a square pattern. Its shape counts own nodes.

    Sorted weights hold the inner block's, then the outer one's.
    """

    is_shard = True

    def __init__(self, shard: Shard, is_transposed: bool = False) -> None:
        blocks = shard.blocks
        sides: list[Any] = [
            _Side(blocks.inner.by_row.offsets, blocks.order_by_row),
            _Side(blocks.inner.by_column.offsets, blocks.order_by_column),
        ]
        super().__init__(*(reversed(sides) if is_transposed else sides))
        self.shard, self.is_transposed = shard, is_transposed

    def t(self) -> Pattern:
        return RankRows(self.shard, not self.is_transposed)

    def to(self, device: torch.device) -> Pattern:
        blocks, routes = self.shard.blocks.to(device), self.shard.routes.to(device)
        return RankRows(self.shard._replace(blocks=blocks, routes=routes), self.is_transposed)

    def edges(self) -> tuple[Tensor, Tensor]:
        """The halo is numbered after the own nodes."""
        blocks = self.shard.blocks
        (near_rows, near_columns), (rows, columns) = blocks.inner.edges(), blocks.outer.edges()
        rows = _interleave(blocks, near_rows.long(), blocks.importers[rows])
        columns = _interleave(blocks, near_columns.long(), columns.long() + self.shape[1])
        return (columns, rows) if self.is_transposed else (rows, columns)

    def row_sizes(self) -> Tensor:
        assert not self.is_transposed  # other ranks hold some of a column's entries
        blocks = self.shard.blocks
        return blocks.inner.row_sizes().index_add(0, blocks.importers, blocks.outer.row_sizes())

    def spmm(self, operator: Operator, x: Tensor, *terms: Any, out: Tensor | None = None) -> Tensor:
        """Multiplies by the inner block while the halo's rows, or the sums for them, travel."""
        if is_batched_gradient(x):
            raise NotImplementedError("is_grads_batched does not support a ShardedGraph")
        ranks, _, _, blocks, routes = self.shard
        inner, outer = self._block_operators(operator)
        if self.is_transposed:
            sums = products.spmm(outer, _widened(x.index_select(-2, blocks.importers)))
            arrivals = ranks.start_exchange(sums, routes.received, routes.sent)
            rows, outer = routes.exporters, ones_on(routes.fold, sums.dtype)
        else:
            rows, arrivals = blocks.importers, self._fetch_halo(x)
        p, q, bias, alpha, *factors = terms
        step = _widened(x), _widened(p), _widened(q), bias, alpha, *factors
        if out is not None and out.dtype is inner.weight.dtype and selection.is_native(out):
            y = out
            kernels.spmm_into(*inner.kernel_arguments(), y, *step)
        else:
            y = products.spmm(inner, *step)
        # The rows are distinct, so the result repeats bit for bit.
        whole = products.spmm(outer, _widened(arrivals()), y.index_select(-2, rows), alpha=alpha)
        y.index_copy_(-2, rows, whole)
        return y.to(x.dtype) if out is None else out.copy_(y)

    def basis(self, operator: Operator, x: Tensor, count: int, interleaved: bool) -> Tensor:
        """Writes each Chebyshev term straight into the stack."""
        if interleaved:
            stack = x.new_empty((*x.shape[:-1], count, x.shape[-1])).movedim(-2, 0)
        else:
            stack = x.new_empty((count, *x.shape))
        operator, terms = operator.presorted(both_ways=False), [x, *stack[1:]]
        for k in range(1, count):
            previous, factors = terms[k - 2] if k > 1 else None, (growth(k, False), 1.0, -1.0)
            self.spmm(operator, terms[k - 1], None, previous, None, *factors, False, out=terms[k])
        stack[0] = x
        return stack

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = (right, left) if self.is_transposed else (left, right)
        blocks, halo = self.shard.blocks, self._fetch_halo(right)
        near = products.sddmm(blocks.inner, left, right)
        far = products.sddmm(blocks.outer, left.index_select(-2, blocks.importers), halo())
        return _interleave(blocks, near, far)

    def largest(self, parts: list[Tensor], least: float) -> Tensor:
        ranks, own_largest = self.shard.ranks, super().largest(parts, least)
        largest = ranks.max(own_largest)
        if not own_largest.requires_grad:
            return largest
        # As in Tensor.max, equal maxima share the gradient. The parts stay apart, since the
        # backward of torch.cat cuts off an empty one, whose rank would then miss an exchange.
        ties = ranks.sum(torch.stack([(part == largest).sum() for part in parts]).sum())
        zeros = [torch.where(part == largest, part - part.detach(), 0.0).sum() for part in parts]
        zero: Tensor = _SumOverRanks.apply(ranks, torch.stack(zeros).sum())
        return largest + zero / ties.clamp(min=1)

    def check_degrees(self, degree: Tensor) -> None:
        ranks = self.shard.ranks
        with ranks.together("a check of the degrees"):
            nonzero_degrees(degree.detach(), self.shard.boundaries[ranks.rank])

    def explain_width(self, nodes: int) -> str:
        return f"this rank owns {self.shape[0]}; pass only the rows of its own nodes"

    def _fetch_halo(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts the exchange. The result waits for the halo's rows of `x`."""
        ranks, _, _, _, routes = self.shard
        rows = x.index_select(-2, routes.exports)
        return ranks.start_exchange(rows, routes.sent, routes.received)

    def _block_operators(self, operator: Operator) -> tuple[Operator, Operator]:
        def block(pattern: Pattern, by_row: Tensor, diagonal: Tensor | None) -> Operator:
            pattern, weight = pattern.t() if self.is_transposed else pattern, by_row
            if not selection.is_native(by_row):  # only the fallback reads them in the list's order
                weight = pattern.by_row.in_list_order(by_row)
            return Operator(pattern, weight, diagonal, by_row)

        inner, outer = self.shard.blocks[:2]
        weights: Any = operator.presorted(both_ways=False).weight_by_row
        near, far = weights.split([len(inner.by_row.order), len(outer.by_row.order)])
        return block(inner, near, operator.diagonal), block(outer, far, None)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, tensor: Tensor) -> Tensor:
        ctx.ranks = ranks
        return ranks.sum(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _SumOverRanks.apply(ctx.ranks, grad)


def _widened(x: Any) -> Any:
    """A row is summed in parts, which a half type would round, or overflow where the sum fits."""
    return None if x is None else x.to(kernels.accumulation_dtype(x.dtype))


def _interleave(blocks: Blocks, near: Tensor, far: Tensor) -> Tensor:
    """Puts the values of the two blocks' edges in the order of the edge list."""
    values = near.new_empty(len(blocks.is_inner))
    return values.masked_scatter_(blocks.is_inner, near).masked_scatter_(~blocks.is_inner, far)
