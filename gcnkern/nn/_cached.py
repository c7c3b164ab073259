"""GCNConv's `cached=True`: the first graph answers every later call."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._graph.differentiable import LoopRule
from gcnkern._graph.graph import Graph, finished, graph_of, matrix_of
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.pattern import Pattern
from gcnkern.nn._conv import Conv
from gcnkern.nn._edges import read_graph


class CachedConv(Conv):
    """The part of a layer that holds the graph. It is pickled, and follows `.to()`."""

    _cached_graph: Graph | None = None
    _cached_rule: LoopRule = "keep"
    _weights_learn = False
    _warned_of_stale_cache = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_cached_graph":  # not as a child, so that the layer's modules stay PyG's
            return object.__setattr__(self, name, value)
        # Code written for PyG empties the cache through these two attributes.
        if name in ("_cached_edge_index", "_cached_adj_t"):
            if value is not None:
                raise AttributeError(
                    f"{name} of a layer in gcnkern.nn can only be set to None; pass the result of"
                    " gcnkern.gcn_normalize to the call, or use gcnkern.pyg.GCNConv"
                )
            self._clear_cached_graph()
        super().__setattr__(name, value)

    def _clear_cached_graph(self) -> None:
        self._cached_graph = None
        self._weights_learn = self._warned_of_stale_cache = False

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if self._cached_graph is not None:
            moved = fn(torch.empty(0, device=self._cached_graph.device))
            self._cached_graph = None if moved.is_meta else self._cached_graph.to(moved.device)
        return super()._apply(fn, recurse)

    def _cached_for(self, x: Tensor, edge_index: Any, edge_weight: Any) -> Matrix | None:
        """The graph that answers this call, unless the call's own must."""
        if not self._weights_learn and _weights_learn(edge_index, edge_weight):
            # For good: under no_grad such weights look fixed, yet they change after each step.
            self._cached_graph, self._weights_learn = None, True
        graph = self._cached_graph
        is_shard = isinstance(edge_index, Graph) and matrix_of(edge_index).pattern.is_shard
        if graph is None or is_shard:
            return None
        cached = matrix_of(graph)
        if graph.shape[1] != x.shape[-2]:
            raise ValueError(
                f"cached=True holds a graph of {graph.shape[1]} nodes, but x has {x.shape[-2]};"
                " use cached=False when the graph changes"
            )
        cached.check_applies_to(x)
        if not self._warned_of_stale_cache and devices.has_values(x):
            arguments = cached, x, edge_index, edge_weight
            if devices.is_host(x):
                self._warn_if_other(*arguments)
            else:  # the warning is not worth a wait in every call
                stamp = edge_weight is None
                _cache.recall((edge_index, cached), stamp, (), self._warn_if_other, *arguments)
        return cached

    def _warn_if_other(self, cached: Matrix, x: Tensor, edge_index: Any, edge_weight: Any) -> None:
        given, _ = read_graph(self, x, edge_index, edge_weight, "gcn_normalize", applies=False)
        if _differ(cached, given):
            self._warned_of_stale_cache = True
            warnings.warn(
                "GCNConv(cached=True) got another graph and keeps using the cached one;"
                " use cached=False when the graph changes",
                stacklevel=2,
            )

    def _offer_to_cache(self, matrix: Matrix, rule: LoopRule, x: Tensor) -> None:
        # A layer must outlive the process group, so it never keeps a rank's share of a graph.
        if not (matrix.pattern.is_shard or self._weights_learn) and devices.has_values(x):
            matrix.pattern.tensors()  # sorts both sides now, as a compiled call could not
            self._cached_rule = rule  # first, as another thread may read both at any time
            fixed = matrix if matrix.is_fixed else _cache.for_training_too(_frozen, matrix)
            self._cached_graph = graph_of(fixed)


def _weights_learn(edge_index: Any, edge_weight: Any) -> bool:
    if isinstance(edge_index, Graph):
        edge_index = matrix_of(edge_index).own.weight
    elif not isinstance(edge_index, Tensor) and hasattr(edge_index, "sparse_sizes"):
        edge_index = edge_index.coo()[2]
    return any(isinstance(t, Tensor) and t.requires_grad for t in (edge_index, edge_weight))


def _frozen(matrix: Matrix) -> Matrix:
    numbers = matrix.own.map(lambda part: part.detach().to(matrix.dtype, copy=True))
    return finished(numbers, matrix.is_weighted, matrix.kind)


def _differ(cached: Matrix, given: Matrix) -> bool:
    """The two may be on different devices, since the cache follows the layer."""
    if cached is given:
        return False
    ours, theirs = cached.pattern, given.pattern
    if cached.is_weighted != given.is_weighted:
        return True
    if ours is not theirs and not _cache.recall(
        (ours, theirs), None, (), _same_edges, ours, theirs
    ):
        return True
    return cached.is_weighted and not _same(cached.own.weight.float(), given.own.weight.float())


def _same_edges(ours: Pattern, theirs: Pattern) -> bool:
    return all(map(_same, ours.edges(), theirs.edges()))


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return _cache.is_unchanged(ours, theirs.to(ours.device))
