"""What an accelerated layer's methods call in place of PyG's `gcn_norm` and `spmm`."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, utils
from torch_geometric.nn.conv import gcn_conv

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import any_requires_grad, is_any_autocast_enabled, version_of
from gcnkern._checks import PLAIN_TENSORS
from gcnkern._graph import sparse_input
from gcnkern._ops.operator import Operator
from gcnkern.pyg import _obstacles, _operators, _propagate
from gcnkern.pyg._call import Call, call_for_kernels, current

_PYG_GCN_NORM, _PYG_SPMM = gcn_conv.gcn_norm, utils.spmm
_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}


def gcn_norm(edge_index: Any, edge_weight: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PyG's own result, computed once for the same edges, weights and options."""
    call = current.call
    evidence = None if call is None else _evidence(edge_index, edge_weight)
    if evidence is None or any(isinstance(one, Tensor) for one in (*args, *kwargs.values())):
        return _PYG_GCN_NORM(edge_index, edge_weight, *args, **kwargs)

    def build() -> tuple[Any, Any]:
        edges, weight = _PYG_GCN_NORM(edge_index, edge_weight, *args, **kwargs)
        # What is kept must not hold on to its owner.
        if edges is edge_index:
            return None, weight
        return edges if edges.layout is torch.strided else edges.clone(), weight

    stamp = evidence[0], args, tuple(kwargs.items()), torch.get_default_dtype()
    owners = edge_index, type(call.layer), gcn_norm
    edges, weight = _cache.recall(owners, stamp, evidence[1], build)
    # Copies, since a layer may edit or keep what it gets.
    return (
        edge_index if edges is None else edges.clone(),
        weight if weight is None else weight.clone(),
    )


def _evidence(edges: Any, weight: Any) -> tuple[Any, list[Tensor]] | None:
    """A stamp, and the tensors to compare, which together tell that the input is the same."""
    if type(edges) not in (Tensor, EdgeIndex) or _obstacles.in_edges(edges):
        return None
    if edges.requires_grad or not devices.has_values(edges):
        return None
    stamp: tuple[Any, ...] = edges.layout, edges.shape, edges.device, devices.stream_of(edges)
    if edges.layout is not torch.strided:
        is_coo = edges.layout is torch.sparse_coo
        if not _is_matrix(edges) or (is_coo and not edges.is_coalesced()):
            return None
        return stamp, list(sparse_input.torch_parts(edges, "adj_t"))
    data = _operators.plain(edges)
    if type(edges) is EdgeIndex:
        stamp += edges.sparse_size(), edges.sort_order, edges.is_undirected
    if weight is not None:
        # Fused optimizers bypass the version counter, so only contents can vouch for weights.
        is_fixed = type(weight) in PLAIN_TENSORS and not weight.requires_grad
        is_readable = is_fixed and weight.layout is torch.strided and devices.is_host(weight)
        return ((stamp, "weighted"), [data, weight]) if is_readable else None
    if devices.is_host(data) or data.is_inference() or edges.is_inference():
        return stamp, [data]
    return (stamp, version_of(data), version_of(edges), data.data_ptr(), data.stride()), []


def spmm(src: Any, other: Any, reduce: str = "sum") -> Any:
    """PyG's product with a sparse adjacency, as `message_and_aggregate` calls it."""
    call = call_for_kernels()
    if call is not None and reduce in _REDUCTIONS:
        operator = operator_of(call, src, other)
        if isinstance(operator, Operator):
            return _propagate.reduce(call, operator, other, 0, _REDUCTIONS[reduce])
        call.outcomes.append(operator)
    return _PYG_SPMM(src, other, reduce)


def graph_conv_product(original: Any, layer: Any, edge_index: Any, x: Any, edge_weight: Any) -> Any:
    """GraphConv's `message_and_aggregate`, the only one that PyG gives a sorted EdgeIndex."""
    call = call_for_kernels()
    if call is None or type(edge_index) is not EdgeIndex:
        return original(layer, edge_index, x, edge_weight)
    source, count = x[0], edge_index.shape[1]
    reason = _obstacle_to_product(source, edge_weight, edge_index, count, True)
    if reason is None and edge_weight is not None and edge_weight.shape != (count,):
        reason = "edge_weight is not a vector"
    if reason is None and edge_index.get_num_rows() != source.shape[0]:
        reason = "the EdgeIndex and the features differ in size"
    if reason is not None:
        call.outcomes.append(reason)
        return original(layer, edge_index, x, edge_weight)
    shape = edge_index.get_num_cols(), source.shape[0]
    operator = _operators.of_list(call, edge_index, False, shape, edge_weight, source)
    return _propagate.reduce(call, operator, source, 0, _REDUCTIONS[layer.aggr])


def operator_of(call: Call, matrix: Any, x: Any) -> Operator | str:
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
        return _operators.of_matrix(call, matrix, x)
    return _operators.of_ends(call, columns, rows, shape, values, x)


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
    is_known = matrix.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    return is_known and matrix.dim() == 2 and matrix.dense_dim() == 0


SUBSTITUTES: dict[int, Any] = {id(_PYG_GCN_NORM): gcn_norm, id(_PYG_SPMM): spmm}
