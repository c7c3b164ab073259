"""The function mode that is on during a model's call, and the rules for when it is not."""

import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gcnkern._backend import torch_internals
from gcnkern._backend.torch_internals import is_under_compile
from gcnkern._scope import calls

ON_KERNELS = "on the kernels"
ALL_FUNCTIONS = "(functions)"

# The mode costs each of torch's calls some microseconds, which smaller tensors do not repay.
FEWEST_NUMBERS = 2**17

_SMALL = "the inputs are too small to gain"
_REPEATABLE = "a checkpoint could repeat it outside the model's call"
_TORCH = str(Path(torch.__file__).parent)

Outcomes = dict[tuple[str, str], None]  # pairs of a function and how it ran, in order
# Of the last call that started at each module.
last_outcomes: weakref.WeakKeyDictionary[Any, Outcomes] = weakref.WeakKeyDictionary()
_widths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def torchs_own(function: Any) -> Any:
    """None for a function that was put in the place of torch's."""
    is_foreign = type(function) is FunctionType and _TORCH not in function.__code__.co_filename
    return None if is_foreign else function


FUNCTIONAL = {name: torchs_own(one) for name, one in vars(functional).items() if callable(one)}


class Scope(TorchFunctionMode):
    is_on = False

    def __init__(self, drops: bool, outcomes: Outcomes) -> None:
        self.outcomes = outcomes
        self.handlers = calls.WITH_DROPOUT if drops else calls.HANDLERS

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling() and function in self.handlers and not is_under_compile():
            return self._offer(function, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)

    def _offer(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, handler = self.handlers[function]
        out = _REPEATABLE if torch_internals.may_be_repeated() else handler(*args, **kwargs)
        if out is not None:
            if type(out) is not str:
                self.outcomes[name, ON_KERNELS] = None
                return out
            self.outcomes[name, out] = None
        return function(*args, **kwargs)


class _Thread(threading.local):
    scope: Scope | None = None  # set even while the mode is off


thread = _Thread()


def run_inside(module: Any, drops: bool, method: Any, args: Any, kwargs: Any) -> Any:
    """`method(*args, **kwargs)`. Whether the mode is on depends on no earlier or outer call."""
    outer = thread.scope
    scope = Scope(drops, {} if outer is None else outer.outcomes)
    if outer is None:
        last_outcomes[module] = scope.outcomes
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
        torch_internals.remove_mode(scope)
        if suspended is not None:
            torch_internals.push_mode(suspended)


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
    if not FUNCTIONAL.items() <= vars(functional).items():
        return "a function of torch.nn.functional is replaced"
    return None


def _is_small(module: Any, given: Iterable[Any]) -> bool:
    """Indices alone do not tell, as the model then has its graph and features elsewhere."""
    held = _tensors_in(torch_internals.attributes_of(module), depth=0)
    width, tells = _width_of(module), False
    for tensor in (*_tensors_in(given), *(one for one in held if one.layout is not torch.strided)):
        shape = tensor.shape
        if max(shape.numel(), max(shape, default=0) * width) >= FEWEST_NUMBERS:
            return False
        tells = tells or tensor.is_floating_point() or len(shape) == 2 == shape[0]
    return tells


def _width_of(module: Any) -> int:
    """A guess at that of the hidden features. A lazy weight has no shape until it is used."""
    if module not in _widths:
        weights = list(module.parameters())
        if any(map(torch.nn.parameter.is_lazy, weights)):
            return 1
        _widths[module] = max((min(one.shape) for one in weights if one.dim() == 2), default=1)
    return _widths[module]


def _tensors_in(values: Iterable[Any], depth: int = 3) -> Iterable[Tensor]:
    for value in values:
        if torch_internals.is_ordinary(value):
            yield value
        elif not depth:
            continue
        elif isinstance(value, (tuple, list)):
            yield from _tensors_in(value[:16], depth - 1)  # a list may be a whole data set
        elif type(value) is dict:
            yield from _tensors_in(value.values(), depth - 1)
        elif hasattr(type(value), "stores"):  # PyG's Data and HeteroData
            for store in value.stores:
                yield from _tensors_in(store.values(), depth - 1)
