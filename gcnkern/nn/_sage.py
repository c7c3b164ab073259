"""Hamilton, Ying and Leskovec's GraphSAGE layer."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import bare_weights
from gcnkern._checks import check_integer
from gcnkern._graph import reuse
from gcnkern._graph.differentiable import edge_factors
from gcnkern._graph.graph import Graph
from gcnkern._graph.matrix import Matrix
from gcnkern._ops import dense, products, reductions
from gcnkern._ops.operator import Operator
from gcnkern.nn import _features
from gcnkern.nn._conv import Conv
from gcnkern.nn._edges import read_graph
from gcnkern.nn._linear import make_linear

_AGGREGATIONS = ("mean", "sum", "add", "max", "min")


class SAGEConv(Conv):
    """W_l (the neighbours' "mean", "sum", "max" or "min") + W_r x + bias, as in PyG's SAGEConv."""

    _layer_with_messages = "PyG's SAGEConv"

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        if aggr not in _AGGREGATIONS:
            raise ValueError(
                f"aggr must be one of the names {_AGGREGATIONS}, got {aggr!r}; PyG's SAGEConv"
                " takes any aggregation"
            )
        if kwargs.get("aggr_kwargs"):
            raise ValueError(f"aggr={aggr!r} takes no aggr_kwargs, got {kwargs['aggr_kwargs']!r}")
        super().__init__(**kwargs)
        source_channels, target_channels = _as_pair(in_channels, "in_channels")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.aggr = aggr
        self.normalize = normalize
        self.root_weight = root_weight
        self.project = project
        if project:
            if source_channels in (-1, 0):
                raise ValueError(f"project=True needs a known width, got in_channels={in_channels}")
            self.lin = make_linear(source_channels, source_channels, True, by_fan_in=True)
        self.lin_l = make_linear(source_channels, out_channels, bias, by_fan_in=True)
        if root_weight:
            self.lin_r = make_linear(target_channels, out_channels, by_fan_in=True)
        # This draws the weights a second time, as PyG does, so that a seed gives the same model.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.project:
            self.lin.reset_parameters()
        self.lin_l.reset_parameters()
        if self.root_weight:
            self.lin_r.reset_parameters()

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor | Graph,
        size: tuple[int | None, int | None] | None = None,
    ) -> Tensor:
        """Maps `x` [..., nodes, in_channels], or a sparse matrix, to [..., targets, out_channels].

        `x` and `size` may be pairs of (source, target). `edge_index` may also be a sparse adjacency
        or a Graph, whose rows receive.
        """
        source, target = _as_pair(x, "x")
        first = self.lin if self.project else self.lin_l
        sent, _ = _features.read_features(self, source, [first], allows_bias=True)
        root = None
        if self.root_weight and target is not None:
            root, _ = _features.read_features(self, target, [self.lin_r], allows_bias=True)

        operator = _operator(self, (source, target), sent, edge_index, size)
        if root is not None and root.shape[-2] != operator.pattern.shape[0]:
            raise ValueError(
                f"the target features have {root.shape[-2]} nodes (shape {list(root.shape)}) but"
                f" the graph has {operator.pattern.shape[0]} that receive"
            )

        messages = self._transform(self.lin, sent).relu() if self.project else sent
        out = self._combine(operator, messages, root, bipartite=source is not target)
        if _features.is_autocasting(sent):
            out = out.to(_features.autocast_dtype(sent))
        if self.normalize:
            out = torch.nn.functional.normalize(out, dim=-1)
        return _features.restore_node_dim(self, out)

    def _combine(
        self, operator: Operator, messages: Tensor, root: Tensor | None, bipartite: bool
    ) -> Tensor:
        linear, reduce = self.lin_l, "sum" if self.aggr == "add" else self.aggr
        mean, is_linear = reduce == "mean", reduce in ("sum", "mean")
        own = None if root is None else self._transform(self.lin_r, root)
        # The two products commute, so the sparse one can run at the narrower width. A bipartite
        # graph is usually a sample with few targets, where summing first saves more.
        narrows = not bipartite and self.out_channels < messages.shape[-1]
        if (
            is_linear
            and bare_weights([linear], self._linear_forward, True)
            and (
                messages.layout is not torch.strided
                or (narrows and not dense.may_overflow(messages))
            )
        ):
            if messages.layout is torch.strided and self._would_not_save(root):
                messages = messages.clone()
            projected = _features.project(messages, linear.weight)
            bias = products.as_bias(linear.bias, projected)
            if own is not None and not bipartite and own.dtype is projected.dtype:
                return products.spmm(operator, projected, own, bias=bias, mean=mean)
            out = products.spmm(operator, projected, bias=bias, mean=mean)
        else:
            aggregate = reductions.reduce(operator, _features.as_dense(messages), reduce)
            out = self._transform(linear, aggregate)
        return out if own is None else out + own

    def _would_not_save(self, root: Tensor | None) -> bool:
        """Whether lin_l would save an `x` that PyG's layer leaves its caller free to edit."""
        if not torch.is_grad_enabled() or self.project or not self.lin_l.weight.requires_grad:
            return False
        return root is None or not all(one.requires_grad for one in self.lin_r.parameters())

    def _transform(self, linear: Any, x: Tensor) -> Any:
        if bare_weights([linear], self._linear_forward, True):
            return _features.project(x, linear.weight, linear.bias)
        return linear(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, aggr={self.aggr})"


def _as_pair(value: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one item or (source, target), got {len(value)} items")
    return value[0], value[1]


def _operator(
    layer: SAGEConv, pair: tuple[Any, Any], sent: Tensor, edge_index: Any, size: Any
) -> Operator:
    graph, dtype = _read_graph(layer, pair, sent, edge_index, size), accumulation_dtype(sent.dtype)
    is_coo = isinstance(edge_index, Tensor) and edge_index.layout is torch.sparse_coo
    if is_coo and not edge_index.is_coalesced():
        if layer.aggr == "mean":
            return graph.derive(_counting_duplicates_once, dtype)
        if layer.aggr in ("max", "min"):  # duplicates are one entry; their indices are now checked
            graph = _read_graph(layer, pair, sent, edge_index.coalesce(), size)
    operator = graph.operator_in(dtype)
    return operator if layer.flow == "source_to_target" else operator.t()


def _read_graph(
    layer: SAGEConv, pair: tuple[Any, Any], sent: Tensor, edge_index: Any, size: Any
) -> Matrix:
    sizes = _read_size(size)
    if isinstance(edge_index, Tensor) and edge_index.layout is torch.strided:
        if size is None and hasattr(edge_index, "num_rows"):  # PyG's EdgeIndex may know its size
            sizes = list(edge_index.sparse_size())  # type: ignore[attr-defined]
        _, targets = (_count_nodes(layer, pair[end], sizes[end], end) for end in (0, 1))
        sources = sent.shape[-2]
        graph = reuse.of_edges(edge_index, (sources if targets is None else targets, sources))
    else:
        graph, _ = read_graph(layer, sent, edge_index, None, None, applies=False)
        targets, sources = graph.pattern.shape
        if sizes[0] not in (None, sources) or sizes[1] not in (None, targets):
            raise ValueError(
                f"size is {size}, but the graph has {sources} source and {targets} target nodes"
            )
    rows, columns = graph.pattern.shape
    if layer.flow != "source_to_target" and rows != columns:
        raise ValueError(
            f"flow={layer.flow!r} needs as many source as target nodes, got {columns} and"
            f" {rows}; reverse the edges instead"
        )
    graph.check_applies_to(sent)
    return graph


def _read_size(size: Any) -> list[int | None]:
    if size is None:
        return [None, None]
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        found = f"a tensor of shape {list(size.shape)}" if isinstance(size, Tensor) else repr(size)
        raise TypeError(f"size must be a pair (source nodes, target nodes), got {found}")
    return [None if count is None else check_integer(count, "each size", 0) for count in size]


def _count_nodes(layer: SAGEConv, x: Any, size: int | None, end: int) -> int | None:
    if x is None:
        return size
    if not isinstance(x, Tensor):
        raise TypeError(f"x[{end}] must be a torch.Tensor or None, got {type(x).__name__}")
    if x.dim() < 2:
        raise ValueError(f"x[{end}] must have shape [..., nodes, features], got {list(x.shape)}")
    nodes = x.shape[layer.node_dim]
    if size is not None and size != nodes:
        raise ValueError(
            f"size[{end}] is {size}, but the {('source', 'target')[end]} features have {nodes}"
            f" nodes (shape {list(x.shape)})"
        )
    return nodes


def _counting_duplicates_once(graph: Matrix, dtype: torch.dtype) -> Operator:
    """The mean divides by a row's entries, but the duplicates in a COO matrix are one entry."""
    pattern, weight, _, _, _ = graph.operator_in(dtype)
    rows, columns = (index.long() for index in pattern.edges())
    places, order = (rows * pattern.shape[1] + columns).sort()
    is_new = places.diff(prepend=places[:1] - 1) != 0
    distinct = rows.new_zeros(pattern.shape[0]).index_add(0, rows[order], is_new.long())
    excess = pattern.by_row.offsets.diff().to(dtype) / distinct.clamp(min=1)
    return Operator(pattern, weight * edge_factors(pattern, excess))
