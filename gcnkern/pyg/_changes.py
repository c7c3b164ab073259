"""Tells whether the code that a shortcut stands for is still PyG's own.

It is if each function was compiled from PyG's files, and their source is that of a tested release.
That is found out once. Later calls only see that each name still leads to the same code.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
import torch_geometric
from torch.compiler import is_dynamo_compiling

from gcnkern._backend.torch_internals import constant_when_compiled
from gcnkern.pyg._internals import STOOD_FOR, is_generated
from gcnkern.pyg._methods import is_ours

_PYG = Path(torch_geometric.__file__).parent
# These only choose between ways to the same numbers.
_SWITCHES = {"is_compiling", "is_in_onnx_export", "is_experimental_mode_enabled"}
_DOCSTRING = re.compile(r'r?""".*?"""', re.DOTALL)

_verdicts: dict[tuple[str, Any, Any], tuple[Callable[[], bool], str | None]] = {}


def change_in(piece: str, owner: Any, front: type | None = None) -> str | None:
    """How a piece of `STOOD_FOR` differs from PyG's, as the class or function `owner` has it.

    With `front`, its first method is the one that follows that class in the method order.
    """
    if is_dynamo_compiling():
        change, test = _for_compiling(piece, owner, front)
        if change is None:
            getattr(_TracedTests, test)()  # so that torch.compile watches the same names
        return change
    try:
        holds, change = _verdicts[piece, owner, front]
        if holds():
            return change
    except (KeyError, AttributeError):  # the first call, or a name was deleted
        pass
    survey = Survey(piece, owner, front)
    _verdicts[piece, owner, front] = survey.as_test(), survey.change
    return survey.change


class _TracedTests:
    """Not a dictionary, of which torch.compile would not see the entries added meanwhile."""


@constant_when_compiled
def _for_compiling(piece: str, owner: Any, front: type | None) -> tuple[str | None, str]:
    survey = Survey(piece, owner, front)
    test = survey.as_test(", ")  # torch.compile misjudges some terms, and must not stop at them
    setattr(_TracedTests, f"test{id(test)}", test)
    return survey.change, f"test{id(test)}"


class _Changed(Exception):
    pass


class Survey:
    """Follows a piece's methods to all the helpers that they name, up to the first foreign one."""

    def __init__(self, piece: str, owner: Any, front: type | None = None) -> None:
        self.bindings: dict[tuple[int, str], tuple[Any, Any]] = {}
        self.sources: set[str] = set()
        self.change: str | None = None
        methods, digests = STOOD_FOR[piece]
        try:
            for name in methods:
                method = self._method(owner, name, front if name == methods[0] else None)
                self._function(method, f"{owner.__name__}.{name}", name)
            if not methods:
                self._function(owner, piece, piece)
        except _Changed as changed:
            self.change = f"{changed} is not PyG's own"
        self.digest = hashlib.sha256("\n".join(sorted(self.sources)).encode()).hexdigest()[:8]
        if self.change is None and self.digest not in digests.split():
            self.change = f"the code of {piece} differs from that of the tested releases"

    def as_test(self, joint: str = " and ") -> Callable[[], bool]:
        """One expression, since a loop over the bindings would take several times as long."""
        names, terms = {}, []
        for index, ((_, name), (owner, value)) in enumerate(self.bindings.items()):
            names[f"owner{index}"], names[f"value{index}"] = owner, value
            read = "getattr(owner{}, {!r}, None)" if value is None else "owner{}.{}"
            terms.append(f"{read.format(index, name)} is value{index}")
        return eval(f"lambda: ({joint.join(terms) or True})", names)  # type: ignore[no-any-return]

    def _read(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        self.bindings[id(owner), name] = owner, value
        return value

    def _method(self, kind: type, name: str, front: type | None) -> Any:
        """Each of ours hands on to the next class in the method order."""
        if front is None:
            if not is_ours(method := self._read(kind, name)):
                return method
            front = next(base for base in kind.__mro__ if name in vars(base))
        for base in kind.__mro__[kind.__mro__.index(front) + 1 :]:
            self._read(base, name)
            if name in vars(base) and not is_ours(vars(base)[name]):
                return vars(base)[name]
        return None

    def _function(self, function: Any, title: str, name: str) -> None:
        if type(function) is not FunctionType:
            raise _Changed(title)
        code, names = self._read(function, "__code__"), function.__globals__
        defaults = function.__defaults__ and self._read(function, "__defaults__")
        module = sys.modules.get(names.get("__name__", ""))
        source = _released_source(code, code.co_filename, is_generated(names))
        if source is None or getattr(module, "__dict__", None) is not names:
            raise _Changed(title)
        if (text := f"{name} {defaults} {source}") in self.sources:
            return
        self.sources.add(text)
        for cell in function.__closure__ or ():  # a decorator holds the function there
            if isinstance(cell.cell_contents, FunctionType):
                self._function(cell.cell_contents, title, name)
        for used in sorted((_globals_in(code) - _SWITCHES) & names.keys()):
            value = names[used]
            is_typing = getattr(value, "__module__", None) == "typing"
            if value is torch.nn.functional:
                self._torchs(self._read(module, used), code)
            elif callable(value) and not isinstance(value, type) and not is_typing:
                self._function(self._read(module, used), used, f"{code.co_name} {used}")

    def _torchs(self, functional: Any, code: CodeType) -> None:
        for name in {"linear", "dropout"}.intersection(code.co_names):
            function = self._read(functional, name)
            if type(function) is FunctionType:
                home = self._read(function, "__code__").co_filename == functional.__file__
            else:
                home = type(function) is BuiltinFunctionType
            if not home or function.__name__ != name:
                raise _Changed(f"torch.nn.functional.{name}")


@functools.cache
def _released_source(code: CodeType, file: str, is_from_template: bool) -> str | None:
    """Without its docstring and layout. None unless `code` is what PyG's file compiles to."""
    if not (is_from_template or Path(file).is_relative_to(_PYG)):
        return None
    try:
        text = Path(file).read_text("utf-8")
        if code not in _compiled(text, file):
            return None
        if is_from_template:
            source = (_PYG / "nn" / "conv" / f"{code.co_name}.jinja").read_text("utf-8")
        else:
            source = "".join(inspect.getblock(text.splitlines(True)[code.co_firstlineno - 1 :]))
    except (OSError, SyntaxError):
        return None
    return " ".join(_DOCSTRING.sub("", source).split())


@functools.cache
def _compiled(text: str, file: str) -> set[CodeType]:
    return set(_nested(compile(text, file, "exec", dont_inherit=True)))


@functools.cache
def _globals_in(code: CodeType) -> set[str]:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
