"""The graphs and devices that cases run on, and the facts recorded about the machine."""

from functools import cache
from typing import Any

import pytest
import scipy
import torch
import torch_geometric

import gcnkern
from bench import allocator, graphs
from bench.case import Case
from gcnkern._ops import renumbering

_GENERATED = {
    "power_law": lambda: graphs.power_law(50_000, 10),
    "grid": lambda: graphs.grid(200),
    "block_model": lambda: graphs.block_model(20_000, 20),
}
_REAL = {name: path for name in graphs.REAL_NAMES if (path := graphs.data_file(name))}


@cache
def _edge_list(name: str) -> graphs.EdgeList:
    return graphs.load(_REAL[name]) if name in _REAL else _GENERATED[name]()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def case(request: pytest.FixtureRequest, benchmark: Any) -> Case:
    torch.manual_seed(0)
    return Case(benchmark, torch.device(request.param))


@pytest.fixture(params=[*_REAL, *_GENERATED])
def edges(request: pytest.FixtureRequest, case: Case) -> graphs.EdgeList:
    case.note(graph=request.param, real=request.param in _REAL)
    edge_index, nodes = _edge_list(request.param)
    return graphs.EdgeList(edge_index.to(case.device), nodes)


@pytest.fixture
def plans_at_once(monkeypatch: pytest.MonkeyPatch) -> None:
    """A kept graph has its plan from the first call, as the peers have their matrices."""
    monkeypatch.setattr(renumbering, "COLUMNS_TO_REPAY", (-1, -1))


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    facts = [
        machine_info["cpu"].get("brand_raw", machine_info["machine"]),
        f"{torch.get_num_threads()} threads",
        f"{gcnkern.backend()} kernels",
        f"torch on {torch.backends.cpu.get_cpu_capability()}",
        f"{allocator.in_use()} allocator",
        *(f"{module.__name__} {module.__version__}" for module in (torch, scipy, torch_geometric)),
    ]
    if torch.cuda.is_available():
        facts.append(f"{torch.cuda.get_device_name()} ({gcnkern.backend('cuda')} kernels)")
    machine_info["summary"] = ", ".join(facts)
