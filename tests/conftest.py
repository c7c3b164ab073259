import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from emulator.library import emulated_kernels
from gpu_answers import gpu_answers

from gcnkern._backend import selection

GPUS = ["cuda"] if torch.cuda.is_available() else []

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # `make gpu-check` runs without it
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_sessionstart(session):
    # The fallback would pass most tests, and so hide a build that failed.
    for device in ("cpu", *GPUS):
        if selection.backend(device) == "torch":
            raise pytest.UsageError(f"no native kernels on {device}: {selection.build_facts()}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def _device_called(name):
    """An "emulated" one is the CPU, with a GPU's branches in Python and the CUDA source."""
    if name == "emulated":
        with emulated_kernels(), gpu_answers():
            yield torch.device("cpu")
    else:
        yield torch.device(name)


@pytest.fixture(params=["cpu", *GPUS, "emulated"])
def device(request):
    with _device_called(request.param) as device:
        yield device


@pytest.fixture(params=[*selection.cpu_backends(), "torch", *GPUS, "emulated"])
def backend(request):
    """Runs the test on each instruction set, the fallback and CUDA. Yields the device to use."""
    if request.param in ("cuda", "emulated"):
        with _device_called(request.param) as device:
            yield device
    else:
        with selection.forced_backend(request.param):
            yield torch.device("cpu")


@pytest.fixture
def emulated(request):
    """Whether this turn is the emulated device's, on which only small problems are quick."""
    return "emulated" in map(request.node.callspec.params.get, ("device", "backend"))


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("GCNKERN_DATA"):
        pytest.skip("GCNKERN_DATA does not name a folder of real data")
    return Path(os.environ["GCNKERN_DATA"]).resolve()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def any_size(monkeypatch):
    """Has `accelerate` send even the smallest graph to the kernels."""
    from gcnkern.pyg import _obstacles, _operators

    monkeypatch.setattr(_obstacles, "FEWEST_EDGES", 1)
    monkeypatch.setattr(_operators, "_FEWEST_KEPT", 1)
    monkeypatch.setattr(_obstacles, "LEAST_WORK", dict.fromkeys(_obstacles.LEAST_WORK, (1, 1)))
