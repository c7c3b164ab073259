"""What the ranks must have in common for a call to make the same exchanges, forward and backward.

The facts come from the arguments alone, so they serve any function or layer.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices
from gcnkern._backend.torch_internals import bare_weights, pytree
from gcnkern._checks import as_real_tensor
from gcnkern._graph import reuse
from gcnkern._graph.matrix import Matrix
from gcnkern._ops.bases import read_basis
from gcnkern.distributed._ranks import Facts

_LAYER_OPTIONS = ("flow", "normalize", "improved", "add_self_loops", "normalization")
_signature = functools.cache(inspect.signature)


def read_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[str, Facts]:
    """The name of the graph's parameter, and the other arguments by name."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    (name, _), *others = bound.arguments.items()
    x = bound.arguments.get("x")
    if isinstance(x, Tensor) and x.layout is not torch.strided and "layer" in bound.arguments:
        reuse.of_sparse(x, "x")  # a layer would check its indices only after an exchange
    return name, dict(others)


def of_call(graph: Matrix, arguments: dict[str, Any], trains: bool) -> Facts:
    """The function has already accepted `arguments`."""
    own, given = graph.own.weight, arguments.get("edge_weight")
    facts = {
        "whether gradients are enabled": trains,
        "the graph's normaliser": graph.kind,
        "whether there is an edge_weight": graph.is_weighted or given is not None,
        "whether the graph's own weights require gradients": trains and own.requires_grad,
        "the graph's dtype and device type": (graph.dtype, graph.device.type),
        "whether the graph's weights are fixed": graph.is_fixed and given is None,
        "whether a dispatch mode is active": not devices.has_values(own),
    }
    layer = arguments.get("layer")
    for name, value in arguments.items():
        facts |= _of_layer(value) if name == "layer" else _of_argument(name, value, layer)
        facts[f"whether {name} requires gradients"] = trains and _learns(value)
    uses = [(compute.__name__, options) for compute, options, _ in graph.derived]
    return facts | {"the earlier uses of the graph": uses}


def _of_argument(name: str, value: Any, layer: Any) -> Facts:
    if name in ("x", "left", "right"):
        shape = list(value.shape)
        del shape[getattr(layer, "node_dim", -2)]
        device = value.device.type
        return {
            f"the shape of {name} apart from its nodes": shape,
            f"the dtype of {name}": value.dtype,
            f"whether {name} is sparse": value.layout is not torch.strided,
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        }
    if name == "edge_weight":
        return {"the heads of edge_weight": math.prod(getattr(value, "shape", ())[1:])}
    if name in ("scores", "batch"):  # each rank has its own share
        return {}
    if name == "basis":
        return {name: read_basis(value)}
    if value is None or isinstance(value, str):
        return {name: value}
    numbers = as_real_tensor(value, name, torch.float64, torch.device("cpu"))
    if name == "coefficients":
        return {"the shape of coefficients": list(numbers.shape)}
    return {name: numbers.tolist()}


def _of_layer(layer: Any) -> Facts:
    linears = [module for module in layer.modules() if hasattr(module, "weight")]
    return {option: getattr(layer, option, None) for option in _LAYER_OPTIONS} | {
        "the layer's parameters (name, shape, requires_grad)": [
            (name, list(parameter.shape), parameter.requires_grad)
            for name, parameter in layer.named_parameters()
        ],
        "whether the weights have hooks": not bare_weights(linears, layer._linear_forward, False),
    }


def _learns(value: Any) -> bool:
    leaves = pytree.tree_leaves(value)
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
