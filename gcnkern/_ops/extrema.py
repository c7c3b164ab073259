"""The maximum or minimum of each row's messages, and its derivatives of every order.

For each output the kernel names the edge that won. With those winners fixed, all derivatives are
those of one form, which is linear in each of its three operands:

    sum over rows and features of  weight[winner] * received[row] * sent[column of winner]

Leaving one operand out gives the form's derivative by that operand.
"""

from typing import Any

from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import fallback
from gcnkern._ops.define import Operation
from gcnkern._ops.operator import Operator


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
extremum = Operation(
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
