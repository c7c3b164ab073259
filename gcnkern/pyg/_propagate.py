"""The two steps of PyG's `propagate` that we change: the gather and the aggregation."""

import ast
import dis
import functools
import inspect
import textwrap
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric.nn.aggr import base

from gcnkern._backend.torch_internals import child_of, is_under_compile
from gcnkern.pyg import _forms, _internals, _lazy, _obstacles, _operators
from gcnkern.pyg._call import ON_KERNELS, current, note
from gcnkern.pyg._changes import change_in
from gcnkern.pyg._lazy import LazyMessages
from gcnkern.pyg._methods import behind_ours, is_ours

_SHAPING = {"view", "reshape", "unsqueeze", "mul"}
_NO_PRODUCT = "the kernels do not know this message under this aggregation"


def gather(layer: Any, source: Tensor, index: Tensor) -> Tensor | None:
    """A stand-in for `source.index_select`, if that may pay."""
    if is_dynamo_compiling():
        return None
    reason = _obstacles.in_edges(index, index.numel())
    if reason is None:
        if is_under_compile():
            return None
        (step, edges), ends = _internals.gathering_step(), _operators.plain(index)
        reason = _obstacle_to_stand_in(layer, source, ends, step)
        if step == "edge_update" and reason is None:  # which reports by itself
            return _lazy.gather(source, ends, layer.node_dim, edges)
    note(reason or _NO_PRODUCT, layer, False)
    return None if reason else _lazy.gather(source, ends, layer.node_dim, edges)


def _obstacle_to_stand_in(layer: Any, source: Tensor, ends: Tensor, step: str | None) -> str | None:
    """A stand-in reads its source late, so no code may get it that could edit that or keep it."""
    if step is None:
        return _obstacles.in_steps("gather", layer) or "it gathers outside PyG's own propagate"
    method = getattr(bound := getattr(layer, step), "__func__", bound)
    is_confined, is_message = is_ours(method), step == "message"
    method = behind_ours(type(layer), step) if is_confined else method
    # A guess at whether it is a weighted x_j, on which only speed rests.
    is_simple = is_inert(method) and sum(map(_is_gathered, method.__code__.co_varnames)) == 1
    work = ("sum" if is_simple else "unknown message") if is_message else "scores"
    if reason := (
        _obstacles.in_features(source, layer.node_dim, ends.shape[0], work)
        or _obstacles.in_steps("gather", layer)
        or _obstacles.in_hooks(layer)
        or (is_message and _obstacle_after_message(layer))
    ):
        return reason
    if ends.device != source.device:
        return "the features and the edges are on different devices"
    if is_confined and _watches_gathered(getattr(method, "__code__", None)):
        return f"{step} keeps or hooks x_i or x_j, whose gradient the kernels would bypass"
    if is_confined:
        return _obstacles.in_message(layer, method)
    return None if is_message and is_inert(method) else f"accelerate has not seen this {step}"


def _obstacle_after_message(layer: Any) -> str | None:
    if any(map(_is_gathered, layer.inspector.get_param_names("update"))):
        return "update takes gathered features"
    return _obstacles.in_aggregation(layer) or _obstacles.in_steps("aggregate", layer)


def aggregate(front: type, inherited: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    is_own = not (change_in("aggregate", type(layer), front) or _obstacles.in_aggregation(layer))
    out = _reduced(layer, *args, **kwargs) if is_own else None
    call = current.call
    if call is not None and call.pending:
        note(call.pending, call.layer)
    if out is None and args and type(args[0]) is LazyMessages:
        args = _lazy.as_real(args[0]), *args[1:]
    return inherited(*args, **kwargs) if out is None else out


def _reduced(layer: Any, inputs: Any, index: Any, ptr: Any = None, dim_size: Any = None) -> Any:
    reduction = _obstacles.REDUCTIONS[type(child_of(layer, "aggr_module"))]
    if type(inputs) is LazyMessages:
        return _on_kernels(layer, inputs.recipe, reduction, index, ptr, dim_size)
    if ptr is None and index is not None and dim_size is not None:
        # Where PyG's aggregation ends up. Going straight there repays our steps on a small graph.
        try:
            return base.scatter(inputs, index, layer.node_dim, dim_size, reduction)
        except (IndexError, RuntimeError):
            pass  # PyG explains the error
    return None


def _on_kernels(
    layer: Any, recipe: _lazy.Recipe, reduction: str, index: Any, ptr: Any, nodes: int | None
) -> Any:
    dim, axes = recipe.form.dim, len(recipe.form.shape)
    is_summable = not recipe.is_made and _forms.is_reducible(recipe.form, reduction)
    if not (is_summable and nodes and layer.node_dim in (dim, dim - axes)):
        return None
    is_extreme = reduction in ("max", "min")
    if ptr is not None and is_extreme and _internals.is_deterministic(layer.aggr_module):
        note("PyG's deterministic max and min turn infinities into zeros", layer)
        return None
    note(ON_KERNELS, layer)
    receivers, is_shared = _operators.plain(index), not recipe.is_confined
    try:
        return _forms.reduced(recipe.form, receivers, nodes, reduction, is_shared)
    except IndexError:  # PyG explains it
        return None


def is_inert(message: Any) -> bool:
    """Whether it can neither edit nor keep a tensor, nor call anything that could."""
    return type(message) is FunctionType and _only_computes(message.__code__)


@functools.lru_cache(1024)
def _only_computes(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    calls = sum(step.opname.startswith("CALL") for step in steps)
    return (
        _SHAPING.issuperset(code.co_names)
        and calls == sum(step.opname in ("LOAD_METHOD", "LOAD_ATTR") for step in steps)
        and not any(map(_edits, steps))
    )


@functools.lru_cache(1024)
def _watches_gathered(code: CodeType | None) -> bool:
    """Whether it hooks a tensor, or stores a gathered one in an attribute, item or list."""
    if code is None or {"retain_grad", "register_hook"} & set(code.co_names):
        return code is not None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return False
    stored: list[Any] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "append":
            stored += node.args
        elif isinstance(node, ast.Assign):
            targets = (part for target in node.targets for part in ast.walk(target))
            if any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in targets):
                stored += getattr(node.value, "elts", [node.value])
    return any(isinstance(value, ast.Name) and _is_gathered(value.id) for value in stored)


def _edits(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    return step.opname.startswith(("STORE", "INPLACE")) and "FAST" not in step.opname


def _is_gathered(name: str) -> bool:
    return name.endswith(("_i", "_j"))
