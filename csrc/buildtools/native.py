"""Builds the native libraries, and records what was decided for the package to read at import."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from csrc.buildtools import BuildError, compiler, recipes, runner
from csrc.buildtools.cuda_choice import CudaChoice, choose_cuda, cuda_request, unmet


def build_into(package: Path) -> None:
    package.mkdir(parents=True, exist_ok=True)
    obstacle = compiler.obstacle()
    record = _leave_out_kernels(package, obstacle) if obstacle else _build_kernels(package)
    runner.replace_file(package / "_build.json", json.dumps(record, indent=2).encode())


def _leave_out_kernels(package: Path, obstacle: BuildError) -> dict[str, Any]:
    if request := cuda_request(os.environ):
        raise unmet(request, obstacle)
    cause = f"the kernels were not built, because {obstacle.cause}"
    cure = f"{obstacle.cure}; or set GCNKERN_BACKEND=torch to keep the fallback with no warning"
    _say(f"installing the slow torch fallback: {cause}. {cure}.")
    _remove_libraries(package, keep=[])
    return {"fallback": {"cause": cause, "cure": cure}}


def _build_kernels(package: Path) -> dict[str, Any]:
    torch_root, torch_version, torch_cuda = _installed_torch()
    cuda = choose_cuda(os.environ, torch_cuda, _visible_gpus)
    record: dict[str, Any] = {
        "torch": torch_version,
        "compiler": compiler.version(),
        "instruction_sets": list(recipes.instruction_sets()),
        "cuda": _cuda_record(cuda),
    }
    _say(f"building against torch {torch_version} with {record['compiler']}")
    _say(f"CPU kernels: {', '.join(record['instruction_sets'])}")
    if cuda.target:
        _say(f"CUDA kernels: {cuda.target.archs} with nvcc {cuda.target.version}, {cuda.reason}")
    else:
        _say(f"CUDA kernels: left out, because {cuda.reason}")

    needed = [(recipes.cpu_recipe(torch_root), "GCC or Clang with C++17 is needed")]
    if headers := _host_headers():
        needed.append((recipes.host_recipe(headers), "pybind11 2.13 or later is needed"))
    if cuda.target:
        cure = "Set GCNKERN_CUDA=0 to build for the CPU only"
        needed.append((recipes.cuda_recipe(torch_root, cuda.target), cure))
    for recipe, cure in needed:
        _build(recipe, package, cure)
    _remove_libraries(package, keep=[recipe.link.output.name for recipe, _ in needed])
    return record


def _host_headers() -> list[Path]:
    """Only `coarsen` needs them, so missing headers do not stop the build."""
    try:
        import pybind11
    except ImportError:
        _say("coarsen: left to its slow fallback, because pybind11 is not installed")
        return []
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        _say(f"coarsen: left to its slow fallback, because {python} holds no Python.h")
        return []
    return [Path(pybind11.get_include()), python]


def _remove_libraries(package: Path, keep: list[str]) -> None:
    """What an earlier build left would otherwise be installed."""
    for library in package.glob("_*.so"):
        if library.name not in keep:
            library.unlink()


def _installed_torch() -> tuple[Path, str, str | None]:
    # Imported late, so that an sdist or the metadata can be made without torch.
    cure = "Run: pip install 'torch>=2.10'"
    try:
        import torch
    except ImportError as error:
        raise BuildError(f"torch cannot be imported ({error})", cure) from None
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        raise BuildError(f"torch {torch.__version__} lacks the stable ABI that gcnkern uses", cure)
    return Path(torch.__file__).parent, str(torch.__version__), torch.version.cuda


def _visible_gpus() -> list[int]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    capabilities = map(torch.cuda.get_device_capability, range(count))
    return [10 * major + minor for major, minor in capabilities]


def _cuda_record(cuda: CudaChoice) -> dict[str, Any]:
    if cuda.target is None:
        return {"built": False, "reason": cuda.reason}
    return {
        "built": True,
        "reason": cuda.reason,
        "nvcc": cuda.target.version,
        "arch_list": str(cuda.target.archs),
        "binary": sorted(cuda.target.archs.binary),
        "ptx": sorted(cuda.target.archs.ptx),
    }


def _build(recipe: runner.Recipe, package: Path, cure: str) -> None:
    try:
        runner.build(recipe, package)
    except subprocess.CalledProcessError:
        name = recipe.link.output.name
        raise BuildError(f"{name} did not build; the compiler's messages are above", cure) from None


def _say(message: str) -> None:
    print(f"gcnkern: {message}", flush=True)
