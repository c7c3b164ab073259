"""One declaration gives an operation its autograd, vmap, jvp, tracing and fallback.

docs/architecture.md has the routing as a table, and shows a declaration.
"""

import ast
import functools
import itertools
import re
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from gcnkern._backend import kernels
from gcnkern._backend.selection import is_native
from gcnkern._backend.torch_internals import (
    EAGER,
    TORCH_ONLY,
    TRACED,
    TRANSFORMED,
    Mode,
    mode_of,
    pytree,
    retains_graph,
)
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern

Way = Callable[..., Any]

_IN_SCHEMA = {
    "Operator": "Tensor[] pattern, Tensor weight, Tensor? diagonal, Tensor? weight_by_row,"
    " Tensor? weight_by_column",
    "Pattern": "Tensor[] pattern",
}


def route(x: Tensor, in_op: bool = False) -> Mode:
    """How an operation on `x` runs. Only the body of its own traced op is not traced again."""
    mode, has_kernels = mode_of(x), is_native(x)
    # torch caches compiled code by the graph that Dynamo saw, so the back end must show in it.
    if mode is TRACED and not in_op and (has_kernels or not is_dynamo_compiling()):
        return TRACED
    if not has_kernels:
        return TORCH_ONLY
    return Mode.SIMULATED if mode is TRACED else mode


def composite_op(schema: str, body: Way, *tags: torch.Tag) -> Way:
    """An op that a compiler looks through, and that an exported program keeps.

    An autograd.Function alone is refused by torch.compile and loses its backward in torch.export.
    `body` routes again, so a program picks its back end and has its gradients wherever it runs.
    """
    name = kernels.library.define(schema, tags=tags)
    kernels.library.impl(name, body, "CompositeImplicitAutograd")
    return getattr(torch.ops.gcnkern, name).default  # type: ignore[no-any-return]


class Operation:
    """A function of the arguments in `schema`, which it takes by position.

    Defaults that a call leaves out may not reach the kernel, as torch pays for each argument.

    Args:
        schema: As torch's. It may start with "Operator" or "Pattern", which a tensor follows. A
            final "Tensor[]" is passed item by item.
        kernel: The native call.
        fallback: The same from other operations or torch's. It stands in for whatever is not given.
        backward: `(grad, call, wanted)` gives a gradient by name for each name in `wanted`. `call`
            has the arguments by name, with only the shape of a tensor that was not saved.
        needs: For each argument, what its gradient is computed from; nothing else is saved. An
            "operator" is its "weight" and its "diagonal".
        jvp: `(change, call)` gives the result's tangent, where `change` has the arguments'.
        signals: The arguments whose leading dimensions pass to the result, so that vmap need not
            loop over them.
        with_memo: A kernel that also returns a tensor for the derivatives, as `call.memo`.
        shard: The kernel for one rank's rows, with its exchanges.
    """

    def __init__(
        self,
        schema: str,
        *,
        kernel: Way,
        fallback: Way,
        backward: Way | None = None,
        needs: Mapping[str, str] | None = None,
        jvp: Way | None = None,
        signals: str = "",
        with_memo: Way | None = None,
        shard: Way | None = None,
    ) -> None:
        self.kernel, self.fallback, self.backward, self.jvp = kernel, fallback, backward, jvp
        self.with_memo, self.shard, self.signals = with_memo, shard, signals.split()
        self.needs = {name: set(needed.split()) for name, needed in (needs or {}).items()}
        arguments = re.split(r"[()]", schema)[1].split(", ")
        self.names = [argument.split("=")[0].split()[-1].lower() for argument in arguments]
        types = zip(self.names, arguments, strict=True)
        self.tensors = {"result", "memo", *(name for name, text in types if "Tensor" in text)}
        defaults = (one.partition("=")[2] or "None" for one in arguments)
        self.defaults = tuple(map(ast.literal_eval, defaults))
        self.Call: Any = namedtuple("Call", [*self.names, "result", "memo"])  # type: ignore[misc]
        self.on_operator, self.on_pattern = (arguments[0] == kind for kind in _IN_SCHEMA)
        self.on_graph = self.on_operator or self.on_pattern
        self.ends_in_list = arguments[-1].startswith("Tensor[]")
        last = max(place for place, name in enumerate(self.names) if name in self.tensors)
        self.tensor_span = slice(int(self.on_graph), None if self.ends_in_list else last + 1)
        if self.on_graph:
            schema = schema.replace(arguments[0], _IN_SCHEMA[arguments[0]], 1)
        self.op = composite_op(schema, self._in_op)

    def __call__(self, *args: Any, in_op: bool = False) -> Any:
        first, kernel = args[0], self.kernel
        x = args[1] if self.on_graph else first
        mode = mode_of(x)
        # Autograd sees only the tensors that are arguments by themselves.
        pattern, weight, diagonal = first[:3] if self.on_operator else (first, None, None)
        is_shard = self.on_graph and pattern.is_shard
        if mode is not EAGER or is_shard or not is_native(x):
            mode, args = route(x, in_op), args + self.defaults[len(args) :]
        if is_shard:
            if self.shard is None:
                return self.fallback(*args)
            kernel = self.shard
        elif mode is TRACED:
            return self.op(*self._for_op(*args))
        elif mode is TORCH_ONLY or (mode is TRANSFORMED and self.jvp is None):
            return self.fallback(*args)
        if mode is TRANSFORMED:
            return _Transformed.apply(self, kernel, weight, diagonal, *args)[0]
        for value in (weight, diagonal, *args[self.tensor_span]) if is_grad_enabled() else ():
            if value is not None and getattr(value, "requires_grad", False):
                args += self.defaults[len(args) :]
                if self.backward is None:
                    return self.fallback(*args)
                return _Recorded.apply(self, kernel, weight, diagonal, *args)
        return kernel(*args)

    def _for_op(self, first: Any, *rest: Any) -> tuple[Any, ...]:
        if self.ends_in_list:
            rest = *rest[: len(self.names) - 2], list(rest[len(self.names) - 2 :])
        if self.on_operator:
            return first.pattern.tensors(), *first[1:], *rest
        return first.tensors() if self.on_pattern else first, *rest

    def _in_op(self, first: Any, *rest: Any) -> Any:
        first = Pattern.of(first) if self.on_graph else first
        args = [Operator(first, *rest[:4]), *rest[4:]] if self.on_operator else [first, *rest]
        args += self.defaults[len(args) :]  # torch leaves them out
        return self(*args[:-1], *(args[-1] if self.ends_in_list else args[-1:]), in_op=True)


class _Plan(NamedTuple):
    """Places count the weight, the diagonal, the arguments, the result and the memo."""

    operation: Operation
    wanted: set[str]
    saved: list[int]
    unsaved: list[int]  # the other tensors
    gradients: list[tuple[int, str]]


@functools.cache
def _plan(operation: Operation, flags: tuple[bool, ...]) -> _Plan:
    """`flags` tell which of the Function's inputs need a gradient."""
    more = len(flags) - 4 - len(operation.names)  # the further items of a list
    names = ["weight", "diagonal", *operation.names, *operation.names[-1:] * more]
    keys = ["operator", "operator", *names[2:], "result", "memo"]
    gradients = list(itertools.compress(enumerate(names), flags[2:]))
    needed = {key for place, _ in gradients for key in operation.needs.get(keys[place], ())}
    tensors = [0, 1, *(place for place, key in enumerate(keys) if key in operation.tensors)]
    saved = [place for place in tensors if keys[place] in needed]
    unsaved = [place for place in tensors if place not in saved]
    return _Plan(operation, {name for _, name in gradients}, saved, unsaved, gradients)


def _save(ctx: Any, operation: Operation, values: list[Any]) -> None:
    plan, saved = _plan(operation, ctx.needs_input_grad), []
    for place in plan.saved:
        tensor, values[place] = values[place], None
        # A graph that was built in inference mode may train later.
        is_unsavable = place < 2 and tensor is not None and tensor.is_inference()
        saved.append(tensor.clone() if is_unsavable else tensor)
    for place in plan.unsaved:
        if values[place] is not None:
            values[place] = values[place].shape
    if operation.on_operator:
        # Which sorted copies exist depends on earlier calls, so hooks must not see them.
        pattern, _, _, by_row, by_column = values[2]
        values[2] = pattern, by_row, by_column
    ctx.plan, ctx.values = plan, values
    ctx.save_for_backward(*saved)


def _restore(operation: Operation, values: list[Any], places: Any, tensors: Any) -> Any:
    values = values.copy()
    for index, place in enumerate(places):
        values[place] = tensors[index]
    if operation.on_operator:
        pattern, by_row, by_column = values[2]
        values[2] = Operator(pattern, values[0], values[1], by_row, by_column)
    if operation.ends_in_list:
        items = slice(len(operation.names) + 1, -2)
        values[items] = [values[items]]
    return operation.Call(*values[2:])


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    tensors, (operation, wanted, places, _unsaved, targets) = ctx.saved_tensors, ctx.plan
    call, gradients = _restore(operation, ctx.values, places, tensors), [None] * len(ctx.values)
    if not retains_graph():
        ctx.values = None  # or a loss that is kept would keep the graph
    found, last = operation.backward(grad, call, wanted), len(operation.names) + 1
    for place, name in targets:
        is_item = operation.ends_in_list and place >= last
        gradients[place + 2] = found[name][place - last] if is_item else found[name]
    return tuple(gradients)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, kernel: Way, *inputs: Any) -> Any:
        with_memo = operation.with_memo
        outputs = with_memo(*inputs[2:]) if with_memo else (kernel(*inputs[2:]), None)
        _save(ctx, operation, [*inputs, *outputs])
        return outputs[0]

    backward = staticmethod(_backward)


class _Transformed(torch.autograd.Function):
    """With the separate setup_context that torch.func needs, and that costs each call 15 us."""

    @staticmethod
    def forward(operation: Operation, kernel: Way, *inputs: Any) -> Any:
        with_memo = operation.with_memo
        return with_memo(*inputs[2:]) if with_memo else (kernel(*inputs[2:]), None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        values = *inputs[2:], *output
        _save(ctx, inputs[0], list(values))
        ctx.tensor_places = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        ctx.save_for_forward(*(values[place] for place in ctx.tensor_places))

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        operation, places = ctx.plan.operation, ctx.tensor_places
        call = _restore(operation, ctx.values, places, ctx.saved_tensors)
        tangents = *tangents[2:], None, None
        change = _restore(operation, ctx.values, places, [tangents[place] for place in places])
        if operation.on_operator:
            change = change._replace(operator=Operator(*change.operator[:3]))
        return operation.jvp(change, call), None

    @staticmethod
    def vmap(info: Any, dims: Any, operation: Operation, kernel: Way, *inputs: Any) -> Any:
        size, dims = info.batch_size, dims[2:]
        is_signal = [False, False, *(name in operation.signals for name in operation.names)]
        others = [dim for dim, batches in zip(dims, is_signal, strict=True) if not batches]
        if all(dim is None for dim in pytree.tree_leaves(others)):
            moved = [
                _batch_first(size, value, dim) if batches else value
                for value, dim, batches in zip(inputs, dims, is_signal, strict=True)
            ]
            result, memo = _Transformed.apply(operation, kernel, *moved)
        else:
            samples = (_sample(inputs, dims, index) for index in range(size))
            results, memos = zip(
                *(_Transformed.apply(operation, kernel, *one) for one in samples), strict=True
            )
            result, memo = torch.stack(results), operation.with_memo and torch.stack(memos)
        return (result, memo), (0, None if memo is None else 0)


def _batch_first(size: int, tensor: Tensor | None, dim: int | None) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _sample(inputs: Any, dims: Any, index: int) -> Any:
    return pytree.tree_map(
        lambda one, dim: one if dim is None else one.select(dim, index), inputs, dims
    )


def shape_of(saved: Tensor | torch.Size) -> torch.Size:
    return saved.shape if isinstance(saved, Tensor) else saved


def or_blank(saved: Tensor | torch.Size, like: Tensor) -> Tensor:
    """For a kernel that takes only the shape of what it does not need."""
    if type(saved) is torch.Size:
        return torch.empty(saved, dtype=like.dtype, device=like.device)
    return saved  # type: ignore[return-value]
