"""What runs in place of each of torch's functions.

A handler takes the function's arguments. It gives the result, or the reason why torch must compute
it, or None for a call that is not of our kind. torch raises every error itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gcnkern._backend import devices, selection
from gcnkern._backend.kernels import accumulation_dtype, cast
from gcnkern._backend.torch_internals import entries_of
from gcnkern._checks import FLOAT_DTYPES, INDEX_DTYPES, PLAIN_TENSORS, is_plain_dense
from gcnkern._dropout import dropout
from gcnkern._graph import reuse, sparse_input
from gcnkern._ops import batch_norm, dense, pooling, products, softplus
from gcnkern._scope import originals

# Below these, the Python around a kernel costs more than the kernel saves.
FEWEST_PRODUCTS = 2**12  # entries times features
FEWEST_DENSE_PRODUCTS = 2**21  # torch takes as long for a few outputs as for 32
FEWEST_POOLED = 2**16
FEWEST_STANDARDIZED = 2**16
FEWEST_ACTIVATED = 2**17
FEWEST_DROPPED = 2**11

_SMALL = "too small to gain"
_AS_FAST = "torch's is as fast at this size, dtype or device"


def obstacle_to_kernels(x: Tensor) -> str | None:
    if x.dtype not in FLOAT_DTYPES:
        return f"the features are {x.dtype}"
    if not devices.has_values(x):
        return "it ran under a tracer, torch.func, a dispatch mode or CUDA graph capture"
    return None if selection.is_native(x) else f"there are no native kernels for {x.device}"


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not (
        is_plain_dense(weight) and weight.dim() == 2 and (bias is None or is_plain_dense(bias))
    ):
        return None
    if not is_plain_dense(input):
        fits = bias is None or dense.is_plain_bias(bias, weight)
        out = _product(input, weight.t()) if fits else None
        return out + bias.to(out.dtype) if type(out) is Tensor and bias is not None else out
    if input.dim() < 2 or (input.shape[-1], input.device) != (weight.shape[1], weight.device):
        return None
    if not (_gains(input, weight) and (bias is None or dense.is_plain_bias(bias, weight))):
        return _AS_FAST
    return dense.own_linear(input, weight, bias, 0, 0)


def _gains(x: Tensor, weight: Tensor) -> bool:
    is_large = x.numel() * max(weight.shape[0], 32) >= FEWEST_DENSE_PRODUCTS
    return (is_large or dense.is_autocasting(x)) and dense.is_faster(x, weight)


def _matmul(input: Any, other: Any = None, **options: Any) -> Any:
    if options or not (type(input) in PLAIN_TENSORS and type(other) in PLAIN_TENSORS):
        return None
    if other.is_nested or other.dim() != 2:
        return None
    if other.layout is torch.strided:
        return _linear(input, other.t()) if is_plain_dense(input) else _product(input, other)
    out = _product(other, input.t(), True) if is_plain_dense(input) and input.dim() == 2 else None
    if type(out) is not Tensor:
        return out
    return out.t() if other.layout is torch.sparse_coo else out.t().contiguous()  # torch's strides


def _mm(input: Any, mat2: Any = None, *rest: Any, **options: Any) -> Any:
    is_matrix = type(input) in PLAIN_TENSORS and input.dim() == 2
    return _matmul(input, mat2) if is_matrix and not (rest or options) else None


def _addmm(input: Any, mat1: Any = None, mat2: Any = None, *rest: Any, **scales: Any) -> Any:
    """A product plus a bias, or GCNII's, which adds its own left side."""
    beta, alpha = scales.pop("beta", 1), scales.pop("alpha", 1)
    if rest or scales or not all(map(is_plain_dense, (input, mat1, mat2))):
        return None
    if (mat1.dim(), mat2.dim()) != (2, 2) or not {type(beta), type(alpha)} <= {int, float}:
        return None
    if input.dim() == beta == alpha == 1:
        return _linear(mat1, mat2.t(), input)
    is_square = mat2.shape == (mat1.shape[1],) * 2 and mat2.device == mat1.device
    if input is not mat1 or not is_square or alpha == 0:  # torch then ignores the product's NaN
        return None
    if not _gains(input, mat2):
        return _AS_FAST
    identity = torch.eye(len(mat2), dtype=mat2.dtype, device=mat2.device)
    return dense.own_linear(input, identity.mul_(beta).add(mat2, alpha=alpha).t(), None, 0, 0)


def _sparse_mm(sparse: Any, dense: Any, *rest: Any, **options: Any) -> Any:
    if rest or options:
        return "it has a `reduce` argument"
    return _product(sparse, dense, may_learn=True) if is_plain_dense(dense) else None


def _product(matrix: Any, x: Tensor, transposes: bool = False, may_learn: bool = False) -> Any:
    if type(matrix) not in PLAIN_TENSORS or matrix.layout not in sparse_input.LAYOUTS:
        return None
    if (matrix.dim(), matrix.dense_dim(), x.dim()) != (2, 0, 2) or matrix.device != x.device:
        return None
    dtype = x.dtype
    if dense.is_autocasting(x) and {matrix.dtype, dtype} <= set(FLOAT_DTYPES) - {torch.float64}:
        dtype = torch.get_autocast_dtype(x.device.type)
    elif matrix.dtype is not dtype:
        return None
    if matrix.shape[not transposes] != x.shape[0]:
        return None
    may_learn = may_learn and matrix.layout is torch.sparse_coo and matrix.is_coalesced()
    if matrix.requires_grad and torch.is_grad_enabled() and not may_learn:
        return "the matrix learns, and torch gives its gradient in another form"
    if entries_of(matrix) * x.shape[1] < FEWEST_PRODUCTS:
        return _SMALL
    if reason := obstacle_to_kernels(x):
        return reason
    try:
        operator = reuse.of_sparse(matrix, "the matrix").operator_in(accumulation_dtype(x.dtype))
    except (IndexError, ValueError) as error:
        return str(error)
    return cast(products.spmm(operator.t() if transposes else operator, x), dtype)


def _scatter_add(target: Any, dim: Any, index: Any, src: Any) -> Any:
    return _pool(target, dim, index, src, "sum")


def _scatter_reduce(
    target: Any, dim: Any, index: Any, src: Any, reduce: Any, *, include_self: Any = True
) -> Any:
    is_extreme = reduce in ("amax", "amin") and not include_self
    return _pool(target, dim, index, src, reduce[1:]) if is_extreme else None


def _pool(target: Any, dim: Any, index: Any, x: Any, reduction: str) -> Any:
    """PyG's pools scatter whole rows, by an index that is expanded along the features."""
    if not (is_plain_dense(x) and is_plain_dense(index) and is_plain_dense(target)) or x.dim() != 2:
        return None
    is_by_rows = dim in (0, -2) and index.shape == x.shape and index.stride(1) == 0
    fits = (target.shape[1:], target.dtype, target.device) == (x.shape[1:], x.dtype, x.device)
    if not (is_by_rows and fits and index.dtype in INDEX_DTYPES and index.device == x.device):
        return None
    if reason := _SMALL if x.numel() < FEWEST_POOLED else obstacle_to_kernels(x):
        return reason
    if reduction != "sum" and target.requires_grad:
        return "the tensor that it writes to needs a gradient"
    try:
        operator = pooling.operator_of(index[:, 0], target.shape[0], x.dtype)
    except IndexError as error:
        return str(error)
    if reduction == "sum":
        return target.add_(products.spmm(operator, x))
    return target.copy_(pooling.extremum(operator, x, target.clone(), reduction == "min"))


def _batch_norm(input: Any, running_mean: Any, running_var: Any, **options: Any) -> Any:
    """torch hands over every option, by name."""
    names = "weight", "bias", "training", "momentum", "eps"
    arguments: Any = input, running_mean, running_var, *map(options.get, names)
    if input.numel() < FEWEST_STANDARDIZED or not batch_norm.suits(*arguments):
        return _AS_FAST
    return batch_norm.batch_norm(*arguments)


def _softplus(input: Any, beta: Any = 1, threshold: Any = 20, **options: Any) -> Any:
    if options or not (is_plain_dense(input) and {type(beta), type(threshold)} <= {int, float}):
        return None
    if input.numel() < FEWEST_ACTIVATED or not softplus.suits(input, beta, threshold):
        return _AS_FAST
    return softplus.softplus(input, float(beta), float(threshold))


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    if type(input) not in PLAIN_TENSORS or type(p) is not float or not (training and 0 < p < 1):
        return None
    # torch's result has the strides of its input, on which a later view may rely.
    if not (is_plain_dense(input) and input.is_contiguous() and devices.is_host(input)):
        return "the features are not a contiguous tensor on the CPU"
    reason = _SMALL if input.numel() < FEWEST_DROPPED else obstacle_to_kernels(input)
    return reason or dropout(input, p, True, inplace)


def dropout_module(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A module's dropout needs no mode. It is ours in each call, so a checkpoint repeats it."""
    x: Any = args[0] if len(args) == 1 and not kwargs else None
    suits = isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES
    suits = suits and (x.layout is not torch.strided or x.is_contiguous())
    if suits and originals.is_torchs_dropout(module.__class__):
        return dropout(x, module.p, module.training, module.inplace)
    return forward(*args, **kwargs)


Handlers = dict[Any, tuple[str, Callable[..., Any]]]  # with the name that `report` shows

HANDLERS: Handlers = {
    functional.linear: ("F.linear", _linear),
    torch.sparse.mm: ("torch.sparse.mm", _sparse_mm),
    torch.mm: ("torch.mm", _mm),
    Tensor.mm: ("torch.mm", _mm),
    torch.matmul: ("torch.matmul", _matmul),
    Tensor.matmul: ("torch.matmul", _matmul),
    torch.addmm: ("torch.addmm", _addmm),
    Tensor.addmm: ("torch.addmm", _addmm),
    functional.batch_norm: ("F.batch_norm", _batch_norm),
    functional.softplus: ("F.softplus", _softplus),
    Tensor.scatter_add_: ("scatter_add_", _scatter_add),
    Tensor.scatter_reduce_: ("scatter_reduce_", _scatter_reduce),
}
WITH_DROPOUT: Handlers = HANDLERS | {functional.dropout: ("F.dropout", _dropout)}
