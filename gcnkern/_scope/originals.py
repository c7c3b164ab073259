"""Tells whether the user has replaced a function of torch's."""

from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_TORCH = str(Path(torch.__file__).parent)


def _torchs_own(function: Any) -> Any:
    """None for one that was replaced before this module was imported."""
    is_foreign = type(function) is FunctionType and _TORCH not in function.__code__.co_filename
    return None if is_foreign else function


_FUNCTIONS = {name: _torchs_own(one) for name, one in vars(functional).items() if callable(one)}
_METHODS = {name: one for name, one in vars(Tensor).items() if type(one) is FunctionType}
_INHERITED = vars(Tensor.__mro__[1]).keys() - vars(Tensor).keys()
_DROPOUT_FORWARD = _torchs_own(torch.nn.Dropout.forward)


def are_in_place() -> bool:
    return (
        _FUNCTIONS.items() <= vars(functional).items()
        and _METHODS.items() <= vars(Tensor).items()
        and _INHERITED.isdisjoint(vars(Tensor))
    )


def is_torchs_dropout(kind: Any) -> bool:
    return kind.forward is _DROPOUT_FORWARD and functional.dropout is _FUNCTIONS["dropout"]
