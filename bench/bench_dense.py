"""Our own dense product, against torch's BLAS and oneDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.case import Case, matches
from gcnkern._backend import kernels

# Rows, inputs and outputs. The last two lie beyond the limits within which the layers use it.
_SHAPES = [
    (600, 64, 64),
    (2708, 1433, 16),
    (20_000, 16, 4),
    (20_000, 64, 64),
    (20_000, 256, 40),
    (20_000, 256, 256),
    (20_000, 64, 2),
    (5_000, 512, 512),
]


def _one_dnn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@pytest.mark.parametrize("shape", _SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("work", ["forward", "forward and backward"])
def bench_dense(case: Case, work: str, shape: tuple[int, int, int]) -> None:
    if case.device.type != "cpu":
        pytest.skip("only the CPU has a product of our own")
    rows, inputs, outputs = shape
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    bias, grad = torch.randn(outputs), torch.randn(rows, outputs)

    def ours() -> Any:
        if work != "forward":
            kernels.dense_backward(grad, x, weight, 0, 0, False, False, True, True, True)
        return kernels.dense(x, weight, bias, 0, 0, False)

    def rival(linear: Callable[..., Tensor]) -> Tensor:
        if work != "forward":  # oneDNN would have to transpose both sides for the weight's gradient
            linear(grad, weight.t()), grad.t() @ x, grad.sum(0)
        return linear(x, weight, bias)

    rivals = {"F.linear": partial(rival, torch.nn.functional.linear)}
    if torch.backends.mkldnn.is_available():
        rivals["oneDNN"] = partial(rival, _one_dnn)
    expected = (x.double() @ weight.double().t() + bias).numpy()
    case.race(f"dense product, {work}", ours, rivals, matches(expected))
    case.note(graph=f"{rows} x {inputs}", real=False, width=outputs)
