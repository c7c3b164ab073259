"""The blocks of attention on every back end and dtype."""

from functools import partial

import numpy as np
import pytest
import torch
from attention_cases import (
    COLUMNS,
    HEADS,
    ROWS,
    Edges,
    additive_scores,
    assert_agree,
    by_head,
    check_edge_features,
    check_products,
    check_softmax,
    integers,
    outcome,
    spread,
)
from random_matrices import DTYPES, dtype_name
from torch.nn.functional import leaky_relu
from torch.utils._python_dispatch import TorchDispatchMode

import gcnkern
from gcnkern import Graph
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import attention
from gcnkern._ops.heads import streams_by_column

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


@every_dtype
@pytest.mark.parametrize("check", [check_products, check_edge_features])
def test_every_shape_of_heads(check, backend, dtype):
    edges = Edges(backend)
    for heads, each in HEADS:
        check(edges, heads, heads * each, backend, dtype)


@pytest.mark.parametrize("check", [check_products, check_edge_features])
@pytest.mark.parametrize(("heads", "width"), [(2, 8), (6, 6)])
def test_hubs(check, heads, width, backend):
    check(Edges(backend, hub=1100), heads, width, backend, torch.float32)


@pytest.mark.parametrize("batch", [(2, 3), (0,)])
@pytest.mark.parametrize(("heads", "width"), [(5, 20), (19, 19)])
def test_leading_dimensions_share_the_weights(batch, heads, width, backend):
    check_products(Edges(backend), heads, width, backend, torch.float32, batch)


def test_no_edges(backend):
    edges = Edges(backend, 0)
    check_products(edges, 2, 8, backend, torch.float32)
    check_edge_features(edges, 2, 8, backend, torch.float32)
    assert gcnkern.edge_softmax(edges.graph, torch.ones(0, 2, device=backend)).shape == (0, 2)


def test_operands_may_be_any_view(backend):
    edges = Edges(backend)
    x, weight = integers(COLUMNS, 19).to(backend).float(), integers(edges.count, 9).to(backend)
    for w in weight.float()[:, 1:5], weight.float()[:, 1::2], weight[:1, :4].expand(edges.count, 4):
        expected = edges.summed(x[edges.columns, 3:] * spread(w, 16).float())
        assert torch.equal(gcnkern.spmm(edges.graph, x[:, 3:], edge_weight=w), expected)
        found = gcnkern.edge_softmax(edges.graph, w)
        assert torch.equal(found, gcnkern.edge_softmax(edges.graph, w.clone()))


def test_absent_operands(backend):
    edges = Edges(backend)
    pattern, rows, columns = edges.pattern, edges.rows, edges.columns
    assert_agree(
        lambda x, e: attention.summed_messages(pattern, x, None, e, True),
        lambda x, e: edges.summed((x[columns] + e).relu()),
        (integers(COLUMNS, 40), integers(edges.count, 40)),
        backend,
        torch.float32,
    )
    assert_agree(
        lambda a, b, v: additive_scores(pattern, a, b, None, v, 0.5, 5),
        lambda a, b, v: by_head(leaky_relu(a[rows] + b[columns], 0.5) * v, 5),
        (integers(ROWS, 40), integers(COLUMNS, 40), integers(40)),
        backend,
        torch.float32,
    )


def test_a_relu_silences_minus_infinity_and_keeps_nan(backend):
    edges = Edges(backend)
    x, addend = integers(COLUMNS, 3).to(backend), integers(edges.count, 3).to(backend)
    addend[0, 0], addend[1, 1] = -torch.inf, torch.nan
    found = attention.summed_messages(edges.pattern, x, None, addend, True)
    expected = edges.summed((x[edges.columns] + addend).relu())
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
@pytest.mark.parametrize("heads", [2, 6])
def test_the_other_reductions(reduce, heads, device):
    edges = Edges(device)

    def formula(x, w):
        messages, name = x[:, edges.columns] * spread(w, 6), {"max": "amax", "min": "amin"}
        rows, zeros = edges.rows[:, None].expand_as(messages), x.new_zeros(2, ROWS, 6)
        return zeros.scatter_reduce(1, rows, messages, name.get(reduce, reduce), include_self=False)

    assert_agree(
        lambda x, w: gcnkern.spmm(edges.graph, x, edge_weight=w, reduce=reduce),
        formula,
        (torch.randn(2, COLUMNS, 6), torch.randn(edges.count, heads)),
        device,
        torch.float64,
        rtol=1e-12,
        atol=1e-12,
    )


def star(edges, device):
    return Graph.from_edge_index(torch.zeros(2, edges, dtype=torch.long, device=device))


def test_a_half_mean_does_not_overflow(device):
    x, weight = torch.full((1, 4), 6e4, device=device).half(), torch.ones(3, 2, device=device)
    assert torch.equal(gcnkern.spmm(star(3, device), x, edge_weight=weight, reduce="mean"), x)


# The softmax


@every_dtype
def test_softmax_of_every_width(backend, dtype):
    edges = Edges(backend)
    for heads in [(), (1,), (3,), (8,), (16,), (27,), (70,)]:
        check_softmax(edges, 3 * torch.randn(edges.count, *heads), backend, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_softmax_is_stable_and_masks(backend, dtype):
    edges = Edges(backend, hub=1100)
    offsets = 1e4 * torch.randint(-1, 2, (ROWS, 4), device=backend)
    scores = (torch.randn(edges.count, 4, device=backend) + offsets[edges.rows]).to(dtype)
    scores[::3, 1], scores[::2, 2], scores[1::2, 2] = -torch.inf, 1e4, -1e4
    scores[edges.rows % 2 == 0, 3] = -torch.inf
    scores[edges.rows % 4 == 1, 3] = torch.finfo(dtype).min
    check_softmax(edges, scores, backend, dtype, roundings=256)  # the hub's sum is long
    assert not gcnkern.edge_softmax(edges.graph, scores)[scores == -torch.inf].any()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_small_shares_are_accurate(backend, dtype):
    lowest = 0.99 * np.log(torch.finfo(dtype).tiny)
    scores = torch.linspace(lowest, 0, 2000, dtype=dtype, device=backend)
    scores = torch.stack([scores, torch.zeros_like(scores)])
    found = gcnkern.edge_softmax(star(2, backend), scores)
    expected = scores.double().softmax(0).to(dtype)
    torch.testing.assert_close(found, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_stays_in_its_row_and_head(backend, bad):
    edges = Edges(backend, hub=40)
    for edge in (0, 17, edges.count - 1):
        scores = torch.randn(edges.count, 2, device=backend)
        scores[edge, 1] = bad
        found = gcnkern.edge_softmax(edges.graph, scores).isnan()
        assert torch.equal(found[:, 1], edges.rows == edges.rows[edge]) and not found[:, 0].any()


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=dtype_name)
def test_70000_equal_half_scores_sum_to_one(backend, dtype):
    scores = torch.full((70_000,), 3.0, dtype=dtype, device=backend)
    shares = gcnkern.edge_softmax(star(70_000, backend), scores)
    assert torch.equal(shares, torch.full_like(shares, 1 / 70_000))
    assert shares.double().sum().item() == pytest.approx(1, abs=2**-8)


def test_a_million_edges_are_summed_in_runs():
    graph, x = star(10**6, "cpu"), torch.full((1, 4), 0.3)
    shares = gcnkern.edge_softmax(graph, torch.rand(10**6, 2))
    assert shares.double().sum(0).tolist() == pytest.approx([1, 1], rel=1e-5)
    torch.testing.assert_close(gcnkern.spmm(graph, x, edge_weight=shares), x, rtol=1e-5, atol=0)


def test_a_normalisers_loops_take_part(device):
    graph = gcnkern.gcn_normalize(Edges(device, shape=(ROWS, ROWS)).graph)
    plain, x = Graph.from_edge_index(graph.edge_index), torch.randn(ROWS, 6, device=device)
    scores = gcnkern.sddmm(graph, x, x, heads=2)
    assert torch.equal(scores, gcnkern.sddmm(plain, x, x, heads=2))
    assert torch.equal(gcnkern.edge_softmax(graph, scores), gcnkern.edge_softmax(plain, scores))


# Whole layers


def attended(edges, left, right, vector):
    scores = additive_scores(edges.pattern, left, right, None, vector, 0.2, 4)
    scores = scores + gcnkern.sddmm(edges.graph, left, right, heads=4)
    return gcnkern.spmm(edges.graph, right, edge_weight=gcnkern.edge_softmax(edges.graph, scores))


def test_any_number_of_threads_gives_the_same_bits(set_threads):
    edges = Edges("cpu", 20_000, 3000, (2000, 2000))
    inputs, results = (torch.randn(2000, 44), torch.randn(2000, 44), torch.randn(44)), []
    for threads in (1, 2, 5):
        set_threads(threads)
        layer = partial(attended, edges)
        results.append(outcome(layer, inputs, torch.Tensor.detach, "cpu", torch.float32))
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_both_sides_of_the_pattern_give_the_same_scores():
    """A long list that is sorted by sender is walked by column, and a shuffled one by row."""
    senders, receivers = torch.randint(500, (2, 2**15))
    edges, shuffle = torch.stack([senders.sort().values, receivers]), torch.randperm(2**15)
    (left, right), vector, found = torch.randn(2, 500, 44), torch.randn(44), []
    for listed, is_by_column in (edges, True), (edges[:, shuffle], False):
        pattern = matrix_of(Graph.from_edge_index(listed, None, 500)).pattern
        assert streams_by_column(pattern) is is_by_column
        dots = attention.dots(pattern, left, right, 4)
        sums = additive_scores(pattern, left, right, None, vector, 0.2, 4)
        found.append(torch.cat([dots, sums], 1))
    assert torch.equal(found[0][shuffle], found[1])


def test_outputs_that_bypass_the_cache():
    nodes, width = 2**14, 256
    edges = torch.stack([torch.randperm(nodes), torch.arange(nodes)])
    x, weight = torch.randn(nodes, width), torch.rand(nodes, 4)
    graph = Graph.from_edge_index(edges)
    assert torch.equal(
        gcnkern.spmm(graph, x, edge_weight=weight), x[edges[0]] * spread(weight, width)
    )
    assert torch.equal(gcnkern.spmm(graph, x, reduce="max"), x[edges[0]])


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_nothing_holds_edges_times_features(device, dtype):
    edges, inputs = Edges(device, 300), (torch.randn(ROWS, 32), torch.randn(COLUMNS, 32))
    with LargestResult() as largest:
        layer = partial(attended, edges)
        outcome(layer, (*inputs, torch.randn(32)), torch.ones_like, device, dtype)
    assert largest.size == edges.count * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda g, x: gcnkern.spmm(g, x, edge_weight=x[:, :4].expand(3, 4)),
            ValueError,
            r"edge_weight must divide the features of x.* 4 .*\[1, 6\]",
        ),
        (lambda g, x: gcnkern.spmm(g, x, edge_weight=torch.ones(3, 0)), ValueError, "got 0 for"),
        (lambda g, x: gcnkern.spmm(g, x, edge_weight=x), ValueError, r"\[3, heads\], got \[1, 6\]"),
        (
            lambda g, x: gcnkern.spmm(g, x.t(), edge_weight=x.view(3, 2)),
            ValueError,
            "x has 6 nodes",
        ),
        (lambda g, x: gcnkern.sddmm(g, x, x, heads=4), ValueError, r"heads must divide .*\[1, 6\]"),
        (lambda g, x: gcnkern.sddmm(g, x, x, heads=0), ValueError, "heads must be at least 1"),
        (lambda g, x: gcnkern.sddmm(g, x, x, heads=2.0), TypeError, "heads must be an integer"),
        (lambda g, x: gcnkern.edge_softmax(g, x), ValueError, r"scores .*\[3\].* got \[1, 6\]"),
        (lambda g, x: gcnkern.edge_softmax(g, x.view(3, 2, 1)), ValueError, r"got \[3, 2, 1\]"),
        (lambda g, x: gcnkern.edge_softmax(g, x[0, :3].long()), TypeError, "scores must be float"),
        (lambda g, x: gcnkern.edge_softmax(g, [1.0] * 3), TypeError, "scores must be a torch"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(star(3, "cpu"), torch.ones(1, 6))
