"""A stand-in for `x_j` that only remembers being multiplied by one number for each edge.

Any other use turns it into the tensor that PyG would have had.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import (
    any_requires_grad,
    exchange,
    is_below_autograd,
    is_under_compile,
    saved_tensors_hooks,
    tensor_without_data,
    without_tensor_subclasses,
)
from gcnkern._checks import FLOAT_DTYPES, PLAIN_TENSORS

_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda is_sparse requires_grad"
_METHODS = "size dim ndimension numel is_floating_point __len__"
_QUESTIONS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_QUESTIONS |= {getattr(Tensor, name) for name in _METHODS.split()}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__}


class Recipe:
    """`source.index_select(dim, senders)`, or else `step(parent)`, which scales each edge's row."""

    parent: Recipe | None = None
    step: Callable[[Tensor], Tensor]
    weight: Tensor | None = None  # [edges], all steps together
    stand_ins: list[weakref.ref[Tensor]] | None = None  # all of one gather's, if it is confined
    is_made = False
    real: Any = None
    is_data_only = False  # made below autograd, so the stand-in carries the gradient

    def __init__(self, source: Tensor, senders: Tensor, dim: int, edges: Any) -> None:
        self.source, self.senders, self.dim, self.dtype = source, senders, dim, source.dtype
        self.edges, self.recording = edges, _recording()
        self.children: list[weakref.ref[Recipe]] = []

    def make(self) -> None:
        """Makes all that comes from one gather at once, before any of it can be edited."""
        if self.is_made:
            return
        if self.parent is not None:
            return self.parent.make()
        if is_under_compile():  # a compiled function got the stand-in
            return torch.compiler.disable(self.make)()  # type: ignore[no-any-return]
        if self.stand_ins:
            self.stand_ins.clear()  # they would keep `exchange` from working
        trains, hooks = self.recording
        # A checkpoint inside `message` must not record this work, which it would not repeat.
        as_then = contextlib.nullcontext() if hooks == saved_tensors_hooks() else _saving(hooks)
        with torch.set_grad_enabled(trains), as_then:
            self._become(self.source.index_select(self.dim, self.senders))

    def _become(self, real: Tensor) -> None:
        self.real, self.is_made, self.is_data_only = real, True, is_below_autograd()
        for reference in self.children:
            if (child := reference()) is not None:
                child.parent = None
                child._become(child.step(real))


class LazyMessages(Tensor):
    recipe: Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUESTIONS and not args[0].recipe.is_made:
            return _on_stand_in(func, args, kwargs)
        if (func in _PRODUCTS or func in _QUOTIENTS) and len(args) == 2 and not kwargs:
            scaled = _scaled(func, *args)
            if scaled is not None:
                return scaled
        left_lazy: list[Tensor] = []
        args, kwargs = _replaced((args, kwargs), lambda lazy: _real_or_noted(lazy, left_lazy))
        return _on_stand_in(func, args, kwargs) if left_lazy else func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, as by a TorchScript function."""
        args, kwargs = _replaced((args, kwargs), _data_of)
        return func(*args, **kwargs or {})


def _recording() -> tuple[bool, Any]:
    """How autograd would record an operation now."""
    return torch.is_grad_enabled(), saved_tensors_hooks()


def _saving(hooks: Any) -> Any:
    return torch.autograd.graph.saved_tensors_hooks(*hooks or (Tensor.detach, lambda x: x))


def gather(source: Tensor, senders: Tensor, dim: int, edges: Any) -> LazyMessages:
    """For code that can neither edit `source` and `senders` nor keep the result."""
    return _unlinked(Recipe(source, senders, dim % source.dim(), edges))


def confine(message: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a `message` that could do either. Its stand-ins read copies, and are real if kept."""
    roots = {
        name: _on_copies(value.recipe)
        for name, value in kwargs.items()
        if type(value) is LazyMessages and value.recipe.stand_ins is None
    }
    if not roots:
        return message(*args, **kwargs)
    out = message(*args, **kwargs | {name: _stand_in(root) for name, root in roots.items()})
    recipe = out.recipe if type(out) is LazyMessages and not out.recipe.is_made else None
    if recipe is not None:  # let go of it, to see whether anyone else holds on
        out = weakref.ref(out)
        out = out()
    for root in roots.values():
        if any(stand_in() is not None for stand_in in root.stand_ins or ()):
            root.make()
    return _unlinked(recipe) if recipe is not None and out is None else out


def _on_copies(recipe: Recipe) -> Recipe:
    copy = Recipe(recipe.source.clone(), recipe.senders.clone(), recipe.dim, recipe.edges)
    copy.stand_ins = []
    return copy


def as_real(lazy: LazyMessages) -> Tensor:
    if type(lazy) is not LazyMessages:  # it was given twice, and has been exchanged
        return lazy
    recipe = lazy.recipe
    recipe.make()
    if recipe.is_data_only:
        return lazy
    # The object itself becomes the real tensor, unless C++ holds on to either.
    if not exchange(lazy, recipe.real):
        return recipe.real  # type: ignore[no-any-return]
    recipe.real = None
    return lazy


def _real_or_noted(lazy: LazyMessages, left_lazy: list[Tensor]) -> Tensor:
    real = as_real(lazy)
    if type(real) is LazyMessages:
        left_lazy.append(real)
    return real


def _data_of(lazy: LazyMessages) -> Tensor:
    lazy.recipe.make()
    return lazy.recipe.real  # type: ignore[no-any-return]


def _replaced(value: Any, replace: Callable[[LazyMessages], Tensor]) -> Any:
    """torch's tree_map would keep the messages alive in a reference cycle."""
    if type(value) is LazyMessages:
        return replace(value)
    if isinstance(value, dict):
        return {name: _replaced(item, replace) for name, item in value.items()}
    if isinstance(value, (tuple, list)) and type(value) is not torch.Size:
        items = [_replaced(item, replace) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _scaled(func: Any, left: Any, right: Any) -> LazyMessages | None:
    is_left = type(left) is LazyMessages
    lazy, factor = (left, right) if is_left else (right, left)
    parent: Recipe = lazy.recipe
    source, dim, edges = parent.source, parent.dim, parent.senders.shape[0]
    if parent.is_made or parent.recording != _recording():
        return None
    if func in _QUOTIENTS and not is_left:
        return None
    if type(factor) in (int, float):
        dtype = parent.dtype
        weight = source.new_full((edges,), factor, dtype=accumulation_dtype(dtype))
    elif type(factor) in PLAIN_TENSORS and _is_one_for_each_edge(factor, source, dim, edges):
        # A tensor of no dimensions promotes as a number does.
        dtype = torch.promote_types(parent.dtype, factor.dtype) if factor.dim() else parent.dtype
        factor = factor.clone()  # its owner may edit it before the sum
        weight = factor.reshape(-1).to(accumulation_dtype(dtype)).expand(edges)
    else:
        return None
    if func in _QUOTIENTS:
        weight = weight.reciprocal()

    recipe = Recipe(source, parent.senders, dim, parent.edges)
    recipe.parent, recipe.dtype, recipe.stand_ins = parent, dtype, parent.stand_ins
    recipe.step = (lambda x: func(x, factor)) if is_left else (lambda x: func(factor, x))
    recipe.weight = weight if parent.weight is None else parent.weight * weight
    parent.children.append(weakref.ref(recipe))
    return _stand_in(recipe)


def _is_one_for_each_edge(factor: Tensor, source: Tensor, dim: int, edges: int) -> bool:
    if factor.layout is not torch.strided or factor.device != source.device:
        return False
    if factor.is_complex() or (factor.is_floating_point() and factor.dtype not in FLOAT_DTYPES):
        return False
    axis = dim - source.dim()  # broadcasting aligns the last axes
    if factor.dim() > source.dim():
        return False
    return factor.numel() == 1 or (
        factor.dim() >= -axis and factor.shape[axis] == edges == factor.numel()
    )


def _stand_in(recipe: Recipe) -> LazyMessages:
    if recipe.stand_ins is None:
        return _unlinked(recipe)
    learns = torch.is_grad_enabled() and any_requires_grad(recipe.source, recipe.weight)
    lazy = _Linked.apply(recipe, recipe.source, recipe.weight) if learns else _unlinked(recipe)
    recipe.stand_ins.append(weakref.ref(lazy))
    return lazy  # type: ignore[no-any-return]


def _unlinked(recipe: Recipe) -> LazyMessages:
    shape = list(recipe.source.shape)
    shape[recipe.dim] = recipe.senders.shape[0]
    lazy: LazyMessages = tensor_without_data(
        LazyMessages, shape, dtype=recipe.dtype, device=recipe.source.device
    )
    lazy.recipe = recipe
    return lazy


class _Linked(torch.autograd.Function):
    """The stand-in's gradient, since an autograd.Function takes its inputs without asking them."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, source: Tensor, weight: Tensor | None) -> Tensor:
        _, to_source, to_weight = ctx.needs_input_grad
        ctx.dim, ctx.shape = recipe.dim, source.shape
        ctx.save_for_backward(
            source if to_weight else None, recipe.senders, weight if to_source else None
        )
        return _unlinked(recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (source, senders, weight), dim = ctx.saved_tensors, ctx.dim
        _, to_source, to_weight = ctx.needs_input_grad
        by_edge = grad.movedim(dim, -1)
        d_source = d_weight = None
        if to_source:
            sent = (by_edge if weight is None else by_edge * weight).movedim(-1, dim)
            d_source = sent.new_zeros(ctx.shape).index_add(dim, senders, sent)
        if to_weight:
            products = by_edge * source.index_select(dim, senders).movedim(dim, -1)
            d_weight = products.sum_to_size(senders.shape)
        return None, d_source, d_weight


def _on_stand_in(func: Any, args: Any, kwargs: Any) -> Any:
    with without_tensor_subclasses():
        return func(*args, **kwargs or {})
