"""The saved form of a Graph: its edge list, so that the kernels' layout is free to change."""

import weakref
import zlib
from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache, _checks
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, build_pattern

FORMAT_VERSION = 1
_FIELDS = {"version", "shape", "edge_index", "checksum", "dtype", "weight", "diagonal", "kind"}
_KINDS = (None, "gcn_normalize", "laplacian", "scaled_laplacian")
# Each module holds its own copy of a Graph, but the edges are saved and sorted once for all.
_being_saved: weakref.WeakValueDictionary[Pattern, Tensor] = weakref.WeakValueDictionary()


def _checksum(state: dict[str, Any]) -> int:
    """Covers all but the numbers that learn, which another process may change during a save."""
    checksum = zlib.crc32(f"{state['shape'][0]} {state['shape'][1]} {state['kind']}".encode())
    numbers = "<f8" if state["dtype"] is torch.float64 else "<f4"
    for field, layout in (("edge_index", "<i4"), ("weight", numbers), ("diagonal", numbers)):
        tensor = state[field]
        if tensor is not None and not tensor.requires_grad:
            array = tensor.to("cpu", None if field == "edge_index" else state["dtype"]).numpy()
            checksum = zlib.crc32(array.astype(layout, order="C", copy=False).data, checksum)
    return checksum


def _storable(tensor: Tensor | None) -> Tensor | None:
    """A parameter stays itself, so a model saved with its graph still shares it on loading."""
    return tensor if tensor is None or tensor.is_leaf else tensor.detach().clone()


def pack(operator: Operator, weighted: bool, kind: str | None) -> dict[str, Any]:
    if (edge_index := _being_saved.get(operator.pattern)) is None:
        edge_index = _being_saved[operator.pattern] = torch.stack(operator.pattern.edges()[::-1])
    state = {
        "version": FORMAT_VERSION,
        "shape": operator.pattern.shape,
        "edge_index": edge_index,
        "dtype": accumulation_dtype(operator.weight.dtype),
        "weight": _storable(operator.weight) if weighted else None,
        "diagonal": _storable(operator.diagonal),
        "kind": kind,
    }
    return {**state, "checksum": _checksum(state)}


def unpack(state: Any) -> tuple[Pattern, torch.dtype, Tensor | None, Tensor | None, str | None]:
    """Validates `state`, and returns its pattern, dtype, weight, diagonal and kind."""
    version = state.get("version") if isinstance(state, dict) else None
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(
            f"the saved Graph has format version {version!r}, but this gcnkern reads"
            f" version {FORMAT_VERSION}; if the file is newer, upgrade gcnkern"
        )
    if state.keys() != _FIELDS:
        raise ValueError(f"the saved Graph has fields {list(state)}, not {sorted(_FIELDS)}")
    if not isinstance(state["shape"], tuple) or len(state["shape"]) != 2:
        raise ValueError(f"the saved shape must be a pair of sizes, got {state['shape']!r}")
    height, width = (_checks.check_integer(size, "the saved shape", 0) for size in state["shape"])
    _checks.check_size(max(height, width), "the saved shape")
    edge_index = _checks.check_edge_index(state["edge_index"], "the saved edge_index")
    _check_numbers(state, edge_index, height, width)
    # Before the sort, which would allocate for whatever size a damaged shape names.
    if type(state["checksum"]) is not int or state["checksum"] != _checksum(state):
        raise ValueError(
            "the saved Graph does not match its checksum: the file is damaged, or in torch's"
            " legacy format (_use_new_zipfile_serialization=False), which fills tensors too late"
        )
    arguments = edge_index, (height, width), "the saved edge_index"
    pattern = _cache.recall((edge_index,), state["shape"], (edge_index,), build_pattern, *arguments)
    return pattern, state["dtype"], state["weight"], state["diagonal"], state["kind"]


def _check_numbers(state: dict[str, Any], edge_index: Tensor, height: int, width: int) -> None:
    dtype, weight, diagonal, kind = (state[key] for key in ("dtype", "weight", "diagonal", "kind"))
    if dtype is not torch.float32 and dtype is not torch.float64:
        raise ValueError(f"the saved dtype must be float32 or float64, got {dtype!r}")
    if not isinstance(kind, str | None) or kind not in _KINDS:
        raise ValueError(f"the saved kind must be one of {_KINDS}, got {kind!r}")
    if kind is not None and (weight is None or height != width):
        raise ValueError(f"a saved result of {kind} must be square and have weights")
    if weight is not None:
        _checks.check_weight(weight, "the saved weight", edge_index[0])
        if accumulation_dtype(weight.dtype) is not dtype:
            raise ValueError(f"the saved weight is {weight.dtype} but the saved dtype is {dtype}")
    if diagonal is not None:
        _checks.check_tensor(diagonal, "the saved diagonal")
        _checks.check_device(diagonal, "the saved diagonal", edge_index, "the graph")
        if kind is None or diagonal.shape != (height,) or diagonal.dtype is not dtype:
            raise ValueError(
                f"the saved diagonal ({list(diagonal.shape)}, {diagonal.dtype}) does not fit a"
                f" graph of kind {kind} with {height} nodes in {dtype}"
            )
