"""A graph's normalised operators. None changes the pattern: loops go into the diagonal."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices, kernels
from gcnkern._backend.torch_internals import TORCH_ONLY, TRACED, TRANSFORMED
from gcnkern._graph import differentiable
from gcnkern._graph.differentiable import Formula, LoopRule
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.define import composite_op, route
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern


def gcn(
    graph: Matrix, dtype: torch.dtype, loops: LoopRule, loop_weight: float, reverse: bool = False
) -> Operator:
    """D^-1/2 (A + loops) D^-1/2 of the graph, or of its transpose."""
    graph.check_square("GCNConv with normalize=True")
    pattern = graph.pattern.t() if reverse else graph.pattern
    return _normalized(graph, pattern, dtype, Formula("gcn", loops, loop_weight))


def laplacian(
    graph: Matrix,
    dtype: torch.dtype,
    normalization: str | None,
    lambda_max: float | str = "none",
    by_column: bool = False,
) -> Operator:
    """Of a square graph. `lambda_max` is a number, or names one of a Formula's bounds."""
    if lambda_max in ("entry", "gershgorin") and normalization and not graph.is_weighted:
        lambda_max = 2.0
    bound, given = (lambda_max, 0.0) if isinstance(lambda_max, str) else ("given", lambda_max)
    formula = Formula(normalization or "unnormalized", "replace", 0.0, by_column, bound, given)
    operator = _normalized(graph, graph.pattern, dtype, formula)
    if normalization and bound in ("entry", "gershgorin"):
        return _without_zero_diagonal(operator)
    return operator


def check_normalization(normalization: Any) -> None:
    if normalization not in ("sym", "rw", None):
        raise ValueError(f"normalization must be 'sym', 'rw' or None, got {normalization!r}")


def check_lambda_max(value: Any, graph: Matrix, dtype: torch.dtype) -> float | Tensor:
    if isinstance(value, numbers.Real):
        if not 0 < float(value) < math.inf:
            raise ValueError(f"lambda_max must be positive and finite, got {value}")
        return float(value)
    tensor = _checks.as_real_tensor(value, "lambda_max", dtype, graph.device)
    if devices.is_free_to_read(tensor) and not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError(f"lambda_max must be finite and not negative, got {value}")
    return tensor


def one_lambda_max(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Only a layer's batch may hold a zero, for one of its graphs that has no edges."""
    tensor = _checks.as_real_tensor(value, "lambda_max", dtype, device)
    if tensor.numel() != 1:
        raise ValueError(f"lambda_max must be one number, got shape {list(tensor.shape)}")
    if devices.is_free_to_read(tensor) and not 0 < tensor.item() < math.inf:
        raise ValueError(f"lambda_max must be positive and finite, got {tensor.item()}")
    return tensor.reshape(())


def _normalized(
    graph: Matrix, pattern: Pattern, dtype: torch.dtype, formula: Formula, in_op: bool = False
) -> Operator:
    weight = kernels.cast(graph.own.weight, dtype) if graph.is_weighted else None
    mode = route(pattern.by_row.offsets if weight is None else weight, in_op)
    if mode is TRACED and not pattern.is_shard:
        arguments = pattern.tensors(), weight, dtype is torch.float64, *formula
        listed, by_row, by_column, *rest = _traced(*arguments)
        return Operator(pattern, listed, rest[0] if rest else None, by_row, by_column)
    learns = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    if learns or pattern.is_shard or mode in (TRANSFORMED, TORCH_ONLY):
        return differentiable.normalize(pattern, weight, dtype, formula)
    return _kernel(pattern, weight, dtype, formula)


def _without_zero_diagonal(operator: Operator) -> Operator:
    """Spares every later product a pass, where looking is free."""
    pattern, weight, diagonal, by_row, by_column = operator
    if type(diagonal) is not Tensor or diagonal.requires_grad:
        return operator
    # On a small graph, torch takes longer to start a reduction than we do to normalise.
    if devices.is_free_to_read(diagonal) and not np.count_nonzero(diagonal.numpy()):
        return Operator(pattern, weight, None, by_row, by_column)
    return operator


def _kernel(pattern: Pattern, weight: Any, dtype: torch.dtype, formula: Formula) -> Operator:
    by_column = pattern.by_column_if_sorted
    if by_column is None and formula.by_column and not devices.is_host(pattern.by_row.order):
        by_column = pattern.by_column  # a GPU cannot sum in a fixed order without it
    sides = [*pattern.by_row, *(by_column or ())]  # torch reads a list sooner than a NamedTuple
    listed, by_row, *rest = kernels.normalize(
        sides, weight, pattern.has_loops, dtype is torch.float64, *formula
    )
    weight_by_column = None if by_column is None else rest.pop(0)
    return Operator(pattern, listed, rest[0] if rest else None, by_row, weight_by_column)


def _in_op(tensors: list[Tensor], weight: Any, wide: bool, *formula: Any) -> list[Any]:
    pattern, dtype = Pattern.of(tensors), torch.float64 if wide else torch.float32
    graph = Matrix(pattern, False, Operator(pattern, weight), weight is not None)
    operator = _normalized(graph, pattern, dtype, Formula(*formula), in_op=True)
    _, listed, diagonal, by_row, by_column = operator.presorted()
    return [listed, by_row, by_column] + ([] if diagonal is None else [diagonal])


_traced = composite_op(
    f"normalize(Tensor[] pattern, Tensor? weight, bool wide, {kernels.FORMULA}) -> Tensor[]", _in_op
)
