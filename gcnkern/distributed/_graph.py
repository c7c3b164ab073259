"""One rank's share of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import TORCH_ONLY, TRANSFORMED, is_tracing, mode_of
from gcnkern._graph.graph import Graph, graph_over, matrix_of
from gcnkern._graph.proxy import GraphProxy
from gcnkern.distributed import _boundaries, _facts, _layout
from gcnkern.distributed._pattern import RankRows, Shard
from gcnkern.distributed._ranks import Ranks

_serials = itertools.count()


class ShardedGraph(GraphProxy):
    """The edges that one rank's nodes receive, and the lists of rows that it exchanges.

    The functions and layers take it in place of a Graph, with the rank's own rows of `x`, and
    return its rows of the result. All ranks must make the same calls in the same order.
    """

    _local: Graph
    _ranks: Ranks
    _boundaries: tuple[int, ...]
    _serial: int  # the same on all ranks, and different for each structure in a group

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("build a ShardedGraph with ShardedGraph.from_edge_index")

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        *,
        boundaries: Sequence[int] | Tensor,
        group: Any = None,
    ) -> ShardedGraph:
        """Rank r of `group` owns the nodes from boundaries[r] up to boundaries[r + 1].

        Every rank calls this with the edges that its nodes receive, in global ids. Row 0 of
        `edge_index` [2, edges] sends to row 1, `edge_weight` is [edges], and duplicates add up.

        Raises:
            TypeError, ValueError, IndexError: On all ranks, if one's arguments are wrong or
                disagree with another's.
        """
        ranks = Ranks(group)
        with ranks.together("ShardedGraph.from_edge_index") as facts:
            facts["boundaries"] = cuts = _boundaries.check_boundaries(boundaries, ranks.size)
            own = range(cuts[ranks.rank], cuts[ranks.rank + 1])
            edge_index = _checks.check_edge_index(edge_index)
            ranks.check_carries(edge_index.device, "edge_index")
            _check_edges(edge_index, own, cuts[-1])
            blocks, halo = _layout.cut_into_blocks(edge_index, own)
            facts["the device type"] = edge_index.device.type
            facts["whether there is an edge_weight"] = edge_weight is not None
            if edge_weight is not None:
                _checks.check_weight(edge_weight, "edge_weight", blocks.is_inner)
                facts["the dtype of edge_weight"] = edge_weight.dtype
                facts["whether edge_weight requires gradients"] = edge_weight.requires_grad

        shard = Shard(ranks, own.start, blocks, _layout.find_routes(halo, cuts, ranks))
        local = graph_over(RankRows(shard), edge_weight, "edge_weight")
        graph = object.__new__(ShardedGraph)
        graph._local, graph._ranks, graph._boundaries = local, ranks, cuts
        graph._serial = int(ranks.max(torch.tensor(next(_serials))))
        return graph

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self._boundaries

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole graph."""
        return self._boundaries[-1], self._boundaries[-1]

    @property
    def device(self) -> torch.device:
        return self._local.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the weights: float32 or float64."""
        return self._local.dtype

    def to(self, *args: Any, **kwargs: Any) -> ShardedGraph:
        """As `Graph.to`, for this rank's share."""
        return self._holding(self._local.to(*args, **kwargs))

    def __repr__(self) -> str:
        local, rank = matrix_of(self._local), self._ranks.rank
        pattern: Any = local.pattern
        kind = local.kind or ("weighted" if local.is_weighted else "unweighted")
        return (
            f"ShardedGraph(shape={self.shape}, rank={rank},"
            f" nodes={self._boundaries[rank]}:{self._boundaries[rank + 1]},"
            f" edges={len(pattern.by_row.order)}, halo={sum(pattern.shard.routes.received)},"
            f" {kind}, {self.dtype}, {self.device})"
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a ShardedGraph belongs to a running process group, so it cannot be saved or copied;"
            " save each rank's edges and the boundaries instead"
        )

    def _holding(self, local: Graph) -> ShardedGraph:
        if local is self._local:
            return self
        graph = object.__new__(ShardedGraph)
        graph.__dict__.update(self.__dict__, _local=local)
        return graph

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call_eagerly)(function, args, kwargs)
        return self._call_eagerly(function, args, kwargs)

    def _call_eagerly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Repeats the call on the rank's own Graph, whose products make the exchanges."""
        self._check_mode()
        local, arguments, trains = self._local, dict[str, Any](), torch.is_grad_enabled()
        try:
            with self._ranks.together(
                function.__name__, lambda: _facts.of_call(matrix_of(local), arguments, trains)
            ) as facts:
                self._ranks.check_carries(self.device, "the graph")
                facts["the graph (numbered as they were built)"] = self._serial
                name, arguments = _facts.read_arguments(function, args, kwargs)
                result = function(**arguments, **{name: local})
        except Exception:
            matrix_of(local).derived.clear()  # the ranks that did not fail may have got further
            raise
        return self._holding(result) if isinstance(result, Graph) else result

    def _check_mode(self) -> None:
        """The ranks cannot even compare their calls in these modes, so each raises by itself."""
        anchor = matrix_of(self._local).pattern.by_row.order
        if is_tracing():
            mode = "torch.export, ONNX export or torch.jit.trace"
        elif mode_of(anchor) in (TRANSFORMED, TORCH_ONLY):
            mode = "torch.func or forward-mode differentiation"
        elif devices.is_capturing(anchor):
            mode = "CUDA graph capture"
        else:
            return
        raise NotImplementedError(f"a ShardedGraph cannot be used under {mode}")


def _check_edges(edge_index: Tensor, own: range, nodes: int) -> None:
    _checks.check_size(len(own), "the number of nodes that boundaries gives this rank")
    _boundaries.check_node_ids(edge_index, nodes)
    if (node := _boundaries.first_outside(edge_index[1], own)) is not None:
        raise ValueError(
            f"edge_index has an edge to node {node}, but this rank owns the nodes"
            f" {own.start}:{own.stop}; pass only the edges that they receive"
        )
