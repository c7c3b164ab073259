"""Calls any native op on CPU tensors, as in `kernels.spmm(...)`, on a device or on the emulator."""

from functools import partial

import pytest
import torch
from emulator.library import ASCENDING, DESCENDING, H100, SHUFFLED, emulated_kernels
from torch.utils._pytree import tree_leaves, tree_map_only

EMULATOR = pytest.param("emulator", marks=pytest.mark.sanitized)
# The CPU's turn rehearses the code that runs these tests on a GPU.
TARGETS = [EMULATOR, "cpu", *["cuda"] * torch.cuda.is_available()]


def _op_called(name):
    """The prefix "csr_" may be left out."""
    ops = torch.ops.gcnkern
    return (getattr(ops, f"csr_{name}", None) or getattr(ops, name)).default


class DeviceKernels:
    """Moves the arguments to a device. Views keep their strides and alignment."""

    launches = None

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        return partial(self._call, _op_called(name))

    def _call(self, op, *arguments):
        moved = tree_map_only(torch.Tensor, self._moved, arguments)
        # Poisons the memory that torch's allocator is about to hand out for the result.
        torch.full((2**18,), -1, dtype=torch.int32, device=self.device)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, op(*moved))

    def _moved(self, view):
        memory = view.new_empty(0).set_(view.untyped_storage()).to(self.device)
        return memory.as_strided(view.shape, view.stride(), view.storage_offset())


class EmulatedKernels:
    """Runs each op once in every thread order, and keeps the last run's launches and counts.

    All runs must give the same bits, and write only to what the op's schema lets them.
    """

    device = "emulator"

    def __init__(self, library):
        self.library = library
        self.limits = dict(H100)
        self.thread_orders = (ASCENDING, DESCENDING, SHUFFLED)
        self.launches, self.waits, self.streaming_loads = [], 0, 0

    def __getattr__(self, name):
        return partial(self._call, _op_called(name))

    def _call(self, op, *arguments):
        given = list(zip(op._schema.arguments, arguments, strict=False))
        written = tree_leaves([value for formal, value in given if formal.is_write])
        inputs = {formal.name: value for formal, value in given if not formal.is_write}
        originals = [tensor.clone() for tensor in written]
        before, results = {name: _bits(value) for name, value in inputs.items()}, []
        for order in self.thread_orders:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
            with emulated_kernels(self.limits, order, self.library) as device:
                result = op(*arguments)
            results.append(_bits([result, written]))
            for name, value in inputs.items():
                if _bits(value) != before[name]:
                    raise AssertionError(f"the input {name} was written to")
        self.launches, self.waits = device.queue, device.waits
        self.streaming_loads = device.streaming_loads
        if results.count(results[0]) < len(results):
            raise AssertionError("the result depends on the order in which threads run")
        return result


def _bits(value):
    return tree_map_only(torch.Tensor, _memory_of, value)


def _memory_of(tensor):
    """With the gaps between its elements, unless it maps a file, where those are vast."""
    storage = (tensor.clone() if tensor.untyped_storage().filename else tensor).untyped_storage()
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
