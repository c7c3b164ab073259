"""Pooling over clusters of nodes, and readout over whole graphs."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph.matrix import ones_on
from gcnkern._ops import reductions
from gcnkern._ops.pattern import Pattern, build_pattern
from gcnkern.nn._structured import Structured

_REDUCTIONS = ("max", "mean", "sum")


class GraphPool(Structured):
    """Reduces [..., nodes, features] to [..., clusters, features] by "max", "mean" or "sum".

    `clusters` [nodes] names each node's cluster, as `coarsen` or PyG's `batch` vector does. Give it
    here if it is fixed, or in each call. An empty cluster yields zeros.
    """

    _buffer_name = "clusters"
    _count = 0  # of the clusters last assigned or loaded, for calls that cannot read them
    clusters: Tensor | None

    def __init__(self, clusters: Tensor | None = None, reduce: str = "max") -> None:
        super().__init__()
        if reduce not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {_REDUCTIONS}, got {reduce!r}")
        self.reduce = reduce
        self.register_buffer("clusters", None)
        if clusters is not None:
            _check_clusters(clusters, "clusters")
            self.clusters = clusters.to(torch.int64, copy=True)

    def forward(self, x: Tensor, clusters: Tensor | None = None) -> Tensor:
        _checks.check_features(x)
        if clusters is not None:
            membership = self._prepare(clusters, "clusters")
            _checks.check_device(x, "x", clusters, "clusters")
        elif self.clusters is not None:
            membership = self._pattern_for(x)
        else:
            raise ValueError("GraphPool needs clusters, either when it is built or in the call")
        _checks.check_extent(x, -2, "nodes", "clusters has", membership.shape[1])
        return reductions.reduce(ones_on(membership, accumulation_dtype(x.dtype)), x, self.reduce)

    def _prepare(self, structure: Tensor, name: str) -> Pattern:
        _check_clusters(structure, name)
        count = _checks.count_of(structure, f"the number of clusters in {name}")
        return _membership(structure, count, name)

    def _prepare_unread(self, structure: Tensor, name: str) -> Pattern:
        # An edit that empties the last cluster fails the check of range, as one that adds does.
        ends_as_counted = (structure == self._count - 1).any()
        name += " (assign to this buffer after an edit that changes their number)"
        return _membership(structure.where(ends_as_counted, -1), self._count, name)

    def _accept(self, structure: Tensor, name: str) -> None:
        self._count = self._prepare(structure, name).shape[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clusters" and isinstance(value, Tensor) and not value.is_meta:
            self._accept(value, name)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles without a count have the clusters, or on the meta device their pattern.
        pattern = state.pop("_prepared", None)
        super().__setstate__(state)
        if "_count" not in state and self.clusters is not None:
            self._count = (pattern or self._prepare(self.clusters, "clusters")).shape[0]

    def extra_repr(self) -> str:
        if self.clusters is None:
            return f"reduce={self.reduce!r}"
        return f"{len(self.clusters)} nodes -> {self._count} clusters, reduce={self.reduce!r}"


def _membership(clusters: Tensor, count: int, name: str) -> Pattern:
    """Clusters x nodes, with each node's entry in node order."""
    nodes = clusters.shape[0]
    every_node = torch.arange(nodes, dtype=clusters.dtype, device=clusters.device)
    return build_pattern((every_node, clusters), (count, nodes), name)


def _check_clusters(clusters: Any, name: str) -> None:
    _checks.check_indices(clusters, name)
    if clusters.dim() != 1:
        raise ValueError(f"{name} must have shape [nodes], got {list(clusters.shape)}")
    if clusters.is_meta:
        raise ValueError(f"{name} is on the meta device, but its values decide the output's shape")
