"""Puts a step of ours in front of one module's methods. The module keeps its type."""

import inspect
import weakref
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from gcnkern._backend.torch_internals import REPLICATE, being_scripted, is_under_compile
from gcnkern._scope import calls, mode
from gcnkern._scope.disguise import disguised

# A module's role. Pickles hold these.
INSIDE, DROPPING, OUTSIDE, DROPOUT = "inside", "inside, with dropout", "outside", "dropout"


class Attributes(dict[str, Any]):
    """A module's `__dict__`, which shows our methods only to a lookup.

    They are bound to this module, so in a copy they would compute with the original's weights.
    """

    role: str
    fronts: dict[str, tuple[Any, Any]]  # each with the attribute that it hides, or None

    def copy(self) -> dict[str, Any]:
        plain = dict(super().items())
        for name, (front, hidden) in self.fronts.items():
            if plain.get(name) is front and hidden is None:
                del plain[name]
            elif plain.get(name) is front:
                plain[name] = hidden
        return plain

    def remove_fronts(self, *_: Any) -> None:
        plain = self.copy()
        self.clear()
        self.update(plain)
        self.fronts = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)


class Owner:
    """Stands for a module in its own methods. A cycle would keep a dropped model's weights."""

    def __init__(self, module: Any) -> None:
        self._kind, self._state = type(module), vars(module)
        self._reference = weakref.ref(module, getattr(vars(module), "remove_fronts", None))

    def _module(self) -> Any:
        """A method may outlive its module, whose attributes it then gives to another."""
        module = self._reference()
        if module is None:
            module = object.__new__(self._kind)
            object.__setattr__(module, "__dict__", self._state)
        return module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._module(), name)

    def __reduce__(self) -> Any:
        return Owner, (self._module(),)


def entered(module: Any, role: str) -> Any:
    state: Any = vars(module)
    if type(state) is Attributes:
        state.remove_fronts()
    else:
        object.__setattr__(module, "__dict__", state := Attributes(state))
    kind, fronts = type(module), {}
    for name in _method_names(kind) if role in (INSIDE, DROPPING) else ["forward"]:
        if name == "forward" or name not in state:
            shown = getattr(state[name], "__func__", None) if name in state else getattr(kind, name)
            if isinstance(shown, FunctionType):
                fronts[name] = disguised(_front(kind, name, role, state.get(name)), shown)
    for name in (REPLICATE, "__deepcopy__", "__setstate__", "__prepare_scriptable__"):
        if name != "__deepcopy__" or hasattr(kind, name):
            fronts[name] = _entering_after(name, role)
    fronts["__reduce_ex__"] = _parts
    owner = Owner(module)
    state.role = role
    state.fronts = {name: (MethodType(one, owner), state.get(name)) for name, one in fronts.items()}
    state.update({name: front for name, (front, _) in state.fronts.items()})
    return module


def role_of(module: Any) -> str | None:
    return getattr(vars(module), "role", None)


def _front(kind: type, name: str, role: str, hidden: Any) -> Any:
    """It calls the module's own attribute, or else whatever the class has at that moment."""
    captured_by_gcnkern = kind, name, role, hidden, _bound, _run, is_under_compile

    def front(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind, name, role, hidden, bound, run, is_compiling = captured_by_gcnkern
        module, method = bound(owner, kind, name, role, hidden)
        if is_compiling():
            return method(*args, **kwargs)
        return run(module, name, role, method, args, kwargs)

    return front


def _bound(owner: Any, kind: type, name: str, role: str, hidden: Any) -> tuple[Any, Any]:
    """Not a method, which after a graph break torch.compile would look up on the module again."""
    module = owner._module() if type(owner) is Owner else owner
    kind = module.__class__ if isinstance(module, kind) else kind  # TorchScript binds it anew
    function = getattr(kind, name) if hidden is None else hidden
    method = partial(function, module) if isinstance(function, FunctionType) else function
    is_dropout = role == DROPOUT and hidden is None
    return module, partial(calls.dropout_module, module, method) if is_dropout else method


def _run(module: Any, name: str, role: str, method: Any, args: Any, kwargs: Any) -> Any:
    if role in (OUTSIDE, DROPOUT):
        return mode.run_outside(method, *args, **kwargs)
    if name != "forward" and mode.thread.scope and mode.thread.scope.module is module:
        return method(*args, **kwargs)
    return mode.run_inside(module, role == DROPPING, method, args, kwargs, name == "forward")


def _entering_after(name: str, role: str) -> Any:
    """For a method that gives a copy, or that may replace the module's attributes."""

    def front(owner: Owner, /, *args: Any) -> Any:
        module = owner._module()
        if not hasattr(type(module), name):  # a wrapper may have passed the lookup on to it
            return being_scripted(entered(module, role))
        made = getattr(type(module), name)(module, *args)
        entered(module if made is None else made, role)
        return made

    return front


def _parts(owner: Owner, protocol: int) -> Any:
    module = owner._module()
    kind: Any = type(module)
    build, arguments, *rest = kind.__reduce_ex__(module, max(protocol, 2))
    return rebuilt, (role_of(module), build, arguments), *rest


def rebuilt(role: str, build: Any, arguments: Any) -> Any:
    """Pickles name this function."""
    return entered(build(*arguments), role)


def _method_names(kind: type) -> set[str]:
    """`forward`, and such others as `encode` or `loss`, but not those of a framework's base."""
    names, is_own = {"forward"}, True
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        is_related = package in (kind.__module__.partition(".")[0], "torch_geometric")
        if package != "torch" and (is_own or is_related):
            names |= {name for name in vars(base) if name[0] != "_"} - set(dir(torch.nn.Module))
        is_own = is_own and has_forward(kind) and "forward" not in vars(base)
    return {name for name in names if type(inspect.getattr_static(kind, name)) is FunctionType}


def has_forward(kind: Any) -> bool:
    return kind.forward is not torch.nn.Module.forward
