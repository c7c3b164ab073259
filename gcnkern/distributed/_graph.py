"""One rank's share of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import TORCH_ONLY, TRANSFORMED, is_tracing, mode_of
from gcnkern._graph.graph import Graph, graph_over
from gcnkern._graph.member import Member
from gcnkern._graph.proxy import GraphProxy
from gcnkern.distributed import _boundaries, _facts, _layout
from gcnkern.distributed._pattern import RankRows, Shard
from gcnkern.distributed._ranks import Ranks

Kind = TypeVar("Kind", bound=Member)

_serials = itertools.count()


class ShardedGraph(Member, GraphProxy):
    """The edges that one rank's nodes receive, and the lists of rows that it exchanges.

    The functions and layers take it in place of a Graph, with the rank's own rows of `x`, and
    return its rows of the result. All ranks must make the same calls in the same order. As a
    module's attribute it belongs to the module, as a Graph does.
    """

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

        Every rank calls this with the edges that its nodes receive, in global ids. If one's
        arguments are wrong or disagree with another's, all raise.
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

        routes = _layout.find_routes(halo, cuts, ranks)
        serial = int(ranks.max(torch.tensor(next(_serials))))
        pattern = RankRows(Shard(ranks, cuts, serial, blocks, routes))
        return _seen_as(ShardedGraph, graph_over(pattern, edge_weight, "edge_weight", edge_index))

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self._shard.boundaries

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole graph."""
        return self.boundaries[-1], self.boundaries[-1]

    def to(self, *args: Any, **kwargs: Any) -> ShardedGraph:
        """As `Graph.to`, for this rank's share."""
        local = _seen_as(Graph, self)
        converted = local.to(*args, **kwargs)
        return self if converted is local else _seen_as(ShardedGraph, converted)

    def __repr__(self) -> str:
        (ranks, cuts, _, blocks, routes), matrix = self._shard, self._current()
        kind = matrix.kind or ("weighted" if matrix.is_weighted else "unweighted")
        return (
            f"ShardedGraph(shape={self.shape}, rank={ranks.rank},"
            f" nodes={cuts[ranks.rank]}:{cuts[ranks.rank + 1]}, edges={len(blocks.is_inner)},"
            f" halo={sum(routes.received)}, {kind}, {self.dtype}, {self.device})"
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a ShardedGraph belongs to a running process group, so it cannot be saved or copied;"
            " save each rank's edges and the boundaries instead"
        )

    @property
    def _shard(self) -> Shard:
        return cast(RankRows, self._matrix.pattern).shard

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Repeats the call on the rank's own Graph, whose products make the exchanges."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(function, args, kwargs)
        self._check_mode()
        ranks, arguments, trains = self._shard.ranks, dict[str, Any](), torch.is_grad_enabled()
        try:
            with ranks.together(
                function.__name__, lambda: _facts.of_call(self._current(), arguments, trains)
            ) as facts:
                ranks.check_carries(self.device, "the graph")
                facts["the graph (numbered as they were built)"] = self._shard.serial
                name, arguments = _facts.read_arguments(function, args, kwargs)
                result = function(**arguments, **{name: _seen_as(Graph, self)})
        except Exception:
            self._matrix.derived.clear()  # the ranks that did not fail may have got further
            raise
        return _seen_as(ShardedGraph, result) if isinstance(result, Graph) else result

    def _check_mode(self) -> None:
        """The ranks cannot even compare their calls in these modes, so each raises by itself."""
        anchor = self._matrix.pattern.by_row.order
        if is_tracing():
            mode = "torch.export, ONNX export or torch.jit.trace"
        elif mode_of(anchor) in (TRANSFORMED, TORCH_ONLY):
            mode = "torch.func or forward-mode differentiation"
        elif devices.is_capturing(anchor):
            mode = "CUDA graph capture"
        else:
            return
        raise NotImplementedError(f"a ShardedGraph cannot be used under {mode}")


def _seen_as(kind: type[Kind], graph: Member) -> Kind:
    """A rank's own Graph and its ShardedGraph have one state."""
    other = object.__new__(kind)
    other.__dict__ = graph.__dict__
    return other


def _check_edges(edge_index: Tensor, own: range, nodes: int) -> None:
    _checks.check_size(len(own), "the number of nodes that boundaries gives this rank")
    _checks.check_range([edge_index], [nodes], "edge_index")
    if (node := _checks.first_outside(edge_index[1], own)) is not None:
        raise ValueError(
            f"edge_index has an edge to node {node}, but this rank owns the nodes"
            f" {own.start}:{own.stop}; pass only the edges that they receive"
        )
