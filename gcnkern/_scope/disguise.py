"""Lets a method of ours pass for the one that it stands in front of."""

import functools
import inspect
from types import FunctionType
from typing import Any


def disguised(method: Any, shown: Any) -> Any:
    """A copy of `method` that TorchScript and `inspect` take for `shown`.

    It may use no global. What it captures would hide a global of `shown` that has the same name.
    """
    # TorchScript reads the source of `__wrapped__`, but looks its names up in these globals.
    names = getattr(shown, "__globals__", {})
    if captured := _captured(shown):
        names = {**names, **captured}
    # torch.compile limits its variants of each code object, so no two methods share one.
    own = FunctionType(method.__code__.replace(), names, closure=method.__closure__)
    functools.update_wrapper(own, shown)
    # inspect.getfullargspec does not follow `__wrapped__`.
    vars(own).update(__signature__=inspect.signature(shown))
    vars(own).update(made_for=(shown, getattr(shown, "__code__", None)))
    return own


def _captured(function: Any) -> dict[str, Any]:
    values = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        try:
            values[function.__code__.co_freevars[index]] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values
