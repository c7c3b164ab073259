"""What travels, when it does, and where the boundaries fall. `on_*` runs on each rank."""

from unittest import mock

import torch
import torch.distributed as dist
from sharded_cases import make_case

import gcnkern
from gcnkern import ChebConv, GCNConv
from gcnkern._ops import products
from gcnkern.distributed import ShardedGraph, balanced_boundaries


def on_traffic():
    case = make_case()
    graph, senders = case.sharded(), case.local_edges[0].unique()
    halo = int(((senders < case.own.start) | (senders >= case.own.stop)).sum())
    assert f"halo={halo}," in repr(graph)
    layers = [
        (GCNConv(9, 2), 1),
        (GCNConv(2, 9), 1),
        (ChebConv(9, 2, 4), 3),
        (ChebConv(2, 9, 4), 3),
    ]
    for layer, count in layers:
        x = case.features(layer.in_channels, dtype=torch.float32)[case.own].requires_grad_()
        layer(x, graph)  # which also exchanges the degrees
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            layer(x, graph).sum().backward()
        calls = [call.args for call in spy.call_args_list]
        assert [arrivals.shape for arrivals, *_ in calls[:count]] == [(halo, 2)] * count
        assert [sent.shape for _, sent, *_ in calls[count:]] == [(halo, 2)] * count


def test_only_the_halo_travels_at_the_narrower_width(ranks):
    ranks.run(on_traffic)


def on_recurrences():
    case = make_case()
    graph, x = case.sharded(), case.features(3)[case.own].requires_grad_()
    coefficients = torch.ones(5, requires_grad=True)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        gcnkern.polynomial_filter(graph, x, coefficients, "bernstein").sum().backward()
    assert spy.call_count == 2 * 4

    with torch.autograd.profiler.profile() as profile:
        gcnkern.chebyshev_basis(graph, x, 5)
    names = [event.name for event in profile.function_events]
    assert names.count("gcnkern::csr_spmm_into") == 4 and "aten::stack" not in names


def test_one_pass_gives_both_gradients_and_terms_are_written_in_place(pool_of):
    pool_of(2).run(on_recurrences)


def on_overlap():
    case = make_case()
    graph, x = case.sharded(), case.features(3)[case.own].requires_grad_()
    events, exchange, product = [], dist.all_to_all_single, products.spmm

    def start(*args, **kwargs):
        events.append("start")
        work = exchange(*args, **kwargs)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def multiply(operator, *args, **kwargs):
        if operator.pattern.by_row is inner.by_row or operator.pattern.by_row is inner.by_column:
            events.append("inner")
        return product(operator, *args, **kwargs)

    inner = graph._shard.blocks.inner
    with mock.patch.multiple(dist, all_to_all_single=start):
        with mock.patch.multiple(products, spmm=multiply):
            gcnkern.spmm(graph, x).sum().backward()
        assert events == ["start", "inner", "wait"] * 2


def test_the_local_product_runs_during_the_exchange_in_both_directions(pool_of):
    pool_of(2).run(on_overlap)


def on_boundaries():
    rank, size = dist.get_rank(), dist.get_world_size()
    edges = (200 * torch.rand(2, 3000) ** 3).long()
    for node_cost in (0, 20):
        # The last rank has read no edges.
        share = edges[:, rank :: size - 1] if rank < size - 1 else edges[:, :0]
        found = balanced_boundaries(share.int(), 200, node_cost=node_cost)
        below = torch.bincount(edges[1] + 1, minlength=201).cumsum(0) + node_cost * torch.arange(
            201
        )
        assert found[0] == 0 and found[-1] == 200 and found == sorted(found)
        for index, boundary in enumerate(found):
            misses = (below * size - below[-1] * index).abs()
            assert misses[boundary] == misses.min()
    assert balanced_boundaries(edges[:, :0], 12) == list(range(0, 13, 12 // size))
    assert balanced_boundaries(edges[:, :0], 0) == [0] * (size + 1)
    huge = balanced_boundaries(torch.tensor([[0], [rank * 2**40]]), 2**43)
    assert huge[1:-1] == [index * 2**40 + 1 for index in range(size - 1)]
    return found


def test_boundaries_are_the_nearest_to_equal_shares(ranks):
    first, *others = ranks.run(on_boundaries)
    assert others == [first] * len(others)


def on_ring():
    rank, size = dist.get_rank(), dist.get_world_size()
    edge = torch.tensor([[(rank + 1) % size], [rank]])
    graph = ShardedGraph.from_edge_index(edge, boundaries=torch.arange(size + 1))
    return gcnkern.spmm(graph, torch.tensor([[10.0 * rank]])).item()


def test_a_ring_with_one_node_on_each_rank(pool_of):
    assert pool_of(4).run(on_ring) == [10, 20, 30, 0]
