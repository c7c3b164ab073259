"""A graph's sparsity pattern, sorted by row and by column, and how an edge list becomes one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcnkern._backend import devices, kernels, selection, torch_internals
from gcnkern._backend.torch_internals import EAGER, mode_of
from gcnkern._checks import MAX_SIZE, check_range, check_size


class Csr(NamedTuple):
    """Entries sorted by row; those of one row keep their order in the edge list."""

    offsets: Tensor
    columns: Tensor
    plan: Tensor
    order: Tensor  # each entry's place in the edge list

    def in_list_order(self, values: Tensor) -> Tensor:
        return torch.empty_like(values).scatter(0, self.order.long(), values)


class Pattern:
    """Rows receive and columns send. Every size comes from a shape, so that it can be traced.

    A pattern that was made for inference gives a `width` in place of its side by column, and sorts
    that side when it is first asked for.
    """

    is_shard = False  # one rank's rows, whose methods all ranks must call together

    def __init__(
        self, by_row: Csr, by_column: Csr | None, has_loops: bool = True, width: int = 0
    ) -> None:
        self.by_row, self.by_column_if_sorted = by_row, by_column
        self.has_loops = has_loops  # False promises that there are none
        self._width = width

    @property
    def by_column(self) -> Csr:
        if self.by_column_if_sorted is None:
            offsets, columns, _, _ = by_row = self.by_row
            # An inference tensor could not be used by a later training step.
            with torch.inference_mode(False):
                rows = torch.repeat_interleave(offsets.diff(), output_size=columns.shape[0])
                ends = by_row.in_list_order(rows), by_row.in_list_order(columns)
                transpose = prepare(ends, self.shape[::-1], "the graph", transposes=False)
            self.by_column_if_sorted = transpose.by_row
        return self.by_column_if_sorted

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.offsets.shape[0] - 1, self.width

    @property
    def width(self) -> int:
        side = self.by_column_if_sorted
        return self._width if side is None else side.offsets.shape[0] - 1

    def t(self) -> Pattern:
        return Pattern(self.by_column, self.by_row, self.has_loops)

    def to(self, device: torch.device) -> Pattern:
        rows, columns = self.edges()
        return build_pattern((columns.to(device), rows.to(device)), self.shape, "the graph")

    def edges(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each edge, in the list's order."""
        by_row, by_column = self.by_row, self.by_column
        return by_column.in_list_order(by_column.columns), by_row.in_list_order(by_row.columns)

    def row_sizes(self) -> Tensor:
        offsets = self.by_row.offsets
        return offsets[1:] - offsets[:-1]

    def tensors(self) -> list[Tensor]:
        return [*self.by_row, *self.by_column]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> Pattern:
        return Pattern(Csr(*tensors[:4]), Csr(*tensors[4:]))

    def largest(self, parts: list[Tensor], least: float) -> Tensor:
        """The maximum of values on the graph's nodes or edges, or `least` if there are none."""
        return torch.nn.functional.pad(torch.cat(parts), (0, 1), value=least).amax(0)

    def check_degrees(self, degree: Tensor) -> None:
        """A shard's chance to make all ranks raise for one's negative degree."""

    def explain_width(self, nodes: int) -> str:
        """For an error: why features of this many nodes do not fit."""
        rows, width = self.shape
        hint = "; is num_nodes missing from Graph.from_edge_index?" if nodes > width == rows else ""
        return f"the graph has {width}{hint}"


# torch.func looks for the tensors in the arguments of an autograd.Function.
torch_internals.pytree.register_pytree_node(
    Pattern, lambda pattern: (pattern.tensors(), None), lambda leaves, _: Pattern.of(list(leaves))
)

Ends = Tensor | tuple[Tensor, Tensor]  # each edge's column and then its row, as in an edge_index


def build_pattern(ends: Ends, shape: tuple[int, int], name: str) -> Pattern:
    """Validates and sorts an edge list under any tool. `name` is the argument that errors blame."""
    if mode_of(ends[0]) is EAGER:
        return prepare(ends, shape, name)
    if torch.onnx.is_in_onnx_export():
        return _torch_pattern(ends[1], ends[0], shape)
    return prepare_opaquely(ends, shape, name)


def prepare_opaquely(ends: Ends, shape: tuple[int, int], name: str) -> Pattern:
    edge_index = ends if isinstance(ends, Tensor) else torch.stack(ends)
    # Sizes travel as a shape, since torch.jit.trace would freeze a number.
    extent = edge_index.new_empty((*shape, 0))
    return Pattern.of(torch.ops.gcnkern.prepare_edges(edge_index, extent, name))


def identity_pattern(nodes: int, device: torch.device) -> Pattern:
    offsets = torch.arange(nodes + 1, dtype=torch.int32, device=device)
    csr = Csr(offsets, offsets[:-1], offsets.new_empty(0), offsets[:-1])
    return Pattern(csr, csr)


def empty_pattern(nodes: int, device: torch.device) -> Pattern:
    offsets = torch.zeros(nodes + 1, dtype=torch.int32, device=device)
    csr = Csr(offsets, *[offsets.new_empty(0)] * 3)
    return Pattern(csr, csr)


def prepare(
    ends: Ends, shape: tuple[int, int], name: str, transposes: bool = True, trims: bool = True
) -> Pattern:
    """`build_pattern` for real tensors. Without `trims`, all sizes follow from the arguments'."""
    columns, rows = (ends, ends) if isinstance(ends, Tensor) else ends
    height, width = shape
    if height > MAX_SIZE or width > MAX_SIZE or rows.shape[-1] > MAX_SIZE:
        check_size(max(shape), "the number of nodes")
        check_size(rows.shape[-1], f"the number of edges in {name}")
    waits = not devices.is_capturing(rows)
    if not selection.is_native(rows):
        if waits:  # in a capture, torch's own kernels stop on a bad index
            check_range((ends[1], ends[0]), shape, name)
        return _torch_pattern(ends[1], ends[0], shape)
    tensors, in_range, has_loops = kernels.prepare(
        rows, columns, height, width, transposes, trims and waits, waits
    )
    if not in_range:
        check_range((ends[1], ends[0]), shape, name)
        raise RuntimeError(f"{name} changed while it was being read")
    by_column = Csr(*tensors[4:]) if transposes else None
    return Pattern(Csr(*tensors[:4]), by_column, has_loops, width)


def _torch_pattern(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Pattern:
    return Pattern(_torch_sort(rows, columns, shape[0]), _torch_sort(columns, rows, shape[1]))


def _torch_sort(rows: Tensor, columns: Tensor, count: int) -> Csr:
    rows, entries = rows.long(), rows.shape[0]
    # Distinct keys make any sort stable, ONNX's included.
    order = torch.sort(rows * entries + torch.arange(entries, device=rows.device)).indices
    offsets = rows.new_zeros(count + 1).scatter_add(0, rows + 1, torch.ones_like(rows)).cumsum(0)
    return Csr(offsets.int(), columns[order].int(), offsets.new_empty(0).int(), order.int())


def _prepare_edges(edge_index: Tensor, extent: Tensor, name: str) -> list[Tensor]:
    return prepare(edge_index, (extent.shape[0], extent.shape[1]), name, trims=False).tensors()


def _fake_prepare_edges(edge_index: Tensor, extent: Tensor, name: str) -> list[Tensor]:
    entries = edge_index.shape[1]
    has_plan = not devices.is_host(edge_index) and selection.is_native(edge_index)
    side = entries, kernels.plan_size(entries) if has_plan else 0, entries
    sizes = extent.shape[0] + 1, *side, extent.shape[1] + 1, *side
    return [edge_index.new_empty(size, dtype=torch.int32) for size in sizes]


def _vmap_prepare_edges(
    info: Any, dims: Any, edge_index: Tensor, extent: Tensor, name: str
) -> tuple[list[Tensor], list[int]]:
    extent = extent if dims[1] is None else extent.select(dims[1], 0)
    lists = edge_index.unbind(dims[0])
    patterns = [torch.ops.gcnkern.prepare_edges(one, extent, name) for one in lists]
    return [torch.stack(part) for part in zip(*patterns, strict=True)], [0] * 8


# Opaque to tracers, so that a compiled model still validates each edge list it is given.
_OP = "gcnkern::prepare_edges"
kernels.library.define("prepare_edges(Tensor edge_index, Tensor extent, str name) -> Tensor[]")
kernels.library.impl(_OP, _prepare_edges, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, _fake_prepare_edges, lib=kernels.library)
torch.library.register_vmap(_OP, _vmap_prepare_edges, lib=kernels.library)
torch_internals.record_once(_OP, kernels.library, lambda edges, extent, _: (edges, *extent.shape))
