"""The layers' weight matrices, with the names and initial values that PyG gives them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter

from gcnkern._checks import check_integer


def is_lazy(weight: Tensor | None) -> bool:
    """As torch's function of this name, which torch.compile cannot trace."""
    return isinstance(weight, UninitializedParameter)


class Linear(torch.nn.Module):
    """x @ weight.T with Glorot initialisation."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.weight = torch.nn.Parameter(torch.empty(out_channels, in_channels))
        self.register_parameter("bias", None)
        self.reset_parameters()

    @property
    def in_channels(self) -> int:
        return -1 if is_lazy(self.weight) else self.weight.shape[1]

    def reset_parameters(self) -> None:
        if self.in_channels > 0:
            bound = math.sqrt(6.0 / (self.in_channels + self.out_channels))
            torch.nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, bias={self.bias is not None}"


class LazyLinear(LazyModuleMixin, Linear):
    """Becomes a Linear at its first call."""

    cls_to_become = Linear

    def __init__(self, out_channels: int) -> None:
        super().__init__(0, out_channels)
        self.weight = UninitializedParameter()

    def initialize_parameters(self, x: Tensor) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.weight.materialize((self.out_channels, x.shape[-1]))
            self.reset_parameters()


class FanInLinear(Linear):
    """x @ weight.T + bias, both drawn from +-1 / sqrt(in_channels)."""

    def reset_parameters(self) -> None:
        self._draw(self.weight)
        self._draw(self.bias)

    def _draw(self, parameter: Tensor | None) -> None:
        if parameter is not None and self.in_channels > 0:
            bound = 1.0 / math.sqrt(self.in_channels)
            torch.nn.init.uniform_(parameter, -bound, bound)


class LazyFanInLinear(LazyLinear, FanInLinear):
    cls_to_become = FanInLinear


def make_linear(inputs: int, outputs: int, bias: bool = False, by_fan_in: bool = False) -> Linear:
    inputs = check_integer(inputs, "in_channels", -1)
    outputs = check_integer(outputs, "out_channels", 0)
    sized, lazy = (FanInLinear, LazyFanInLinear) if by_fan_in else (Linear, LazyLinear)
    linear: Any = sized(inputs, outputs) if inputs > 0 else lazy(outputs)
    if bias:
        linear.bias = torch.nn.Parameter(torch.zeros(outputs))
        linear._draw(linear.bias)
    return linear
