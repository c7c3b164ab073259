"""Reading a call's features, and multiplying them by a layer's weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import bare_weights
from gcnkern._graph import reuse
from gcnkern._ops import dense, products
from gcnkern._ops.dense import is_autocasting
from gcnkern._ops.fallback import moved_dim
from gcnkern.nn._conv import Conv
from gcnkern.nn._linear import LazyLinear, is_lazy


def read_features(
    layer: Conv, x: Any, linears: Sequence[Any], allows_bias: bool = False
) -> tuple[Tensor, list[Tensor] | None]:
    """Checks `x`, sizes lazy weights, and puts the nodes at dimension -2.

    Also returns the weights of `linears`, or None if these must be called to have their effect.
    """
    if not isinstance(x, Tensor) or x.dtype not in _checks.FLOAT_DTYPES or x.dim() != 2:
        _check_unless_matrix(layer, x)
    weights = bare_weights(linears, layer._linear_forward, allows_bias)
    if weights is None:
        for linear in linears:
            if isinstance(linear, LazyLinear) or any(map(is_lazy, linear.parameters(False))):
                linear(torch.empty(0, x.shape[-1], dtype=x.dtype, device=x.device))
        weights = bare_weights(linears, layer._linear_forward, allows_bias)
    if weights is not None:
        _check_against_weight(x, weights[0])
    if layer.node_dim == -2 or layer.node_dim == x.dim() - 2:
        return x, weights
    if not -x.dim() <= layer.node_dim < x.dim() - 1 or layer.node_dim == -1:
        raise ValueError(f"node_dim={layer.node_dim} does not fit x of shape {list(x.shape)}")
    return moved_dim(x, layer.node_dim, -2), weights


def restore_node_dim(layer: Conv, out: Tensor) -> Tensor:
    return out if layer.node_dim in (-2, out.dim() - 2) else moved_dim(out, -2, layer.node_dim)


def _check_unless_matrix(layer: Conv, x: Any) -> None:
    if isinstance(x, (tuple, list)):
        raise ValueError(
            f"x is a {type(x).__name__}, but {type(layer).__name__} takes one tensor: it does not"
            " support bipartite message passing"
        )
    if isinstance(x, Tensor) and x.layout is not torch.strided:
        _checks.check_float(x, "x")
        raise ValueError(f"a sparse x must have shape [nodes, features], got {list(x.shape)}")
    _checks.check_features(x)


def _check_against_weight(x: Tensor, weight: Tensor) -> None:
    _checks.check_extent(x, -1, "features", "in_channels is", weight.shape[1])
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device} but the layer is on {weight.device}")
    if x.dtype is not weight.dtype and not is_autocasting(x):
        raise TypeError(f"x is {x.dtype} but the layer's weights are {weight.dtype}")


def autocast_dtype(x: Tensor, *operands: Tensor | None) -> torch.dtype:
    """PyG's dtype under autocast: that of its dense product, promoted by what it meets later."""
    dtype = x.dtype if x.dtype is torch.float64 else torch.get_autocast_dtype(x.device.type)
    for operand in operands:
        if operand is not None:
            dtype = torch.promote_types(dtype, operand.dtype)
    return dtype


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, through the sparse product if `x` is sparse."""
    if x.layout is torch.strided:
        return dense.linear(x, weight, bias)
    operator = reuse.of_sparse(x, "x").operator_in(accumulation_dtype(weight.dtype))
    return products.spmm(operator, weight.t(), bias=products.as_bias(bias, weight))


def as_dense(x: Tensor) -> Tensor:
    # Compiled by torch 2.10 or 2.11, to_dense() gives a dense tensor no gradient.
    return x if x.layout is torch.strided else x.to_dense()
