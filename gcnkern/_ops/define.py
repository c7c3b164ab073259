"""One declaration gives an operation its autograd, vmap, jvp, tracing and fallback.

docs/architecture.md has the routing as a table, and shows a declaration.
"""

import ast
import functools
import itertools
import re
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gcnkern._backend import kernels, selection
from gcnkern._backend.torch_internals import (
    TORCH_ONLY,
    TRACED,
    TRANSFORMED,
    Mode,
    any_requires_grad,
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
    mode, is_native = mode_of(x), selection.is_native(x)
    # torch caches compiled code by the graph that Dynamo saw, so the back end must show in it.
    if mode is TRACED and not in_op and (is_native or not is_dynamo_compiling()):
        return TRACED
    if not is_native:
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
        self.defaults = [ast.literal_eval(one.partition("=")[2] or "None") for one in arguments]
        self.Call: Any = namedtuple("Call", [*self.names, "result", "memo"])  # type: ignore[misc]
        self.on_operator, self.on_pattern = (arguments[0] == kind for kind in _IN_SCHEMA)
        self.on_graph = self.on_operator or self.on_pattern
        self.ends_in_list = arguments[-1].startswith("Tensor[]")
        if self.on_graph:
            schema = schema.replace(arguments[0], _IN_SCHEMA[arguments[0]], 1)
        self.op = composite_op(schema, self._in_op)

    def __call__(self, *args: Any, in_op: bool = False) -> Any:
        first, kernel = args[0], self.kernel
        mode = route(args[1] if self.on_graph else first, in_op)
        if self.on_graph and (first.pattern if self.on_operator else first).is_shard:
            if self.shard is None:
                return self.fallback(*args)
            kernel = self.shard
        elif mode is TRACED:
            return self.op(*self._for_op(*args))
        elif mode is TORCH_ONLY or (mode is TRANSFORMED and self.jvp is None):
            return self.fallback(*args)
        # Autograd sees only the tensors that are arguments by themselves.
        inputs = (first[1], first[2], *args) if self.on_operator else (None, None, *args)
        if mode is TRANSFORMED:
            return _Transformed.apply(self, kernel, *inputs)[0]
        if not (torch.is_grad_enabled() and any_requires_grad(*inputs)):
            return kernel(*args)
        if self.backward is None:
            return self.fallback(*args)
        return _Recorded.apply(self, kernel, *inputs)

    def _for_op(self, *args: Any) -> tuple[Any, ...]:
        first, *rest = self.gathered(list(args))
        if self.on_operator:
            return first.pattern.tensors(), *first[1:], *rest
        return first.tensors() if self.on_pattern else first, *rest

    def _in_op(self, first: Any, *rest: Any) -> Any:
        first = Pattern.of(first) if self.on_graph else first
        args = [Operator(first, *rest[:4]), *rest[4:]] if self.on_operator else [first, *rest]
        args += self.defaults[len(args) :]  # torch leaves them out
        return self(*args[:-1], *(args[-1] if self.ends_in_list else args[-1:]), in_op=True)

    def gathered(self, args: list[Any]) -> list[Any]:
        """One item for each name."""
        last = len(self.names) - 1
        return [*args[:last], args[last:]] if self.ends_in_list else args


@functools.cache
def _plan(operation: Operation, flags: tuple[bool, ...]) -> tuple[set[str], list[int], list[str]]:
    """From autograd's flags: the names wanted, the places to save, and each input's name."""
    flags, names = flags[2:], ["weight", "diagonal", *operation.names]
    names += names[-1:] * (len(flags) - len(names))
    keys = ["operator", "operator", *names[2:], "result", "memo"]
    needed = set[str]()
    for key in itertools.compress(keys, flags):
        needed |= operation.needs.get(key, set())
    places = [place for place, key in enumerate(keys) if key in needed]
    if operation.on_operator and 2 in places:  # its two tensors stand for it
        places.remove(2)
    return set(itertools.compress(names, flags)), places, names


def _save(ctx: Any, operation: Operation, values: tuple[Any, ...]) -> None:
    """`values` are the weight, the diagonal, the arguments, the result and the memo."""
    ctx.operation = operation
    ctx.plan = _, places, _ = _plan(operation, ctx.needs_input_grad)
    ctx.values = [value.shape if isinstance(value, Tensor) else value for value in values]
    saved = [values[place] for place in places]
    if operation.on_operator:
        # Which sorted copies exist depends on earlier calls, so hooks must not see them.
        ctx.values[2] = values[2].pattern, *values[2][3:]
        if places[:1] == [0] and saved[0].is_inference():  # such a graph may train later
            saved[:2] = [tensor if tensor is None else tensor.clone() for tensor in saved[:2]]
    ctx.save_for_backward(*saved)


def _restore(operation: Operation, values: list[Any], places: Any, saved: Any) -> Any:
    values = values.copy()
    for place, tensor in zip(places, saved, strict=True):
        values[place] = tensor
    weight, diagonal, *args, result, memo = values
    if operation.on_operator:
        pattern, by_row, by_column = args[0]
        args[0] = Operator(pattern, weight, diagonal, by_row, by_column)
    return operation.Call(*operation.gathered(args), result, memo)


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved, operation, (wanted, places, names) = ctx.saved_tensors, ctx.operation, ctx.plan
    call = _restore(operation, ctx.values, places, saved)
    if not retains_graph():
        ctx.values = None  # or a loss that is kept would keep the graph
    found = operation.backward(grad, call, wanted)
    gradients = [found[name] if name in wanted else None for name in names]
    if operation.ends_in_list and names[-1] in wanted:
        gradients[len(operation.names) + 1 :] = found[names[-1]]
    return None, None, *gradients


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, kernel: Way, *inputs: Any) -> Any:
        with_memo = operation.with_memo
        outputs = with_memo(*inputs[2:]) if with_memo else (kernel(*inputs[2:]), None)
        _save(ctx, operation, inputs + outputs)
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
        _save(ctx, inputs[0], values)
        ctx.tensor_places = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        ctx.save_for_forward(*(values[place] for place in ctx.tensor_places))

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        operation, places = ctx.operation, ctx.tensor_places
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
    return (
        saved
        if isinstance(saved, Tensor)
        else torch.empty(saved, dtype=like.dtype, device=like.device)
    )
