"""Reads torch's and SciPy's sparse matrices as edge lists, trusting none of their indices."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gcnkern._backend import devices
from gcnkern._backend.torch_internals import coo_parts, refuse_if
from gcnkern._checks import check_range, check_size
from gcnkern._ops.pattern import Ends, Pattern, build_pattern

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def torch_parts(matrix: Any, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The two index tensors as the layout stores them, and the values."""
    if not isinstance(matrix, Tensor) or matrix.layout not in LAYOUTS:
        found = f"layout {matrix.layout}" if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(f"{name} must be a sparse COO, CSR or CSC tensor, got {found}")
    if matrix.dim() != 2 or matrix.dense_dim() != 0:
        raise ValueError(
            f"{name} must be a matrix with two sparse dimensions, got shape {list(matrix.shape)}"
            f" of which {matrix.dense_dim()} dense"
        )
    if matrix.layout is not torch.sparse_coo:
        values = matrix.values()
        # Dynamo crashes on a view of a compressed tensor.
        values = values if values.requires_grad else values.detach()
        if matrix.layout is torch.sparse_csr:
            return matrix.crow_indices(), matrix.col_indices(), values
        return matrix.ccol_indices(), matrix.row_indices(), values
    if matrix.requires_grad:
        # torch differentiates the values of a coalesced tensor only.
        if not matrix.is_coalesced() and devices.has_values(matrix):
            # Coalescing would merge an index that is out of range into an entry of the next row.
            check_range(coo_parts(matrix)[0], matrix.shape, name)
        matrix = matrix.coalesce()
    indices, values = coo_parts(matrix)
    return indices[0], indices[1], matrix.values() if matrix.requires_grad else values


def torch_ends(matrix: Tensor, first: Tensor, second: Tensor, name: str) -> Ends:
    check_size(max(matrix.shape), f"the size of {name}")
    if matrix.layout is torch.sparse_csc:
        return _expand_offsets(first, matrix.shape[1], second, name), second
    if matrix.layout is torch.sparse_csr:
        first = _expand_offsets(first, matrix.shape[0], second, name)
    return second, first


def _expand_offsets(offsets: Tensor, count: int, indices: Tensor, name: str) -> Tensor:
    entries = indices.shape[0]
    check_size(entries, f"the number of entries in {name}")
    if offsets.shape != (count + 1,):
        raise ValueError(f"{name} needs {count + 1} offsets, got shape {list(offsets.shape)}")
    is_bad = (offsets[0] != 0) | (offsets[-1] != entries) | (offsets[1:] < offsets[:-1]).any()
    message = f"the offsets of {name} must rise from 0 to its {entries} entries"
    if not devices.may_wait(is_bad):
        refuse_if(is_bad, message, may_wait=False)
    elif is_bad:
        raise ValueError(f"{message}, got {offsets}")
    return torch.repeat_interleave(offsets.diff(), output_size=entries).to(indices.dtype)


def scipy_parts(matrix: Any) -> tuple[Pattern, Tensor]:
    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"matrix must be a SciPy sparse matrix, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two dimensions, got shape {matrix.shape}")
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"matrix must hold real numbers, got {matrix.dtype}")
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    check_size(max(shape), "the size of matrix")
    rows, columns, data = _scipy_entries(matrix)
    if rows.dim() != 1 or rows.shape != columns.shape:
        raise ValueError(
            f"matrix has row indices of shape {list(rows.shape)} but column indices of shape"
            f" {list(columns.shape)}"
        )
    is_wide = data.dtype.kind == "f" and data.dtype.itemsize >= 8
    values = torch.from_numpy(data.astype(np.float64 if is_wide else np.float32))
    return build_pattern((columns, rows), shape, "matrix"), values


def _scipy_entries(matrix: Any) -> tuple[Tensor, Tensor, Any]:
    """SciPy's own conversion of a compressed matrix writes out of bounds on wrong offsets."""
    if matrix.format in ("csr", "csc", "bsr"):
        lines = matrix.shape[matrix.format == "csc"] // getattr(matrix, "blocksize", (1, 1))[0]
        offsets = _index_tensor(matrix.indptr)
        used = max(int(offsets.flatten()[-1]), 0) if offsets.numel() else 0
        minor, data = _index_tensor(matrix.indices[:used]), matrix.data[:used]
        major = _expand_offsets(offsets, lines, minor, "matrix")
        if matrix.format != "bsr":
            return (major, minor, data) if matrix.format == "csr" else (minor, major, data)
    coo = matrix.tocoo()
    return _index_tensor(coo.row), _index_tensor(coo.col), coo.data


def _index_tensor(indices: Any) -> Tensor:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"the indices of matrix must be integers, got {indices.dtype}")
    return torch.from_numpy(indices.astype(np.int64))
