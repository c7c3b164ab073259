"""Stand-ins for `x_j` and `x_i`, which remember the steps of a formula that the kernels compute.

Any other use turns one into the tensor that PyG would have had.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gcnkern._backend.torch_internals import (
    any_requires_grad,
    exchange,
    is_any_autocast_enabled,
    is_below_autograd,
    is_under_compile,
    pytree,
    saved_tensors_hooks,
    tensor_without_data,
    without_tensor_subclasses,
)
from gcnkern._checks import FLOAT_DTYPES, PLAIN_TENSORS
from gcnkern.pyg import _forms, _internals
from gcnkern.pyg._call import ON_KERNELS, note
from gcnkern.pyg._forms import Form, Gather

_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda is_sparse requires_grad"
_METHODS = "size dim ndimension numel is_floating_point __len__"
_QUESTIONS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_QUESTIONS |= {getattr(Tensor, name) for name in _METHODS.split()}
_REAL_SCORES = "a step on x_i or x_j is not one that the kernels know"


class Recipe:
    """`step(*operands)`, whose value is `form`. An operand is a recipe or a tensor."""

    stand_in: weakref.ref[Tensor] | None = None
    is_made = False
    real: Any = None
    is_data_only = False  # made below autograd, so the stand-in carries the gradient

    def __init__(self, form: Form, is_confined: bool, step: Any, *operands: Any) -> None:
        self.form, self.is_confined, self.step, self.operands = form, is_confined, step, operands
        self.recording = _recording()
        self.children: list[weakref.ref[Recipe]] = []
        for operand in operands:
            if type(operand) is Recipe:
                operand.children.append(weakref.ref(self))

    def make(self) -> None:
        """Makes all recipes that are linked with this one at once, before any can be edited."""
        if self.is_made:
            return
        if is_under_compile():  # a compiled function got the stand-in
            return torch.compiler.disable(self.make)()  # type: ignore[no-any-return]
        trains, hooks = self.recording
        # A checkpoint inside `message` must not record this work, which it would not repeat.
        as_then = contextlib.nullcontext() if hooks == saved_tensors_hooks() else _saving(hooks)
        with torch.set_grad_enabled(trains), as_then:
            self._evaluate()

    def _evaluate(self) -> Any:
        values = [one._evaluate() if type(one) is Recipe else one for one in self.operands]
        if not self.is_made:  # an operand makes its children
            self.real, self.is_made = self.step(*values), True
            self.is_data_only, self.operands = is_below_autograd(), ()
            self.stand_in = None  # it would keep `exchange` from working
            for child in self._living_children():
                child._evaluate()
        return self.real

    def is_held(self) -> bool:
        """Whether anyone still has its stand-in, or one that was computed from that."""
        is_alive = self.stand_in is not None and self.stand_in() is not None
        return is_alive or any(child.is_held() for child in self._living_children())

    def _living_children(self) -> list[Recipe]:
        return [child for reference in self.children if (child := reference()) is not None]

    def as_function(self, tensors: list[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        """Adds its tensors to the list, and returns all its steps as a function of that list."""
        step, parts = self.step, []
        for operand in self.operands:
            if type(operand) is Recipe:
                parts.append(operand.as_function(tensors))
            else:
                parts.append(itemgetter(len(tensors)))
                tensors.append(operand)
        return lambda values: step(*[part(values) for part in parts])


class LazyMessages(Tensor):
    recipe: Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _QUESTIONS or args[0].recipe.is_made:
            func = _unpatched(func, sys._getframe(1).f_back)
            if func in _RULES and args and (out := _by_rule(func, args, kwargs)) is not None:
                return out
            args, kwargs = pytree.tree_map_only(cls, as_real, (args, kwargs))
            if cls not in map(type, pytree.tree_leaves((args, kwargs))):
                return func(*args, **kwargs)
        with without_tensor_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, as by a TorchScript function."""
        args, kwargs = pytree.tree_map_only(cls, _data_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _unpatched(func: Any, caller: Any) -> Any:
    """torch.nn.functional hands on what its name holds now, so a wrapper there would run twice."""
    names = vars(functional)
    if caller and caller.f_globals is names and names.get(caller.f_code.co_name) is func:
        is_patched = getattr(func, "__code__", None) is not caller.f_code
        return FunctionType(caller.f_code, names) if is_patched else func
    return func


def _recording() -> tuple[bool, Any]:
    """How autograd would record an operation now."""
    return torch.is_grad_enabled(), saved_tensors_hooks()


def _saving(hooks: Any) -> Any:
    return torch.autograd.graph.saved_tensors_hooks(*hooks or (Tensor.detach, lambda x: x))


def gather(source: Tensor, ends: Tensor, dim: int, edges: Any, is_confined: bool = False) -> Any:
    """Unless they are copies, for code that can neither edit its tensors nor keep the result."""
    dim %= source.dim()
    shape = *source.shape[:dim], ends.shape[0], *source.shape[dim + 1 :]
    form = Form(edges, dim, shape, source.dtype, (Gather(source, ends),))
    return _stand_in(Recipe(form, is_confined, partial(_internals.real_gather, dim), source, ends))


def confine(method: Any, args: Any, kwargs: dict[str, Any], may_stay_lazy: bool) -> Any:
    """Calls a method that could do either. Its stand-ins read copies, and are real if kept."""
    given = {
        name: value.recipe.form
        for name, value in kwargs.items()
        if type(value) is LazyMessages and not value.recipe.is_confined
    }
    if not given:
        return method(*args, **kwargs)
    tensors = {id(one): one for form in given.values() for one in form.terms[0]}
    copies = {key: one.clone() for key, one in tensors.items()}
    confined = {
        name: gather(copies[id(source)], copies[id(ends)], form.dim, form.edges, True)
        for name, form in given.items()
        for source, ends in form.terms
    }
    roots = [lazy.recipe for lazy in confined.values()]
    out = method(*args, **kwargs | {name: confined.pop(name) for name in given})
    out = out if may_stay_lazy else as_real(out)
    recipe = out.recipe if type(out) is LazyMessages and not out.recipe.is_made else None
    if recipe is not None:  # let go of it, to see whether anyone else holds on
        out = weakref.ref(out)
        out = out()
    for root in roots:
        if root.is_held():
            root.make()
    # If the messages are real, the aggregation says so.
    is_unreported = not may_stay_lazy or (recipe is not None and not recipe.is_made)
    if is_unreported and any(root.is_made and root.form.width > 1 for root in roots):
        note(_REAL_SCORES)
    return _unlinked(recipe) if recipe is not None and out is None else out


def as_real(lazy: Any) -> Any:
    if type(lazy) is not LazyMessages:
        return lazy
    recipe = lazy.recipe
    recipe.make()
    if recipe.is_data_only:
        return lazy
    # The object itself becomes the real tensor, unless C++ holds on to either.
    if not exchange(lazy, recipe.real):
        return recipe.real
    recipe.real = None
    return lazy


def _data_of(lazy: LazyMessages) -> Any:
    lazy.recipe.make()
    return lazy.recipe.real


def _by_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    forms = [one.recipe.form for one in tensors if type(one) is LazyMessages]
    suits = forms and all(_suits(one, forms[0].device) for one in tensors)
    return _RULES[func](func, *args, **kwargs) if suits else None


def _suits(operand: Tensor, device: torch.device) -> bool:
    if type(operand) is LazyMessages:
        recipe = operand.recipe
        is_lazy = not recipe.is_made and recipe.recording == _recording()
        return is_lazy and recipe.form.device == device
    return (
        type(operand) in PLAIN_TENSORS
        and (operand.layout, operand.device) == (torch.strided, device)
        and not operand.is_complex()
        and (operand.dtype in FLOAT_DTYPES or not operand.is_floating_point())
    )


def _binary(change: Any, func: Any, left: Any = None, right: Any = None, **options: Any) -> Any:
    is_left = type(left) is LazyMessages
    if options or not (is_left or (isinstance(left, Tensor) and change is not _QUOTIENT)):
        return None
    recipe, other = (left.recipe, right) if is_left else (right.recipe, left)
    if type(other) in (int, float):
        return _unary(change(recipe.form, other), func, left, other)
    if type(other) is LazyMessages:
        form, other = change(recipe.form, other.recipe.form), other.recipe
    elif isinstance(other, Tensor):
        # Its owner may edit it, unless no code runs before the sum and PyG would save it too.
        is_saved = not torch.is_grad_enabled() or recipe.form.terms[0].source.requires_grad
        is_safe = is_saved and change is _forms.times and not recipe.is_confined
        form = change(recipe.form, other := other if is_safe else other.clone())
    else:
        return None
    operands = (recipe, other) if is_left else (other, recipe)
    return form and _stand_in(Recipe(form, recipe.is_confined, func, *operands))


def _unary(form: Form | None, func: Any, lazy: Any, *args: Any, **kwargs: Any) -> Any:
    parent, step = lazy.recipe, lambda x: func(x, *args, **kwargs)
    return form and _stand_in(Recipe(form, parent.is_confined, step, parent))


def _activated(func: Any, lazy: Any, negative_slope: Any = 0, inplace: bool = False) -> Any:
    if inplace or type(negative_slope) not in (int, float):
        return None
    form = _forms.activated(lazy.recipe.form, negative_slope)
    return _unary(form, func, lazy, *[negative_slope] * (func.__name__ == "leaky_relu"))


def _viewed(func: Any, lazy: Any, *args: Any, **kwargs: Any) -> Any:
    form, blank = lazy.recipe.form, torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")
    view = func(blank, *args, **kwargs)
    if view is blank:
        return lazy
    if form.dim or view.shape[:1] != form.shape[:1] or view.dtype is not form.dtype:
        return None
    return _unary(form._replace(shape=tuple(view.shape)), func, lazy, *args, **kwargs)


def _summed(func: Any, lazy: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    shape = lazy.shape
    if options or len(shape) < 2 or dim not in (-1, len(shape) - 1):
        return None
    sums = as_scores(lazy, shape[:-1] + (1,) * keepdim)
    # Autocast may widen a sum.
    return sums if sums is None else sums.to(sums.new_empty(0, dtype=lazy.dtype).sum(0).dtype)


def as_scores(lazy: LazyMessages, shape: torch.Size) -> Any:
    """Summed over the last features until it has this shape, and perhaps in a wider dtype."""
    form = lazy.recipe.form
    with contextlib.suppress(IndexError):  # the real gather explains it
        if (
            _suits(lazy, form.device)
            and (sums := _forms.scores(form, shape[1:].numel())) is not None
        ):
            note(ON_KERNELS)
            return sums.view(shape)
    return None


def _matmul(func: Any, left: Any, right: Any = None, **options: Any) -> Any:
    """With a vector or with single columns, it is a product and a sum."""
    if options or not _contract_alike(left, right) or min(left.dim() - 1, right.dim()) < 1:
        return None
    if right.shape == left.shape[-1:]:
        return (left * right).sum(-1)
    if right.shape[-2:] != (left.shape[-1], 1):
        return None
    return (left * right.reshape(*right.shape[:-2], 1, -1)).sum(-1, keepdim=True)


def _einsum(func: Any, equation: Any, *operands: Any) -> Any:
    """Likewise, if one operand has all axes and at most the last is summed."""
    inputs, _, result = str(equation).replace(" ", "").partition("->")
    if len(operands) != 2 or inputs.count(",") != 1 or not _contract_alike(*operands):
        return None
    pairs = zip(inputs.split(","), operands, strict=True)
    (axes, whole), (some, part) = sorted(pairs, key=lambda pair: -len(pair[0]))
    is_plain = axes.isalpha() and len(set(axes)) == len(axes) == whole.dim()
    is_ordered = [*some] == [axis for axis in axes if axis in some] and len(some) == part.dim()
    if not (is_plain and is_ordered and result and result in (axes, axes[:-1])):
        return None
    product = whole * part.reshape([part.size(some.find(a)) if a in some else 1 for a in axes])
    return product if result == axes else product.sum(-1)


def _contract_alike(left: Any, right: Any) -> bool:
    """Whether a matrix product would keep their dtype."""
    are_tensors = isinstance(left, Tensor) and isinstance(right, Tensor)
    return are_tensors and left.dtype is right.dtype and not is_any_autocast_enabled()


_QUOTIENT = partial(_forms.times, divides=True)
_RULES: dict[Any, Any] = {
    getattr(home, name): rule
    for names, rule in {
        "add __add__ __radd__": partial(_binary, _forms.plus),
        "mul __mul__ __rmul__": partial(_binary, _forms.times),
        "div __truediv__": partial(_binary, _QUOTIENT),
        "relu leaky_relu": _activated,
        "view reshape unsqueeze squeeze flatten unflatten": _viewed,
        "sum": _summed,
        "matmul __matmul__": _matmul,
        "einsum": _einsum,
    }.items()
    for name in names.split()
    for home in (torch, Tensor, functional)
    if hasattr(home, name)
}


def _stand_in(recipe: Recipe) -> LazyMessages:
    if not recipe.is_confined:
        return _unlinked(recipe)
    tensors: list[Tensor] = []
    steps = recipe.as_function(tensors)
    learns = torch.is_grad_enabled() and any_requires_grad(*tensors)
    lazy = _Linked.apply(recipe, steps, *tensors) if learns else _unlinked(recipe)
    recipe.stand_in = weakref.ref(lazy)
    return lazy  # type: ignore[no-any-return]


def _unlinked(recipe: Recipe) -> LazyMessages:
    form = recipe.form
    lazy: LazyMessages = tensor_without_data(
        LazyMessages, form.shape, dtype=form.dtype, device=form.device
    )
    lazy.recipe = recipe
    return lazy


class _Linked(torch.autograd.Function):
    """The stand-in's gradient, since an autograd.Function takes its inputs without asking them."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, steps: Any, *tensors: Tensor) -> Tensor:
        ctx.steps = steps
        ctx.save_for_backward(*tensors)
        return _unlinked(recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            # One tensor may come from another, whose gradient must not count that way twice.
            tensors = [one.view_as(one) for one in ctx.saved_tensors]
            out = ctx.steps(tensors)
        learning = [one for one in tensors if one.requires_grad]
        found = iter(torch.autograd.grad(out, learning, grad, create_graph=torch.is_grad_enabled()))
        return None, None, *[next(found) if one.requires_grad else None for one in tensors]
