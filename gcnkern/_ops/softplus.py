"""Softplus on the CPU, where torch's takes several times as long as a pass over its input."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices, kernels, selection
from gcnkern._ops import dense
from gcnkern._ops.define import Operation


def suits(x: Tensor, beta: float, threshold: float) -> bool:
    """Beyond these settings, torch's own overflows or raises."""
    return (
        x.dtype in (torch.float32, torch.bfloat16)
        and x.is_contiguous()
        and devices.is_free_to_read(x)
        and 1e-30 < beta < 1e30
        and abs(threshold) <= 80
        and selection.cpu_backend in dense.FASTER_ON
    )


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    x, *settings, _, _ = call
    if dense.needs_torchs_backward(grad):
        return {"x": torch.ops.aten.softplus_backward(grad, x, *settings)}
    return {"x": kernels.softplus(x, grad, *settings)}


softplus = Operation(
    "softplus(Tensor x, float beta, float threshold) -> Tensor",
    kernel=lambda x, *settings: kernels.softplus(x, None, *settings),
    fallback=torch.nn.functional.softplus,
    backward=_backward,
    needs={"x": "x"},
)
