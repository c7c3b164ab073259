"""Runs gcnkern's ops on the emulated CUDA kernels, in this process and on CPU tensors.

An op whose kernel breaks CUDA's rules raises. In a process that has the sanitizers they watch the
kernels too, and end the process with their report.
"""

import ctypes
import re
import subprocess
from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple

import torch

import gcnkern  # noqa: F401 (its CPU kernels must be registered first, for ours to cover them)
from emulator.build import build_library

# In the order of `Limits` in runtime.h.
H100 = {
    "multiprocessors": 132,
    "l2_bytes": 50 * 2**20,
    "shared_bytes": 227 * 1024,
    "grid_y": 65535,
    "grid_z": 65535,
}
ASCENDING, DESCENDING, SHUFFLED = 0, 1, 2

_installed = None


class Launch(NamedTuple):
    kernel: str  # as in "reduce_kernel<Product, float, 4>", or "copy"
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


class Listed(NamedTuple):
    """An entry of `csrc/common/operation_list.h`."""

    op: str
    takes_halves: bool
    inputs: list[tuple[int, int]]  # the `By` and the `Holds` of each
    kernels: set[str]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("kernel", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_size_t),
    ]


def short_name(symbol):
    """A demangled kernel without namespaces and parameters, or None for any other function."""
    bare = re.sub(r"(\w+|\(anonymous namespace\))::", "", symbol)
    match = re.fullmatch(r"(?:void )?(\w+_kernel\b[^(]*)\([^{]*\)", bare)
    if not match:
        return None
    # Of a walk's finish, only the step's last flag tells two kernels apart.
    name = re.sub(r", StepFinish<[^>]*true> ", ", ragged", match[1])
    return re.sub(r", (StepFinish<[^>]*> |StoreResults)", "", name)


class Library(ctypes.CDLL):
    @cached_property
    def kernels(self):
        """The name of each kernel, by its address."""
        listing = subprocess.check_output(["nm", "--demangle", self._name], text=True)
        functions = [(int(at, 16), name) for at, name in re.findall(r"(\w+) [tT] (.+)", listing)]
        (offset,) = (at for at, name in functions if name == "emulated_begin")
        base = ctypes.cast(self.emulated_begin, ctypes.c_void_p).value - offset
        ours = ((base + at, short_name(name)) for at, name in functions if "gcnkern::cuda" in name)
        return {address: name for address, name in ours if name}

    @cached_property
    def operations(self):
        self.emulated_operations.restype, found = ctypes.c_char_p, []
        for line in self.emulated_operations().decode().splitlines():
            op, mangled, takes_halves, *inputs = line.split()
            kind = re.fullmatch(r"N7gcnkern\d+(\w+)E", mangled)[1]
            kernels = {name for name in self.kernels.values() if f"<{kind}, " in name}
            inputs = [(int(by), int(holds)) for by, holds in inputs]
            found.append(Listed(op, takes_halves == "1", inputs, kernels))
        return found


@cache
def load_library(overlay=None):
    return Library(str(build_library(overlay)))


class EmulatedDevice:
    """Counts from the start of the block, or from the last `reset`."""

    def __init__(self, library):
        self._library = library
        self.reset()

    def reset(self):
        self._earlier = self._totals()

    @property
    def launches(self):
        """All that was queued on the stream: kernels and copies."""
        return self._totals()[0] - self._earlier[0]

    @property
    def waits(self):
        """How often the host waited for the stream."""
        return self._totals()[1] - self._earlier[1]

    @property
    def streaming_loads(self):
        """The loads that asked to be evicted first."""
        return self._totals()[2] - self._earlier[2]

    @property
    def queue(self):
        """Each of the `launches`."""
        queue, raw = [], _Launch()
        for index in range(self._earlier[0], self._totals()[0]):
            self._library.emulated_launch(index, ctypes.byref(raw))
            kernel = self._library.kernels[raw.kernel] if raw.kernel else "copy"
            queue.append(Launch(kernel, tuple(raw.grid), raw.threads, raw.shared_bytes))
        return queue

    def _totals(self):
        counts = (ctypes.c_int * 3)()
        self._library.emulated_counts(counts)
        return counts


@contextmanager
def emulated_kernels(limits=H100, order=SHUFFLED, library=None):
    """Every op that the CUDA library registers runs its CUDA code, in all threads.

    Fresh outputs and scratch memory start as NaN, or -1. An inner block uses the outer's device.
    """
    global _installed
    if _installed is not None:
        yield EmulatedDevice(_installed)
        return
    library = _installed = library or load_library()
    library.emulated_begin((ctypes.c_int * len(H100))(*map(limits.get, H100)), order)
    try:
        yield EmulatedDevice(library)
    finally:
        _installed = None
        library.emulated_end()


def is_emulated(op_name):
    """Whether an op such as "gcnkern::csr_spmm" now runs on the emulator."""
    return "emulator/binding.cpp" in torch._C._dispatch_dump(op_name)
