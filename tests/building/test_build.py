"""The whole build, driven with stand-in compilers that write their arguments as their output."""

import json
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from csrc.buildtools import BuildError, backend, compiler, recipes
from csrc.buildtools.native import build_into

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path("package")
HOST_MODULE = f"_host{sysconfig.get_config_var('EXT_SUFFIX')}"

CXX = """\
#!/bin/sh
[ "$1" = --version ] && echo "stand-in 1.0" && exit
case "$*" in *-DBROKEN*) exit 1 ;; esac
echo "$*" >> commands
for last; do :; done
echo "$*" > "$last"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, toolkit, write_program):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    monkeypatch.chdir(tmp_path)
    for name in ("GCNKERN_CUDA", "CXXFLAGS", "LDFLAGS", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "cxx", CXX)))
    monkeypatch.setenv("CUDA_HOME", str(toolkit()))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def recorded():
    return json.loads((PACKAGE / "_build.json").read_text())


def take_commands():
    log = Path("commands")
    commands = log.read_text().splitlines()
    log.write_text("")
    return commands


def test_the_build_prints_and_records_its_choices(capsys):
    build_into(PACKAGE)
    printed = capsys.readouterr().out
    assert f"against torch {torch.__version__} with stand-in 1.0" in printed
    assert "CUDA kernels: 8.0;9.0+PTX with nvcc 13.0, as TORCH_CUDA_ARCH_LIST asks" in printed
    cuda = recorded()["cuda"]
    assert (cuda["nvcc"], cuda["binary"], cuda["ptx"]) == ("13.0", [80, 90], [90])


def test_only_the_cuda_library_needs_a_cuda_torch():
    build_into(PACKAGE)
    assert "-ltorch_cuda" not in (PACKAGE / "_cpu.so").read_text()
    assert {"-ltorch_cuda", "--cudart=static"} <= set((PACKAGE / "_cuda.so").read_text().split())


def test_the_host_module_is_free_of_torch():
    pytest.importorskip("pybind11")
    build_into(PACKAGE)
    commands = [command for command in take_commands() if "build/native/host-" in command]
    assert HOST_MODULE in commands[-1] and (PACKAGE / HOST_MODULE).exists()
    torch_root = str(Path(torch.__file__).parent)
    assert not any(torch_root in command or "-ltorch" in command for command in commands)


def test_without_pybind11_only_the_host_module_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pybind11", None)
    build_into(PACKAGE)
    assert "left to its slow fallback, because pybind11 is not installed" in capsys.readouterr().out
    assert {path.name for path in PACKAGE.iterdir()} == {"_build.json", "_cpu.so", "_cuda.so"}


def test_a_cpu_only_rebuild_removes_the_stale_cuda_library(monkeypatch, capsys):
    build_into(PACKAGE)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setattr(torch.version, "cuda", None)
    build_into(PACKAGE)
    assert "left out, because this torch was built without CUDA" in capsys.readouterr().out
    assert {path.name for path in PACKAGE.iterdir()} - {HOST_MODULE} == {"_build.json", "_cpu.so"}
    assert not recorded()["cuda"]["built"]


def test_wider_instructions_stay_in_their_own_objects_which_are_linked_last(monkeypatch):
    sets = recipes.instruction_sets("x86_64")
    monkeypatch.setattr(recipes, "instruction_sets", lambda: sets)
    recipe = recipes.cpu_recipe(Path("torch"))
    avx2, avx512 = (
        [step for step in recipe.objects if f"-DGCNKERN_ISA={name}" in step.argv]
        for name in ("avx2", "avx512")
    )
    portable = [step for step in recipe.objects if step not in avx2 + avx512]
    assert [word for step in portable for word in step.argv if word.startswith("-m")] == []
    assert avx2 and all("-mavx2" in step.argv and "-mavx512f" not in step.argv for step in avx2)
    assert recipe.link.inputs == [step.output for step in portable + avx2 + avx512]


@pytest.mark.parametrize(("machine", "name"), [("aarch64", "neon"), ("ppc64le", "baseline")])
def test_other_machines_get_one_instruction_set(machine, name):
    assert recipes.instruction_sets(machine) == {name: []}


def test_without_ninja_every_source_is_compiled(monkeypatch):
    monkeypatch.setenv("GCNKERN_CUDA", "0")
    monkeypatch.setattr(shutil, "which", lambda *args, **kwargs: None)
    monkeypatch.setitem(sys.modules, "pybind11", None)
    build_into(PACKAGE)
    *compiles, link = take_commands()
    assert len(compiles) == len(recipes.cpu_recipe(Path("torch")).objects)
    assert (PACKAGE / "_cpu.so").read_text().strip() == link


def test_returning_to_a_configuration_compiles_nothing(monkeypatch):
    pytest.importorskip("ninja")
    build_into(PACKAGE)
    first = (PACKAGE / "_cpu.so").read_text()
    take_commands()
    with monkeypatch.context() as changed:
        changed.setenv("CXXFLAGS", "-DOTHER")
        build_into(PACKAGE)
    assert "-DOTHER" in take_commands()[0]
    build_into(PACKAGE)
    assert take_commands() == []
    assert (PACKAGE / "_cpu.so").read_text() == first


def test_a_rebuild_does_not_write_over_a_library_in_use(monkeypatch):
    build_into(PACKAGE)
    library = PACKAGE / "_cpu.so"
    before = library.read_text()
    with library.open() as in_use:
        monkeypatch.setenv("LDFLAGS", "-lother")
        build_into(PACKAGE)
        assert in_use.read() == before
    assert "-lother" in library.read_text()


def test_a_compile_error_fails_the_build(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-DBROKEN")
    with pytest.raises(BuildError, match="_cpu.so did not build"):
        build_into(PACKAGE)
    assert list(PACKAGE.iterdir()) == []


def test_a_compiler_that_is_named_and_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("GCNKERN_CUDA", "0")
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(BuildError, match="compiler does not run .* name one in CXX"):
        build_into(PACKAGE)


@pytest.fixture
def programs(monkeypatch, tmp_path):
    """The only folder in which the build finds programs."""
    monkeypatch.delenv("CXX")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setenv("PATH", str(tmp_path / "programs"))
    return tmp_path / "programs"


@pytest.mark.parametrize("name", ["c++", "g++", "clang++"])
def test_any_usual_compiler_is_found_and_only_then_is_torch_fetched(programs, write_program, name):
    assert backend.get_requires_for_build_wheel() == []
    write_program(programs / name, CXX)
    assert compiler.cxx() == [name]
    assert "torch>=2.10" in backend.get_requires_for_build_wheel()


def test_a_compiler_that_is_found_and_fails(programs, write_program):
    write_program(programs / "c++", "#!/bin/sh\nexit 1")
    with pytest.raises(BuildError, match="compiler does not run"):
        build_into(PACKAGE)


def test_with_no_compiler_the_fallback_replaces_an_earlier_build(request, capsys):
    build_into(PACKAGE)
    request.getfixturevalue("programs")
    build_into(PACKAGE)
    assert "fallback: the kernels were not built, because no C++" in capsys.readouterr().out
    assert [path.name for path in PACKAGE.iterdir()] == ["_build.json"]
    assert "install g++" in recorded()["fallback"]["cure"]


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_other_systems_get_the_fallback_though_they_have_a_compiler(monkeypatch, system):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setattr(platform, "system", lambda: system)
    build_into(PACKAGE)
    assert f"they need Linux and this is {system}" in recorded()["fallback"]["cause"]
    assert not Path("commands").exists()


@pytest.mark.parametrize("setting", [("GCNKERN_CUDA", "1"), ("TORCH_CUDA_ARCH_LIST", "9.0")])
def test_the_fallback_does_not_answer_a_request_for_cuda(programs, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    with pytest.raises(BuildError, match=f"{setting[0]}=.* asks for the CUDA kernels, but no C"):
        build_into(PACKAGE)


def test_a_torch_without_the_stable_abi(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(BuildError, match=r"torch 2\.9\.1\+cpu lacks the stable ABI"):
        build_into(PACKAGE)
