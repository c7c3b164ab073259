"""A bank of filters, its adjoint and its dots, whose terms or addends pass through a ring."""

import pytest
from cuda_cases import (
    MIXED_ROWS,
    PADDED,
    VARIANTS,
    check_bank,
    features,
    random_matrix,
    variant_id,
    variant_name,
)

SHORT_ROWS = [0, 3, 1, 9, 0, 40, 2, 5, 4]


def mixes(kernels):
    return [launch.kernel for launch in kernels.launches if launch.kernel.startswith("mix")]


@pytest.mark.parametrize(("dtype", "pack"), VARIANTS, ids=variant_id)
def test_every_variant(kernels, dtype, pack):
    signals = features(3, 2, len(SHORT_ROWS), 3 * pack, dtype=dtype)
    check_bank(kernels, random_matrix(SHORT_ROWS, dtype), 3, signals)
    if kernels.launches is not None:
        assert mixes(kernels) == [variant_name("mix", dtype, pack)]


@pytest.mark.parametrize(("terms", "passes"), [(2, 1), (7, 1), (8, 1), (9, 2), (16, 2), (18, 3)])
def test_one_pass_serves_eight_terms(kernels, terms, passes):
    matrix = random_matrix(SHORT_ROWS)
    matrix.values.div_(8)  # so that the late terms do not dwarf the early ones
    check_bank(kernels, matrix, terms, features(2, 1, len(SHORT_ROWS), 2))
    if kernels.launches is not None:
        assert len(mixes(kernels)) == passes


@pytest.mark.parametrize("filters", [1, 2])
def test_monomials(kernels, filters):
    check_bank(kernels, random_matrix(SHORT_ROWS), 4, features(filters, 2, 9, 3), True)


@pytest.mark.parametrize(("offset", "padding"), [(1, 0), (0, 1), (2, 4)])
def test_misaligned_signals(kernels, offset, padding):
    signals = features(2, 2, 9, 8, offset=offset, padding=padding)
    check_bank(kernels, random_matrix(SHORT_ROWS), 3, signals)


def test_padded_steps(kernels, tune):
    tune(**PADDED)
    check_bank(kernels, random_matrix(MIXED_ROWS), 3, features(2, 1, len(MIXED_ROWS), 11))


@pytest.mark.parametrize("shape", [(1, 45, 33), (7, 9, 1), (1, 9, 388)], ids=str)
def test_blocks_take_turns_over_columns_and_signals(kernels, shape):
    if kernels.launches is not None:
        kernels.limits.update(multiprocessors=1, grid_y=2, grid_z=3)
    check_bank(kernels, random_matrix([2] * shape[1]), 3, features(3, *shape))
