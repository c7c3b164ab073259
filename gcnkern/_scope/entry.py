"""Puts a step of ours in front of one module's methods. The module keeps its type."""

import inspect
import weakref
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gcnkern._backend.torch_internals import REPLICATE, is_under_compile
from gcnkern._checks import FLOAT_DTYPES
from gcnkern._dropout import dropout
from gcnkern._scope import mode
from gcnkern._scope.disguise import disguised

# Pickles hold these.
INSIDE, DROPPING, OUTSIDE, DROPOUT = "inside", "inside, with dropout", "outside", "dropout"

_DROPOUT_FORWARD = mode.torchs_own(torch.nn.Dropout.forward)
_OVERRIDDEN = "__prepare_scriptable__", "__reduce_ex__", "forward", REPLICATE


class Entry:
    """What one module has in place of its methods. A copy of the module gets another."""

    def __init__(self, module: Any, role: str) -> None:
        state = vars(module)
        self.role, self.kind, self.state = role, type(module), state
        # A cycle would keep a dropped model's weights until the next garbage collection.
        self.reference = weakref.ref(module, lambda _: _remove_entry(state))
        _remove_entry(state)
        for name in _method_names(self.kind) if role in (INSIDE, DROPPING) else ["forward"]:
            if name not in state:
                state[name] = MethodType(disguised(_front(name), getattr(self.kind, name)), self)
        state.update(__prepare_scriptable__=self.renewed, __reduce_ex__=self.parts)
        state[REPLICATE] = self.replica

    def module(self) -> Any:
        """A method may outlive its module, whose attributes it then gives to another."""
        module = self.reference()
        if module is None:
            module = object.__new__(self.kind)
            vars(module).update(self.state)
        return module

    def run(self, module: Any, method: Any, args: Any, kwargs: Any) -> Any:
        if self.role in (OUTSIDE, DROPOUT):
            return mode.run_outside(method, *args, **kwargs)
        return mode.run_inside(module, self.role == DROPPING, method, args, kwargs)

    def __reduce__(self) -> Any:  # for whatever copies the module's attributes one by one
        return Entry, (self.module(), self.role)

    def __getattr__(self, name: str) -> Any:  # a pickled method is looked up here
        if not isinstance(getattr(vars(self).get("kind"), name, None), FunctionType):
            raise AttributeError(name)
        return MethodType(_front(name), self)

    def renewed(self) -> Any:
        module = self.module()
        prepare = getattr(type(module), "__prepare_scriptable__", None)
        return entered(module, self.role) if prepare is None else prepare(module)

    def replica(self) -> Any:
        return entered(getattr(type(self.module()), REPLICATE)(self.module()), self.role)

    def parts(self, protocol: int) -> Any:
        bare = object.__new__(type(self.module()))
        vars(bare).update(vars(self.module()))
        _remove_entry(vars(bare))
        build, arguments, *rest = bare.__reduce_ex__(max(protocol, 2))
        return rebuilt, (self.role, build, arguments), *rest


def _front(name: str) -> Any:
    """It calls whatever the class has at that moment."""
    captured_by_gcnkern = name, _bound, is_under_compile

    def front(entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
        name, bound, is_compiling = captured_by_gcnkern
        module = entry.module()
        method = bound(module, name, entry.role)
        return (
            method(*args, **kwargs) if is_compiling() else entry.run(module, method, args, kwargs)
        )

    return front


def _bound(module: Any, name: str, role: str) -> Any:
    """Not a method, which after a graph break torch.compile would look up on the module again."""
    function = getattr(module.__class__, name)
    method = partial(function, module) if isinstance(function, FunctionType) else function
    return partial(_drop, module, method) if role == DROPOUT else method


def _drop(module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A module's dropout is ours in each call, so a checkpoint repeats it."""
    x = args[0] if len(args) == 1 and not kwargs else None
    is_torchs = (
        module.__class__.forward is _DROPOUT_FORWARD
        and functional.dropout is mode.FUNCTIONAL["dropout"]
    )
    if is_torchs and isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES:
        return dropout(x, module.p, module.training, module.inplace)
    return method(*args, **kwargs)


def _method_names(kind: type) -> list[str]:
    """`forward`, and such others as `encode` or `loss`, but not those of a framework's base."""
    names = ["forward"] if has_forward(kind) else []
    for base in kind.__mro__:
        if not base.__module__.startswith("torch."):
            names += [name for name in vars(base) if _is_own_method(kind, name)]
        if "forward" in vars(base) or not has_forward(kind):
            break
    return names


def has_forward(kind: Any) -> bool:
    return _is_function(kind, "forward") and kind.forward is not torch.nn.Module.forward


def _is_own_method(kind: type, name: str) -> bool:
    return name[0] != "_" and not hasattr(torch.nn.Module, name) and _is_function(kind, name)


def _is_function(kind: type, name: str) -> bool:
    return type(inspect.getattr_static(kind, name)) is FunctionType


def entry_of(module: Any) -> Entry | None:
    return _owner(vars(module).get(REPLICATE))


def _owner(method: Any) -> Entry | None:
    is_ours = type(method) is MethodType and type(method.__self__) is Entry
    return method.__self__ if is_ours else None


def _remove_entry(state: dict[str, Any]) -> None:
    for name, value in list(state.items()):
        if _owner(value) and name in (value.__name__, *_OVERRIDDEN):
            del state[name]


def entered(module: Any, role: str) -> Any:
    Entry(module, role)
    return module


def rebuilt(role: str, build: Any, arguments: Any) -> Any:
    """Pickles name this function."""
    return entered(build(*arguments), role)
