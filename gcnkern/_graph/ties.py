"""What connects a Graph to the module's parameters and buffers that it was built from."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import refuse_if
from gcnkern._graph.sparse_input import torch_parts

_MOST_NODES = 16


class Origin(NamedTuple):
    """Memory that a graph was built from, which may turn out to be a module's.

    The memory tells and not the tensor, since either side may hold a view.
    """

    storage: weakref.ref[Any]
    start: int
    shape: torch.Size
    strides: tuple[int, ...]
    learns: bool  # a parameter's initial values, or its detached ones, are not that parameter
    role: str  # the graph's "edges", its "weights" as they stand, or a "source" of those
    tie: Tie | None = None  # that of the graph which this one came from

    def places(self) -> range:
        _, start, shape, strides, *_ = self
        last = start + sum(strides[axis] * (size - 1) for axis, size in enumerate(shape))
        return range(start, last + 1, (strides[0] or 1) if shape[:1] == (shape.numel(),) else 1)

    def as_source(self) -> Origin:
        return self._replace(role="source") if self.role == "weights" else self

    def lies_in(self, other: Origin) -> bool:
        is_alike = self.storage() is other.storage() and self.learns == other.learns
        return is_alike and self.start in other.places()


def origin_in(tensor: Any, role: str) -> Origin | None:
    """None for what has no memory of its own, such as a lazy parameter or a wrapper."""
    try:
        values = _contents(tensor)[-1]
        storage, start = weakref.ref(values.untyped_storage()), int(values.storage_offset())
        return Origin(storage, start, values.shape, values.stride(), tensor.requires_grad, role)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None


def origins_of(edges: Tensor | None, weight: Tensor | None) -> list[Origin]:
    origins = [] if edges is None else [origin_in(edges, "edges")]
    if weight is not None:
        # The parameters of a short formula. What a whole network computes is made in each step.
        nodes: list[Any] = [weight.grad_fn] if weight.grad_fn else []
        for node in itertools.islice(nodes, _MOST_NODES):
            nodes += [source for source, _ in node.next_functions if source and source not in nodes]
        origins.append(origin_in(weight, "weights"))
        origins += [origin_in(one.variable, "source") for one in nodes if hasattr(one, "variable")]
    return list(filter(None, origins))


def _contents(tensor: Tensor) -> tuple[Tensor, ...]:
    return (tensor,) if tensor.layout is torch.strided else torch_parts(tensor.detach(), "it")


def _part_of(tensor: Tensor, places: range) -> tuple[int, int, int] | None:
    """The slice of the flattened tensor that lies at `places`, if there is one."""
    whole = origin_in(tensor, "weights") if tensor.layout is torch.strided else None
    if whole and whole.places() == places and tensor.shape[:1] == (tensor.numel(),):
        return 0, tensor.numel(), 1
    if whole and tensor.is_contiguous() and places[-1] in whole.places():
        return places.start - whole.start, places.stop - whole.start, places.step
    return None


class Tie:
    """Finds an origin by its name in a module, as conversions and loading replace the tensor.

    It is also the module's hook after `load_state_dict`, and so is copied and pickled with it.
    """

    def __init__(self, module: Any, name: str, graph: Any, origin: Origin, tensor: Tensor) -> None:
        self.module, self.graph, self.name = weakref.ref(module), weakref.ref(graph), name
        self.part = _part_of(tensor, origin.places()) if origin.role == "weights" else None
        self.is_edges = origin.role == "edges"
        self.latest = tensor  # serves once the module no longer has one
        self.built_from: list[Tensor] = origin.tie.built_from if origin.tie else []
        if not (self.part or self.built_from):
            self.built_from = list(map(_cache.snapshot, _contents(tensor.detach())))
        self.is_broken: bool = bool(origin.tie and origin.tie.is_broken)
        graph._add_tie(self)
        weakref.finalize(graph, module.register_load_state_dict_post_hook(self).remove)

    def tensor(self) -> Tensor:
        found: Any = self.module()
        for name in self.name.split("."):
            found = getattr(found, name, None)
        return found if isinstance(found, Tensor) else self.latest

    def origin(self) -> Origin | None:
        """For a graph that is made from this one."""
        role = "weights" if self.part else "edges" if self.is_edges else "source"
        origin = origin_in(self.weight() if self.part else self.tensor(), role)
        return origin and origin._replace(learns=self.tensor().requires_grad, tie=self)

    def weight(self) -> Tensor:
        assert self.part is not None
        tensor, (start, stop, step) = self.tensor(), self.part
        if tensor is not self.latest and devices.has_values(tensor):
            self.latest = tensor
        is_whole = (start, step) == (0, 1) and tensor.shape in ((stop,), (stop, 1))
        return tensor if is_whole else tensor.reshape(-1)[start:stop:step]

    def check(self) -> None:
        """Refuses a graph that was computed from what the module no longer has."""
        message = (
            f"the module's {self.name!r} has changed since this Graph was computed from it;"
            " build the Graph again, or in each call of forward"
        )
        if not self.is_edges and devices.has_values(tensor := self.tensor()):
            self()
        elif not self.is_edges and tensor.layout is torch.strided:
            built_from = self.built_from[0].to(tensor)
            differs = ((built_from != tensor) & ~built_from.isnan()).any()
            refuse_if(differs, message, devices.may_wait(differs))
        if self.is_broken:
            raise RuntimeError(message)

    def __call__(self, *loaded: Any) -> None:
        if self.built_from and devices.has_values(tensor := self.tensor()):
            pairs = zip(self.built_from, _contents(tensor), strict=True)
            self.is_broken = not all(_cache.is_unchanged(old.to(new), new) for old, new in pairs)
            self.latest = tensor

    def move_to(self, device: torch.device) -> None:
        """A capture could not copy from the host in each call."""
        if device.type != "meta":
            self.built_from = [part.to(device) for part in self.built_from]

    def __getstate__(self) -> dict[str, Any]:
        strong = {"module": self.module(), "graph": self.graph(), "latest": self.tensor()}
        return vars(self) | strong

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]), graph=lambda: None)
        if state["graph"] is not None:
            self.graph = weakref.ref(state["graph"])
            state["graph"]._add_tie(self)


torch.serialization.add_safe_globals([Tie])
