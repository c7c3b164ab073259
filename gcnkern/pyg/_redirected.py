"""Puts PyG's Linear and torch's Dropout on our kernels. They keep their type and their forward."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import nn as pyg

from gcnkern._backend.torch_internals import Redirection, has_hooks, is_under_compile
from gcnkern._checks import FLOAT_DTYPES, PLAIN_TENSORS
from gcnkern._dropout import dropout
from gcnkern._ops import dense
from gcnkern.pyg._changes import change_in

_FEWEST_INPUTS = 2**17


def _linear(linear: Any, x: Any) -> Tensor | None:
    """Once a layer's sum is fast, this is most of its time."""
    if is_dynamo_compiling() or type(x) is not Tensor or x.numel() < _FEWEST_INPUTS:
        return None
    if is_under_compile() or not _is_unchanged("Linear", linear):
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
    if isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and _is_unchanged("Dropout", module):
        return dropout(x, module.p, module.training, module.inplace)
    return None


def _is_unchanged(piece: str, module: Any) -> bool:
    return not ("forward" in module.__dict__ or has_hooks(module) or change_in(piece, type(module)))


def convert_module(module: torch.nn.Module) -> Any:
    Redirection(module, _dropout if isinstance(module, torch.nn.Dropout) else _linear, new_module)
    return module


def new_module(kind: Any) -> Any:
    """Pickles name this function."""
    return convert_module(kind.__new__(kind))


def convert_linears(layer: torch.nn.Module) -> None:
    """Those of the layer itself, and not of a layer inside it."""
    for child in layer.children():
        if type(child) is pyg.Linear:
            convert_module(child)
        elif not isinstance(child, pyg.MessagePassing):
            convert_linears(child)
