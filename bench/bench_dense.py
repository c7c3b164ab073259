"""Our own dense product, against torch's BLAS and oneDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.case import Case, matches
from gcnkern._backend import kernels

# Rows, inputs, outputs, and the percentage of zeros in x. Only on AMD do the layers take the last.
_SHAPES = [
    (600, 64, 64, 0),
    (2708, 1433, 16, 0),
    (2708, 1433, 16, 99),
    (20_000, 16, 4, 0),
    (20_000, 64, 64, 0),
    (20_000, 256, 40, 0),
    (20_000, 256, 256, 0),
    (20_000, 256, 256, 75),
    (20_000, 500, 256, 90),
    (20_000, 64, 2, 0),
    (5_000, 512, 512, 0),
]


def _one_dnn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@pytest.mark.parametrize("shape", _SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("work", ["forward", "forward and backward"])
def bench_dense(case: Case, work: str, shape: tuple[int, ...]) -> None:
    if case.device.type != "cpu":
        pytest.skip("only the CPU has a product of our own")
    rows, inputs, outputs, zeros = shape
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    x *= torch.rand(rows, inputs) >= zeros / 100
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
    case.note(graph=f"{rows} x {inputs}, {zeros}% zeros", real=False, width=outputs)
