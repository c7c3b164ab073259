"""Why a propagation stays on PyG's own path. Each function gives the reason, or None."""

from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg

from gcnkern._backend.torch_internals import child_of, has_hooks, is_compiled
from gcnkern._checks import INDEX_DTYPES, is_plain_dense
from gcnkern._scope.calls import obstacle_to_kernels
from gcnkern.pyg import _internals
from gcnkern.pyg._changes import change_in
from gcnkern.pyg._methods import behind_ours

# Below these, sorting a new graph and the Python around a kernel cost more than they save. The
# path may not depend on earlier calls, since checkpointing repeats a call and expects the same one.
FEWEST_EDGES = 4096
SEVERAL_HOPS = 4
LEAST_WORK = {  # edges times features, and features
    "sum": (160_000, 3),
    "plain sum": (2**15, 3),  # a whole propagate, with any number of edges
    "several steps": (1, 1),  # of PyG's, as one of ours
    "unknown message": (2**20, 8),  # it may turn out to need the real x_j
    "scores": (2**16, 1),  # what edge_update gathers, and what softmax takes
    "CSR without gradients": (2**22, 64),  # torch's own kernel is good at this
}

FEW_EDGES = f"too small to gain: under {FEWEST_EDGES} edges"
HOOKED_AGGREGATION = "a hook on the aggregation needs the messages"
REDUCTIONS = {
    pyg.SumAggregation: "sum",
    pyg.MeanAggregation: "mean",
    pyg.MaxAggregation: "max",
    pyg.MinAggregation: "min",
}
_PIECES = {kind: f"{name.title()}Aggregation" for kind, name in REDUCTIONS.items()}


def in_hooks(layer: Any) -> str | None:
    if layer.explain:
        return "an explainer needs the messages"
    return "a hook needs the messages" if _internals.has_step_hooks(layer) else None


def in_aggregation(layer: Any) -> str | None:
    aggregation = child_of(layer, "aggr_module")
    kind = type(aggregation)
    if kind not in REDUCTIONS:
        return f"aggr={layer.aggr!r} is not a sum, mean, max or min"
    if "forward" in aggregation.__dict__ or "reduce" in aggregation.__dict__:
        return "a method is replaced on the aggregation"
    return change_in(_PIECES[kind], kind) or (
        HOOKED_AGGREGATION if has_hooks(aggregation) else None
    )


def in_steps(piece: str, layer: Any, front: type | None = None) -> str | None:
    """Whether the layer, its classes or their helpers change a piece of `STOOD_FOR`."""
    kind, state = type(layer), layer.__dict__
    for name in _internals.STOOD_FOR[piece][0]:
        # A `forward` of the layer's own has already run, and has called its class's.
        if name in state and name != "forward" and not _is_pygs_choice(layer, state[name], name):
            return f"{name} is replaced on the layer"
    return change_in(piece, kind, front)


def _is_pygs_choice(layer: Any, method: Any, name: str) -> bool:
    """An explainer or `decomposed_layers` leaves one of the class's own on the layer."""
    function = method.__func__ if getattr(method, "__self__", None) is layer else None
    if function in (getattr(type(layer), name), behind_ours(type(layer), name)):
        return True
    is_general = name == "propagate" and function is _internals.general_propagate(layer)
    return is_general and not in_steps("general propagate", layer)


def in_message(layer: Any, message: Any) -> str | None:
    """torch.compile cannot take a lazy x_j, so none goes near a compiled module or function."""
    names = getattr(getattr(message, "__code__", None), "co_names", ())
    scopes = vars(layer), getattr(message, "__globals__", {})
    named = [scope[name] for scope in scopes for name in names if name in scope]
    if any(map(is_compiled, (message, *layer.modules(), *named))):
        return "a part of the layer is compiled"
    return None


def in_edges(index: Tensor, count: int) -> str | None:
    if count < FEWEST_EDGES:
        return FEW_EDGES
    return None if index.dtype in INDEX_DTYPES else f"edge_index is {index.dtype}"


def in_features(x: Any, dim: int, edges: int, work: str) -> str | None:
    if not is_plain_dense(x):
        return "the features are not a plain dense tensor"
    if reason := obstacle_to_kernels(x):
        return reason
    width = x.numel() // max(x.shape[dim], 1)
    fewest_values, fewest_features = LEAST_WORK[work]
    if edges * width < fewest_values or width < fewest_features:
        return f"too small to gain ({work}): {edges} edges of width {width}"
    return None
