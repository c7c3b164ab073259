"""Loads the native libraries, and explains why one cannot serve and how to cure that."""

import ctypes
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_INSTALL = "pip install --no-build-isolation --force-reinstall --no-deps -v ."
# How the loader reports what only a later C or C++ runtime has: a symbol version, or a bare symbol.
_LATER_RUNTIME = re.compile(
    r"version `?(GLIBCXX|CXXABI|GCC|GLIBC)_"
    r"|undefined symbol: (_Z(T[A-Z])?N?K?St|__cxa_|__isoc\d|__libc_)"
)


@dataclass(frozen=True)
class Obstacle:
    """Why kernels cannot run. With no cure, the fallback is intended and deserves no warning."""

    cause: str
    cure: str | None


class CpuLibrary:
    """The instruction-set switch of a loaded CPU library."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.gcnkern_cpu_supported.restype = ctypes.c_char_p
        self._library.gcnkern_cpu_selected.restype = ctypes.c_char_p

    def supported(self) -> list[str]:
        return str(self._library.gcnkern_cpu_supported().decode()).split()

    def selected(self) -> str:
        return str(self._library.gcnkern_cpu_selected().decode())

    def select(self, name: str) -> None:
        if self._library.gcnkern_cpu_select(name.encode()) != 0:
            raise ValueError(f"this CPU cannot run the {name!r} kernels")


def read_record(package: Path) -> dict[str, Any] | None:
    """What the build decided, or None in a source folder that was never built."""
    try:
        return dict(json.loads((package / "_build.json").read_text()))
    except (OSError, ValueError):
        return None


def load_cpu(package: Path, record: dict[str, Any] | None) -> CpuLibrary | Obstacle:
    if record and "fallback" in record:
        return Obstacle(**record["fallback"])
    path = package / "_cpu.so"
    return _load(path) or CpuLibrary(path)


def load_cuda(package: Path, record: dict[str, Any] | None) -> Obstacle | None:
    """Registers the CUDA kernels if they suit this torch. Does not initialise CUDA."""
    if torch.version.cuda is None:
        return Obstacle("this torch was built without CUDA", cure=None)
    cure = _rebuild("GCNKERN_CUDA=1 ")
    if record is None:
        return Obstacle(f"{package} holds no finished build", cure)
    if "fallback" in record:
        return Obstacle(**record["fallback"])
    cuda = record["cuda"]
    if not cuda["built"]:
        return Obstacle(f"the CUDA kernels were not built, because {cuda['reason']}", cure)
    # An isolated pip build saw the newest torch, whose CUDA may be too new for this driver.
    if cuda["nvcc"].split(".")[0] != torch.version.cuda.split(".")[0]:
        versions = f"CUDA {cuda['nvcc']} and this torch uses CUDA {torch.version.cuda}"
        return Obstacle(f"the kernels were built with {versions}", cure)
    return _load(package / "_cuda.so", "GCNKERN_CUDA=1 ")


def check_coverage(cuda: dict[str, Any], major: int, minor: int) -> Obstacle | None:
    """Machine code runs on later GPUs of its major version, and PTX on any later GPU."""
    gpu = 10 * major + minor
    if any(10 * major <= arch <= gpu for arch in cuda["binary"]):
        return None
    if any(arch <= gpu for arch in cuda["ptx"]):
        return None
    cause = f"the kernels were built for {cuda['arch_list']} and this GPU is {major}.{minor}"
    if gpu < 75:
        return Obstacle(cause, "They need a GPU of compute capability 7.5 or later")
    return Obstacle(cause, _rebuild(f'TORCH_CUDA_ARCH_LIST="{major}.{minor}" '))


def _load(path: Path, setting: str = "") -> Obstacle | None:
    if not path.exists():
        cure = _rebuild(setting)
        if (path.parent.parent / "setup.py").exists():
            cure += "; if gcnkern is installed, run Python outside its checkout, which hides it"
        return Obstacle(f"{path} is missing", cure)
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        reason = error.__cause__ or error
        if _LATER_RUNTIME.search(str(reason)):  # the same build, repeated, would meet it again
            cause = f"{path} needs a newer C or C++ runtime than this process loaded ({reason})"
            return Obstacle(cause, f"Install the portable wheel that `{setting}make wheel` builds")
        cause = f"{path} does not load under torch {torch.__version__}: {reason}"
        return Obstacle(cause, _rebuild(setting))
    return None


def _rebuild(setting: str) -> str:
    return f"Rebuild from gcnkern's source with `{setting}{_INSTALL}` or `{setting}make build`"
