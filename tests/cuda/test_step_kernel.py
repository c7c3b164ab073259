"""The fused sparse product."""

import pytest
import torch
from cuda_cases import (
    MIXED_ROWS,
    NEVER,
    PADDED,
    TYPE_NAMES,
    VARIANTS,
    assert_launched,
    check_fused_spmm,
    check_spmm,
    features,
    padded_names,
    random_matrix,
    variant_id,
    variant_name,
)

TEAMS = [(2**lanes, 2**splits) for lanes in range(6) for splits in range(6 - lanes)]


def multiply(kernels, matrix, x):
    return kernels.spmm(*matrix, x, None, None, None, 1.0, 0.0, 0.0)


@pytest.mark.parametrize(("dtype", "pack"), VARIANTS, ids=variant_id)
@pytest.mark.parametrize("packs", [1, 5])
def test_every_variant(kernels, dtype, pack, packs):
    check_fused_spmm(kernels, random_matrix(MIXED_ROWS, dtype), 2, pack * packs, dtype)
    assert_launched(kernels, variant_name("step", dtype, pack), variant_name("join", dtype, pack))


@pytest.mark.parametrize(("lanes", "splits"), TEAMS)
def test_every_team_shape(kernels, tune, lanes, splits):
    tune(busy_threads=NEVER, block_warps=1)
    lengths = [splits] * 31 + [0] * 6 + [4 * splits + 1, 9 * splits - 1]
    check_fused_spmm(kernels, random_matrix(lengths, plan=None), 1, 4 * lanes)
    if kernels.launches:
        assert kernels.launches[0].grid[0] == -(-len(lengths) * lanes * splits // 32)


@pytest.mark.parametrize("width", [3, 33, 67, 130, 132, 260])
def test_widths_that_overhang_a_tile(kernels, width):
    check_fused_spmm(kernels, random_matrix(MIXED_ROWS), 1, width)


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
@pytest.mark.parametrize(("offset", "padding"), [(1, 0), (0, 1), (2, 8), (8, 4)])
def test_misaligned_views(kernels, dtype, offset, padding):
    matrix = random_matrix(MIXED_ROWS, dtype)
    check_fused_spmm(kernels, matrix, 1, 8, dtype, offset=offset, padding=padding)


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
@pytest.mark.parametrize(("width", "offset"), [(9, 0), (41, 0), (47, 1), (16, 1), (259, 0)])
def test_padded_features(kernels, tune, dtype, width, offset):
    tune(**PADDED)
    matrix = random_matrix(MIXED_ROWS, dtype)
    check_fused_spmm(kernels, matrix, 2, width, dtype, mean=width == 47, offset=offset)
    assert_launched(kernels, *padded_names(dtype))


@pytest.mark.parametrize("cols", [1, 70])
def test_padded_features_of_another_shape(kernels, tune, cols):
    tune(**PADDED)
    x = features(1, cols, 41, padding=2).expand(3, cols, 41)
    check_spmm(kernels, random_matrix(MIXED_ROWS, cols=cols), x)


@pytest.mark.parametrize("width", [1, 16])
def test_streaming_the_entries_changes_no_bit(kernels, tune, width):
    matrix, x = random_matrix(MIXED_ROWS), features(1, len(MIXED_ROWS), width)
    expected = check_spmm(kernels, matrix, x)
    tune(streamed_l2_percent=0)
    assert torch.equal(check_spmm(kernels, matrix, x), expected)


@pytest.mark.parametrize("plan", ["trimmed", "padded"])
def test_warps_that_join_several_rows(kernels, tune, plan):
    tune(join_blocks=1, block_warps=1, long_row_per_split=1)
    check_fused_spmm(kernels, random_matrix([256, 600, 40] * 30, plan=plan), 1, 4)


@pytest.mark.parametrize("name", ["x", "p", "q"])
def test_one_misaligned_operand_narrows_the_pack(kernels, name):
    operands = {key: features(2, 5, 8, offset=int(key == name)) for key in "xpq"}
    check_spmm(kernels, random_matrix([3, 0, 1, 6, 2]), **operands)
    assert_launched(kernels, "reduce_kernel<Product, float, 1>")


@pytest.mark.parametrize("name", ["p", "q", "bias"])
def test_each_addend_alone(kernels, name):
    addend = features(8) if name == "bias" else features(1, len(MIXED_ROWS), 8)
    check_spmm(kernels, random_matrix(MIXED_ROWS, cols=9), features(1, 9, 8), **{name: addend})


def test_broadcast_operands(kernels):
    x, p = features(1, 5, 8).expand(3, 5, 8), features(3, 1, 8).expand(3, 5, 8)
    check_spmm(kernels, random_matrix([3, 0, 1, 60, 2]), x, p)


@pytest.mark.parametrize("cols", [0, 4])
def test_no_entries(kernels, cols):
    check_spmm(kernels, random_matrix([0] * 3, cols=cols), features(2, cols, 8), features(2, 3, 8))


@pytest.mark.parametrize("plan", ["trimmed", "padded", "saved", None])
@pytest.mark.parametrize("long_row", [1, 512])
def test_rows_at_the_plans_limits(kernels, tune, plan, long_row):
    tune(long_row_per_split=long_row, segment_blocks=1)
    lengths = [31, 32, 33, 255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 2048, 2049]
    check_fused_spmm(kernels, random_matrix(lengths, plan=plan), 1, 4)


def test_a_threshold_inside_a_length_class_loses_no_row(kernels, tune):
    tune(long_row_per_split=70, segment_blocks=1)
    # With a whole warp across the width, the threshold is not multiplied.
    check_fused_spmm(kernels, random_matrix([64] * 140 + [71, 70, 63]), 1, 128)


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
@pytest.mark.parametrize("plan", ["trimmed", None])
def test_the_mean(kernels, tune, dtype, plan):
    tune(long_row_per_split=1)
    check_fused_spmm(kernels, random_matrix(MIXED_ROWS, dtype, plan=plan), 2, 8, dtype, mean=True)


def test_the_mean_is_a_true_division(kernels, tune):
    # None of these lengths times its rounded reciprocal is 1.
    tune(long_row_per_split=2)
    matrix = random_matrix([41, 47, 0, 82, 328], cols=1)
    matrix.values.fill_(1)
    y = kernels.spmm(*matrix, torch.ones(1, 1, 1), None, None, None, 1.0, 0.0, 0.0, True)
    assert y.flatten().tolist() == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("warps", [1, 3, 8])
@pytest.mark.parametrize("busy_threads", [0, NEVER])
def test_block_sizes(kernels, tune, warps, busy_threads):
    tune(block_warps=warps, busy_threads=busy_threads, long_row_per_split=1)
    check_fused_spmm(kernels, random_matrix(MIXED_ROWS), 1, 16)


def test_blocks_that_take_several_long_rows(kernels, tune):
    tune(segment_blocks=1, long_row_per_split=1)
    check_fused_spmm(kernels, random_matrix([32 + row % 3 for row in range(150)]), 1, 4)


@pytest.mark.parametrize("width", [1, 16])
def test_a_hub_as_long_as_a_web_graphs(kernels, width):
    check_fused_spmm(kernels, random_matrix([2] * 50 + [18_234, 1]), 1, width)


def test_padding_the_plan_changes_no_bit(kernels):
    x, results = features(1, len(MIXED_ROWS), 8), []
    for plan in ("trimmed", "padded"):
        torch.manual_seed(1)
        results.append(multiply(kernels, random_matrix(MIXED_ROWS, plan=plan), x))
    assert torch.equal(*results)


@pytest.mark.parametrize("width", [1, 16])
def test_an_infinity_reaches_only_its_neighbours(kernels, width):
    # Node 0 is where the lanes past a row's end point.
    matrix, x = random_matrix(MIXED_ROWS, cols=9), features(1, 9, width)
    matrix.columns.clamp_(min=1)[0] = 0
    x[0, 0] = torch.inf
    y = multiply(kernels, matrix, x)[0]
    assert y[2].isinf().all()
    assert y[torch.arange(len(y)) != 2].isfinite().all()


@pytest.mark.parametrize(("dtype", "total"), [(torch.float16, 5000), (torch.bfloat16, 4992)])
def test_half_types_sum_in_float32(kernels, dtype, total):
    matrix = random_matrix([5000], cols=1)._replace(values=torch.ones(5000))
    assert multiply(kernels, matrix, torch.ones(1, 1, 1, dtype=dtype)).item() == total
