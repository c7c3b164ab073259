"""Dropout as a module."""

from typing import Any

import torch
from torch import Tensor

from gcnkern._dropout import dropout


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` through `gcnkern.dropout`: faster on the CPU, and for sparse input too."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.nn.functional.dropout(input, self.p, self.training, self.inplace)
        else:  # TorchScript skips a branch, but not what follows one
            if isinstance(input, torch.fx.Proxy):
                return _record_call(self, input)
            return dropout(input, self.p, self.training, self.inplace)


def _record_call(module: Dropout, input: Any) -> Any:
    """torch.fx keeps only torch's own modules whole, and would fix this one's training mode."""
    path = input.tracer.path_of_module(module)
    if not path:  # the module is all that is traced, and the trace takes its place
        return dropout(input, module.p, module.training, module.inplace)
    return input.tracer.create_proxy("call_module", path, (input,), {})
