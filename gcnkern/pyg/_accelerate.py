"""Converts the layers of an existing model."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize
from torch_geometric import nn as pyg

from gcnkern.nn import Dropout
from gcnkern.pyg import _layers
from gcnkern.pyg._redirected import convert_linears, convert_module
from gcnkern.pyg._subclass import Accelerated, convert, subclass_of

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(model: _Model, *, dropout: bool = False) -> _Model:
    """Converts every `MessagePassing` layer in `model`, in place, and returns `model`.

    A layer then runs on our kernels when it weights its senders' features, adds edge features to
    them or attends to them, and sums or averages the result. Any other call runs as in PyG, and
    `report` tells which did. Each layer stays the same object, with the same parameters and hooks.

    Args:
        model: Any module, or one layer.
        dropout: Also runs `torch.nn.Dropout` modules on our kernel, which draws other masks.

    Raises:
        TypeError: `model` is not a module.

    Warns:
        UserWarning: `model` holds nothing to convert.
    """
    check_model(model)
    found = False
    layer: Any
    for layer in model.modules():
        kind: Any = type(layer)
        if parametrize.is_parametrized(layer):  # torch has given it a class that it relies on
            found = found or isinstance(layer, Accelerated)
        elif isinstance(layer, pyg.MessagePassing):
            found = True
            convert(layer, subclass_of(kind))
            # These two read their weights themselves, which they do only for untouched modules.
            if not isinstance(layer, (_layers.GCNConv, _layers.ChebConv)):
                convert_linears(layer)
        elif dropout and kind in (torch.nn.Dropout, Dropout):
            found = True
            if kind is not Dropout:
                convert_module(layer)
    if not found:
        warnings.warn(
            f"accelerate found nothing to convert in {type(model).__name__}: it converts PyG's"
            " MessagePassing layers, before they are scripted, traced or exported",
            stacklevel=2,
        )
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
