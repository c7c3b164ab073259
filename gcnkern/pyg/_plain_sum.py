"""A `propagate` that sums or averages `x_j`, perhaps weighted, in one piece.

It spares PyG's own Python as well as a stand-in's, which repays our steps on a small graph.
"""

import dis
import functools
from types import CodeType
from typing import Any

from torch import Tensor
from torch_geometric.nn.aggr import base

from gcnkern._backend.torch_internals import child_of
from gcnkern.pyg import _obstacles, _operators
from gcnkern.pyg._call import ON_KERNELS, note

_MESSAGES = (
    lambda self, x_j: x_j,
    lambda self, x_j, weight: weight.view(-1, 1) * x_j,
    lambda self, x_j, weight: x_j if weight is None else weight.view(-1, 1) * x_j,
)


def propagate(front: type, layer: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None leaves the call to PyG's `propagate`, which has each error and each reason."""
    code = getattr(getattr(layer.message, "__func__", None), "__code__", None)
    names, is_optional = _arguments_of(code)
    if not names or len(args) != 1 or kwargs.get("size") is not None:
        return None
    if kwargs.keys() - {"size"} != {*names}:
        return None
    edges, x, weight = args[0], kwargs["x"], kwargs[names[1]] if names[1:] else None
    x, receivers = x if type(x) is tuple and len(x) == 2 else (x, None)
    reduction = _obstacles.REDUCTIONS.get(type(child_of(layer, "aggr_module")))
    suits = (
        reduction in ("sum", "mean")
        and _operators.is_list_for(edges, x)
        and (receivers is None or receivers is x or _operators.is_list_for(edges, receivers))
        and (is_optional if weight is None else _operators.is_vector_for(weight, edges, x))
        and layer.node_dim in (-2, 0)
        and layer.flow == "source_to_target"
    )
    if not suits or (
        _obstacles.in_hooks(layer)
        or _obstacles.in_aggregation(layer)
        or _obstacles.in_steps("propagate", layer, front)
    ):
        return None
    shape = (x if receivers is None else receivers).shape[0], x.shape[0]
    reason = _obstacles.in_features(x, 0, edges.shape[1], "plain sum")
    try:
        if reason is None:
            operator = _operators.of_list(edges, False, shape, weight, x)
            out: Tensor = _operators.reduce(operator, x, 0, str(reduction))
        else:
            messages = layer.message(x.index_select(0, edges[0]), *[weight][: len(names) - 1])
            out = base.scatter(messages, edges[1], layer.node_dim, shape[0], reduction)
    except (IndexError, RuntimeError):
        return None
    note(reason or ON_KERNELS, layer)
    return out


@functools.lru_cache(1024)
def _arguments_of(code: CodeType | None) -> tuple[tuple[str, ...], bool]:
    """What `propagate` takes for a message that we know, and whether it can do without weights."""
    known = [_steps(message.__code__) for message in _MESSAGES]
    if code is None or code.co_varnames[1:2] != ("x_j",) or _steps(code) not in known:
        return (), False
    weights = code.co_varnames[2:]
    if any(name.endswith(("_i", "_j")) or name in ("index", "ptr", "x") for name in weights):
        return (), False
    return ("x", *weights), _steps(code) != known[1]


def _steps(code: CodeType) -> list[Any]:
    """Its instructions, without the names of its variables."""
    steps = dis.get_instructions(code)
    return [code.co_argcount, code.co_nlocals] + [
        (step.opname, step.arg if "FAST" in step.opname else step.argval) for step in steps
    ]
