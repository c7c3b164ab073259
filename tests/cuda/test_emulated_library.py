"""The library that puts the emulated CUDA kernels behind the real ops."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import build
from emulator.library import emulated_kernels, is_emulated

import gcnkern

NODES = 300


def product():
    graph = gcnkern.Graph.from_edge_index(torch.randint(NODES, (2, 2000)), torch.rand(2000), NODES)
    return lambda x: gcnkern.spmm(graph, x)


def all_ops():
    names = torch._C._dispatch_get_all_op_names()
    return {name for name in names if name.startswith("gcnkern::")}


def test_ops_are_emulated_only_within_the_block():
    multiply, x = product(), torch.randn(NODES, 8)
    expected = multiply(x)
    with emulated_kernels() as outer:
        with emulated_kernels() as inner:
            torch.testing.assert_close(multiply(x), expected)
            assert (inner.launches, inner.waits) == (1, 0)
        multiply(x)
        assert outer.launches == 2
    assert not any(map(is_emulated, all_ops()))
    assert torch.equal(multiply(x), expected)
    assert outer.launches == 2


def test_the_same_ops_are_emulated_as_run_on_cuda():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not has_kernel("gcnkern::csr_spmm", "CUDA"):
        pytest.skip("the CUDA library is not loaded")
    native = {name for name in all_ops() if "cuda/binding.cpp" in torch._C._dispatch_dump(name)}
    with emulated_kernels():
        assert set(filter(is_emulated, all_ops())) == native
    assert "gcnkern::csr_prepare" in native


def test_an_output_that_is_not_written_shows():
    offsets, columns, order = torch.tensor([[0, 2], [0, 0], [0, 0]], dtype=torch.int32)
    ones = torch.ones(1, 4)
    with emulated_kernels():
        out = torch.ops.gcnkern.csr_sddmm(offsets, columns, offsets[:0], order, ones, ones)
    assert out[0] == 4
    assert out[1].isnan()


def test_an_error_reads_as_on_the_cpu_and_frees_the_device():
    offsets, ones = torch.zeros(2, dtype=torch.int32), torch.ones(1, 4)
    none = offsets[:0]
    with emulated_kernels():
        with pytest.raises(RuntimeError, match="gcnkern: left must be Float"):
            torch.ops.gcnkern.csr_sddmm(offsets, none, none, none, ones.double(), ones)
        assert torch.ops.gcnkern.csr_sddmm(offsets, none, none, none, ones, ones).shape == (0,)


def test_threads_take_turns():
    multiply, inputs = product(), torch.randn(16, NODES, 32)
    with emulated_kernels() as device, ThreadPoolExecutor(4) as pool:
        expected = list(map(multiply, inputs))
        device.reset()
        torch.testing.assert_close(list(pool.map(multiply, inputs)), expected, rtol=0, atol=0)
        assert device.launches == len(inputs)


def test_parallel_builds_make_each_file_once(tmp_path, monkeypatch):
    made = []

    def compiler(command, **options):
        made.append(command[-1].name)
        command[-1].touch()

    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setattr(subprocess, "run", compiler)
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: build.build_library(), range(4)))
    assert library.exists()
    assert len(made) == len(set(made)) == len(list(tmp_path.glob("*.*o")))


def test_preparing_allocates_nothing_larger_than_the_edge_list():
    edges = torch.randint(NODES, (2, 2000))
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with emulated_kernels(), profiler:
        gcnkern.Graph.from_edge_index(edges, num_nodes=NODES)
    events = profiler.kineto_results.events()
    largest = max(event.nbytes() for event in events if event.name() == "[memory]")
    assert edges.nbytes // 2 < largest <= edges.nbytes
