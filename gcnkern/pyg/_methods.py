"""Our methods in front of a layer's own, which leave its class and its module as they are."""

import builtins
import dis
import functools
import os
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from gcnkern._backend.torch_internals import is_under_compile
from gcnkern._scope.disguise import disguised
from gcnkern._scope.mode import run_outside

# Takes the layer's own bound method, the layer, and the call's arguments and keywords.
Step = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

# By a function's name, what to call in its place. Each takes the global's present value first.
SUBSTITUTES: dict[str, Callable[..., Any]] = {}

_FOLDER = os.path.dirname(__file__)


def put_in_front(kind: Any, name: str, eager: Step, compiled: Step | None = None) -> None:
    """Gives `kind` a method that passes whichever one it inherits at that moment to `eager`.

    Under torch.compile it passes it to `compiled`, or just calls it. TorchScript and `inspect` see
    the one that it inherits now.
    """
    captured_by_gcnkern = kind, name, eager, compiled, is_under_compile

    def method(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind, name, eager, compiled, is_compiling = captured_by_gcnkern
        inherited = getattr(super(kind, layer), name)
        step = compiled if is_compiling() else eager
        return inherited(*args, **kwargs) if step is None else step(inherited, layer, args, kwargs)

    setattr(kind, name, disguised(method, getattr(super(kind, kind), name)))


def is_ours(function: Any) -> bool:
    """By its code, since functools.wraps copies any mark."""
    return type(function) is FunctionType and function.__code__.co_filename.startswith(_FOLDER)


def behind_ours(kind: type, name: str) -> Any:
    methods = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return next(method for method in methods if not is_ours(method))


def with_substitutes(method: Any) -> Any:
    """A copy of a bound method that calls `SUBSTITUTES`; or `method`, if it names none."""
    function = method.__func__ if type(method) is MethodType else None
    if type(function) is not FunctionType or not (parts := _parts(function, function.__code__)):
        return method
    copy = FunctionType(*parts, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return MethodType(copy, method.__self__)


def names_substitutes(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    code, names = function.__code__, function.__globals__
    is_named = any(
        name in SUBSTITUTES or _substitute(name, names.get(name)) for name in code.co_names
    )
    return is_named and not _writes_globals(code)


@functools.lru_cache(1024)
def _parts(function: FunctionType, code: CodeType) -> tuple[CodeType, dict[str, Any]] | None:
    if not names_substitutes(function):
        return None
    return code.replace(), _Substituting(function.__globals__)


def _substitute(name: str, value: Any) -> Any:
    # A function with attributes of its own may be read as well as called.
    if type(value) is not FunctionType or vars(value).keys() - {"__wrapped__"}:
        return None
    return SUBSTITUTES.get(name) or SUBSTITUTES.get(value.__name__)


class _Substituting(dict[str, Any]):
    """A live view of a module's globals. Python reads the dunder names without asking it."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__((name, names[name]) for name in list(names) if name.startswith("__"))
        self._names = names

    def __missing__(self, name: str) -> Any:
        value = self._names[name] if name in self._names else vars(builtins)[name]
        substitute = type(value) is FunctionType and _substitute(name, value)
        return functools.partial(run_outside, substitute, value) if substitute else value


def _writes_globals(code: CodeType) -> bool:
    """Or reads them in a way that a view cannot serve."""
    steps = {step.opname for step in dis.get_instructions(code)}
    return (
        not steps.isdisjoint(("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"))
        or not {"globals", "eval", "exec"}.isdisjoint(code.co_names)
        or any(_writes_globals(part) for part in code.co_consts if isinstance(part, CodeType))
    )
