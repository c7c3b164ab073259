"""The machine's limit: a loop that only reads the rows that a product reads, and writes its output.

It is tried in the given order of the rows and in that of the graph's plan, with prefetches at
several distances or none, and with and without streaming stores. The fastest form counts.
"""

import ctypes
import itertools
import subprocess
import tempfile
import timeit
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import gcnkern
from bench.case import Call
from csrc.buildtools import recipes
from gcnkern._graph.graph import matrix_of
from gcnkern._ops.renumbering import planned

# The loop looks this far past its indices, and reads whole vectors.
_PADDING, _LANES = 512, 16
# A plan ends with its order of the rows, and then this many zeros.
_PLAN_PADDING = 16


class _Traffic(ctypes.Structure):
    _pointers = "offsets", "columns", "targets", "x", "addend", "y"
    _numbers = "rows", "threads", "ahead", "streams"
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _pointers),
        *((name, ctypes.c_int64) for name in _numbers),
    )


def of_product(graph: gcnkern.Graph, x: Tensor) -> Call | None:
    """For a square graph and float32 features. There is none on a GPU."""
    if x.device.type != "cpu":
        return None
    move, source = _compiled(x.shape[1]), x.flatten()
    if x.shape[1] % _LANES:
        source = torch.nn.functional.pad(source, (0, _LANES))

    def run(indices: list[Tensor], traffic: _Traffic) -> Tensor:
        y = torch.empty_like(x)
        traffic.x, traffic.y = source.data_ptr(), y.data_ptr()
        move(traffic)
        return y

    forms = _forms(graph, x, 1, renumbers=False, streams=(False, True))
    return _fastest([partial(run, *form) for form in forms])


def of_filter(graph: gcnkern.Graph, x: Tensor, steps: int) -> Call | None:
    """Each step gathers from the last, and reads its own row of `x` and of the one before."""
    if x.device.type != "cpu":
        return None
    move = _compiled(x.shape[1])

    def run(indices: list[Tensor], traffic: _Traffic) -> Tensor:
        states = torch.empty_like(x), torch.empty_like(x)
        traffic.x = traffic.addend = x.data_ptr()
        for step in range(steps):
            traffic.y = states[step % 2].data_ptr()
            move(traffic)
            traffic.x = traffic.y
        return states[1 - steps % 2]

    forms = _forms(graph, x, steps, renumbers=True, streams=(False,))
    return _fastest([partial(run, *form) for form in forms])


def _forms(
    graph: gcnkern.Graph, x: Tensor, products: int, renumbers: bool, streams: tuple[bool, ...]
) -> Iterator[tuple[list[Tensor], _Traffic]]:
    """Each with the tensors that it points into."""
    offsets, columns, plan, values, _ = planned(matrix_of(graph).operator_in(x.dtype), x, products)
    matrix = scipy.sparse.csr_array((values.numpy(), columns.numpy(), offsets.numpy()))
    given = np.arange(len(x), dtype=np.int32)
    for nodes in filter(len, [given, plan[-len(x) - _PLAN_PADDING : -_PLAN_PADDING].numpy()]):
        rows = matrix[nodes]
        ends = (nodes.argsort()[rows.indices], given) if renumbers else (rows.indices, nodes)
        indices = [torch.tensor(np.pad(one, (0, _PADDING))).int() for one in (rows.indptr, *ends)]
        for options in itertools.product((0, 8, 16, 32), streams):
            pointers = [one.data_ptr() for one in indices]
            sizes = len(x), torch.get_num_threads()
            yield indices, _Traffic(*pointers, None, None, None, *sizes, *options)


def _fastest(calls: list[Call]) -> Call:
    def seconds(call: Call) -> float:
        first = timeit.timeit(call, number=1)
        return min([first, *timeit.repeat(call, number=1, repeat=min(int(0.04 / first), 20))])

    return min(calls, key=seconds)


@cache
def _compiled(width: int) -> Any:
    flags = [*recipes.instruction_sets().get(gcnkern.backend(), []), f"-DWIDTH={width}"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, f"limit{width}.so")
        options = "-std=c++17", "-O3", "-fopenmp", "-fPIC", "-shared", "-o"
        subprocess.run([*recipes.cxx(), *flags, *options, library, source], check=True)
        move = ctypes.CDLL(str(library)).move_rows
    move.argtypes, move.restype = [ctypes.POINTER(_Traffic)], None
    return move
