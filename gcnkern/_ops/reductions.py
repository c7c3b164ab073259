"""The sum, mean, maximum or minimum of the messages weight * x[column] that each row receives.

For each extremum the kernel names the edge that won. With those winners fixed, the derivatives of
every order are those of one form, which is linear in each of its three operands:

    sum over rows and features of  weight[winner] * received[row] * sent[column of winner]

Leaving one operand out gives the form's derivative by that operand.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback, products
from gcnkern._ops.define import Operation
from gcnkern._ops.operator import Operator

REDUCTIONS = ("sum", "mean", "max", "min")


def reduce(operator: Operator, x: Tensor, reduce: str) -> Tensor:
    """A row with no entries gives zeros. Only the sum takes an operator with a diagonal."""
    if reduce == "sum":
        return products.step(operator, x)
    assert operator.diagonal is None
    pattern = operator.pattern
    if reduce == "mean":
        if not pattern.is_shard:
            return products.spmm(operator, x, mean=True)
        # A shard sums in two parts, and a half type could overflow before the division.
        sums = products.spmm(operator, x.to(kernels.accumulation_dtype(x.dtype)))
        return fallback.row_means(pattern, sums).to(x.dtype)
    if pattern.is_shard:
        raise NotImplementedError(f"a ShardedGraph takes 'sum' or 'mean', got reduce={reduce!r}")
    return _extremum(operator, x, reduce == "min")


def _side_of(operator: Operator) -> tuple[Tensor, ...]:
    offsets, columns, plan, values, _ = operator.kernel_arguments()
    return offsets, columns, plan, operator.pattern.by_row.order, values


def _extremum_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    return {
        "weight": "weight" in wanted and _by_weight(call.operator, call.memo, grad, call.x),
        "x": "x" in wanted and _derivative(call.operator, call.memo, grad, None),
    }


def _extremum_jvp(change: Any, call: Any) -> Tensor:
    through_x = _derivative(call.operator, call.memo, None, change.x)
    return through_x + _derivative(change.operator, call.memo, None, call.x)


# The operator is whole, and has no diagonal.
_extremum = Operation(
    "extremum(Operator, Tensor x, bool smallest) -> Tensor",
    kernel=lambda operator, *rest: kernels.extremum(*_side_of(operator), *rest, False)[0],
    with_memo=lambda operator, *rest: kernels.extremum(*_side_of(operator), *rest, True),
    fallback=fallback.extremum,
    backward=_extremum_backward,
    needs={"operator": "memo x", "x": "memo operator"},
    jvp=_extremum_jvp,
    signals="x",
)


def _by_weight(operator: Operator, winners: Tensor, received: Tensor, sent: Tensor) -> Tensor:
    blank = received.new_empty((), dtype=kernels.accumulation_dtype(received.dtype))
    weight = blank.expand(operator.pattern.by_row.order.shape)
    return _derivative(Operator(operator.pattern, weight), winners, received, sent)


def _derivative_kernel(operator: Operator, winners: Tensor, received: Any, sent: Any) -> Any:
    if received is None:  # a plain gather, which only higher and forward derivatives need
        return fallback.winner_derivative(operator, winners, None, sent)
    if sent is None:
        return kernels.winner_spmm(*_side_of(operator.t()), winners, received)
    return kernels.winner_sddmm(*operator.pattern.by_row, winners, received, sent)


def _derivative_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    """`grad` takes the place of the operand that was left out."""
    operator, winners, received, sent, _, _ = call
    if received is not None and sent is not None:
        operator, wanted = Operator(operator.pattern, grad), wanted - {"weight"}
    received, sent = (grad if operand is None else operand for operand in (received, sent))
    return {
        "weight": _by_weight(operator, winners, received, sent) if "weight" in wanted else None,
        "received": "received" in wanted and _derivative(operator, winners, None, sent),
        "sent": "sent" in wanted and _derivative(operator, winners, received, None),
    }


def _derivative_jvp(change: Any, call: Any) -> Tensor:
    moved = [name for name in ("received", "sent") if getattr(call, name) is not None]
    first, second = (
        _derivative(*call._replace(**{name: getattr(change, name)})[:4])
        for name in [*moved, "operator"][:2]
    )
    return first + second


# By the one of `received` and `sent` that is None, or else by the weights.
_derivative: Operation = Operation(
    "winner_derivative(Operator, Tensor winners, Tensor? received, Tensor? sent) -> Tensor",
    kernel=_derivative_kernel,
    fallback=fallback.winner_derivative,
    backward=_derivative_backward,
    needs={
        "operator": "winners received sent",
        "received": "winners operator sent",
        "sent": "winners operator received",
    },
    jvp=_derivative_jvp,
)
