"""The layers' dense product: on the CPU our own for small float32 weights, and otherwise torch's.

Either side may be a stack [terms, ..., nodes, width], which stands for its terms joined along the
width. Zero terms means a plain tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gcnkern._backend import devices, kernels, selection
from gcnkern._backend.torch_internals import (
    EAGER,
    TORCH_ONLY,
    TRANSFORMED,
    is_any_autocast_enabled,
    mode_of,
)
from gcnkern._checks import PLAIN_TENSORS
from gcnkern._ops.define import Operation, or_blank
from gcnkern._ops.fallback import moved_dim

# Larger weights leave the cache, and fewer rows do not repay packing them.
_MOST_WEIGHTS = 2**16
_FEWEST_ROWS = 512
_WEIGHTS_PER_ROW = 32
_FEWEST_OUTPUTS = 2
# Narrower terms are multiplied as one joined matrix.
NARROWEST_TERM = 8
# The instruction sets on which the kernel has been timed against torch's BLAS.
_FASTER_ON = ("avx512", "avx2")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if is_faster(x, weight) and (bias is None or is_plain_bias(bias, weight)):
        return own_linear(x, weight, bias, 0, 0)
    return torch.nn.functional.linear(x, weight, bias)


def is_plain_bias(bias: Tensor, weight: Tensor) -> bool:
    """The kernels add one number to each output. torch would also broadcast and promote."""
    return bias.dtype is weight.dtype and bias.shape == (weight.shape[0],)


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether the product by itself repays a call of ours. One compiled graph serves any rows."""
    fewest_rows = max(_FEWEST_ROWS, weight.numel() // _WEIGHTS_PER_ROW)
    return suits(x, weight, 1) and (is_dynamo_compiling() or x.numel() >= fewest_rows * x.shape[-1])


def suits(x: Tensor, weight: Tensor, count: int) -> bool:
    """Whether the kernel takes `x`, and `count` weights like this one.

    Exported programs and dispatch modes get torch's product, which their tools know.
    """
    return (
        x.dtype is weight.dtype is torch.float32
        and (not torch.compiler.is_exporting() if is_dynamo_compiling() else mode_of(x) is EAGER)
        and type(x) in PLAIN_TENSORS
        and x.layout is torch.strided
        and x.numel() > 0
        and weight.numel() * count <= _MOST_WEIGHTS
        and weight.shape[0] >= _FEWEST_OUTPUTS
        and selection.cpu_backend in _FASTER_ON
        and not (is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"))
        and devices.is_host(x)
    )


def is_autocasting(x: Tensor) -> bool:
    return is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def may_overflow(x: Tensor) -> bool:
    """In float16 a layer takes its products in PyG's order, as another may overflow sooner."""
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype
    return dtype is torch.float16


def join(stack: Tensor, terms: int) -> Tensor:
    if not terms:
        return stack
    moved = moved_dim(stack, 0, -2)
    return moved.reshape(*moved.shape[:-2], terms * moved.shape[-1])


def split(joined: Tensor, terms: int) -> Tensor:
    if not terms:
        return joined
    return moved_dim(joined.reshape(*joined.shape[:-1], terms, joined.shape[-1] // terms), -2, 0)


def needs_torchs_backward(grad: Tensor) -> bool:
    """The native backward passes have no derivatives of their own."""
    return torch.is_grad_enabled() or mode_of(grad) in (TRANSFORMED, TORCH_ONLY)


def _torch_linear(x: Tensor, matrix: Tensor, bias: Any, x_terms: int, y_terms: int) -> Tensor:
    return split(torch.nn.functional.linear(join(x, x_terms), matrix, bias), y_terms)


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    x, matrix, _, x_terms, y_terms, _, _ = call
    if needs_torchs_backward(grad):
        grad = join(grad, y_terms)
        rows = grad.reshape(-1, grad.shape[-1])
        return {
            "x": "x" in wanted and split(grad @ matrix, x_terms),
            "matrix": "matrix" in wanted and rows.t() @ join(x, x_terms).reshape(rows.shape[0], -1),
            "bias": "bias" in wanted and rows.sum(0),
        }
    names = "x", "matrix", "bias"
    operands = or_blank(x, grad), or_blank(matrix, grad), x_terms, y_terms
    found = kernels.dense_backward(grad, *operands, *(name in wanted for name in names))
    return dict(zip(names, found, strict=True))


# Only where `is_faster`. Each stack is contiguous, with its terms apart.
own_linear = Operation(
    "dense(Tensor x, Tensor matrix, Tensor? bias, int x_terms, int y_terms) -> Tensor",
    kernel=kernels.dense,
    fallback=_torch_linear,
    backward=_backward,
    needs={"x": "matrix", "matrix": "x"},
)
