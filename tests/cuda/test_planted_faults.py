"""Shows that the emulator can fail: each test breaks one line of a copy of a kernel."""

import faulthandler
import multiprocessing

import pytest
import torch
from cuda_cases import (
    AS_WIDE_PANELS,
    check_prepare,
    check_recurrence,
    check_sddmm,
    features,
    random_matrix,
)
from emulator import build
from emulator.library import load_library
from op_runners import EmulatedKernels


def run_panels(kernels):
    check_recurrence(kernels, "filter", random_matrix([3] * 70), 4, 1, 4)


def run_sddmm(kernels):
    check_sddmm(kernels, random_matrix([3] * 5), features(1, 5, 16), features(1, 5, 16))


def run_prepare(kernels):
    check_prepare(kernels, torch.arange(5), torch.arange(5), 5, 5)


@pytest.fixture
def plant(tmp_path):
    def kernels_with(name, right, wrong):
        text = (build.KERNELS / name).read_text()
        assert text.count(right) == 1
        (tmp_path / "cuda").mkdir()
        (tmp_path / "cuda" / name).write_text(text.replace(right, wrong))
        return EmulatedKernels(load_library(overlay=tmp_path))

    return kernels_with


def test_a_missing_barrier_is_caught(emulator, plant, tune):
    tune(**AS_WIDE_PANELS)
    faulty = plant("panel.cu", "__syncthreads();", "")
    run_panels(emulator)
    with pytest.raises(AssertionError, match="order in which|are wrong"):
        run_panels(faulty)


def test_a_wrong_shuffle_mask_is_caught_and_leaves_the_device_usable(emulator, plant):
    faulty = plant("map_edges.cuh", "__shfl_xor_sync(kWholeWarp,", "__shfl_xor_sync(0x0000ffffu,")
    run_sddmm(emulator)
    with pytest.raises(RuntimeError, match="mask 0000ffff leaves out lane 16"):
        run_sddmm(faulty)
    run_prepare(faulty)


@pytest.mark.skipif(not build.SANITIZED, reason="`make test-emulator` has the sanitizers")
def test_an_overrun_by_one_is_caught(emulator, plant, capfd):
    faulty = plant("prepare.cu", "row <= side.rows", "row <= side.rows + 1")
    run_prepare(emulator)

    def be_stopped():
        faulthandler.disable()
        run_prepare(faulty)

    child = multiprocessing.get_context("fork").Process(target=be_stopped)
    child.start()
    child.join()
    assert child.exitcode != 0
    assert "buffer-overflow" in capfd.readouterr().err
