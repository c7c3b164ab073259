"""Decides whether to build the CUDA library, with which nvcc and for which architectures."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from csrc.buildtools import BuildError
from csrc.buildtools.archs import DEFAULT_LIST, Archs, archs_for_gpus, parse_arch_list

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


@dataclass(frozen=True)
class CudaTarget:
    nvcc: list[str]
    version: str
    archs: Archs


@dataclass(frozen=True)
class CudaChoice:
    target: CudaTarget | None
    reason: str


def choose_cuda(
    env: Mapping[str, str], torch_cuda: str | None, visible_gpus: Callable[[], list[int]]
) -> CudaChoice:
    """`torch_cuda` is `torch.version.cuda`. Raises if CUDA was asked for and cannot be built."""
    request = cuda_request(env)
    if env.get("GCNKERN_CUDA") == "0":
        return CudaChoice(None, "GCNKERN_CUDA=0 turned it off")
    try:
        nvcc, version = _matching_nvcc(env, torch_cuda)
        archs, reason = _choose_archs(nvcc, _arch_list(env), visible_gpus)
    except BuildError as obstacle:
        if request:
            raise unmet(request, obstacle) from None
        return CudaChoice(None, obstacle.cause)
    return CudaChoice(CudaTarget(nvcc, version, archs), reason)


def cuda_request(env: Mapping[str, str]) -> str | None:
    """The setting that asks for CUDA, if one does."""
    mode = env.get("GCNKERN_CUDA") or "auto"
    if mode not in ("auto", "1", "0"):
        raise BuildError(f"GCNKERN_CUDA={mode!r} is not a valid setting", "Use auto, 1 or 0")
    if mode == "auto" and _arch_list(env):
        return f"TORCH_CUDA_ARCH_LIST={_arch_list(env)!r}"
    return "GCNKERN_CUDA=1" if mode == "1" else None


def unmet(request: str, obstacle: BuildError) -> BuildError:
    return BuildError(
        f"{request} asks for the CUDA kernels, but {obstacle.cause}",
        f"{obstacle.cure}; or set GCNKERN_CUDA=0 to build for the CPU only",
    )


def _arch_list(env: Mapping[str, str]) -> str:
    return env.get("TORCH_CUDA_ARCH_LIST", "").strip()


def _choose_archs(
    nvcc: list[str], arch_list: str, visible_gpus: Callable[[], list[int]]
) -> tuple[Archs, str]:
    listing = _ask(nvcc, "--list-gpu-code", cure="Install CUDA 12 or later")
    known = {int(number) for number in re.findall(r"sm_(\d+)", listing)}
    if arch_list:
        return parse_arch_list(arch_list, known), "as TORCH_CUDA_ARCH_LIST asks"
    if gpus := visible_gpus():
        return archs_for_gpus(gpus, known), "to suit the visible GPUs"
    reason = "the default, as no GPU is visible and TORCH_CUDA_ARCH_LIST is not set"
    return parse_arch_list(DEFAULT_LIST, known), reason


def _matching_nvcc(env: Mapping[str, str], torch_cuda: str | None) -> tuple[list[str], str]:
    if torch_cuda is None:
        raise BuildError("this torch was built without CUDA", "Install a CUDA build of torch")
    nvcc = [_find_nvcc(env)]
    banner = _ask(nvcc, "--version", cure="Repair the CUDA toolkit")
    release = re.search(r"release (\d+\.\d+)", banner)
    version = release[1] if release else "unknown"
    major = torch_cuda.split(".")[0]
    if version.split(".")[0] != major:
        raise BuildError(
            f"nvcc is from CUDA {version} and torch was built for CUDA {torch_cuda}",
            f"Point CUDA_HOME at a CUDA {major} toolkit, or install a torch that matches nvcc and "
            "pass --no-build-isolation, without which pip builds against the newest torch",
        )
    # nvcc takes one program here, so a launcher such as ccache in front of it is dropped.
    host = [word for word in shlex.split(env.get("CXX", "")) if not word.startswith("-")]
    if host and "NVCC_CCBIN" not in env:
        nvcc += ["-ccbin", host[-1]]
    # CUDA's own headers refuse a host compiler that is too new.
    cure = "Set CXX to a compiler that this CUDA supports"
    _ask(nvcc, "-E", "-x", "cu", os.devnull, cure=cure)
    return nvcc, version


def _find_nvcc(env: Mapping[str, str]) -> str:
    cure = "Install the CUDA toolkit, and put its nvcc on PATH or set CUDA_HOME"
    if home := env.get("CUDA_HOME"):
        if nvcc := shutil.which(str(Path(home, "bin", "nvcc"))):
            return nvcc
        raise BuildError(f"CUDA_HOME={home} holds no bin/nvcc", cure)
    if nvcc := shutil.which("nvcc", path=env.get("PATH")) or shutil.which(_USUAL_NVCC):
        return nvcc
    raise BuildError("nvcc was not found", cure)


def _ask(nvcc: list[str], *arguments: str, cure: str) -> str:
    result = subprocess.run([*nvcc, *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or ["no message"]
        complaint = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"nvcc does not work here ({complaint.strip()})", cure)
    return result.stdout
