"""Puts Linear and Dropout modules on our kernels. They keep their type."""

import weakref
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import nn as pyg

from gcnkern._backend.torch_internals import REPLICATE, is_under_compile
from gcnkern._checks import FLOAT_DTYPES, PLAIN_TENSORS
from gcnkern._dropout import dropout
from gcnkern._ops import dense
from gcnkern.pyg._changes import change_in
from gcnkern.pyg._methods import disguised

_FEWEST_INPUTS = 2**17


def _linear(linear: Any, x: Any) -> Tensor | None:
    """Once a layer's sum is fast, this is most of its time."""
    if is_dynamo_compiling() or type(x) is not Tensor or x.numel() < _FEWEST_INPUTS:
        return None
    piece = "Linear" if isinstance(linear, pyg.Linear) else "torch Linear"
    if is_under_compile() or change_in(piece, type(linear)):
        return None
    weight, bias = linear.weight, linear.bias
    suits = (
        x.dim() >= 2
        and type(weight) in PLAIN_TENSORS
        and (x.shape[-1:], x.device) == (weight.shape[1:], weight.device)
        and (bias is None or type(bias) in PLAIN_TENSORS)
        and (bias is None or (bias.dtype, bias.shape) == (weight.dtype, weight.shape[:1]))
    )
    return (dense.linear if suits else torch.nn.functional.linear)(x, weight, bias)


def _dropout(module: Any, x: Any) -> Tensor | None:
    if isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and not change_in("Dropout", type(module)):
        return dropout(x, module.p, module.training, module.inplace)
    return None


def _forward(own: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = own.module()
    out = own.shortcut(module, args[0]) if args and not (args[1:] or kwargs) else None
    return module.__class__.forward(module, *args, **kwargs) if out is None else out


class _Redirection:
    """Gives one module a `forward` of its own. A copy must not share it, and so gets another."""

    forward = _forward

    def __init__(self, module: Any) -> None:
        # A cycle would keep a dropped model's weights until the next garbage collection.
        self.module: Any = weakref.ref(module)
        self.shortcut = _dropout if isinstance(module, torch.nn.Dropout) else _linear
        state = vars(module)
        if "forward" not in state or _is_redirected(state["forward"]):
            state["forward"] = MethodType(disguised(_forward, type(module).forward), self)
        state.update(__prepare_scriptable__=self.renewed, __reduce_ex__=self.parts)
        state[REPLICATE] = self.replica

    def __reduce__(self) -> Any:  # for whatever copies the module's attributes one by one
        return _Redirection, (self.module(),)

    def renewed(self) -> Any:
        return convert_module(self.module())

    def replica(self) -> Any:
        return convert_module(getattr(type(self.module()), REPLICATE)(self.module()))

    def parts(self, protocol: int) -> Any:
        items = self.module().__getstate__().items()
        own = "forward", "__prepare_scriptable__", "__reduce_ex__", REPLICATE
        state = {name: one for name, one in items if name not in own or not _is_redirected(one)}
        return new_module, (type(self.module()),), state


def _is_redirected(method: Any) -> bool:
    return isinstance(getattr(method, "__self__", None), _Redirection)


def convert_module(module: torch.nn.Module) -> Any:
    _Redirection(module)
    return module


def new_module(kind: Any) -> Any:
    """Pickles name this function."""
    return convert_module(kind.__new__(kind))


def convert_linears(layer: torch.nn.Module) -> None:
    """Those of the layer itself, and not of a layer inside it."""
    for child in layer.children():
        if type(child) in (pyg.Linear, torch.nn.Linear):
            convert_module(child)
        elif not isinstance(child, pyg.MessagePassing):
            convert_linears(child)
