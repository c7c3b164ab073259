"""Whether two tensors have the same shape, dtype and bits."""

import pytest
import torch
from cuda_cases import variant_id
from emulator.library import emulated_kernels
from op_runners import TARGETS

from gcnkern._backend.kernels import same

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = {
    "contiguous": lambda empty, n: empty(2, n),
    "transposed": lambda empty, n: empty(n, 2).T,
    "sliced": lambda empty, n: empty(3, n + 5)[1:, 3:-2],
    "every other": lambda empty, n: empty(2, 2 * n)[:, ::2],
    "vector": lambda empty, n: empty(n),
    "strided vector": lambda empty, n: empty(n, 3)[:, 1],
    "column": lambda empty, n: empty(n, 3)[:, 1:2],
    "two columns": lambda empty, n: empty(2, n).T,
    "three dimensions": lambda empty, n: empty(n, 2, 3).permute(2, 0, 1),
}


@pytest.fixture(params=TARGETS)
def where(request):
    if request.param == "emulator":
        with emulated_kernels():
            yield "cpu"
    else:
        yield request.param


def pair(layout, length, dtype=torch.int64, where="cpu"):
    second = LAYOUTS[layout](lambda *shape: torch.randint(99, shape).to(where, dtype), length)
    return second.clone(memory_format=torch.contiguous_format), second


def assert_every_change_shows(first, second, places):
    assert same(first, second) is True
    for place in places:
        first.view(-1)[place] += 1
        assert same(first, second) is False, place
        first.view(-1)[place] -= 1


@pytest.mark.parametrize("dtype", DTYPES, ids=variant_id)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_change_of_any_element_shows(where, layout, dtype):
    first, second = pair(layout, 5, dtype, where)
    assert_every_change_shows(first, second, range(first.numel()))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_lists_that_several_blocks_or_threads_share(where, set_threads, layout):
    set_threads(3)
    length = 100_001
    ends = [0, length // 3, 2 * length // 3 - 1, length - 1, length, -1]
    assert_every_change_shows(*pair(layout, length, where=where), ends)


def test_bits_decide_and_not_values(where):
    nan, zero = torch.full((3,), torch.nan, device=where), torch.zeros(3, device=where)
    assert same(nan.clone(), nan)
    assert not same(zero, -zero)
    assert same(zero, zero[0].expand(3))
    assert same(zero[0], zero[1])
    assert not same(zero.long(), zero.long() + 2**62)
    assert not same(zero.long(), zero.int())
    negated = torch.complex(zero, zero + 1).conj().imag  # its sign is only a flag
    assert same(zero - 1, negated)
    assert not same(zero + 1, negated)


@pytest.mark.parametrize("layout", list(LAYOUTS)[:-1])
def test_it_takes_one_kernel_one_copy_and_one_wait(layout):
    first, second = pair(layout, 3000)
    with emulated_kernels() as device, torch.profiler.profile() as profiler:
        assert same(first, second)
    assert (device.launches, device.waits) == (2, 1)
    assert "aten::copy_" not in {event.name for event in profiler.events()}


def test_shapes_dtypes_and_empty_tensors_need_no_launch():
    zeros = torch.zeros(2, 3, dtype=torch.int32)
    with emulated_kernels() as device:
        for other in (zeros.view(3, 2), zeros.view(6), zeros[:, :2], zeros.float()):
            assert same(zeros, other) is False
        assert same(zeros[:, :0], zeros[:, 1:1]) is True
        assert same(zeros[:, :0], zeros[:0]) is False
    assert (device.launches, device.waits) == (0, 0)
