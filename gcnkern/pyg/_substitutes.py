"""What an accelerated layer's methods call in place of some of PyG's functions."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import any_requires_grad, is_any_autocast_enabled
from gcnkern._checks import PLAIN_TENSORS
from gcnkern._graph import reuse, sparse_input
from gcnkern._ops import attention
from gcnkern._ops.operator import Operator
from gcnkern.pyg import _lazy, _obstacles, _operators
from gcnkern.pyg._call import ON_KERNELS, kind_called, note, owners_of
from gcnkern.pyg._changes import change_in
from gcnkern.pyg._methods import SUBSTITUTES

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}


def _in_place_of(piece: str, shortcut: Any, place: int, name: str, rows: int) -> Any:
    """Offers `shortcut` the calls of PyG's own function in which this argument has many edges."""

    def substitute(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        edges = args[place] if len(args) > place else kwargs.get(name)
        if isinstance(edges, Tensor) and edges.numel() >= rows * _obstacles.FEWEST_EDGES:
            if change := change_in(piece, function):
                note(change)
            elif (out := shortcut(function, *args, **kwargs)) is not None:
                return out
        return function(*args, **kwargs)

    return substitute


def _kept_norm(
    function: Any, edge_index: Any, edge_weight: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Once for the same edges, weights and options."""
    compared = _contents(edge_index, edge_weight)
    if compared is None or any(isinstance(one, Tensor) for one in (*args, *kwargs.values())):
        return None

    def build() -> tuple[Any, Any]:
        edges, weight = function(edge_index, edge_weight, *args, **kwargs)
        # What is kept must not hold on to its owner.
        if edges is edge_index:
            return None, weight
        return edges if edges.layout is torch.strided else edges.clone(), weight

    stamp = edge_index.layout, edge_index.shape, devices.stream_of(edge_index)
    options: Any = len(compared), args, tuple(kwargs.items()), torch.get_default_dtype()
    if type(edge_index) is EdgeIndex:
        options += edge_index.sparse_size(), edge_index.sort_order, edge_index.is_undirected
    owners = edge_index, kind_called(), gcn_norm
    edges, weight = _cache.recall(owners, (stamp, options), compared, build)
    # Copies, since a layer may edit or keep what it gets.
    return (
        edge_index if edges is None else edges.clone(),
        weight if weight is None else weight.clone(),
    )


def _contents(edges: Tensor, weight: Any) -> list[Tensor] | None:
    """The tensors that tell whether the input is the same, or None if nothing may be kept."""
    is_known = type(edges) in (Tensor, EdgeIndex)
    if not is_known or edges.requires_grad or not devices.has_values(edges):
        return None
    if edges.layout is not torch.strided:
        if not _is_matrix(edges) or (edges.layout is torch.sparse_coo and not edges.is_coalesced()):
            return None
        return list(sparse_input.torch_parts(edges, "adj_t"))
    if weight is None:
        return [_operators.plain(edges)]
    is_dense = type(weight) in PLAIN_TENSORS and weight.layout is torch.strided
    is_fixed = is_dense and not weight.requires_grad and weight.device == edges.device
    return [_operators.plain(edges), weight] if is_fixed else None


def spmm(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyG's product with a sparse adjacency, as `message_and_aggregate` calls it."""
    out = change_in("spmm", function) or _product(*args, **kwargs)
    note(out if isinstance(out, str) else ON_KERNELS)
    return function(*args, **kwargs) if isinstance(out, str) else out


def _product(src: Any, other: Any, reduce: str = "sum") -> Any:
    operator = operator_of(src, other) if reduce in _REDUCTIONS else f"reduce={reduce!r} is unknown"
    if isinstance(operator, str):
        return operator
    return _operators.reduce(operator, other, 0, _REDUCTIONS[reduce])


def graph_conv_product(layer: Any, edge_index: Any, x: Any, edge_weight: Any) -> Any:
    """GraphConv's `message_and_aggregate`, the only one that PyG gives a sorted EdgeIndex."""
    if type(edge_index) is not EdgeIndex or layer.aggr not in _REDUCTIONS:
        return None
    source, count = x[0], edge_index.shape[1]
    if reason := (
        _obstacles.in_edges(edge_index, count)
        or change_in("EdgeIndex", EdgeIndex)
        or _obstacle_to_product(source, edge_weight, edge_index, count, True)
    ):
        return reason
    if edge_weight is not None and edge_weight.shape != (count,):
        return "edge_weight is not a vector"
    if edge_index.get_num_rows() != source.shape[0]:
        return "the EdgeIndex and the features differ in size"
    shape = edge_index.get_num_cols(), source.shape[0]
    operator = _operators.of_list(edge_index, False, shape, edge_weight, source)
    return _operators.reduce(operator, source, 0, _REDUCTIONS[layer.aggr])


def operator_of(matrix: Any, x: Any) -> Operator | str:
    """Or the reason why PyG must multiply."""
    is_csr = getattr(matrix, "layout", torch.sparse_csr) is torch.sparse_csr
    if not isinstance(matrix, Tensor) and hasattr(matrix, "sparse_sizes"):  # torch_sparse's
        rows, columns, values = matrix.coo()
        shape = tuple(matrix.sparse_sizes())
    elif type(matrix) is Tensor and _is_matrix(matrix):
        if matrix.layout is torch.sparse_coo:
            matrix = matrix.coalesce()  # duplicates are one entry, to a mean or a maximum
        rows, values, shape = None, matrix.values(), matrix.shape
    else:
        return "the adjacency is not a COO, CSR or CSC matrix"
    like = values if rows is None else rows
    reason = _obstacle_to_product(x, values, like, like.shape[0], is_csr)
    if reason is not None or shape[1] != x.shape[0]:
        return reason or "the adjacency and the features differ in size"
    if rows is None:
        return reuse.of_sparse(matrix, "adj_t", owners_of(matrix)).operator_in(
            accumulation_dtype(x.dtype)
        )
    return _operators.of_ends(matrix, (columns, rows), shape, values, x)


def _obstacle_to_product(x: Any, values: Any, like: Tensor, edges: int, is_csr: bool) -> str | None:
    if not isinstance(x, Tensor) or x.dim() != 2 or x.device != like.device:
        return "the features are not a matrix on the adjacency's device"
    if is_any_autocast_enabled() or (values is not None and values.dtype is not x.dtype):
        return "the adjacency and the features differ in dtype, or autocast is on"
    if values is not None and (type(values) not in PLAIN_TENSORS or values.dim() != 1):
        return "the adjacency has more than one number for each edge"
    trains = torch.is_grad_enabled() and any_requires_grad(x, values)
    work = "CSR without gradients" if is_csr and not trains else "sum"
    return _obstacles.in_features(x, 0, edges, work)


def _is_matrix(matrix: Tensor) -> bool:
    is_known = matrix.layout in sparse_input.LAYOUTS
    return is_known and matrix.dim() == 2 and matrix.dense_dim() == 0


def _without_loops(function: Any, edge_index: Any, edge_attr: Any = None) -> Any:
    """Most graphs have none, and a copy is several times as fast as PyG's mask."""
    given = [edge_index] if edge_attr is None else [edge_index, edge_attr]
    if not all(type(one) is Tensor and one.layout is torch.strided for one in given):
        return None
    fits = edge_index.dim() == 2 and (edge_attr is None or len(edge_attr) == edge_index.shape[1])
    if not (fits and devices.has_values(edge_index)) or (edge_index[0] == edge_index[1]).any():
        return None
    return _cache.snapshot(edge_index), None if edge_attr is None else _cache.snapshot(edge_attr)


def _shares(
    function: Any, src: Any, index: Any, ptr: Any = None, num_nodes: Any = None, dim: int = 0
) -> Any:
    """The softmax over the entries that have the same index."""
    index, scores = _operators.plain(index), src
    if type(src) is _lazy.LazyMessages and (scores := _lazy.as_scores(src, src.shape)) is None:
        scores = _lazy.as_real(src)
    is_vector = type(index) is Tensor and (index.shape, index.device) == (src.shape[:1], src.device)
    if not is_vector or dim not in (0, -src.dim()) or _obstacles.in_edges(index, len(index)):
        return None
    if _obstacles.in_features(scores, 0, len(index), "scores"):
        return None
    if ptr is not None:  # PyG then groups by this alone
        index = torch.repeat_interleave(_operators.plain(ptr).flatten().diff())
        if ptr.dim() != 1 or not index.shape[0] == ptr[-1] == src.shape[0]:
            return None
        num_nodes = ptr.shape[0] - 1
    count = int(index.max()) + 1 if num_nodes is None else int(num_nodes)
    try:
        pattern = _operators.groups_of(index, count)
    except IndexError:  # PyG explains it
        return None
    note(ON_KERNELS)
    shares = attention.edge_softmax(pattern, scores.reshape(index.shape[0], -1))
    dtype = scores.new_empty(0, dtype=src.dtype).exp().dtype  # autocast may widen it
    # Our backward reads the shares, and PyG's does not, so layers feel free to edit them.
    return shares.to(dtype, copy=shares.requires_grad).view(src.shape)


gcn_norm = _in_place_of("gcn_norm", _kept_norm, 0, "edge_index", rows=2)
remove_self_loops = _in_place_of("remove_self_loops", _without_loops, 0, "edge_index", rows=2)
softmax = _in_place_of("softmax", _shares, 1, "index", rows=1)
SUBSTITUTES.update(gcn_norm=gcn_norm, remove_self_loops=remove_self_loops)
SUBSTITUTES.update(softmax=softmax, spmm=spmm)
