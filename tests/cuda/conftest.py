import pytest
import torch
from emulator.library import load_library
from op_runners import EMULATOR, TARGETS, DeviceKernels, EmulatedKernels


@pytest.fixture(params=[EMULATOR])
def emulator():
    return EmulatedKernels(load_library())


@pytest.fixture(params=TARGETS)
def kernels(request):
    if request.param == "emulator":
        return EmulatedKernels(load_library())
    return DeviceKernels(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def tune(monkeypatch):
    """Sets the launch thresholds. Every test starts from the defaults."""
    monkeypatch.delenv("GCNKERN_CUDA_TUNING", raising=False)

    def apply(**settings):
        text = ",".join(f"{name}={value}" for name, value in settings.items())
        monkeypatch.setenv("GCNKERN_CUDA_TUNING", text)

    return apply
