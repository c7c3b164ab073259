"""The layer call that this thread is in, and how each layer's last one ran.

No path depends on it, since a checkpoint may repeat a part of a call outside of any.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from gcnkern._checks import INDEX_DTYPES
from gcnkern._scope.mode import ON_KERNELS as ON_KERNELS


class Call:
    pending: str | None = None  # the outcome of the last gather, unless its sum has another

    def __init__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer, self.args, self.kwargs = layer, args, kwargs
        self.outcomes: list[str] = []  # ON_KERNELS, or else a reason


class _Current(threading.local):
    call: Call | None = None


current = _Current()
last_outcomes: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def run_as_call(step: Any, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    outer = current.call
    if outer is not None and outer.layer is layer:  # a subclass calls its base
        return step(method, layer, args, kwargs)
    current.call = call = Call(layer, args, kwargs)
    try:
        out = step(method, layer, args, kwargs)
    finally:
        current.call = outer
    last_outcomes[layer] = [*call.outcomes, call.pending] if call.pending else call.outcomes
    return out


def note(outcome: str, layer: Any = None, is_final: bool = True) -> None:
    """For `layer`, or else for whichever is being called."""
    call = current.call
    if call is None or (layer is not None and call.layer is not layer):
        if layer is not None:
            last_outcomes[layer] = [outcome]
    elif is_final:
        call.outcomes.append(outcome)
        call.pending = None if layer is not None else call.pending
    else:
        call.pending = outcome


def kind_called() -> type:
    return type(current.call and current.call.layer)


def owners_of(edges: Any) -> tuple[Any, ...]:
    """Under which to keep what is prepared for `edges`, if the layer made them in this call.

    They go with the caller's graph, for each class of layer, as each derives its own edges.
    """
    call = current.call
    given = [] if call is None else [*call.args, *call.kwargs.values()]
    origin = edges if any(one is edges for one in given) else next(filter(_is_graph, given), edges)
    return () if origin is edges else (origin, kind_called())


def _is_graph(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "sparse_sizes")
    if value.layout is not torch.strided:
        return True
    return value.dtype in INDEX_DTYPES and value.dim() == 2 and value.shape[0] == 2
