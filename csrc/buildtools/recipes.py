"""The commands that compile and link each library. Paths are relative to the project's root."""

import hashlib
import os
import platform
import shlex
import sysconfig
from pathlib import Path

from csrc.buildtools.compiler import cxx
from csrc.buildtools.cuda_choice import CudaTarget
from csrc.buildtools.runner import Command, Recipe

# The stable ABI as of torch 2.10, so that one binary loads under every later torch.
_LANGUAGE = ["-std=c++17", "-O3", "-Icsrc", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
_HOST = ["-fPIC", "-fvisibility=hidden"]
# Nothing reads errno or the exception flags, which keep roots and divisions out of vectors.
_QUIET_MATH = ["-fno-math-errno", "-fno-trapping-math"]
_PRIVATE = "-Wl,--exclude-libs=ALL"  # exports nothing that comes from an archive
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mbmi2"]


def instruction_sets(machine: str = platform.machine()) -> dict[str, list[str]]:
    """Each set's flags, the most portable first. csrc/cpu/dispatch.cpp expects these names."""
    if machine in ("x86_64", "amd64"):
        return {"baseline": [], "avx2": _AVX2, "avx512": _AVX512}
    return {"neon" if machine in ("aarch64", "arm64") else "baseline": []}


def cpu_recipe(torch_root: Path) -> Recipe:
    compiler = [*cxx(), *_LANGUAGE, *_HOST, *_QUIET_MATH, *_flags_from("CXXFLAGS")]
    folder = _folder_for("cpu", compiler)
    per_set = sorted(Path("csrc/cpu").glob("*kernels.cpp"))
    objects = []
    for source in sorted(set(Path("csrc/cpu").glob("*.cpp")) - set(per_set)):
        headers = _torch_headers(torch_root) if source.name == "binding.cpp" else []
        objects.append(_compile([*compiler, *headers], source, folder / f"{source.name}.o"))
    # Last and in this order: of an inline function's copies the linker keeps the first, which must
    # be one that every CPU runs. Contraction would make results depend on the compiler's choices.
    for name, flags in instruction_sets().items():
        for_set = [*compiler, *flags, "-ffp-contract=off", f"-DGCNKERN_ISA={name}"]
        objects += [_compile(for_set, one, folder / f"{one.stem}.{name}.o") for one in per_set]
    libraries = [
        f"-L{torch_root / 'lib'}",
        "-ltorch_cpu",
        "-ldl",
        _PRIVATE,
        *_flags_from("LDFLAGS"),
    ]
    return Recipe(objects, _link(cxx(), objects, libraries, folder / "_cpu.so"))


def cuda_recipe(torch_root: Path, target: CudaTarget) -> Recipe:
    # nvcc also drives the host compiler and the linker, since only it knows where its toolkit is.
    compiler = [*target.nvcc, *_LANGUAGE, f"-Xcompiler={','.join(_HOST)}"]
    archs = target.archs.nvcc_flags()
    for_suffix = {
        ".cu": [*compiler, *archs],
        ".cpp": [*compiler, "-DUSE_CUDA", *_torch_headers(torch_root)],
    }
    folder = _folder_for("cuda", [*compiler, *archs, target.version])
    objects = [
        _compile(for_suffix[source.suffix], source, folder / f"{source.name}.o")
        for source in sorted(Path("csrc/cuda").iterdir())
        if source.suffix in for_suffix
    ]
    # A private, static cudart leaves the library independent of the one that torch brings.
    libraries = [f"-L{torch_root / 'lib'}", "-ltorch_cuda", "-ltorch_cpu", "--cudart=static"]
    libraries += ["-Xlinker=--exclude-libs=ALL", "-Xlinker=--no-undefined"]
    return Recipe(objects, _link([*target.nvcc, *archs], objects, libraries, folder / "_cuda.so"))


def host_recipe(headers: list[Path]) -> Recipe:
    """The pybind11 module. Unlike the libraries, it is tied to the Python that builds it."""
    includes = [flag for folder in headers for flag in ("-isystem", str(folder))]
    compiler = [*cxx(), *_LANGUAGE, *_HOST, *includes, *_flags_from("CXXFLAGS")]
    folder = _folder_for("host", compiler)
    objects = [
        _compile(compiler, source, folder / f"{source.name}.o")
        for source in sorted(Path("csrc/host").glob("*.cpp"))
    ]
    module = folder / f"_host{sysconfig.get_config_var('EXT_SUFFIX')}"
    return Recipe(objects, _link(cxx(), objects, [_PRIVATE, *_flags_from("LDFLAGS")], module))


def _flags_from(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _torch_headers(torch_root: Path) -> list[str]:
    return ["-isystem", str(torch_root / "include")]


def _folder_for(name: str, configuration: list[str]) -> Path:
    """One folder per configuration, so that switching back to one recompiles nothing."""
    digest = hashlib.sha256(shlex.join(configuration).encode()).hexdigest()
    return Path("build", "native", f"{name}-{digest[:8]}")


def _compile(compiler: list[str], source: Path, output: Path) -> Command:
    argv = [*compiler, "-MD", "-MF", f"{output}.d", "-c", str(source), "-o", str(output)]
    return Command(argv, [source], output)


def _link(linker: list[str], objects: list[Command], libraries: list[str], output: Path) -> Command:
    inputs = [command.output for command in objects]
    return Command(
        [*linker, "-shared", *map(str, inputs), *libraries, "-o", str(output)], inputs, output
    )
