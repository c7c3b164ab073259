"""Tells how the last call of each layer ran."""

from typing import Any

import torch
from torch.nn.utils import parametrize
from torch_geometric.nn import MessagePassing

from gcnkern.pyg._accelerate import check_model
from gcnkern.pyg._call import ON_KERNELS, last_outcomes
from gcnkern.pyg._subclass import Accelerated


def report(model: torch.nn.Module) -> str:
    """A table of the `MessagePassing` layers in `model`, to print.

    It tells whether each one's last call ran on our kernels and, if not, why. Calls under
    `torch.compile`, export or TorchScript leave no record.

    Raises:
        TypeError: `model` is not a module.
    """
    check_model(model)
    rows = [("Layer", "Class", "Kernels", "Why not")]
    for name, layer in model.named_modules():
        if isinstance(layer, MessagePassing):
            rows.append((name or "(model)", type(layer).__name__, *_verdict(layer)))
    if len(rows) == 1:
        return f"{type(model).__name__} has no MessagePassing layers."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verdict(layer: Any) -> tuple[str, str]:
    if not isinstance(layer, Accelerated):
        if parametrize.is_parametrized(layer):
            return "no", "it was parametrized before accelerate was called"
        return "no", "accelerate has not converted it"
    outcomes = last_outcomes.get(layer)
    if outcomes is None:
        return "no", "it has not been called, or only compiled or scripted"
    if not outcomes:
        return "no", "it reached no gather or spmm of PyG's"
    reasons = dict.fromkeys(outcome for outcome in outcomes if outcome is not ON_KERNELS)
    return ("partly" if ON_KERNELS in outcomes else "no") if reasons else "yes", "; ".join(reasons)
