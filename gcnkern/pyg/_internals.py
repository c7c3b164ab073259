"""The releases of PyG that we support, and every use of its private names."""

import sys
from types import SimpleNamespace
from typing import Any

import torch_geometric
from torch import Tensor
from torch.torch_version import TorchVersion
from torch_geometric.nn import MessagePassing

OLDEST, NEWEST_TESTED = "2.6", "2.8"

if TorchVersion(torch_geometric.__version__) < OLDEST:
    raise ImportError(
        f"gcnkern.pyg needs PyTorch Geometric {OLDEST} or later (tested up to {NEWEST_TESTED}), but"
        f" {torch_geometric.__version__} is installed: run `pip install -U torch_geometric`, or use"
        " the layers in gcnkern.nn, which do not need it"
    )

_GENERAL = vars(sys.modules[MessagePassing.__module__])
_GATHER = "_index_select", "_index_select_safe"
_PROPAGATE = "propagate", "collect", "_check_input", "_set_size", *_GATHER, "aggregate", "update"
_LAYER = "forward", *_PROPAGATE, "message"
_GATHERS_FOR = {"propagate": "message", "edge_updater": "edge_update"}
_AGGREGATION = "__call__", "forward", "reduce"

# For each piece of code that a shortcut stands for: its methods, and the digests of their source
# and their helpers' in the tested releases. A later release keeps the shortcuts whose code it has
# not changed. tests/pyg/test_versions.py prints the digests that the installed one lacks.
STOOD_FOR: dict[str, tuple[tuple[str, ...], str]] = {
    "GCNConv": ((*_LAYER, "message_and_aggregate"), "ee1394c6 fa711869"),
    "ChebConv": ((*_LAYER, "__norm__"), "614ab93a 6e1cfe28"),
    "APPNP": ((*_LAYER, "message_and_aggregate"), "16f607b8 c2b2261a"),
    "GINConv": (_LAYER, "ef28d365 7de79d33"),
    "GraphConv": (("message_and_aggregate",), "a6cb7090 203d6da6"),
    "EdgeIndex": (("matmul",), "286616a1"),
    "propagate": (_PROPAGATE, "c0fb8e85 69596519"),
    "gather": (_GATHER, "317e3640 02c82933"),
    "general propagate": (("_orig_propagate", "_collect", "_lift"), "37384fae 25c53a21"),
    "aggregate": (("aggregate",), "b7b6c3b6"),
    "SumAggregation": (_AGGREGATION, "0429fd4f 832a2ada"),
    "MeanAggregation": (_AGGREGATION, "13778f27 ceacada1"),
    "MaxAggregation": (_AGGREGATION, "914ca27a fe4965ca"),
    "MinAggregation": (_AGGREGATION, "bb969423 2f259b90"),
    "Linear": (("forward",), "ffb0693d"),
    "gcn_norm": ((), "44713e91 809b8433"),
    "remove_self_loops": ((), "1f1aa8c5 86493e1e"),
    "softmax": ((), "97531bf1 f3192e75 a602c139"),
    "spmm": ((), "2b8a51c6 3036fb50"),
}


class Gathering(MessagePassing):
    """Offers each gather to `_lazy_gather`, and lets PyG generate code for its own classes only."""

    def _index_select_safe(self, src: Tensor, index: Tensor) -> Tensor:
        lazy = self._lazy_gather(src, index)
        return super()._index_select_safe(src, index) if lazy is None else lazy

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG generates a class's `propagate` here, when it first builds or loads an instance."""
        kind = type(self)
        self.__class__ = self.inspector._cls = vars(kind).get("_original", kind)
        try:
            MessagePassing._set_jittable_templates(self, raise_on_error)
        finally:
            self.__class__ = kind
        self._update_fronts()


def is_generated(names: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that PyG made from its templates."""
    return "CollectArgs" in names


def gathering_step() -> tuple[str | None, Any]:
    """The method for which PyG gathers now, and the graph. None if that is not all PyG's code.

    PyG hands what it gathered to that method, to `aggregate` and to `update`, and no more.
    """
    frame: Any = sys._getframe(2)
    while (names := frame.f_globals) is globals() or is_generated(names) or names is _GENERAL:
        if frame.f_code.co_name in _GATHERS_FOR:
            return _GATHERS_FOR[frame.f_code.co_name], frame.f_locals["edge_index"]
        frame = frame.f_back
    return None, None


def has_step_hooks(layer: Any) -> bool:
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    )


def general_propagate(layer: Any) -> Any:
    """What PyG binds to a layer for an explainer or for `decomposed_layers`."""
    return type(layer)._orig_propagate


def real_gather(dim: int, source: Tensor, index: Tensor) -> Any:
    """With PyG's own error for an index that is out of range."""
    return MessagePassing._index_select_safe(SimpleNamespace(node_dim=dim), source, index)


def declared_sizes(layer: Any, edges: Any) -> list[int | None]:
    return layer._check_input(edges, None)  # type: ignore[no-any-return]


def is_deterministic(aggregation: Any) -> bool:
    return aggregation._deterministic  # type: ignore[no-any-return]


def cached_graph(layer: Any, edges: Any) -> tuple[Any, Any] | None:
    """The normalised graph and weights that `cached=True` holds for this kind of input."""
    if hasattr(edges, "sparse_sizes"):  # torch_sparse's matrix
        return None if layer._cached_adj_t is None else (layer._cached_adj_t, None)
    return layer._cached_edge_index  # type: ignore[no-any-return]


def set_cached_graph(layer: Any, edges: Any, graph: Any) -> None:
    setattr(
        layer, "_cached_adj_t" if hasattr(edges, "sparse_sizes") else "_cached_edge_index", graph
    )
