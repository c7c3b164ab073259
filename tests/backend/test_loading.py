"""A library that cannot serve gives the fallback and one warning, with the cause and the cure."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gcnkern._backend import libraries, selection

PACKAGE = Path(selection.__file__).parents[1]
CUDA = {
    "built": True,
    "reason": "as TORCH_CUDA_ARCH_LIST asks",
    "nvcc": "13.0",
    "arch_list": "8.6;9.0",
    "binary": [86, 90],
    "ptx": [],
}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A folder with the real CPU library. A link, so that its ops are not registered twice."""
    monkeypatch.delenv("GCNKERN_BACKEND", raising=False)
    folder = tmp_path / "gcnkern"
    (folder / "_backend").mkdir(parents=True)
    shutil.copy(selection.__file__, folder / "_backend")
    (folder / "_cpu.so").symlink_to(PACKAGE / "_cpu.so")
    with selection.forced_backend(selection.cpu_backends()[0]):
        yield folder


def start(package, cuda=CUDA):
    """Runs the start-up code of `import gcnkern` afresh."""
    record = {"torch": "2.10.0", "compiler": "c++", "instruction_sets": ["baseline"], "cuda": cuda}
    if cuda:
        (package / "_build.json").write_text(json.dumps(record))
    spec = importlib.util.spec_from_file_location("fresh_native", package / "_backend/selection.py")
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    return native


@pytest.fixture
def gpus(monkeypatch):
    """Makes torch report GPUs of the compute capabilities in the returned list."""
    capabilities = [(9, 0)]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    return capabilities


def only_warning(call):
    with pytest.warns(RuntimeWarning) as caught:
        call()
    (warning,) = caught
    return str(warning.message)


def test_the_real_cuda_library_loads_under_a_torch_that_suits_it():
    record = libraries.read_record(PACKAGE)
    if not (record["cuda"]["built"] and torch.version.cuda):
        pytest.skip("needs the CUDA kernels and a CUDA build of torch")
    assert libraries.load_cuda(PACKAGE, record) is None
    assert torch._C._dispatch_has_kernel_for_dispatch_key("gcnkern::csr_spmm", "CUDA")


def test_cpu_users_hear_nothing_of_a_missing_cuda_library(package):
    assert start(package).backend() == selection.cpu_backends()[0]


def test_a_missing_cpu_library_warns_at_the_first_use_and_not_at_import(package):
    (package / "_cpu.so").unlink()
    native = start(package)
    message = only_warning(lambda: native.is_native(torch.ones(1)))
    assert not native.is_native(torch.ones(1))
    assert native.backend() == "torch"
    assert "_cpu.so is missing" in message
    assert "`make build`" in message
    assert "outside its checkout" not in message


def test_an_unbuilt_checkout_may_be_hiding_the_installed_package(package):
    (package / "_cpu.so").unlink()
    (package.parent / "setup.py").touch()
    assert "run Python outside its checkout" in only_warning(start(package, cuda=None).backend)


USER_SCRIPT = """
import warnings, torch
warnings.simplefilter("always", RuntimeWarning)
import gcnkern
graph = gcnkern.Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), torch.tensor([2.0, 3.0]))
x = torch.tensor([[1.0], [10.0]])
gcnkern.GCNConv(1, 2)(x, graph).sum().backward()
print(gcnkern.backend(), gcnkern.spmm(graph, x).tolist())
"""


def test_a_broken_library_warns_once_and_the_fallback_computes(tmp_path, monkeypatch):
    monkeypatch.delenv("GCNKERN_BACKEND", raising=False)
    shutil.copytree(PACKAGE, tmp_path / "gcnkern", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "gcnkern" / "_cpu.so").write_text("not a library")
    command = [sys.executable, "-c", USER_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "torch [[30.0], [2.0]]\n", result.stderr
    assert result.stderr.count("RuntimeWarning: ") == 1
    assert f"_cpu.so does not load under torch {torch.__version__}" in result.stderr
    assert "pip install --no-build-isolation" in result.stderr


def build_against_later_runtime(library, runtime, version, symbol):
    """Links with a stand-in for a later release of `runtime`, so that the real loader objects."""
    folder = library.parent
    (folder / "runtime.c").write_text(f"void {symbol}(void) {{}}")
    (folder / "versions").write_text(f"{version} {{ global: *; }};")
    (folder / "user.c").write_text(f"void {symbol}(void); void (*used)(void) = {symbol};")
    link = [*os.environ.get("CXX", "c++").split(), "-shared", "-fPIC", "-nostdlib", "-xc"]
    names = f"-Wl,-soname={runtime},--version-script=versions"
    subprocess.run([*link, "runtime.c", names, "-o", "later"], cwd=folder, check=True)
    subprocess.run([*link, "user.c", "-xnone", "later", "-o", library], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("runtime", "version", "symbol"),
    [
        ("libstdc++.so.6", "GLIBCXX_3.4.99", "later"),
        ("libstdc++.so.6", "CXXABI_1.3.99", "later"),
        ("libstdc++.so.6", "GLIBCXX_3.4", "_ZSt5laterv"),
        ("libstdc++.so.6", "", "_ZNSt5later4callEv"),
        ("libstdc++.so.6", "", "__cxa_later"),
        ("libgcc_s.so.1", "GCC_99.0.0", "later"),
        ("libc.so.6", "GLIBC_2.99", "later"),
        ("libc.so.6", "", "__isoc29_strtol"),
    ],
)
def test_a_runtime_older_than_the_compiler_is_named(package, runtime, version, symbol):
    (package / "_cpu.so").unlink()
    build_against_later_runtime(package / "_cpu.so", runtime, version, symbol)
    message = only_warning(start(package).backend)
    assert "_cpu.so needs a newer C or C++ runtime" in message
    assert (version or symbol) in message
    assert "`make wheel`" in message
    assert "Rebuild" not in message


def test_a_symbol_that_torch_lacks_is_not_blamed_on_the_runtime(package):
    (package / "_cpu.so").unlink()
    build_against_later_runtime(package / "_cpu.so", "libtorch_cpu.so", "", "_ZN3c105laterESt4byte")
    assert "does not load under torch" in only_warning(start(package).backend)


def test_the_cuda_library_names_an_older_runtime(package, gpus):
    build_against_later_runtime(package / "_cuda.so", "libstdc++.so.6", "GLIBCXX_3.4.99", "later")
    assert "`GCNKERN_CUDA=1 make wheel`" in only_warning(lambda: start(package).backend("cuda"))


@pytest.mark.parametrize("name", [*selection.cpu_backends(), "torch"])
def test_backend_setting(package, monkeypatch, name):
    monkeypatch.setenv("GCNKERN_BACKEND", name)
    native = start(package)
    assert native.backend() == name
    assert native.is_native(torch.ones(1)) == (name != "torch")


def test_a_backend_that_cannot_run_is_refused_with_the_choices(package, monkeypatch):
    monkeypatch.setenv("GCNKERN_BACKEND", "avx1024")
    with pytest.raises(ValueError, match=r"GCNKERN_BACKEND='avx1024' .* choose from \[.*'torch'\]"):
        start(package)


def test_asking_for_the_fallback_silences_its_warnings(package, gpus, monkeypatch):
    (package / "_cpu.so").unlink()
    monkeypatch.setenv("GCNKERN_BACKEND", "torch")
    native = start(package)
    assert (native.backend("cpu"), native.backend("cuda")) == ("torch", "torch")


def test_forcing_a_backend_ends_with_its_block(package):
    native = start(package)
    with pytest.raises(KeyError), native.forced_backend("torch"):
        raise KeyError
    assert native.backend() == selection.cpu_backends()[0]


@pytest.mark.parametrize(
    ("cuda", "cause"),
    [
        (None, "holds no finished build"),
        ({"built": False, "reason": "nvcc was not found"}, "not built, because nvcc was not found"),
        ({**CUDA, "nvcc": "12.8"}, "built with CUDA 12.8 and this torch uses CUDA 13.0"),
        (CUDA, "_cuda.so does not load"),
    ],
)
def test_a_cuda_obstacle_warns_once_for_all_gpus(package, gpus, cuda, cause):
    gpus.append((9, 0))
    (package / "_cuda.so").write_text("not a library")
    native = start(package, cuda)
    backends = []
    message = only_warning(lambda: backends.extend(map(native.backend, ["cuda", "cuda:1"] * 2)))
    assert backends == ["torch"] * 4
    assert cause in message
    assert "`GCNKERN_CUDA=1 make build`" in message


def test_only_an_uncovered_gpu_falls_back_and_gets_its_rebuild_command(package, gpus):
    gpus.append((12, 0))
    (package / "_cuda.so").symlink_to(PACKAGE / "_cpu.so")
    native = start(package)
    assert native.backend("cuda:0") == "cuda"
    message = only_warning(lambda: native.backend("cuda:1"))
    assert native.backend("cuda:1") == "torch"
    assert "built for 8.6;9.0 and this GPU is 12.0" in message
    assert '`TORCH_CUDA_ARCH_LIST="12.0" pip install --no-build-isolation' in message


@pytest.mark.parametrize(
    ("gpu", "ptx", "covered"),
    [
        ((8, 6), [], True),
        ((8, 9), [], True),
        ((8, 0), [], False),
        ((10, 0), [], False),
        ((12, 0), [90], True),
        ((8, 0), [90], False),
    ],
)
def test_coverage(gpu, ptx, covered):
    assert (libraries.check_coverage({**CUDA, "ptx": ptx}, *gpu) is None) == covered


def test_no_rebuild_is_offered_for_a_gpu_that_is_too_old():
    assert "7.5 or later" in libraries.check_coverage(CUDA, 7, 0).cure


def test_facts_list_the_archs_and_why_they_are_not_loaded(package, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    facts = start(package).build_facts()
    assert facts["CUDA archs"].startswith("8.6;9.0")
    assert facts["CUDA kernels"].endswith("not loaded, because this torch was built without CUDA")
