"""The sparse matrix A + diag(d) that every product and recurrence applies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gcnkern._ops.pattern import Csr, Pattern


class Operator(NamedTuple):
    """Gradients flow to `weight` and `diagonal`; the sorted copies only save a permutation."""

    pattern: Pattern
    weight: Tensor  # in the edge list's order
    diagonal: Tensor | None = None
    weight_by_row: Tensor | None = None
    weight_by_column: Tensor | None = None

    def t(self) -> "Operator":
        pattern, weight, diagonal, by_row, by_column = self
        return Operator(pattern.t(), weight, diagonal, by_column, by_row)

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Operator":
        """Applies `convert` to every floating-point tensor."""
        numbers: list[Any] = [None if tensor is None else convert(tensor) for tensor in self[1:]]
        return Operator(self.pattern, *numbers)

    def presorted(self, both_ways: bool = True) -> "Operator":
        """For repeated use while the weights stay as they are."""
        pattern, weight, diagonal, by_row, by_column = self
        if by_row is None:
            by_row = _sorted(weight, pattern.by_row)
        if by_column is None and both_ways:
            by_column = _sorted(weight, pattern.by_column)
        return Operator(pattern, weight, diagonal, by_row, by_column)

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        pattern, weight, diagonal, by_row, _ = self
        offsets, columns, plan, _ = side = pattern.by_row
        return offsets, columns, plan, _sorted(weight, side) if by_row is None else by_row, diagonal


def _sorted(weight: Tensor, side: Csr) -> Tensor:
    # The tensors of autograd's is_grads_batched cannot be detached, and never need to be.
    return (weight.detach() if weight.requires_grad else weight).index_select(0, side.order)
