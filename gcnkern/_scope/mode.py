"""The function mode that is on during a model's call, and the rules for when it is not."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gcnkern._backend import torch_internals
from gcnkern._backend.torch_internals import FORGOTTEN_ARGUMENTS, is_under_compile
from gcnkern._scope import calls, originals

ON_KERNELS = "on the kernels"
ALL_FUNCTIONS = "(functions)"

# The mode costs each of torch's calls some microseconds, which smaller tensors do not repay.
FEWEST_NUMBERS = 2**17
_ALWAYS_WATCHED = 2**19
_MOST_ITEMS = 32  # of a list or a dictionary, which may be a whole data set

_SMALL = "the inputs are too small to gain"
_REPEATABLE = "a checkpoint could repeat it outside the model's call"
_NUMPYS_KEYWORDS = {"axis", "a", "x", "x1", "x2"}  # which torch takes in place of its own

Outcomes = dict[tuple[str, str], None]  # pairs of a function and how it ran, in order
# Of the last call that started at each module.
last_outcomes: weakref.WeakKeyDictionary[Any, Outcomes] = weakref.WeakKeyDictionary()
_widths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Scope(TorchFunctionMode):
    is_on, taken = False, 0

    def __init__(self, module: Any, drops: bool, outcomes: Outcomes) -> None:
        self.module, self.outcomes = module, outcomes
        self.fruitless: dict[tuple[type, int], float] = {}  # see run_layer
        self.handlers = calls.WITH_DROPOUT if drops else calls.HANDLERS

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling():
            if function in self.handlers and not is_under_compile():
                return self._offer(function, args, kwargs or {})
            if function in FORGOTTEN_ARGUMENTS:
                kwargs = torch_internals.forgotten_argument(function) | kwargs
        return function(*args, **kwargs) if kwargs else function(*args)

    def _offer(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, handler = self.handlers[function]
        if not _NUMPYS_KEYWORDS.isdisjoint(kwargs):
            return function(*args, **kwargs)
        out = _REPEATABLE if torch_internals.may_be_repeated() else handler(*args, **kwargs)
        if out is not None:
            if type(out) is not str:
                self.outcomes[name, ON_KERNELS] = None
                self.taken += 1
                return out
            self.outcomes[name, out] = None
        return function(*args, **kwargs)


class _Thread(threading.local):
    scope: Scope | None = None  # set even while the mode is off


thread = _Thread()


def run_inside(
    module: Any, drops: bool, method: Any, args: Any, kwargs: Any, is_forward: bool = True
) -> Any:
    """`method(*args, **kwargs)`. Whether the mode is on depends on no earlier or outer call."""
    outer = thread.scope
    scope = Scope(module, drops, {} if outer is None else outer.outcomes)
    suspended = torch_internals.pop_mode(Scope)
    try:
        thread.scope = scope
        if reason := _obstacle(module, (*args, *kwargs.values())):
            scope.outcomes[ALL_FUNCTIONS, reason] = None
        else:
            scope.is_on = True
            torch_internals.push_mode(scope)
        return method(*args, **kwargs)
    finally:
        thread.scope = outer
        if scope.is_on:
            torch_internals.remove_mode(scope)
        if suspended is not None:
            torch_internals.push_mode(suspended)
        # A helper that calls nothing of ours leaves the record of the model's last real call.
        if outer is None and (is_forward or (scope.is_on and scope.outcomes)):
            last_outcomes[module] = scope.outcomes


def run_layer(layer: Any, drops: bool, method: Any, args: Any, kwargs: Any) -> Any:
    """One of a model's repeated layers, which may also be called by itself.

    If it had nothing to take, the like layers that follow in this call are spared the mode.
    """
    scope, x = thread.scope, args[0] if args else None
    if scope is not None and not scope.is_on:
        return method(*args, **kwargs)
    size = x.numel() if type(x) is Tensor else math.inf
    if scope is None:
        is_small = size < FEWEST_NUMBERS
        return (
            method(*args, **kwargs) if is_small else run_inside(layer, drops, method, args, kwargs)
        )
    kind, taken = (type(layer), _width_of(layer)), scope.taken
    if size <= scope.fruitless.get(kind, -1):
        return run_outside(method, *args, **kwargs)
    out = method(*args, **kwargs)
    if scope.taken == taken and size < _ALWAYS_WATCHED:
        scope.fruitless[kind] = size
    return out


def run_outside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For our own code, which would only pay for the mode."""
    suspended = torch_internals.pop_mode(Scope)
    if suspended is None:
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    finally:
        torch_internals.push_mode(suspended)


def run_again_inside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For the user's code that ours calls."""
    scope = thread.scope
    if scope is None or not scope.is_on or torch_internals.has_other_modes():
        return function(*args, **kwargs)
    try:
        torch_internals.push_mode(scope)
        return function(*args, **kwargs)
    finally:
        torch_internals.remove_mode(scope)


def _obstacle(module: Any, given: Iterable[Any]) -> str | None:
    if torch_internals.is_tracing() or torch_internals.has_other_modes():
        return "a tracer or another mode must see torch's own calls"
    if _is_small(module, given):
        return _SMALL
    if torch_internals.may_be_repeated():
        return _REPEATABLE
    # torch hands a mode whatever now has the function's name, so a wrapper would run twice.
    if not originals.are_in_place():
        return "a function of torch.nn.functional or a method of Tensor is replaced"
    return None


def _is_small(module: Any, given: Iterable[Any]) -> bool:
    """Indices alone do not tell, as the model then has its graph and features elsewhere."""
    tensors, held = _tensors_in(given), torch_internals.tensors_of(module)
    most_rows = FEWEST_NUMBERS / max(_width_of(module), 1)
    for one in tensors + held:
        if (size := one.numel()) >= most_rows:
            counts = one.shape[:-1] if one.dim() > 1 and one.is_floating_point() else one.shape
            if size >= FEWEST_NUMBERS or max(counts, default=0) >= most_rows:
                return False
    for one in held:
        if one.layout is not torch.strided:
            return True
    return any(one.is_floating_point() or one.shape[:-1] == (2,) for one in tensors)


def _width_of(module: Any) -> int:
    """A guess at that of the hidden features. A lazy weight has no shape until it is used."""
    width = _widths.get(module)
    if width is None:
        weights = list(dict(torch.nn.Module.named_parameters(module)).values())
        if any(map(torch.nn.parameter.is_lazy, weights)):
            return 1
        sides = (min(one.shape) for one in weights if one.dim() == 2)
        width = _widths[module] = max(sides, default=1)
    return width


def _tensors_in(values: Iterable[Any], depth: int = 3) -> list[Tensor]:
    found = []
    for value in values:
        if torch_internals.is_ordinary(value):
            found.append(value)
        elif not depth:
            continue
        elif isinstance(value, (tuple, list)):
            found += _tensors_in(islice(value, _MOST_ITEMS), depth - 1)
        elif type(value) is dict:
            found += _tensors_in(islice(value.values(), _MOST_ITEMS), depth - 1)
        elif hasattr(type(value), "stores"):  # PyG's Data and HeteroData
            for store in value.stores:
                found += _tensors_in(store.values(), depth - 1)
    return found
