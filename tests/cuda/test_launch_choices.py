"""Which launches the host code makes, on emulated devices with other limits."""

import pytest
import torch
from cuda_cases import (
    AS_CHAIN,
    AS_WIDE_PANELS,
    MIXED_ROWS,
    NEVER,
    PADDED,
    PANEL_VARIANTS,
    TYPE_NAMES,
    VARIANTS,
    WINNER_KERNELS,
    WINNER_VARIANTS,
    assert_launched,
    check_extremum,
    check_fused_spmm,
    check_recurrence,
    check_recurrence_on,
    check_sddmm,
    check_spmm,
    check_winner_sddmm,
    check_winner_spmm,
    padded_names,
    random_matrix,
    variant_name,
)
from emulator.library import SHUFFLED


def test_the_tested_variants_are_all_that_exist(emulator):
    packed = "step", "join", "sddmm", "collect", "mix"
    tested = {variant_name(name, *v) for name in packed for v in VARIANTS}
    tested |= {variant_name("panel", *variant) for variant in PANEL_VARIANTS}
    tested |= {name for dtype in TYPE_NAMES for name in padded_names(dtype)}
    tested |= {variant_name(name, *v) for name in WINNER_KERNELS for v in WINNER_VARIANTS}
    unpacked = "degrees", "largest", "weights", "dots"
    tested |= {f"{name}_kernel<{t}>" for name in unpacked for t in ("float", "double")}
    tested |= {f"compare_kernel<unsigned {t}>" for t in ("char", "short", "int", "long")}
    # test_listed_operations.py requires that it has launched each of these.
    tested |= {name for listed in emulator.library.operations for name in listed.kernels}
    assert set(emulator.library.kernels.values()) == tested | {"prepare_kernel"}


def test_work_beyond_the_grids_limits_takes_more_launches(emulator):
    emulator.limits.update(grid_y=2, grid_z=2)
    check_fused_spmm(emulator, random_matrix([3, 0, 1030]), 3, 95)
    tiles_and_batches = [launch.grid[1:] for launch in emulator.launches[::2]]
    assert tiles_and_batches == [(2, 2), (1, 2), (2, 1), (1, 1)]


@pytest.mark.parametrize(("row_bytes", "tiles"), [(512, 1), (256, 2), (128, 4), (64, 4), (32, 1)])
def test_feature_tiles_fit_in_half_of_l2(emulator, row_bytes, tiles):
    emulator.limits.update(l2_bytes=2 * 20 * row_bytes)
    check_fused_spmm(emulator, random_matrix([9] * 20), 1, 128)
    assert emulator.launches[0].grid[1] == tiles


def test_a_padded_batch_beyond_the_grids_limit(emulator, tune):
    tune(**PADDED)
    emulator.limits.update(grid_y=2)
    check_fused_spmm(emulator, random_matrix([3, 0, 5]), 5, 7)


@pytest.mark.parametrize(
    ("width", "percent", "tiles"), [(41, 75, 3), (41, 0, 2), (49, 100, 2), (17, 100, 1)]
)
def test_tiles_are_halved_to_keep_lanes_at_work(emulator, tune, width, percent, tiles):
    tune(min_lane_percent=percent)
    check_fused_spmm(emulator, random_matrix(MIXED_ROWS), 1, width)
    assert emulator.launches[0].grid[1] == tiles


@pytest.mark.parametrize(
    ("degree", "nodes", "width", "pads"),
    [
        (16, 64, 41, True),
        (15, 80, 41, False),
        (16, 63, 41, False),
        (16, 64, 44, False),
        (16, 64, 3, False),
    ],
)
def test_odd_widths_are_padded_on_dense_graphs_that_fill_the_device(
    emulator, degree, nodes, width, pads
):
    emulator.limits.update(multiprocessors=1)
    check_fused_spmm(emulator, random_matrix([degree] * nodes), 1, width)
    assert (emulator.launches[0].kernel == "pad_kernel<float>") == pads
    if pads:
        assert emulator.launches[1].grid[1] == 1


@pytest.mark.parametrize(("l2_bytes", "streams"), [(1440, False), (1439, True)])
def test_entries_that_overflow_l2_are_evicted_first(emulator, l2_bytes, streams):
    emulator.limits.update(l2_bytes=l2_bytes)
    check_fused_spmm(emulator, random_matrix([9] * 20), 1, 16)
    assert emulator.streaming_loads == streams * 2 * 180


def test_the_join_has_a_small_grid(emulator):
    emulator.limits.update(multiprocessors=2)
    check_fused_spmm(emulator, random_matrix([300] + [32] * 100), 1, 4)
    assert emulator.launches[1].grid[0] == 8


def test_partial_sums_are_bounded_however_long_the_plan(emulator, tune):
    tune(join_blocks=NEVER, block_warps=1)
    emulator.thread_orders = [SHUFFLED]
    check_fused_spmm(emulator, random_matrix([600] + [32] * 16_400), 1, 1)
    assert emulator.launches[1].grid[0] == 2**14


@pytest.mark.parametrize(
    ("terms", "expected"),
    [(3, ["reduce_kernel<Product, float, 4>"] * 2), (5, ["panel_kernel<float, 1>"])],
)
def test_few_terms_take_no_narrow_panels(emulator, terms, expected):
    check_recurrence(emulator, "basis", random_matrix([4] * 30), terms, 1, 64)
    assert_launched(emulator, *expected)


def test_a_pattern_with_no_split_row_takes_one_launch(emulator):
    check_fused_spmm(emulator, random_matrix([255, 255, 5]), 1, 4)
    assert_launched(emulator, "reduce_kernel<Product, float, 4>")


def test_many_signals_on_a_small_grid_take_one_launch(emulator):
    emulator.thread_orders = [SHUFFLED]
    check_recurrence(emulator, "filter", random_matrix([8] * 784), 5, 1, 256)
    (launch,) = emulator.launches
    assert (launch.kernel, launch.grid) == ("panel_kernel<float, 2>", (128, 1, 1))


def test_few_signals_take_a_chain(emulator):
    check_recurrence(emulator, "filter", random_matrix([8] * 30), 3, 1, 16)
    assert_launched(emulator, *["reduce_kernel<Product, float, 4>"] * 2)


@pytest.mark.parametrize(
    ("shared_bytes", "expected"),
    [
        (1759, ["reduce_kernel<Product, float, 4>"] * 3),
        (1760, ["panel_kernel<float, 1>"]),
        (2300, ["panel_kernel<float, 2>"]),
        (3200, ["panel_kernel<float, 4>"]),
    ],
)
def test_panels_shrink_to_the_shared_memory(emulator, tune, shared_bytes, expected):
    # 40 nodes need 480 bytes for each column, and 1,280 for four entries a row.
    tune(**AS_WIDE_PANELS)
    emulator.limits.update(shared_bytes=shared_bytes)
    check_recurrence(emulator, "filter", random_matrix([1, 7, 0, 8] * 10), 4, 1, 8)
    assert_launched(emulator, *expected)


@pytest.mark.parametrize("far", range(3), ids=["terms", "signals", "rows"])
def test_offsets_beyond_32_bits(emulator, tune, tmp_path, far):
    shape, strides = (3, 3, 3, 8), [72, 24, 8, 1]
    strides[far] = 2**31 + 256
    path, size = tmp_path / "sparse", 2 * strides[far] + 256
    z = torch.from_file(str(path), shared=True, size=size, dtype=torch.float16)
    try:
        z = z.as_strided(shape, strides).copy_(torch.randn(shape))
        matrix = random_matrix([6, 1030, 9])
        check_spmm(emulator, matrix, *z)
        check_sddmm(emulator, random_matrix([6, 0, 9]), z[0], z[2])
        check_extremum(emulator, matrix, z[2])
        check_winner_spmm(emulator, matrix, z[2])
        check_winner_sddmm(emulator, random_matrix([6, 0, 9]), z[0], z[2])
        for way in (AS_CHAIN, AS_WIDE_PANELS):
            tune(**way)
            check_recurrence_on(emulator, "clenshaw", matrix, z)
    finally:
        path.unlink()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("warps=4", "expected name=value, with one of: block_warps"),
        ("block_warps", "expected name=value"),
        ("block_warps=9", "from 1 to 8"),
        ("block_warps=2,l2_percent=5x", "'l2_percent=5x'; expected an integer"),
    ],
)
def test_bad_tuning_is_refused(emulator, monkeypatch, text, complaint):
    monkeypatch.setenv("GCNKERN_CUDA_TUNING", text)
    with pytest.raises(ValueError, match=complaint):
        check_fused_spmm(emulator, random_matrix(MIXED_ROWS), 1, 4)


def test_a_refused_launch_raises(emulator, tune):
    tune(**AS_WIDE_PANELS)
    emulator.limits.update(grid_y=0)
    with pytest.raises(RuntimeError, match="while launching the recurrence: invalid configuration"):
        check_recurrence(emulator, "filter", random_matrix([1, 2]), 3, 1, 4)
