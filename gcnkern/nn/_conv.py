"""The base of the layers that replace PyG's, with PyG's keywords."""

from typing import Any, NoReturn, TypeVar

import torch

from gcnkern.nn._linear import Linear

_FLOWS = ("source_to_target", "target_to_source")
_Layer = TypeVar("_Layer")


class Conv(torch.nn.Module):
    # The `forward` of its linear maps, unless someone has changed them.
    _linear_forward = staticmethod(Linear.forward)
    _layer_with_messages = "the layer in gcnkern.pyg"
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        aggr: Any = "add",
        *,
        aggr_kwargs: dict[str, Any] | None = None,
        flow: str = "source_to_target",
        node_dim: int = -2,
        decomposed_layers: int = 1,
    ) -> None:
        super().__init__()
        if aggr not in ("add", "sum") or aggr_kwargs:
            raise ValueError(
                f"aggr={aggr!r} with aggr_kwargs={aggr_kwargs!r} needs one message for each edge,"
                " and these layers only sum; the layers in gcnkern.pyg take any aggregation"
            )
        if flow not in _FLOWS:
            raise ValueError(f"flow must be one of {_FLOWS}, got {flow!r}")
        self.aggr = aggr
        self.flow = flow
        self.node_dim = node_dim
        # It bounds PyG's per-edge memory, of which there is none here.
        self.decomposed_layers = decomposed_layers

    def _make_bias(self, size: int, wanted: bool) -> None:
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(size)) if wanted else None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for step in ("message", "aggregate", "message_and_aggregate", "update"):
            if step in vars(cls):
                raise TypeError(
                    f"{cls.__name__} defines {step}(), which these layers never call since they"
                    f" make no messages; subclass {cls._layer_with_messages} instead"
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # PyG's transformations trace a model without entering forward, so only this sees them.
        graph = args[1] if len(args) > 1 else kwargs.get("edge_index")
        if isinstance(graph, torch.fx.Proxy) and "torch_geometric" in type(graph.tracer).__module__:
            raise TypeError(
                f"to_hetero and its like would overlook {type(self).__name__} of gcnkern.nn, which"
                " is no MessagePassing layer; use the layers of gcnkern.pyg, or PyG's own"
            )
        return super().__call__(*args, **kwargs)

    def jittable(self: _Layer, typing: str | None = None) -> _Layer:
        """The layer itself, as in PyG, whose older programs call this."""
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit.script cannot compile {type(self).__name__} of gcnkern.nn; use"
            f" {self._layer_with_messages}, or torch.export"
        )
