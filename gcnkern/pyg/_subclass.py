"""For any MessagePassing class, a subclass of the same name whose eager calls use our steps.

It holds no copy of the class's code: each of its methods looks up the inherited one when called.
"""

from functools import partial, wraps
from typing import Any

import torch
from torch_geometric import nn as pyg

from gcnkern._backend.torch_internals import is_under_compile
from gcnkern._graph.graph import Graph
from gcnkern._graph.proxy import GraphProxy
from gcnkern._scope import mode
from gcnkern.pyg import _fused, _internals, _lazy, _obstacles, _plain_sum, _propagate, _substitutes
from gcnkern.pyg._call import ON_KERNELS, note, run_as_call
from gcnkern.pyg._methods import is_ours, names_substitutes, put_in_front, with_substitutes

# By name, so that a reloaded class has them too. Each gives a result, a reason, or None.
_SHORTCUTS: dict[str, Any] = {
    "torch_geometric.nn.conv.gcn_conv.GCNConv.forward": _fused.gcn_conv,
    "torch_geometric.nn.conv.cheb_conv.ChebConv.forward": _fused.cheb_conv,
    "torch_geometric.nn.conv.appnp.APPNP.forward": _fused.appnp,
    "torch_geometric.nn.conv.gin_conv.GINConv.forward": _fused.gin_sum,
    "torch_geometric.nn.conv.graph_conv.GraphConv.message_and_aggregate": (
        _substitutes.graph_conv_product
    ),
}
# What TorchScript, pickle and inspect read from a class itself, and not from its bases.
_IDENTITY = ("__module__", "__doc__", "__annotations__", "__firstlineno__")

_subclasses: dict[type, type] = {}


class Accelerated(_internals.Gathering):
    """Comes after all of a layer's own classes, so it stands in for MessagePassing itself."""

    _original = pyg.MessagePassing
    _lazy_gather = _propagate.gather

    @wraps(pyg.MessagePassing.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        convert(self, type(self))  # PyG is about to read the methods' signatures
        super().__init__(*args, **kwargs)

    @property
    @torch.jit.unused
    def _linear_forward(self) -> Any:
        return pyg.Linear.forward

    def __prepare_scriptable__(self) -> Any:
        return convert(self, type(self))

    _update_fronts = __prepare_scriptable__

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(max(protocol, 2))  # earlier ones have another form
        original = vars(type(self)).get("_original")
        is_named = type(self).__module__.startswith(__package__)
        if original is None or is_named or reduced[1] != (type(self),):
            return reduced
        return new_layer, (original,), *reduced[2:]


def subclass_of(kind: Any) -> Any:
    """It also follows each base in the method order, so that `super()` reaches our methods."""
    if "_original" in vars(kind):
        return kind
    if kind not in _subclasses:
        bases = [subclass_of(one) for one in kind.__bases__ if issubclass(one, pyg.MessagePassing)]
        members = {name: vars(kind)[name] for name in _IDENTITY if name in vars(kind)}
        members["__qualname__"] = kind.__qualname__
        register(type(kind)(kind.__name__, (kind, *bases), members))
    return _subclasses[kind]


def register(subclass: Any) -> Any:
    """Makes it the subclass for its first base."""
    subclass._original = vars(subclass).get("_original", subclass.__bases__[0])
    _update_methods(subclass)
    return _subclasses.setdefault(subclass._original, subclass)


def _update_methods(kind: Any) -> None:
    """Only speed and what tools read from a method rest on this."""
    original = kind._original
    for name, method in list(vars(original).items()):
        if name in vars(kind):
            made_for = is_ours(vars(kind)[name]) and vars(vars(kind)[name]).get("made_for")
            if not made_for or made_for == (method, getattr(method, "__code__", None)):
                continue
            delattr(kind, name)
        if not callable(method) or isinstance(method, staticmethod):
            continue
        shortcut = _SHORTCUTS.get(f"{original.__module__}.{original.__name__}.{name}")
        eager: Any = _substituted if name != "forward" or names_substitutes(method) else _plain
        eager = eager if shortcut is None else partial(_by_shortcut, kind, shortcut)
        if name == "forward":
            compiles = shortcut in (_fused.gcn_conv, _fused.cheb_conv)
            whole = eager if compiles else partial(_in_scope, eager)
            put_in_front(kind, name, partial(run_as_call, whole), eager if compiles else None)
        elif name in ("propagate", "edge_updater"):
            step = partial(_propagated, kind) if name == "propagate" else _plain
            put_in_front(kind, name, partial(mode.run_outside, step))
        elif name == "aggregate" and kind is Accelerated:
            put_in_front(kind, name, partial(_propagate.aggregate, kind))
        elif name == "edge_update" or (name == "message" and not _propagate.is_inert(method)):
            put_in_front(kind, name, partial(_confined, name == "message"))
        elif name == "message_and_aggregate" or (name != "__init__" and names_substitutes(method)):
            put_in_front(kind, name, eager)


def _plain(method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _in_scope(step: Any, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return step(method, layer, args, kwargs)

    return mode.run_layer(layer, "_own_dropout" in vars(layer), call, args, kwargs)


def _substituted(method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    """Looking for substitutes takes microseconds, which a short edge list would not repay."""
    edges: Any = args[1] if len(args) > 1 else None
    is_list = type(edges) is torch.Tensor and edges.dtype is torch.int64 and edges.dim() == 2
    is_short = is_list and edges.layout is torch.strided and edges.numel() < _obstacles.FEWEST_EDGES
    return (method if is_short else with_substitutes(method))(*args, **kwargs)


def _propagated(kind: type, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    out = None if kind is Accelerated else _plain_sum.propagate(kind, layer, args, kwargs)
    return method(*args, **kwargs) if out is None else out


def _confined(may_stay_lazy: bool, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    index = kwargs.get("index")
    if type(index) is torch.Tensor and index.numel() < _obstacles.FEWEST_EDGES:
        return mode.run_again_inside(method, *args, **kwargs)  # which gets no stand-in
    inside = partial(mode.run_again_inside, with_substitutes(method))
    return _lazy.confine(inside, args, kwargs, may_stay_lazy)


def _by_shortcut(kind: type, shortcut: Any, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    is_eager = not is_under_compile()
    attempt = partial(mode.run_outside, shortcut) if is_eager else shortcut
    out = _obstacles.in_steps(kind.__name__, layer, kind) or attempt(layer, *args, **kwargs)
    is_done = isinstance(out, torch.Tensor)
    # A subclass with steps of its own is not expected to take the shortcut.
    if is_eager and (is_done or (out and type(layer) is kind)):
        note(ON_KERNELS if is_done else out, layer)
    if is_done:  # the user's network runs in the mode again
        return layer.nn(out) if shortcut is _fused.gin_sum else out
    for given in (*args, *kwargs.values()):
        if isinstance(given, (Graph, GraphProxy)):
            why = out or f"aggr={layer.aggr!r} is no plain sum"
            raise TypeError(
                f"edge_index is a {type(given).__name__}, but this call must run PyG's forward"
                f" ({why}); pass the edge list instead"
            )
    return (with_substitutes(method) if is_eager else method)(*args, **kwargs)


def new_layer(original: type) -> Any:
    """Pickles name this function."""
    return object.__new__(subclass_of(original))


def convert(layer: Any, kind: type) -> Any:
    layer.__class__ = kind
    for base in reversed(kind.__mro__):
        if "_original" in vars(base):
            _update_methods(base)
    return layer


register(Accelerated)
