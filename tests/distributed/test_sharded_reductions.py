"""The mean and attention on a ShardedGraph, which refuses extrema. `on_*` runs on each rank."""

import pytest
import torch
import torch.distributed as dist
from sharded_cases import LAYOUTS, compare, make_case

import gcnkern


def mean(graph, x, weight):
    return gcnkern.spmm(graph, x, edge_weight=weight, reduce="mean")


def attend(graph, x, _):
    return gcnkern.spmm(graph, x, edge_weight=gcnkern.sddmm(graph, x.sin(), x))


def attend_by_heads(graph, x, _):
    shares = gcnkern.edge_softmax(graph, gcnkern.sddmm(graph, x.sin(), x, heads=2))
    return gcnkern.spmm(graph, x, edge_weight=shares, reduce="mean")


def without_loops(graph, x, _):
    return gcnkern.spmm(gcnkern.gcn_normalize(graph, add_self_loops=False), x)


def on_layout(layout):
    case = make_case(layout)
    for weights in (None, "fixed", "learnable", "argument"):
        compare(case, mean, case.features(2, 3), weights)
    compare(case, attend, case.features(3))
    compare(case, attend_by_heads, case.features(6))
    compare(case, without_loops, case.features(3), "learnable")
    large = torch.full_like(case.features(2), 60000, dtype=torch.float16)
    expected = mean(case.whole(), large, None)[case.own]
    assert torch.equal(mean(case.sharded(), large[case.own], None), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_on_each_layout(pool_of, layout):
    pool_of(3).run(on_layout, layout)


def on_refusals():
    case = make_case()
    graph, x = case.sharded(), case.features(3)[case.own]
    for reduce, error, message in [
        ("max", NotImplementedError, "takes 'sum' or 'mean', got reduce='max'"),
        ("min" if dist.get_rank() else "sum", NotImplementedError, "got reduce='min'"),
        ("mean" if dist.get_rank() else "sum", ValueError, "agree on reduce"),
    ]:
        with pytest.raises(error, match=message):
            gcnkern.spmm(graph, x, reduce=reduce)
    weight = torch.ones(case.local_edges.shape[1], 3 if dist.get_rank() else 1)
    with pytest.raises(ValueError, match="agree on the heads of edge_weight"):
        gcnkern.spmm(graph, x, edge_weight=weight)
    with pytest.raises(ValueError, match="scores must have shape"):
        gcnkern.edge_softmax(graph, weight[dist.get_rank() :])
    compare(case, mean, case.features(3))


def test_all_ranks_refuse_an_extremum_and_go_on(pool_of):
    pool_of(3).run(on_refusals)
