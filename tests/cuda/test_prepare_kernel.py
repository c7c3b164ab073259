"""Checking and sorting an edge list, and planning its long rows."""

import pytest
import torch
from cuda_cases import (
    IN_MANY_BLOCKS,
    NEVER,
    assert_launched,
    check_prepare,
    edges_with_lengths,
    features,
)
from emulator.library import SHUFFLED
from op_runners import TARGETS

both_ways = pytest.mark.parametrize("way", [{}, IN_MANY_BLOCKS], ids=["one block", "many blocks"])
PLANS = {
    "short rows": [31, 0, 5],
    "as many segments as can be": [32] * 40,
    "unsplit": [5, 255, 0, 32, 70, 35, 36, 72],
    "split": [257, 31, 512, 0, 511, 33, 256, 255, 1700, 0],
    "among many short rows": [0] * 255 + [40, 300] + [1] * 400 + [41, 39, 290],
}


def random_edges(rows, columns, entries, dtype=torch.int64):
    edges = [torch.randint(size, (entries,), dtype=dtype) for size in (rows, columns)]
    edges[0][0], edges[1][0] = rows - 1, columns - 1  # need the highest bits
    return *edges, rows, columns


@both_ways
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (2, 3, 256), (256, 9, 257), (257, 257, 700), (5, 3000, 33)], ids=str
)
def test_sorts_both_sides_stably(kernels, tune, way, dtype, sizes):
    tune(**way)
    check_prepare(kernels, *random_edges(*sizes, dtype))


def test_keys_that_take_three_passes(kernels):
    check_prepare(kernels, *random_edges(2**16 + 1, 2**31 - 1, 600), transposes=False)


# Not marked for the sanitizers, which make the walk over this many rows too slow.
@pytest.mark.parametrize("kernels", ["emulator", *TARGETS[1:]], indirect=True)
def test_keys_that_take_four_passes(kernels):
    if kernels.launches is not None:
        kernels.thread_orders = [SHUFFLED]
    # With few values of each digit, many keys tie in all digits but one, so every pass matters.
    edge_rows = torch.randint(2**24, (3000,)) & 0b101_1000001_1000001_1000001
    edge_rows[::50] = 2**24
    check_prepare(kernels, edge_rows, torch.randint(500, (3000,)), 2**24 + 1, 500)
    assert_launched(kernels, *["prepare_kernel"] * 11, "copy", "prepare_kernel")


@pytest.mark.parametrize("warps", [1, 3, 32])
def test_a_block_takes_several_tiles(kernels, tune, warps):
    tune(sort_warps=warps)
    check_prepare(kernels, *random_edges(300, 7, 256 * warps + 300), transposes=False)


def test_several_blocks_take_several_tiles_each(emulator, tune):
    tune(one_block_items=0, sort_warps=2)
    emulator.limits.update(multiprocessors=3)
    check_prepare(emulator, *random_edges(300, 70, 2000))


def test_more_blocks_than_a_warp_has_lanes(kernels, tune):
    tune(**IN_MANY_BLOCKS)
    edge_rows, edge_columns, rows, _ = edges_with_lengths([0] * 8500 + [2, 40])
    check_prepare(kernels, edge_rows, edge_columns, rows, rows, transposes=False, trims=False)


@both_ways
@pytest.mark.parametrize("descent", [None, 1, 256, 599])
def test_sorted_and_nearly_sorted_lists(kernels, tune, way, descent):
    tune(**way)
    edge_rows, edge_columns = torch.arange(600) // 2 + 1, torch.randint(400, (600,))
    if descent:
        edge_rows[descent] = 0
    check_prepare(kernels, edge_rows, edge_columns, 400, 400)


@pytest.mark.parametrize("trims", [True, False])
@pytest.mark.parametrize("size", [0, 5])
def test_no_edges(kernels, size, trims):
    none = torch.empty(0, dtype=torch.int64)
    check_prepare(kernels, none, none, size, size, trims=trims)


@both_ways
@pytest.mark.parametrize("loop", [None, 0, 599])
def test_finds_a_single_loop(kernels, tune, way, loop):
    tune(**way)
    edge_rows = torch.randint(9, (600,))
    edge_columns = edge_rows + 1
    if loop is not None:
        edge_columns[loop] -= 1
    check_prepare(kernels, edge_rows, edge_columns, 10, 10, transposes=False)


@both_ways
@pytest.mark.parametrize("trims", [True, False])
@pytest.mark.parametrize("lengths", PLANS.values(), ids=PLANS)
def test_plans(kernels, tune, way, trims, lengths):
    tune(**way)
    check_prepare(kernels, *edges_with_lengths(lengths), trims=trims)


@pytest.mark.parametrize(
    ("settings", "split_row"),
    [
        ({"min_split_row": 64}, 64),
        ({"min_split_row": 65}, 128),
        ({"min_split_row": NEVER}, NEVER),
        ({"segments_per_multiprocessor": 1}, 1024),
    ],
)
def test_segments_grow_with_each_multiprocessors_share(emulator, tune, settings, split_row):
    tune(**settings)
    emulator.limits.update(multiprocessors=2)
    edges = edges_with_lengths([64, 63, 1100, 130])
    check_prepare(emulator, *edges, transposes=False, split_row=split_row)


def test_no_tuning_makes_more_split_segments_than_a_step_has_room_for(emulator, tune):
    tune(segments_per_multiprocessor=NEVER, min_split_row=64)
    emulator.thread_orders = [SHUFFLED]
    edge_rows = torch.arange(64 * 2**13 + 1) // 64
    check_prepare(
        emulator, edge_rows, edge_rows, 2**13 + 1, 2**13 + 1, transposes=False, split_row=128
    )


def test_trimming_changes_no_bit_of_a_product(kernels):
    edges = edges_with_lengths(PLANS["split"])
    values, x, results = torch.randn(len(edges[0])), features(1, edges[3], 8), []
    for trims in (True, False):
        pattern, *_ = kernels.prepare(*edges, False, trims, True)
        results.append(kernels.spmm(*pattern[:3], values, None, x, None, None, None, 1.0, 0.0, 0.0))
    assert torch.equal(*results)


@both_ways
@pytest.mark.parametrize(
    ("side", "index", "dtype"),
    [
        (0, 300, torch.int32),
        (1, 20, torch.int64),
        (0, -1, torch.int64),
        (1, -(2**31), torch.int32),
        (0, 2**32, torch.int64),
        (1, 2**63 - 1, torch.int64),
    ],
)
def test_a_bad_index_is_reported(kernels, tune, way, side, index, dtype):
    tune(**way)
    edges = random_edges(300, 20, 600, dtype)
    edges[side][599] = index
    for transposes, trims in ((False, True), (True, False)):
        _, in_range, _ = kernels.prepare(*edges, transposes, trims, True)
        assert not in_range


@both_ways
def test_a_bad_index_stops_the_device_if_the_host_may_not_wait(emulator, tune, way):
    tune(**way)
    edges = random_edges(300, 20, 600)
    edges[0][400] = 300
    with pytest.raises(RuntimeError, match="device-side assert"):
        emulator.prepare(*edges, True, False, False)


@both_ways
def test_without_waiting(kernels, tune, way):
    tune(**way)
    check_prepare(kernels, *edges_with_lengths(PLANS["split"]), trims=False, waits=False)
    assert_launched(kernels, *["prepare_kernel"] * (6 if way else 1))


def test_a_batch_of_molecules_takes_one_launch(kernels):
    check_prepare(kernels, *random_edges(3800, 3800, 8300))
    assert_launched(kernels, "prepare_kernel", "copy")


def test_a_large_graph_takes_eleven_launches(emulator):
    emulator.thread_orders = [SHUFFLED]
    check_prepare(emulator, *edges_with_lengths([0] * 2**16 + [40]))
    assert_launched(emulator, *["prepare_kernel"] * 9, "copy", "prepare_kernel")
