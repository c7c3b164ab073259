"""Batch norm of a matrix of rows on the CPU."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices, kernels, selection
from gcnkern._checks import is_plain_dense
from gcnkern._ops import dense
from gcnkern._ops.define import Operation


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """As `torch.nn.functional.batch_norm`, only where the call `suits`."""
    moments = running_mean, running_var
    if training:
        moments = kernels.moments(x, *moments, momentum)
    return _standardized(x, *moments, weight, bias, training, eps)


def suits(x: Tensor, *arguments: Any) -> bool:
    """Given all the arguments of `batch_norm`. Whatever torch would refuse is left to it."""
    mean, variance, weight, bias, training, momentum, eps = arguments
    if not (_is_packed(x) and devices.is_free_to_read(x) and x.dim() == 2):
        return False
    rows, width = x.shape
    vectors = [one for one in (mean, variance, weight, bias) if one is not None]
    if mean is None or variance is None:
        has_moments = training and mean is variance
    else:
        has_moments = not (mean.requires_grad or variance.requires_grad)
    return (
        rows > 1
        and width > 1
        and has_moments
        and x.dtype in (torch.float32, torch.bfloat16)
        and all(_is_per_feature(one, width) for one in vectors)
        and type(training) is bool
        and type(momentum) is type(eps) is float
        and eps > 0
        and selection.cpu_backend in dense.FASTER_ON
    )


def _is_packed(tensor: Tensor) -> bool:
    return is_plain_dense(tensor) and tensor.is_contiguous()


def _is_per_feature(vector: Tensor, width: int) -> bool:
    return (
        _is_packed(vector)
        and vector.dtype is torch.float32
        and devices.is_host(vector)
        and vector.shape == (width,)
    )


def _torch_standardized(x: Tensor, mean: Any, variance: Any, *rest: Any) -> Tensor:
    weight, bias, training, eps = rest
    if training:
        mean = variance = None
    return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, training, eps=eps)


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    x, mean, variance, weight, _, training, eps, _, _ = call
    names = "x", "weight", "bias"
    if dense.needs_torchs_backward(grad):
        moments = mean, variance, mean, (variance + eps).rsqrt()
        mask = [name in wanted for name in names]
        found = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, *moments, training, eps, mask
        )
    else:
        found = kernels.standardize_backward(
            grad, x, mean, variance, weight, eps, training, "x" in wanted
        )
    return dict(zip(names, found, strict=True))


# In training the moments are those of `x`, and its gradient goes through them too.
_standardized = Operation(
    "standardized(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias,"
    " bool training, float eps) -> Tensor",
    kernel=lambda *arguments: kernels.standardize(*arguments[:5], arguments[6]),
    fallback=_torch_standardized,
    backward=_backward,
    needs=dict.fromkeys(("x", "weight", "bias"), "x mean variance weight"),
)
