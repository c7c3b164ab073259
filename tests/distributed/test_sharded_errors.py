"""Bad input on one rank raises on all, and leaves the group usable. `on_*` runs on each rank."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from sharded_cases import assert_close, make_case

import gcnkern
from gcnkern import ChebConv, GCNConv
from gcnkern.distributed import ShardedGraph, balanced_boundaries


def spoil(function, good, cases):
    """The last rank replaces some of the good arguments."""
    for bad, kind, message in cases:
        is_last = dist.get_rank() == dist.get_world_size() - 1
        with pytest.raises(kind, match=message):
            function(**(good | bad if is_last else good))
    return function(**good)


def on_construction():
    case = make_case()
    edges, weight = case.local_edges, case.weights()[case.received]
    moved = [0, case.boundaries[1] + 1, *case.boundaries[2:]]
    good = {"edge_index": edges, "edge_weight": weight, "boundaries": case.boundaries}
    cases = [
        ({"edge_index": None}, TypeError, "edge_index must be a torch.Tensor"),
        ({"edge_index": edges.float()}, TypeError, "int32 or int64"),
        ({"edge_index": edges.to("meta")}, ValueError, "edge_index is on meta"),
        ({"edge_index": edges + torch.tensor([[24], [0]])}, IndexError, "out of range for 24"),
        ({"edge_index": case.edge_index}, ValueError, "edge to node 0, but this rank owns"),
        ({"edge_weight": weight[1:]}, ValueError, "one value for each edge"),
        ({"edge_weight": None}, ValueError, "agree on whether there is an edge_weight"),
        ({"edge_weight": weight.float()}, ValueError, "agree on the dtype of edge_weight"),
        ({"edge_weight": weight.clone().requires_grad_()}, ValueError, "requires gradients"),
        ({"boundaries": 24}, TypeError, "sequence of integers, got 24"),
        ({"boundaries": [0, 24]}, ValueError, "items for . ranks"),
        ({"boundaries": case.boundaries[::-1]}, ValueError, "start at 0 and never decrease"),
        ({"boundaries": [*case.boundaries[:-1], 25]}, ValueError, "agree on boundaries"),
        ({"boundaries": [*moved[:-1], 2**32]}, ValueError, "above the limit"),
    ]
    assert spoil(ShardedGraph.from_edge_index, good, cases).shape == (24, 24)
    cases = [
        ({"num_nodes": 3}, IndexError, "out of range for 3 nodes"),
        ({"num_nodes": 25}, ValueError, "agree on num_nodes, but rank 0 has 24 and rank . has 25"),
        ({"node_cost": -1}, ValueError, "node_cost must be at least 0"),
    ]
    spoil(balanced_boundaries, {"edge_index": edges, "num_nodes": 24}, cases)


def on_functions():
    case = make_case()
    graph, whole_x = case.sharded(), case.features(3)
    x = whole_x[case.own]
    cases = [
        ({"x": whole_x}, ValueError, "x has 24 nodes .* but this rank owns"),
        ({"x": x.long()}, TypeError, "x must be float16"),
        ({"x": x.to("meta")}, ValueError, "x is on meta"),
        ({"x": x.float()}, ValueError, "agree on the dtype of x"),
        ({"x": x[:, :2]}, ValueError, "agree on the shape of x"),
        ({"x": x.clone().requires_grad_()}, ValueError, "agree on whether x requires gradients"),
        ({"graph": case.sharded()}, ValueError, "agree on the graph"),
        ({"graph": gcnkern.laplacian(graph)}, ValueError, "agree on the graph's normaliser"),
    ]
    y = spoil(gcnkern.spmm, {"graph": graph, "x": x}, cases)
    assert_close(y, gcnkern.spmm(case.whole(), whole_x)[case.own])
    cases = [
        ({"coefficients": []}, ValueError, "coefficients must have shape"),
        ({"coefficients": [1, 2]}, ValueError, "agree on the shape of coefficients"),
    ]
    spoil(gcnkern.chebyshev_filter, {"operator": graph, "x": x, "coefficients": [1, 2, 3]}, cases)
    cases = [
        ({"basis": "legendre"}, ValueError, "basis must be"),
        ({"basis": ("jacobi", 1, 2)}, ValueError, "agree on basis"),
        ({"coefficients": torch.ones(2, x.shape[1])}, ValueError, "agree on the shape of coeff"),
    ]
    spoil(gcnkern.polynomial_filter, {"operator": graph, "x": x, "coefficients": [1, 2]}, cases)
    cases = [
        ({"normalization": "both"}, ValueError, "normalization must be"),
        ({"lambda_max": -1}, ValueError, "lambda_max must be positive"),
        ({"lambda_max": 2}, ValueError, "agree on lambda_max"),
    ]
    spoil(gcnkern.scaled_laplacian, {"graph": graph}, cases)


def on_layers():
    case = make_case()
    graph, x = case.sharded(), case.features(3, dtype=torch.float32)[case.own]
    weight = torch.ones(case.local_edges.shape[1])
    good = {"layer": GCNConv(3, 2), "x": x, "edge_index": graph, "edge_weight": weight}
    cases = [
        ({"x": x[:, :2]}, ValueError, "in_channels is 3"),
        ({"x": (x, x)}, ValueError, "bipartite"),
        ({"edge_weight": weight[1:]}, ValueError, "one value for each edge"),
        ({"edge_weight": None}, ValueError, "agree on whether there is an edge_weight"),
        ({"edge_weight": -9 * weight}, ValueError, f"node {case.boundaries[-2]} has the negative"),
        ({"layer": GCNConv(3, 4)}, ValueError, "agree on the layer's parameters"),
        ({"layer": GCNConv(3, 2).requires_grad_(False)}, ValueError, "the layer's parameters"),
        ({"layer": ChebConv(3, 2, 2)}, ValueError, "agree on the call"),
        ({"layer": torch.no_grad()(GCNConv(3, 2))}, ValueError, "gradients are enabled"),
    ]
    spoil(lambda layer, **arguments: layer(**arguments), good, cases)
    batch = torch.zeros(len(x), dtype=torch.long)
    good = {"x": x, "edge_index": graph, "batch": batch, "lambda_max": [2.0, 3.0]}
    cases = [
        ({"batch": batch + 2}, IndexError, "batch names graph 2"),
        ({"lambda_max": None}, ValueError, "agree on lambda_max"),
        ({"edge_index": gcnkern.gcn_normalize(graph)}, ValueError, "result of gcn_normalize"),
    ]
    with torch.inference_mode():
        spoil(ChebConv(3, 2, 3), good, cases)


@pytest.mark.parametrize("check", [on_construction, on_functions, on_layers])
def test_bad_input_on_one_rank_raises_on_all(ranks, check):
    ranks.run(check)


def on_blame():
    case = make_case()
    with pytest.raises(TypeError) as caught:
        gcnkern.spmm(case.sharded(), None if dist.get_rank() else case.features(3)[case.own])
    return str(caught.value)


def test_the_other_ranks_name_the_one_at_fault(pool_of):
    message = "x must be a torch.Tensor, got NoneType"
    assert pool_of(2).run(on_blame) == [f"on rank 1: {message}", message]


def on_refusals():
    case = make_case()
    graph, x = case.sharded(), case.features(3)[case.own].requires_grad_()
    with pytest.raises(TypeError, match="is a ShardedGraph, but this needs a whole"):
        gcnkern.lambda_max(gcnkern.laplacian(graph))
    with pytest.raises(ValueError, match="not the operator of ChebConv"):
        ChebConv(3, 2, 2).double()(x, gcnkern.scaled_laplacian(graph))  # the graph is directed
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be saved or copied"):
            duplicate(graph)
    with pytest.raises(NotImplementedError, match="under torch.func"):
        torch.func.grad(lambda x: gcnkern.spmm(graph, x).sum())(x)

    class Model(torch.nn.Module):
        def forward(self, x):
            return gcnkern.spmm(graph, x)

    with pytest.raises(NotImplementedError, match="under torch.export"):
        torch.export.export(Model(), (x,), strict=False)
    y = gcnkern.spmm(graph, x)
    with pytest.raises(NotImplementedError, match="is_grads_batched"):
        torch.autograd.grad(y, x, y.new_ones(2, *y.shape), is_grads_batched=True)


def test_what_is_not_supported_is_refused(pool_of):
    pool_of(2).run(on_refusals)


def test_a_process_group_is_needed():
    edges = torch.zeros(2, 0, dtype=torch.long)
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedGraph.from_edge_index(edges, boundaries=[0, 1])
    with pytest.raises(TypeError, match="from_edge_index"):
        ShardedGraph()


def on_death(moment):
    case = make_case()
    graph, x = case.sharded(), case.features(3)[case.own].requires_grad_()
    y = gcnkern.spmm(graph, x)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError):
        y.sum().backward() if moment == "backward" else gcnkern.spmm(graph, x)
    return "raised"


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_rank_that_dies_ends_the_other(pool_of, moment):
    assert pool_of(2).run(on_death, moment, dying=[1]) == ["raised", None]
