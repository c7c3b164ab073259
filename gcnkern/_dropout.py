"""The public dropout functions."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache, _checks
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import coo_parts
from gcnkern._ops import dropout as ops


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    As `torch.nn.functional.dropout`, but `x` may be sparse. The CPU's masks follow
    `torch.manual_seed`, but are not the ones that torch would draw.
    """
    return _drop(x, p, False, inplace) if _is_active(x, p, training) else x


def relu_dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout(x.relu(), p, training)` in one pass, with the same arguments, mask and errors.

    As with `relu`, the backward pass needs the result, which must not be changed in place.
    """
    if _is_active(x, p, training):
        return _drop(x, p, True, False)
    return (x.coalesce() if x.layout is torch.sparse_coo else x).relu()


def _is_active(x: Any, p: float, training: bool) -> bool:
    if not isinstance(x, (Tensor, torch.fx.Proxy)):
        _checks.check_tensor(x, "x")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return training and p != 0


def _drop(x: Tensor, p: float, relu: bool, inplace: bool) -> Any:
    if not isinstance(x, Tensor) or x.is_nested:
        return ops.dropout(x, p, relu, inplace)
    _checks.check_float(x, "x")
    if x.layout is torch.strided:
        return ops.dropout(x, float(p), relu, inplace)
    learns = x.requires_grad and torch.is_grad_enabled()
    if inplace and learns:
        raise ValueError("a sparse x that requires gradients cannot be dropped with inplace=True")
    if x.layout is torch.sparse_coo and (relu or learns or _repeats_entries(x)):
        # Repeated entries are one element, and autograd needs values().
        x = x.copy_(x.coalesce()) if inplace else x.coalesce()
    values = coo_parts(x)[1] if x.layout is torch.sparse_coo and not learns else x.values()
    values = ops.dropout(values, float(p), relu, inplace)
    return x if inplace else _with_values(x, values)


def _repeats_entries(x: Tensor) -> bool:
    if x.is_coalesced():
        return False
    if devices.is_capturing(x):
        raise ValueError("a capture cannot look for repeated entries in x; coalesce x beforehand")
    indices, values = coo_parts(x)
    owners = indices.untyped_storage(), _repeats_entries  # the layers keep a Graph for the first
    return _cache.recall(
        owners, None, (indices,), lambda: len(coo_parts(x.coalesce())[1]) < len(values)
    )


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    """On the very indices of `x`, by which the layers find the pattern that they prepared."""
    if x.layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            coo_parts(x)[0], values, x.shape, check_invariants=False, is_coalesced=x.is_coalesced()
        )
    by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())
    return torch.sparse_compressed_tensor(
        *indices, values, x.shape, layout=x.layout, device=x.device, check_invariants=False
    )
