"""The two ops that prepare a graph, against NumPy and against the normalisers made of products."""

import itertools

import numpy as np
import pytest
import torch

from gcnkern._graph import differentiable, operators
from gcnkern._graph.differentiable import Formula
from gcnkern._ops.pattern import prepare

FORMULAS = [Formula("gcn", loops, 2.0) for loops in ("keep", "add", "replace", "none")] + [
    Formula(kind, "replace", 0.0, by_column, bound, lambda_max)
    for kind in ("sym", "rw", "unnormalized")
    for by_column in (False, True)
    for bound, lambda_max in [
        ("none", 0),
        ("given", 2),
        ("given", 1.5),
        ("entry", 0),
        ("gershgorin", 0),
    ]
    if not (by_column and bound == "gershgorin")
]


def assert_sorted(side, keys, others, count):
    order = np.argsort(keys.numpy(), kind="stable")
    assert np.array_equal(side.order.cpu(), order)
    assert np.array_equal(side.columns.cpu(), others[order])
    assert np.array_equal(
        side.offsets.cpu(), np.searchsorted(keys.numpy()[order], np.arange(count + 1))
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("sorted_by", [None, 0, 1])
@pytest.mark.parametrize(
    ("shape", "edges"), [((4, 3), 0), ((1, 1), 5), ((40, 9), 30), ((7, 900), 140_000)]
)
def test_both_sides_are_sorted_stably(
    device, emulated, dtype, sorted_by, shape, edges, set_threads
):
    edges = min(edges, 20_000) if emulated else edges
    ends = torch.stack([torch.randint(size, (edges,), dtype=dtype) for size in shape[::-1]])
    if sorted_by is not None:
        ends = ends[:, ends[sorted_by].argsort(stable=True)]
    for threads, transposes in [(1, True), (4, True), (3, False)]:
        set_threads(threads)
        pattern = prepare(ends.to(device), shape, "edges", transposes)
        assert (pattern.by_column_if_sorted is not None) == transposes
        assert pattern.shape == shape
        assert pattern.has_loops == bool((ends[0] == ends[1]).any())
        assert_sorted(pattern.by_row, ends[1], ends[0], shape[0])
        assert_sorted(pattern.by_column, ends[0], ends[1], shape[1])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_edge_list_may_have_any_strides(device, dtype):
    table = torch.randint(9, (20, 20), dtype=dtype).to(device)
    sliced = table[3:5, 2:], table[::19, ::3], table[:, :2].t(), table[:2, 4:5]
    for ends in (*sliced, table[1].expand(2, -1), table[:2, :1].expand(2, 7)):
        columns, rows = ends.cpu()
        assert_sorted(prepare(ends, (9, 9), "edges").by_row, rows, columns, 9)


@pytest.mark.parametrize("index", [-1, 5, 2**31, 2**32 + 1, -(2**63), 2**63 - 1])
def test_an_index_out_of_range_is_found_anywhere(device, index):
    for end, place, transposes in itertools.product((0, 1), (0, 69_999), (False, True)):
        ends = torch.ones(2, 70_000, dtype=torch.int64)
        ends[end, place] = index
        with pytest.raises(IndexError, match=f"edges holds the index {index},"):
            prepare(ends.to(device), (5, 5), "edges", transposes)


def normalise_both_ways(pattern, weight, dtype, formula):
    native = operators._kernel(pattern, weight, dtype, formula).presorted()
    expected = differentiable.normalize(pattern, weight, dtype, formula).presorted()
    torch.testing.assert_close(native[1:], expected[1:])
    return native


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: "-".join(map(str, formula)))
def test_native_normalisation_is_the_differentiable_one(device, formula):
    messy = torch.cat([torch.randint(8, (2, 40)), torch.tensor([[1, 1, 0], [1, 1, 8]])], 1)
    graphs = [
        (messy, 10),
        (messy[:, messy[0] != messy[1]], 10),
        (messy[:, :0], 3),
        (messy[:, :0], 0),
    ]
    for (ends, nodes), dtype in itertools.product(graphs, (torch.float32, torch.float64)):
        weights = [None, torch.rand(ends.shape[1], dtype=dtype) + 0.5]
        if formula.kind in ("rw", "unnormalized"):  # these allow any sign
            weights.append(torch.randint(-3, 4, ends.shape[1:]).to(dtype))
        for weight, transposes in itertools.product(weights, (False, True)):
            pattern = prepare(ends.to(device), (nodes, nodes), "edges", transposes)
            normalise_both_ways(
                pattern, None if weight is None else weight.to(device), dtype, formula
            )


@pytest.mark.parametrize("formula", [FORMULAS[0], Formula("sym", "replace", 0.0, True, "entry")])
def test_normalisation_repeats_on_any_threads_and_with_either_side(
    device, emulated, formula, set_threads
):
    entries = 20_000 if emulated else 140_000
    ends, weight = torch.randint(3000, (2, entries)).to(device), torch.rand(entries).to(device)
    results = []
    for threads, transposes in [(1, True), (4, True), (3, False)]:
        set_threads(threads)
        pattern = prepare(ends, (3000, 3000), "edges", transposes)
        results.append(normalise_both_ways(pattern, weight, torch.float32, formula)[1:])
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
