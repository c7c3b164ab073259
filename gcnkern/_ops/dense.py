"""The layers' dense product: on the CPU our own for float32 weights, and otherwise torch's.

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

# Weights up to the first size gain on any input, and those up to the second on some.
_SMALL_WEIGHTS, _MOST_WEIGHTS = 2**16, 2**22
_FEWEST_ROWS = 512
# torch is quick with a single output, and very slow in bfloat16.
_FEWEST_INPUTS_OF_ONE_OUTPUT = 2**21
_FEWEST_ROUNDED_PRODUCTS = 2**17
# Narrower terms are multiplied as one joined matrix.
NARROWEST_TERM = 8
# The instruction sets on which the kernel has been timed against torch's BLAS.
FASTER_ON = ("avx512", "avx2")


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
    rounds, size = is_autocasting(x), weight.numel()
    if not ((_may_round(x) if rounds else x.dtype is torch.float32) and _takes(x, weight)):
        return False
    if is_dynamo_compiling():
        return size <= _SMALL_WEIGHTS and weight.shape[0] > 1
    rows = x.numel() // x.shape[-1]
    if rounds:
        return rows * size >= _FEWEST_ROUNDED_PRODUCTS and size <= _MOST_WEIGHTS
    if rows < _FEWEST_ROWS or size > _MOST_WEIGHTS:
        return False
    if weight.shape[0] == 1:
        return x.numel() >= _FEWEST_INPUTS_OF_ONE_OUTPUT
    return size <= _SMALL_WEIGHTS or kernels.outruns_blas(x, size // x.shape[-1])


def suits(x: Tensor, weight: Tensor, count: int) -> bool:
    """Whether a layer's fused kernel takes `x`, and `count` weights like this one."""
    return (
        x.dtype is torch.float32
        and _takes(x, weight)
        and weight.shape[0] > 1
        and weight.numel() * count <= _SMALL_WEIGHTS
        and not is_autocasting(x)
    )


def _takes(x: Tensor, weight: Tensor) -> bool:
    """Exported programs and dispatch modes get torch's product, which their tools know."""
    return (
        weight.dtype is torch.float32
        and (not torch.compiler.is_exporting() if is_dynamo_compiling() else mode_of(x) is EAGER)
        and type(x) in PLAIN_TENSORS
        and x.layout is torch.strided
        and x.numel() > 0
        and weight.numel() > 0
        and selection.cpu_backend in FASTER_ON
        and devices.is_host(x)
    )


def _may_round(x: Tensor) -> bool:
    """With AVX-512, torch has fast products in bfloat16, and often instructions for them."""
    return (
        torch.get_autocast_dtype("cpu") is torch.bfloat16
        and x.dtype in (torch.float32, torch.bfloat16)
        and selection.cpu_backend == "avx2"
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


def own_linear(x: Tensor, weight: Tensor, bias: Tensor | None, x_terms: int, y_terms: int) -> Any:
    """Only where `is_faster`. A transposed weight is not copied, and neither is its gradient."""
    rounds, transposed = is_autocasting(x), not weight.is_contiguous()
    operands = weight.t() if transposed else weight, bias
    if rounds:  # the kernel converts no stacks
        return split(_product(join(x, x_terms), *operands, 0, 0, transposed, True), y_terms)
    return _product(x, *operands, x_terms, y_terms, transposed, False)


def _torch_product(x: Tensor, matrix: Tensor, bias: Any, *options: Any) -> Tensor:
    x_terms, y_terms, transposed, rounds = options
    operands = [join(x, x_terms), matrix.t() if transposed else matrix, bias]
    if rounds:
        operands = [one if one is None else one.bfloat16() for one in operands]
    return split(torch.nn.functional.linear(*operands), y_terms)


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    x, matrix, _, x_terms, y_terms, transposed, _, _, _ = call
    names = "x", "matrix", "bias"
    if not needs_torchs_backward(grad):
        operands = or_blank(x, grad), or_blank(matrix, grad), x_terms, y_terms, transposed
        found = kernels.dense_backward(grad, *operands, *(name in wanted for name in names))
        return dict(zip(names, found, strict=True))
    grad = join(grad, y_terms)
    rows = grad.reshape(-1, grad.shape[-1])
    gradients = {"bias": "bias" in wanted and rows.sum(0)}
    if "x" in wanted:
        weight = matrix.t() if transposed else matrix
        gradients["x"] = split(grad @ weight.to(grad.dtype), x_terms)
    if "matrix" in wanted:
        inputs = join(x, x_terms).reshape(rows.shape[0], -1).to(grad.dtype)
        gradients["matrix"] = inputs.t() @ rows if transposed else rows.t() @ inputs
    return gradients


# Each stack is contiguous, with its terms apart.
_product = Operation(
    "dense(Tensor x, Tensor matrix, Tensor? bias, int x_terms, int y_terms,"
    " bool transposed=False, bool rounds=False) -> Tensor",
    kernel=kernels.dense,
    fallback=_torch_product,
    backward=_backward,
    needs={"x": "matrix", "matrix": "x"},
)
