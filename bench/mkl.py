"""MKL's inspector-executor product, from the optional package `mkl`. torch lacks the inspector."""

import ctypes
import weakref
from contextlib import suppress
from ctypes import c_float, c_int, c_void_p
from functools import cache
from importlib import metadata

import torch
from torch import Tensor

# From mkl_spblas.h and mkl_service.h.
_NOT_TRANSPOSED, _GENERAL, _ROW_MAJOR, _AGGRESSIVE, _GNU_THREADS = 10, 20, 101, 81, 3
_EXPECTED_CALLS = 100_000


class _Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


@cache
def library() -> ctypes.CDLL | None:
    """On torch's OpenMP threads, or None if it is not installed."""
    with suppress(metadata.PackageNotFoundError):
        (file,) = (one for one in metadata.files("mkl") or () if one.match("libmkl_rt.so.*"))
        mkl = ctypes.CDLL(str(file.locate()))
        mkl.MKL_Set_Threading_Layer(_GNU_THREADS)
        mkl.MKL_Set_Num_Threads(torch.get_num_threads())
        return mkl
    return None


class Product:
    """MKL inspects the float32 matrix once, in the first call. All calls must have one width."""

    def __init__(self, csr: Tensor) -> None:
        self._csr, self._handle, self._is_inspected = csr, c_void_p(), False
        offsets = csr.crow_indices()
        arrays = offsets, offsets[1:], csr.col_indices(), csr.values()
        _call("s_create_csr", ctypes.byref(self._handle), 0, *csr.shape, *arrays)
        weakref.finalize(self, _call, "destroy", self._handle)

    def __call__(self, x: Tensor) -> Tensor:
        return self.into(x.new_empty((self._csr.shape[0], x.shape[1])), x, 0)

    def into(self, y: Tensor, x: Tensor, beta: float) -> Tensor:
        """y = matrix @ x + beta * y."""
        handle, form, width = self._handle, (_Description(_GENERAL), _ROW_MAJOR), x.shape[1]
        if not self._is_inspected:
            _call("set_mm_hint", handle, _NOT_TRANSPOSED, *form, width, _EXPECTED_CALLS)
            _call("set_memory_hint", handle, _AGGRESSIVE)
            _call("optimize", handle)
            self._is_inspected = True
        operands = x, width, width, c_float(beta), y, width
        _call("s_mm", _NOT_TRANSPOSED, c_float(1), handle, *form, *operands)
        return y


def _call(name: str, *arguments: object) -> None:
    plain = (c_void_p(one.data_ptr()) if isinstance(one, Tensor) else one for one in arguments)
    if status := getattr(library(), f"mkl_sparse_{name}")(*plain):
        raise RuntimeError(f"mkl_sparse_{name} failed with status {status}")
