"""Normalising fixed weights, against the CPU op."""

from functools import partial

import pytest
import torch
from cuda_cases import assert_launched, edges_with_lengths
from op_runners import DeviceKernels

CPU = DeviceKernels("cpu")
# For a thread, a warp and a block each, when a row's team is one thread.
ROWS = [0, 2, 1030, 31, 32, 1, 0, 70, 1100, 3] + [1, 2, 0] * 100
# The kind, the loops and their weight, whether degrees are by column, the bound, and lambda_max.
GCN = [("gcn", loops, 2.0, False, "none", 0.0) for loops in ("keep", "add", "replace", "none")]
BOUNDS = [("none", 0.0), ("given", 2.0), ("given", 1.5), ("entry", 0.0), ("gershgorin", 0.0)]
LAPLACIANS = [
    (kind, "replace", 0.0, by_column, *bound)
    for kind in ("sym", "rw", "unnormalized")
    for by_column in (False, True)
    for bound in BOUNDS
    if not (by_column and bound[0] == "gershgorin")
]
BY_ENTRY = "unnormalized", "replace", 0.0, False, "entry", 0.0
BY_RADIUS = "rw", "replace", 0.0, False, "gershgorin", 0.0


def options_id(options):
    return "-".join(map(str, options))


def graph_with(lengths, loops=True):
    edge_rows, edge_columns, nodes, _ = edges_with_lengths(lengths)
    if loops:
        edge_columns[::5] = edge_rows[::5]
    else:
        edge_columns[edge_columns == edge_rows] += 1
        edge_columns %= nodes
    return edge_rows, edge_columns, nodes, nodes


def weights_for(edges, dtype=torch.float32):
    # Every sum of these is exact, in whichever order.
    return torch.randint(1, 64, edges[0].shape).to(dtype) / 16


def check(kernels, edges, weight, options, transposes=True):
    pattern, _, has_loops = CPU.prepare(*edges, transposes, True, True)
    wide = weight is not None and weight.dtype == torch.float64
    actual = kernels.normalize(pattern, weight, has_loops, wide, *options)
    expected = CPU.normalize(pattern, weight, has_loops, wide, *options)
    # A GPU may round a product and a sum once, not twice, as in the diagonal and in the radius.
    eps, weights = 4 * torch.finfo(expected[0].dtype).eps, 2 + transposes
    assert_close = partial(torch.testing.assert_close, atol=0, rtol=0, equal_nan=True)
    assert_close(actual[:weights], expected[:weights], rtol=eps * (options[4] == "gershgorin"))
    assert_close(actual[weights:], expected[weights:], rtol=eps, atol=eps)
    for by_side, order in zip(actual[1:], pattern[3::4], strict=False):
        assert_close(by_side, actual[0][order])


@pytest.mark.parametrize("options", GCN + LAPLACIANS, ids=options_id)
def test_every_option(kernels, options):
    edges = graph_with(ROWS)
    if options[3]:
        edges = edges[1], edges[0], *edges[2:]
    check(kernels, edges, weights_for(edges), options)
    between = ["largest"] * (options[4] == "entry")
    assert_launched(
        kernels, *(f"{name}_kernel<float>" for name in ("degrees", *between, "weights"))
    )


@pytest.mark.parametrize("options", [GCN[0], BY_ENTRY, BY_RADIUS], ids=options_id)
class TestOtherInputs:
    def test_double_precision(self, kernels, options):
        edges = graph_with(ROWS)
        check(kernels, edges, weights_for(edges, torch.float64), options, transposes=False)

    @pytest.mark.parametrize("loops", [True, False])
    def test_no_weights(self, kernels, options, loops):
        check(kernels, graph_with(ROWS, loops), None, options)

    @pytest.mark.parametrize("nodes", [0, 3])
    def test_no_edges(self, kernels, options, nodes):
        check(kernels, graph_with([0] * nodes), None, options)

    def test_a_nan_weight_spreads_alike(self, kernels, options):
        edges = graph_with([2, 1, 3] * 100, loops=False)
        weight = weights_for(edges)
        weight[400] = torch.nan
        check(kernels, edges, weight, options)

    def test_blocks_that_take_several_turns(self, emulator, options):
        emulator.limits.update(multiprocessors=1)
        edges = graph_with([1] * 1100 + [1024, 50])
        check(emulator, edges, weights_for(edges), options)


@pytest.mark.parametrize("mean", [8, 40, 300])
def test_teams_of_several_threads(kernels, mean):
    edges = graph_with([mean] * (4000 // mean) + [0, 1, 100, 700, 1024])
    check(kernels, edges, weights_for(edges), GCN[0], transposes=False)


@pytest.mark.parametrize("kind", ["rw", "unnormalized"])
@pytest.mark.parametrize("bound", ["entry", "gershgorin"])
def test_negative_weights(kernels, kind, bound):
    edges = graph_with(ROWS)
    check(kernels, edges, weights_for(edges) - 2.5, (kind, "replace", 0.0, False, bound, 0.0))


def test_degrees_are_summed_in_double(kernels):
    edges = graph_with([3000, 0], loops=False)
    weight = torch.ones(3000)
    weight[0], weight[-1] = 2**27, -(2**27)
    check(kernels, edges, weight, ("unnormalized", "replace", 0.0, False, "none", 0.0))


def test_a_negative_degree_gives_nan(emulator):
    pattern, *_ = CPU.prepare(torch.tensor([0]), torch.tensor([1]), 2, 2, False, True, True)
    *_, diagonal = emulator.normalize(pattern, torch.tensor([-3.0]), False, False, *GCN[0])
    assert diagonal.isnan().tolist() == [True, False]


def test_degrees_by_column_need_the_transpose(emulator):
    pattern, *_ = CPU.prepare(*graph_with([1, 1]), False, True, True)
    with pytest.raises(ValueError, match="need the transposed pattern"):
        emulator.normalize(pattern, None, True, False, "sym", "replace", 0.0, True, "none", 0.0)
