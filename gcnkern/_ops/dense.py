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
    HAS_BFLOAT16_PRODUCTS,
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
_WIDEST = 2**16  # each thread keeps a few hundred rows of this width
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
        return not rounds and size <= _SMALL_WEIGHTS and weight.shape[0] > 1
    rows = x.numel() // x.shape[-1]
    if size > _SMALL_WEIGHTS and max(weight.shape) > _WIDEST:
        return False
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
    """Where the processor multiplies in bfloat16, torch is faster."""
    return (
        torch.get_autocast_dtype("cpu") is torch.bfloat16
        and x.dtype in (torch.float32, torch.bfloat16)
        and not HAS_BFLOAT16_PRODUCTS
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
    if is_autocasting(x):
        return split(rounded_linear(join(x, x_terms), weight, bias, False), y_terms)
    return _product(*_operands(x, weight), bias, x_terms, y_terms, not weight.is_contiguous())


def rounded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, widens: bool) -> Any:
    """Autocast's numbers, where `is_faster`. They are stored as float32 if it `widens`."""
    (x, matrix), transposed = _operands(x, weight), not weight.is_contiguous()
    if not torch.is_grad_enabled():
        return kernels.dense_rounded(x, matrix, bias, transposed, widens, False)[0]
    return _Rounded.apply(x, matrix.clone(), bias, transposed, widens)[0]


def _operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """torch saves the copy that flattening a strided `x` makes, so the caller may edit `x`."""
    return x.contiguous(), weight if weight.is_contiguous() else weight.t()


class _Rounded(torch.autograd.Function):
    """Autocast saves the copies that it casts, so the caller may edit the operands afterwards.

    Our copy of `x` is a second result, through which higher derivatives reach `x`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Any, *options: bool) -> Any:
        ctx.transposed, ctx.shape, ctx.widens = options[0], x.shape, x.dtype is torch.float32
        needs_x = ctx.needs_input_grad[1]
        y, copy = kernels.dense_rounded(x, matrix, bias, *options, needs_x and ctx.widens)
        ctx.save_for_backward(x if needs_x and not ctx.widens else copy, matrix)
        ctx.set_materialize_grads(False)
        return y, copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, to_copy: Tensor | None) -> Any:
        if grad is None:
            return to_copy, None, None, None, None
        (x, matrix), flags = ctx.saved_tensors, ctx.needs_input_grad[:3]
        x = x if flags[1] else x.new_empty(ctx.shape)
        if needs_torchs_backward(grad):
            operands = grad.bfloat16(), x, matrix.bfloat16()
            to_x, *others = _torch_gradients(*operands, 0, 0, ctx.transposed, *flags)
        else:
            options = 0, 0, ctx.transposed, ctx.widens, *flags
            found = zip(kernels.dense_backward(grad, x, matrix, *options), flags, strict=True)
            to_x, *others = (one if is_wanted else None for one, is_wanted in found)
        return to_x if to_x is None or to_copy is None else to_x + to_copy, *others, None, None


def _torch_product(x: Tensor, matrix: Tensor, bias: Any, *options: Any) -> Tensor:
    x_terms, y_terms, transposed = options
    weight = matrix.t() if transposed else matrix
    return split(torch.nn.functional.linear(join(x, x_terms), weight, bias), y_terms)


def _torch_gradients(grad: Tensor, x: Tensor, matrix: Tensor, *options: Any) -> Any:
    x_terms, y_terms, transposed, to_x, to_matrix, to_bias = options
    grad = join(grad, y_terms)
    rows = grad.reshape(-1, grad.shape[-1])
    to_weight = rows.t() @ join(x, x_terms).reshape(rows.shape[0], -1) if to_matrix else None
    return (
        split(grad @ (matrix.t() if transposed else matrix), x_terms) if to_x else None,
        to_weight.t() if transposed and to_weight is not None else to_weight,
        rows.sum(0) if to_bias else None,
    )


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    x, matrix, _, *form, _, _ = call
    names = "x", "matrix", "bias"
    flags = [name in wanted for name in names]
    if needs_torchs_backward(grad):
        found = _torch_gradients(grad, x, matrix, *form, *flags)
    else:
        operands = or_blank(x, grad), or_blank(matrix, grad)
        found = kernels.dense_backward(grad, *operands, *form, False, *flags)
    return dict(zip(names, found, strict=True))


# Each stack is contiguous, with its terms apart.
_product = Operation(
    "dense(Tensor x, Tensor matrix, Tensor? bias, int x_terms, int y_terms,"
    " bool transposed=False) -> Tensor",
    kernel=kernels.dense,
    fallback=_torch_product,
    backward=_backward,
    needs={"x": "matrix", "matrix": "x"},
)
