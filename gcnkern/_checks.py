"""Argument checks that several entry points share. Each error names the argument and its value."""

import operator
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gcnkern._backend.torch_internals import is_tracing

MAX_SIZE = 2**31 - 1
FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int64, torch.int32)
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_plain_dense(x: Any) -> bool:
    return type(x) in PLAIN_TENSORS and x.layout is torch.strided and not x.is_nested


def check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def check_integer(value: Any, name: str, least: int) -> int:
    """Returns `value` as an int; a traced size stays symbolic."""
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        return cast(int, value)
    try:
        number = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(number, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return cast(int, number)


def check_size(size: int, name: str) -> None:
    # Comparing a traced size would bound it. The op that sorts the edges has its own check.
    if not is_tracing() and size > MAX_SIZE:
        raise ValueError(f"{name} is {size}, above the limit of 2**31 - 1 = {MAX_SIZE}")


def check_device(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device} but {other_name} is on {other.device}")


def check_float(x: Tensor, name: str) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def check_features(x: Any, name: str = "x") -> None:
    if not (isinstance(x, Tensor) and x.layout is torch.strided and x.dtype in FLOAT_DTYPES):
        check_tensor(x, name)
        check_float(x, name)
    if x.dim() < 2:
        raise ValueError(f"{name} must have shape [..., nodes, features], got {list(x.shape)}")


def check_extent(x: Tensor, dim: int, what: str, owner: str, expected: int) -> None:
    if x.shape[dim] != expected:
        raise ValueError(
            f"x has {x.shape[dim]} {what} (shape {list(x.shape)}) but {owner} {expected}"
        )


def check_indices(indices: Any, name: str) -> None:
    check_tensor(indices, name)
    if indices.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {indices.dtype}")


def count_of(indices: Tensor, name: str) -> int:
    """The largest index plus one."""
    count = max(int(indices.max()) + 1, 0) if indices.shape[-1] else 0
    check_size(count, name)
    return count


def first_outside(indices: Tensor, allowed: range) -> int | None:
    """The least or else the greatest of `indices`, if it is not allowed."""
    extremes = map(int, torch.aminmax(indices)) if indices.numel() else ()
    return next((index for index in extremes if index not in allowed), None)


def check_range(lists: Iterable[Tensor], counts: Iterable[int], name: str) -> None:
    for indices, nodes in zip(lists, counts, strict=True):
        if (index := first_outside(indices, range(nodes))) is not None:
            raise IndexError(f"{name} holds the index {index}, out of range for {nodes} nodes")


def as_real_tensor(value: Any, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes a tensor, an array, a number or a list. Gradients reach the tensors in a list too."""
    if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
        items = [as_real_tensor(item, name, dtype, device) for item in value]
        if any(item.numel() != 1 for item in items):
            raise ValueError(f"each item of {name} must be one number, got {value!r}")
        return torch.stack([item.reshape(()) for item in items])
    if isinstance(value, Tensor):
        check_tensor(value, name)
        if not value.is_complex():
            return value.to(device, dtype)
    else:
        try:
            if not isinstance(value, (np.ndarray, np.generic)):
                return torch.tensor(value, dtype=dtype, device=device)
            if not np.iscomplexobj(value):
                # torch refuses a reversed array, but not its copy.
                return torch.as_tensor(value.copy(), dtype=dtype, device=device)
        except (TypeError, ValueError):
            pass
    raise TypeError(f"{name} must hold real numbers, got {value!r}")


def check_edge_index(edge_index: Any, name: str = "edge_index") -> Tensor:
    """Returns the plain [2, E] tensor, which PyG's EdgeIndex wraps."""
    check_indices(edge_index, name)
    if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor"):
        edge_index = edge_index.as_tensor()
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"{name} must have shape [2, edges], got {list(edge_index.shape)}")
    return edge_index


def check_weight(weight: Any, name: str, like: Tensor, with_heads: bool = False) -> None:
    """`like` has one element for each edge."""
    check_tensor(weight, name)
    if weight.dtype not in FLOAT_DTYPES and (weight.is_complex() or weight.is_floating_point()):
        raise TypeError(f"{name} must hold real numbers of 16 bits or more, got {weight.dtype}")
    edges, shape = like.shape[0], weight.shape
    fits = len(shape) == 1 or (len(shape) == 2 and (with_heads or shape[1] == 1))
    if not fits or shape[0] != edges:
        other = f" or [{edges}, heads]," if with_heads else ""
        raise ValueError(
            f"{name} must have shape [{edges}], one value for each edge,{other} got {list(shape)}"
        )
    check_device(weight, name, like, "the graph")
