"""Builds the native libraries, and records what was decided for the package to read at import."""

import json
import os
import subprocess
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

    _build(recipes.cpu_recipe(torch_root), package, "GCC or Clang with C++17 is needed")
    if cuda.target:
        cure = "Set GCNKERN_CUDA=0 to build for the CPU only"
        _build(recipes.cuda_recipe(torch_root, cuda.target), package, cure)
    _remove_libraries(package, keep=["_cpu.so", "_cuda.so"] if cuda.target else ["_cpu.so"])
    return record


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
