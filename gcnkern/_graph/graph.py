"""The prepared graph that all operations take."""

from __future__ import annotations

from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import pytree
from gcnkern._graph import saved, sparse_input
from gcnkern._graph.matrix import Matrix, edge_vector, ones_on
from gcnkern._graph.member import Member
from gcnkern._graph.proxy import GraphProxy
from gcnkern._graph.ties import Origin, origins_of
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, build_pattern


class Graph(Member):
    """A sparse matrix prepared for the kernels. Rows receive and columns send.

    Build one with `from_edge_index`, `from_scipy` or `from_torch`. Its structure never changes.
    Fixed weights are copied; weights that require gradients are held by reference. As a module's
    attribute it moves with the module, and reads the parameter or buffer that it was built from.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("build a Graph with Graph.from_edge_index, from_scipy or from_torch")

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        *,
        shape: tuple[int, int] | None = None,
    ) -> Graph:
        """The graph in which row 0 of `edge_index` [2, edges] sends to row 1. Duplicates add up.

        `edge_weight` is [edges], and may learn. `num_nodes` defaults to the largest index plus one.
        Where senders and receivers are different nodes, give `shape` as (receivers, senders).
        """
        edge_index = _checks.check_edge_index(edge_index)
        _checks.check_size(edge_index.shape[1], "the number of edges in edge_index")
        if shape is not None:
            if num_nodes is not None:
                raise ValueError(f"give num_nodes or shape, not both; got {num_nodes} and {shape}")
            if not isinstance(shape, (tuple, list)) or len(shape) != 2:
                raise TypeError(f"shape must be a pair (receivers, senders), got {shape!r}")
            shape = _node_count(shape[0], "shape[0]"), _node_count(shape[1], "shape[1]")
        elif num_nodes is None:
            count = _checks.count_of(edge_index, "the number of nodes in edge_index")
            shape = count, count
        else:
            shape = (_node_count(num_nodes, "num_nodes"),) * 2
        pattern = build_pattern(edge_index, shape, "edge_index")
        return graph_over(pattern, edge_weight, "edge_weight", edge_index)

    @staticmethod
    def from_scipy(matrix: Any) -> Graph:
        """The graph of a SciPy sparse matrix or array in any format, which may be rectangular."""
        return graph_over(*sparse_input.scipy_parts(matrix), "matrix.data")

    @staticmethod
    def from_torch(sparse: Tensor) -> Graph:
        """The graph of a COO, CSR or CSC matrix of any shape. Gradients reach its values."""
        first, second, values = sparse_input.torch_parts(sparse, "sparse")
        ends = sparse_input.torch_ends(sparse, first, second, "sparse")
        pattern = build_pattern(ends, (sparse.shape[0], sparse.shape[1]), "sparse")
        return graph_over(pattern, values, "sparse.values()")

    @property
    def shape(self) -> tuple[int, int]:
        """(receivers, senders)"""
        return self._matrix.pattern.shape

    @property
    def num_edges(self) -> int:
        """The length of `edge_index`, in which duplicates stay apart."""
        loops = self.shape[0] if self._matrix.has_diagonal else 0
        return self._matrix.pattern.by_row.order.shape[0] + loops

    @property
    def edge_index(self) -> Tensor:
        """A new int64 [2, edges] of senders and receivers, in the order they were given.

        A normaliser's diagonal follows them, as one loop for each node.
        """
        rows, columns = self._matrix.pattern.edges()
        edges = torch.stack([columns, rows]).long()
        if not self._matrix.has_diagonal:
            return edges
        return torch.cat([edges, torch.arange(self.shape[0], device=self.device).expand(2, -1)], 1)

    @property
    def edge_weight(self) -> Tensor | None:
        """A new [edges] that gradients pass through, or None if the graph is unweighted."""
        matrix = self._current()
        if not matrix.is_weighted:
            return None
        _, weight, diagonal, _, _ = matrix.own
        if not matrix.has_diagonal:
            return weight.to(matrix.dtype, copy=True)
        return torch.cat(
            [weight, weight.new_zeros(self.shape[0]) if diagonal is None else diagonal]
        )

    def t(self) -> Graph:
        """The transpose: every edge reversed. It shares this graph's memory."""
        weight, origins = self._live_weight(), self._all_origins()
        if weight is not None:
            return graph_of(Matrix(self._matrix.pattern.t(), False), weight, origins)
        return graph_of(self._matrix.with_numbers(matrix_of(self).own.t()), None, origins)

    def to(self, *args: Any, **kwargs: Any) -> Graph:
        """Takes the arguments of `Tensor.to`. For the half types, weights stay in float32."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        _checks.check_float(target, "a Graph's dtype")
        device, dtype = target.device, accumulation_dtype(target.dtype)
        if device == self.device and dtype == self.dtype:
            return self
        return computed_from(self, matrix_of(self).to(device, dtype))

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The matrix that `spmm` applies, with duplicates summed."""
        operator = self._current().own.map(lambda tensor: tensor.detach().to("cpu", self.dtype))
        rows, columns = (index.cpu().numpy() for index in operator.pattern.edges())
        matrix = scipy.sparse.csr_array((operator.weight.numpy(), (rows, columns)), self.shape)
        if operator.diagonal is not None:
            matrix = matrix + scipy.sparse.dia_array((operator.diagonal.numpy(), 0), self.shape)
        return matrix

    def __repr__(self) -> str:
        is_weighted = self._matrix.is_weighted or self._live_weight() is not None
        kind = self._matrix.kind or ("weighted" if is_weighted else "unweighted")
        edges = self.num_edges
        return f"Graph(shape={self.shape}, edges={edges}, {kind}, {self.dtype}, {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        matrix, weight = self._before_meta or self._matrix, self._live_weight()
        if weight is None:
            return saved.pack(matrix.own, matrix.is_weighted, matrix.kind)
        # A parameter of shape [edges, 1] is saved as itself, so that it stays shared.
        edge_vector(matrix.pattern, weight, "the graph's edge_weight")
        return saved.pack(Operator(matrix.pattern, weight), True, None)

    def __setstate__(self, state: Any) -> None:
        pattern, dtype, weight, diagonal, kind = saved.unpack(state)
        if kind is None and weight is not None:
            vars(self).update(vars(graph_over(pattern, weight, "the saved weight")))
        elif weight is None:
            self._start(finished(ones_on(pattern, dtype), False, kind), None, [])
        else:
            self._start(finished(Operator(pattern, weight, diagonal), True, kind), None, [])
        torch.nn.Module.__init__(self)  # it may be a module's child already


def _node_count(value: Any, name: str) -> int:
    count = _checks.check_integer(value, name, 0)
    _checks.check_size(count, name)
    return count


def matrix_of(graph: Any, name: str = "graph") -> Matrix:
    """What an operation computes with, if the argument `name` is a Graph."""
    if not isinstance(graph, Graph):
        if isinstance(graph, GraphProxy):
            raise TypeError(f"{name} is a ShardedGraph, but this needs a whole gcnkern.Graph")
        raise TypeError(f"{name} must be a gcnkern.Graph, got {type(graph).__name__}")
    if graph._weight is None and not graph._ties:
        return graph._matrix
    for tie in graph._ties:
        if tie.part is None:
            tie.check()
    return graph._current()


def graph_of(
    matrix: Matrix, weight: Tensor | None = None, origins: list[Origin] | None = None
) -> Graph:
    graph = object.__new__(Graph)
    graph._start(matrix, weight, origins or [])
    return graph


def computed_from(graph: Graph, matrix: Matrix) -> Graph:
    return graph_of(matrix, None, list(map(Origin.as_source, graph._all_origins())))


def finished(numbers: Operator, is_weighted: bool, kind: str | None) -> Matrix:
    """Of numbers that nothing else refers to."""
    is_fixed = not numbers.weight.requires_grad and devices.has_values(numbers.weight)
    numbers = numbers.presorted() if is_fixed else numbers
    return Matrix(numbers.pattern, is_fixed, numbers, is_weighted, kind)


def graph_over(
    pattern: Pattern, weight: Tensor | None, name: str = "", edges: Tensor | None = None
) -> Graph:
    """A Graph to keep, ready for products under any tool. `pattern` came from `edges`."""
    vector: Any = None if weight is None else edge_vector(pattern, weight, name)
    is_real = devices.has_values(pattern.by_row.offsets if weight is None else weight)
    origins = origins_of(edges, weight) if is_real else []
    if weight is None:
        ones = ones_on(pattern, accumulation_dtype(torch.get_default_dtype()))
        return graph_of(Matrix(pattern, is_real, ones), None, origins)
    if weight.requires_grad or not is_real:
        return graph_of(Matrix(pattern, False), weight, origins)
    copy = vector.to(accumulation_dtype(vector.dtype), copy=True)
    return graph_of(finished(Operator(pattern, copy), True, None), None, origins)


def _flatten(graph: Graph) -> tuple[list[Tensor], Any]:
    # The sorted copies stay out, so that mapping over the leaves cannot make them stale.
    matrix = graph._current()
    pattern, weight, diagonal, _, _ = matrix.own
    leaves = [*pattern.tensors(), weight] + ([] if diagonal is None else [diagonal])
    return leaves, [matrix.is_weighted, matrix.kind]


def _flatten_with_keys(graph: Graph) -> tuple[list[tuple[Any, Tensor]], Any]:
    leaves, context = _flatten(graph)
    return [(pytree.SequenceKey(index), leaf) for index, leaf in enumerate(leaves)], context


def _unflatten(leaves: Any, context: Any) -> Graph:
    tensors = list(leaves)
    pattern = Pattern.of(tensors[:8])
    return graph_of(Matrix(pattern, False, Operator(pattern, *tensors[8:]), *context))


pytree.register_pytree_node(
    Graph,
    _flatten,
    _unflatten,
    serialized_type_name="gcnkern.Graph",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Graph])
