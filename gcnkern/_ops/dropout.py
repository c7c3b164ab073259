"""Dropout: on the CPU our own, which saves a key in place of a mask, and elsewhere torch's."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices, kernels
from gcnkern._backend.torch_internals import TORCH_ONLY, TRACED, TRANSFORMED, is_ordinary
from gcnkern._ops.define import Operation, composite_op, route


def dropout(x: Tensor, p: float, relu: bool, inplace: bool = False, in_op: bool = False) -> Any:
    """Of a strided `x`, or with `relu` of its positive part. Not both `relu` and `inplace`."""
    mode = route(x, in_op) if is_ordinary(x) and devices.is_host(x) else TORCH_ONLY
    if mode is TORCH_ONLY:
        return torch.nn.functional.dropout(x.relu() if relu else x, p, True, inplace)
    if mode is TRACED:
        y = _traced(x, p, relu)
        return x.copy_(y) if inplace else y
    # Seeds, checkpoints, compilers and vmap all know how to treat this op of torch's.
    key = torch.randint(2**63 - 1, (1,), device="cpu")
    if inplace and mode is not TRANSFORMED and x.is_contiguous():
        _Overwritten.apply(x, key, p)  # first, so that x is intact if autograd refuses
        kernels.dropout_(x, key, p)
        return x
    y = _rectified(x, key, p) if relu else _masked(x, None, key, p)
    return x.copy_(y) if inplace else y


def _times_mask(x: Tensor, gate: Tensor | None, key: Tensor, p: float) -> Any:
    """For the derivatives that cannot follow an autograd.Function."""
    ones = torch.ones(x.shape, dtype=kernels.accumulation_dtype(x.dtype), device=x.device)
    passed = x if gate is None else x.masked_fill(gate <= 0, 0)
    return (passed * kernels.dropout(ones, None, key, p, False)).to(x.dtype)


class _Overwritten(torch.autograd.Function):
    """Tells autograd of a dropout in place, which the caller then does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, p: float) -> Tensor:
        ctx.p = p
        ctx.save_for_backward(key)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _masked(grad, None, *ctx.saved_tensors, ctx.p), None, None


# Its derivative is itself, with the same key. It is also zero where `gate` is not positive.
_masked: Operation = Operation(
    "masked(Tensor x, Tensor? gate, Tensor key, float p) -> Tensor",
    kernel=lambda *operands: kernels.dropout(*operands, False),
    fallback=_times_mask,
    backward=lambda grad, call, _: {"x": _masked(grad, call.gate, call.key, call.p), "gate": None},
    needs={"x": "gate key", "gate": "gate key"},
    jvp=lambda change, call: _masked(change.x, call.gate, call.key, call.p),
)
# A ReLU's output is the gate of its gradient.
_rectified = Operation(
    "rectified(Tensor x, Tensor key, float p) -> Tensor",
    kernel=lambda x, key, p: kernels.dropout(x, None, key, p, True),
    fallback=lambda x, key, p: _times_mask(x, x, key, p),
    backward=lambda grad, call, _: {"x": _masked(grad, call.result, call.key, call.p)},
    needs={"x": "result key"},
    jvp=lambda change, call: _masked(change.x, call.result, call.key, call.p),
)
_traced = composite_op(
    "dropout(Tensor x, float p, bool relu) -> Tensor",
    lambda x, p, relu: dropout(x, p, relu, in_op=True),
    torch.Tag.nondeterministic_seeded,
)
