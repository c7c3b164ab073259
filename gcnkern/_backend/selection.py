"""Chooses, for each device, between the native kernels and the pure-torch fallback."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from gcnkern._backend import libraries
from gcnkern._backend.libraries import CpuLibrary, Obstacle
from gcnkern._backend.torch_internals import constant_when_compiled

_PACKAGE = Path(__file__).resolve().parents[1]
_record = libraries.read_record(_PACKAGE)
_cpu = libraries.load_cpu(_PACKAGE, _record)
_cuda_obstacle = libraries.load_cuda(_PACKAGE, _record)

_is_fallback_forced = False
cpu_backend = _cpu.selected() if isinstance(_cpu, CpuLibrary) else "torch"


def is_native(tensor: Tensor) -> bool:
    """Whether the native kernels serve this tensor's device."""
    if tensor.is_cpu:
        return cpu_backend != "torch" or _serves_cpu()
    return tensor.is_cuda and not _is_fallback_forced and _serves_gpu(tensor.get_device())


def backend(device: str | torch.device = "cpu") -> str:
    """Names the code that runs on a device.

    Returns:
        "cuda", "avx512", "avx2", "neon" or "baseline" for the native kernels, and "torch" for the
        fallback.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return cpu_backend if _serves_cpu() else "torch"
    if not _is_fallback_forced and device.type == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if device.index is None else device.index
        return "cuda" if _serves_gpu(index) else "torch"
    return "torch"


def cpu_backends() -> list[str]:
    """The native instruction sets that this CPU runs, best first."""
    return _cpu.supported() if isinstance(_cpu, CpuLibrary) else []


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Makes all threads use one CPU instruction set or, on every device, the "torch" fallback."""
    global _is_fallback_forced
    before, was_forced = cpu_backend, _is_fallback_forced
    _force(name, "backend")
    try:
        yield
    finally:
        _force(before, "backend")
        _is_fallback_forced = was_forced


def build_facts() -> dict[str, str]:
    """How the libraries were built and whether they loaded, as labels and text to print."""
    if _record is None:
        return {"Build": f"none found in {_PACKAGE}"}
    if "fallback" in _record:
        return {"Kernels": "{cause}. {cure}.".format_map(_record["fallback"])}
    cuda = _record["cuda"]
    facts = {
        "Built against": f"torch {_record['torch']}",
        "Compiler": _record["compiler"],
        "CPU kernels": ", ".join(_record["instruction_sets"]),
        "CUDA kernels": f"not built, because {cuda['reason']}",
    }
    if isinstance(_cpu, Obstacle):
        facts["CPU kernels"] += f"; not loaded, because {_cpu.cause}"
    if cuda["built"]:
        facts["CUDA kernels"] = f"built with nvcc {cuda['nvcc']}"
        if _cuda_obstacle:
            facts["CUDA kernels"] += f"; not loaded, because {_cuda_obstacle.cause}"
        facts["CUDA archs"] = f"{cuda['arch_list']} ({cuda['reason']})"
    return facts


def _force(name: str, setting: str) -> None:
    global _is_fallback_forced, cpu_backend
    choices = [*cpu_backends(), "torch"]
    if name not in choices:
        why = f" ({_cpu.cause})" if isinstance(_cpu, Obstacle) else ""
        raise ValueError(f"{setting}={name!r} cannot run here{why}; choose from {choices}")
    if name != "torch" and isinstance(_cpu, CpuLibrary):
        _cpu.select(name)
    cpu_backend, _is_fallback_forced = name, name == "torch"


@constant_when_compiled  # Dynamo could not trace the cache or the warning
def _serves_cpu() -> bool:
    if isinstance(_cpu, Obstacle) and not _is_fallback_forced:
        _warn_once("the CPU", _cpu)
    return cpu_backend != "torch"


@constant_when_compiled
def _serves_gpu(index: int) -> bool:
    return _check_gpu(index)


@cache
def _check_gpu(index: int) -> bool:
    if not torch.cuda.is_available():  # a fake tensor, traced on a machine with no GPU
        return False
    obstacle = _cuda_obstacle
    if obstacle is None and _record is not None:
        capability = torch.cuda.get_device_capability(index)
        obstacle = libraries.check_coverage(_record["cuda"], *capability)
    if obstacle:
        _warn_once("CUDA", obstacle)
    return obstacle is None


@cache
def _warn_once(device: str, obstacle: Obstacle) -> None:
    if obstacle.cure:
        message = f"gcnkern uses its slow torch fallback on {device}: {obstacle.cause}."
        warnings.warn(f"{message} {obstacle.cure}.", RuntimeWarning, stacklevel=2)


if _requested := os.environ.get("GCNKERN_BACKEND"):
    _force(_requested, "GCNKERN_BACKEND")
