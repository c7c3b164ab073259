"""What connects a Graph to the module's parameters and buffers that it was built from."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcnkern import _cache
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import base_of, version_of

_MOST_NODES = 16


class Origin(NamedTuple):
    """A tensor that a graph was built from, which may turn out to be a module's."""

    find: Callable[[], Tensor | None]
    is_edges: bool = False
    part: slice | None = None  # of its elements, if those are the graph's weights as they stand


def origins_of(edges: Tensor | None, weight: Tensor | None) -> list[Origin]:
    origins = [] if edges is None else [Origin(weakref.ref(base_of(edges)), is_edges=True)]
    if weight is not None:
        base, part = base_of(weight), None
        if base is weight:
            part = slice(None)
        elif base.is_contiguous() and base.dtype is weight.dtype and (step := weight.stride(0)):
            start = weight.storage_offset() - base.storage_offset()
            part = slice(start, start + step * len(weight), step)
        origins += [Origin(weakref.ref(leaf)) for leaf in _nearest_leaves(base)]
        # A weak reference would keep torch from swapping a parameter.
        origins.append(
            Origin((lambda: base) if base.requires_grad else weakref.ref(base), False, part)
        )
    return origins


def _nearest_leaves(tensor: Tensor) -> list[Tensor]:
    """The parameters of a short formula. What a whole network computes is made in each step."""
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    for node in itertools.islice(nodes, _MOST_NODES):
        nodes += [source for source, _ in node.next_functions if source and source not in nodes]
    return [node.variable for node in nodes if hasattr(node, "variable")]


class Tie:
    """Finds an origin by its name in a module, as conversions and loading replace the tensor.

    It is also the module's hook after `load_state_dict`, and so is copied and pickled with it.
    """

    def __init__(self, module: Any, name: str, graph: Any, origin: Origin, tensor: Tensor) -> None:
        self.module, self.graph = weakref.ref(module), weakref.ref(graph)
        self.name, self.is_edges, self.part = name, origin.is_edges, origin.part
        self.latest = tensor  # serves once the module is gone
        self.built_from = None if origin.part else _cache.snapshot(tensor.detach())
        self.version: int | None = None
        self.is_broken = False
        graph._add_tie(self)

    def tensor(self) -> Tensor:
        found: Any = self.module()
        if found is None:
            return self.latest
        for name in self.name.split("."):
            found = getattr(found, name)
        return found  # type: ignore[no-any-return]

    def weight(self) -> Tensor:
        tensor = self.tensor()
        if tensor is not self.latest and devices.has_values(tensor):
            self.latest = tensor
        return tensor if self.part == slice(None) else tensor.reshape(-1)[self.part]

    def check(self) -> None:
        """Refuses a graph that was computed from what the module no longer has."""
        if not self.is_edges and devices.has_values(tensor := self.tensor()):
            # A GPU is waited for only when the weights may have changed.
            is_quiet = tensor is self.latest and version_of(tensor) == self.version
            if not is_quiet or tensor.requires_grad or devices.is_host(tensor):
                self._compare(tensor)
        if self.is_broken:
            raise RuntimeError(
                f"the module's {self.name!r} has changed since this Graph was computed from it;"
                " build the Graph again, or in each call of forward"
            )

    def _compare(self, tensor: Tensor) -> None:
        assert self.built_from is not None
        self.is_broken = not _cache.is_unchanged(self.built_from.to(tensor), tensor)
        self.latest, self.version = tensor, version_of(tensor)

    def __call__(self, module: Any, incompatible_keys: Any) -> None:
        if self.built_from is not None and devices.has_values(tensor := self.tensor()):
            self._compare(tensor)

    def __getstate__(self) -> dict[str, Any]:
        strong = {"module": self.module(), "graph": self.graph(), "latest": self.tensor()}
        return vars(self) | strong | {"version": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]), graph=lambda: None)
        if state["graph"] is not None:
            self.graph = weakref.ref(state["graph"])
            state["graph"]._add_tie(self)


torch.serialization.add_safe_globals([Tie])
