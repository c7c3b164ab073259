"""Speeds up an existing model, and tells how its last call ran."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, TypeVar

import torch

from gcnkern._backend.torch_internals import is_compiled
from gcnkern._scope import entry, mode
from gcnkern.nn._linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)

# A function mode turns their fast paths off, which would change what they give for padding.
_KEPT_OUTSIDE = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
)


def accelerate(model: _Model, *, dropout: bool = False) -> _Model:
    """Moves `model` onto our kernels wherever they are faster, in place, and returns it.

    That covers PyG's `MessagePassing` layers, and the sparse and dense products, pools, batch norms
    and softplus that the model calls. Anything else runs as before, and `report` tells which did.
    Each module stays the same object, with the same parameters and hooks.

    Args:
        model: Any module, or one layer.
        dropout: Also runs dropout on our kernel, which draws other masks from a seed.

    Raises:
        TypeError: `model` is not a module.

    Warns:
        UserWarning: `model` is scripted, so that nothing in it can change.
    """
    _check_model(model)
    for module in model.modules():
        if layers := _pyg_layers(module):
            layers.accelerate_layer(module, dropout)
        elif dropout and type(module) is torch.nn.Dropout:
            entry.entered(module, entry.DROPOUT)
        elif isinstance(module, _KEPT_OUTSIDE) or _is_our_layer(module):
            entry.entered(module, entry.OUTSIDE)
        elif dropout and entry.role_of(module) == entry.INSIDE:
            entry.entered(module, entry.DROPPING)
    for module in _outermost(model):
        if entry.role_of(module) in (None, entry.INSIDE) and not _pyg_layers(module):
            entry.entered(module, entry.DROPPING if dropout else entry.INSIDE)
    if isinstance(model, torch.jit.ScriptModule):
        warnings.warn(
            f"accelerate found nothing to convert in {type(model).__name__}: call it before the"
            " model is scripted or traced",
            stacklevel=2,
        )
    return model


def _is_our_layer(module: torch.nn.Module) -> bool:
    """A layer would no longer fuse a linear map whose `forward` had a step in front."""
    return type(module).__module__.startswith("gcnkern.nn") and not isinstance(module, Linear)


def _outermost(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Where calls start: at a container, which has no `forward`, also at each of its parts."""
    if isinstance(module, torch.jit.ScriptModule) or is_compiled(module):
        return
    yield module
    if not entry.has_forward(type(module)):
        for child in module.children():
            yield from _outermost(child)


def _pyg_layers(module: torch.nn.Module) -> Any:
    """Our part that converts `module`, if it is a layer of PyG's. Only then is PyG needed."""
    pyg = sys.modules.get("torch_geometric.nn")
    is_layer = pyg is not None and isinstance(module, pyg.MessagePassing)
    return import_module("gcnkern.pyg._layers") if is_layer else None


def report(model: torch.nn.Module) -> str:
    """A table of the `MessagePassing` layers in `model` and the functions that it called, to print.

    It tells whether each ran on our kernels in its last call and, if not, why. Calls under
    `torch.compile`, export or TorchScript leave no record.

    Raises:
        TypeError: `model` is not a module.
    """
    _check_model(model)
    rows = [("Layer", "Class", "Kernels", "Why not")]
    functions: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if layers := _pyg_layers(module):
            outcomes = layers.outcomes_of(module)
            rows.append((name or "(model)", type(module).__name__, *_verdict(outcomes)))
        if module is model or entry.role_of(module):
            for function, outcome in list(mode.last_outcomes.get(module, ())):
                functions.setdefault(function, []).append(outcome)
    rows += [(name, "function", *_verdict(outcomes)) for name, outcomes in functions.items()]
    if len(rows) == 1:
        return (
            f"{type(model).__name__} has no MessagePassing layers, and has called none of the"
            " functions that accelerate takes."
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verdict(outcomes: Iterable[str]) -> tuple[str, str]:
    reasons = dict.fromkeys(outcomes)
    if mode.ON_KERNELS not in reasons:
        return "no", "; ".join(reasons)
    del reasons[mode.ON_KERNELS]
    return "partly" if reasons else "yes", "; ".join(reasons)


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
