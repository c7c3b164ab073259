"""The recurrences, as a chain of steps and as one launch in shared memory."""

import pytest
import torch
from cuda_cases import (
    AS_CHAIN,
    AS_WIDE_PANELS,
    FORMS,
    MIXED_ROWS,
    PADDED,
    PANEL_VARIANTS,
    TYPE_NAMES,
    assert_launched,
    check_recurrence,
    padded_names,
    random_matrix,
    variant_id,
    variant_name,
)

SHORT_ROWS = [0, 3, 1, 9, 0, 40, 2, 5, 4]
both_ways = pytest.mark.parametrize("way", [AS_CHAIN, AS_WIDE_PANELS], ids=["chain", "panel"])
every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize(("dtype", "pack"), PANEL_VARIANTS, ids=variant_id)
def test_every_panel_variant(kernels, tune, form, dtype, pack):
    tune(**AS_WIDE_PANELS)
    check_recurrence(kernels, form, random_matrix(MIXED_ROWS, dtype), 4, 2, 3 * pack, dtype)
    assert_launched(kernels, variant_name("panel", dtype, pack))


@every_form
@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
def test_a_chain_joins_split_rows_after_each_order(kernels, tune, form, dtype):
    tune(**AS_CHAIN)
    check_recurrence(kernels, form, random_matrix(MIXED_ROWS, dtype), 5, 2, 2, dtype)
    assert_launched(kernels, *[variant_name(name, dtype, 2) for name in ("step", "join")] * 4)


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=variant_id)
def test_a_chain_pads_each_order(kernels, tune, form, dtype):
    tune(**AS_CHAIN, **PADDED)
    check_recurrence(kernels, form, random_matrix(MIXED_ROWS, dtype), 5, 2, 11, dtype)
    unpadded = [variant_name(name, dtype, 1) for name in ("step", "join")]
    assert_launched(kernels, *(unpadded if "per column" in form else padded_names(dtype)) * 4)


@every_form
@both_ways
@pytest.mark.parametrize("terms", [2, 3, 4, 10])
def test_numbers_of_terms(kernels, tune, form, way, terms):
    tune(**way)
    check_recurrence(kernels, form, random_matrix(SHORT_ROWS, cols=len(SHORT_ROWS)), terms, 1, 8)
    if way is AS_CHAIN or terms == 2:
        assert_launched(kernels, *["reduce_kernel<Product, float, 4>"] * (terms - 1))
    else:
        assert_launched(kernels, "panel_kernel<float, 4>")


@every_form
@both_ways
@pytest.mark.parametrize(("offset", "padding"), [(1, 0), (0, 1), (2, 4)])
def test_misaligned_views(kernels, tune, form, way, offset, padding):
    tune(**way)
    matrix = random_matrix(SHORT_ROWS)
    check_recurrence(kernels, form, matrix, 4, 2, 8, offset=offset, padding=padding)


@every_form
@both_ways
def test_no_entries(kernels, tune, form, way):
    tune(**way)
    check_recurrence(kernels, form, random_matrix([0] * 5), 4, 1, 4)


@pytest.mark.parametrize("width", [1, 33, 132])
@pytest.mark.parametrize("warps", [1, 3, 32])
def test_panel_shapes(kernels, tune, width, warps):
    tune(**AS_WIDE_PANELS, panel_warps=warps)
    check_recurrence(kernels, "filter", random_matrix(SHORT_ROWS * 4), 4, 2, width)
    assert_launched(kernels, variant_name("panel", torch.float32, 4 if width == 132 else 1))


@pytest.mark.parametrize("plan", ["padded", "saved", None])
def test_panels_with_other_plans(kernels, tune, plan):
    tune(**AS_WIDE_PANELS)
    check_recurrence(kernels, "clenshaw", random_matrix(MIXED_ROWS, plan=plan), 4, 1, 8)
    assert_launched(kernels, "panel_kernel<float, 4>")


def test_a_panel_beyond_48_kilobytes(kernels, tune):
    tune(**AS_WIDE_PANELS)
    check_recurrence(kernels, "filter", random_matrix([2, 0, 7] * 400), 3, 1, 4)
    assert_launched(kernels, "panel_kernel<float, 4>")
    if kernels.launches:
        assert kernels.launches[0].shared_bytes > 48 * 1024
