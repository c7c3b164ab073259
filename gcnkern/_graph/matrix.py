"""A graph as one call sees it, whichever form the caller gave it in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache, _checks
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype, cast
from gcnkern._backend.torch_internals import EAGER, mode_of
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern

# Keys include numbers such as lambda_max, so a sweep over them must not pile up results.
MOST_DERIVED = 8


class Matrix:
    """A pattern, its numbers, and the operators that were derived from them."""

    _captured: dict[int, Operator] = {}
    last_product: tuple[Any, Any] = None, ()  # what its x was like, and the kernel's arguments

    def __init__(
        self,
        pattern: Pattern,
        is_fixed: bool,
        numbers: Operator | None = None,
        is_weighted: bool = False,
        kind: str | None = None,
    ) -> None:
        self.pattern = pattern
        self.is_fixed = is_fixed  # its numbers are its own, and final
        self.numbers = numbers  # None for an edge list, whose ones few calls need
        self.is_weighted = is_weighted
        self.kind = kind  # the normaliser that made it
        self.derived: dict[Any, Operator] = {}

    @property
    def own(self) -> Operator:
        """Its numbers in the dtype that it holds them in."""
        return self.numbers or ones_on(self.pattern, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        own = self.numbers
        return accumulation_dtype(torch.get_default_dtype() if own is None else own.weight.dtype)

    @property
    def device(self) -> torch.device:
        return self.pattern.by_row.offsets.device

    @property
    def has_diagonal(self) -> bool:
        """A Laplacian always has one, though it may not store one of zeros."""
        if self.kind == "gcn_normalize":
            return self.own.diagonal is not None
        return self.kind is not None

    def with_numbers(self, numbers: Operator) -> Matrix:
        return Matrix(numbers.pattern, self.is_fixed, numbers, self.is_weighted, self.kind)

    def to(self, device: torch.device, dtype: torch.dtype) -> Matrix:
        if device == self.device and dtype is self.dtype:
            return self
        numbers = self.own.map(lambda tensor: tensor.to(device, dtype))
        if device != self.device:
            numbers = numbers._replace(pattern=self.pattern.to(device))
        return self.with_numbers(numbers)

    def with_weight(self, weight: Any, name: str, owner: Any = None) -> Matrix:
        """This pattern with the edge weights as they are now, kept while `owner` or they live.

        Only fixed weights on the CPU are reused, as a GPU normalises them sooner than the host
        could wait. Never a shard's, as a rank that missed the cache would exchange degrees alone.
        """
        if self.is_weighted:
            raise ValueError(f"{name} was given, but the Graph already has weights")
        pattern = self.pattern
        vector = edge_vector(pattern, weight, name)
        if weight.requires_grad or pattern.is_shard or not devices.is_free_to_read(weight):
            return Matrix(pattern, False, Operator(pattern, vector), True)
        owners = weight if owner is None else owner, self
        return _cache.recall(owners, None, (vector,), _owning, pattern, shares=True)

    def operator_in(self, dtype: torch.dtype) -> Operator:
        """For products, with its numbers in `dtype`."""
        own = self.numbers
        if own is not None and own.weight.dtype is dtype and own.weight_by_row is not None:
            return own
        return self.derive(_converted, dtype)

    def derive(self, compute: Callable[..., Operator], *arguments: Hashable) -> Operator:
        """`compute(self, *arguments)`, which depends on nothing else, once if this is fixed."""
        anchor = self.pattern.by_row.offsets
        if not self.is_fixed or mode_of(anchor) is not EAGER:
            return compute(self, *arguments)
        # Work on another stream may be unfinished, so nothing is reused across streams.
        kept, stream = self.derived, devices.stream_of(anchor)
        if stream is not None and devices.is_capturing(anchor):
            return self._derive_in_capture(compute, arguments)
        key, trains = (compute, arguments, stream), torch.is_grad_enabled()
        operator = kept.get(key)
        if operator is None or (trains and operator.weight_by_column is None):
            if torch.is_inference_mode_enabled():
                return _cache.for_training_too(self.derive, compute, *arguments)
            operator = operator or compute(self, *arguments)
            if operator.weight_by_column is None and (trains or operator.weight_by_row is None):
                operator = operator.presorted(trains)
            kept[key] = operator
            if len(kept) > MOST_DERIVED:
                kept.pop(list(kept)[0], None)
        return operator

    def _derive_in_capture(self, compute: Callable[..., Operator], arguments: Any) -> Operator:
        """A capture starts once all streams are idle, so any one's result serves.

        Replays read that result's memory, which therefore lives as long as the graph. What a
        capture computes has no values yet, and is not kept.
        """
        for (function, its_arguments, _), operator in list(self.derived.items()):
            if function is compute and its_arguments == arguments:
                self._captured = {**self._captured, id(operator): operator}
                return operator
        return compute(self, *arguments)

    def check_applies_to(self, x: Tensor, reverse: bool = False) -> None:
        pattern = self.pattern.t() if reverse else self.pattern
        if x.device != pattern.by_row.offsets.device:
            raise ValueError(
                f"x is on {x.device} but the graph is on {self.device}; use graph.to(x.device)"
            )
        if (nodes := x.shape[-2]) != pattern.width:
            raise ValueError(
                f"x has {nodes} nodes (shape {list(x.shape)}) but {pattern.explain_width(nodes)}"
            )

    def check_square(self, user: str) -> None:
        rows, columns = shape = self.pattern.shape
        if rows != columns:
            raise ValueError(f"{user} needs a square graph, got shape {shape}")


def edge_vector(pattern: Pattern, weight: Any, name: str) -> Tensor:
    _checks.check_weight(weight, name, pattern.by_row.order)
    return weight.squeeze(1) if weight.dim() == 2 else weight  # type: ignore[no-any-return]


def ones_on(pattern: Pattern, dtype: torch.dtype) -> Operator:
    ones = torch.ones_like(pattern.by_row.order, dtype=dtype)
    return Operator(pattern, ones, None, ones, ones)


def _owning(pattern: Pattern, copy: Tensor) -> Matrix:
    return Matrix(
        pattern, True, Operator(pattern, cast(copy, accumulation_dtype(copy.dtype))), True
    )


def _converted(matrix: Matrix, dtype: torch.dtype) -> Operator:
    own = matrix.numbers
    if own is None:
        return ones_on(matrix.pattern, dtype)
    return own if own.weight.dtype is dtype else own.map(lambda part: part.to(dtype))
