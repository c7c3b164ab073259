"""How a Graph belongs to a module.

torch converts only a module's children, so a Graph is one. As with a buffer, converting the module
must not change the object that was assigned, so the module gets a copy that shares its memory.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.ties import Origin, Tie


class Member(torch.nn.Module):
    _matrix: Matrix  # the structure alone, if the weights are read in each call
    _weight: Tensor | None  # held by reference
    _origins: list[Origin]  # those with no tie yet
    _ties: list[Tie]
    _before_meta: Matrix | None = None

    # Its tensors are no parameters or buffers of the module.
    __setattr__: Any = object.__setattr__

    def _start(self, matrix: Matrix, weight: Tensor | None, origins: list[Origin]) -> None:
        super().__init__()
        self._matrix, self._weight, self._origins, self._ties = matrix, weight, origins, []

    def _current(self) -> Matrix:
        weight = self._live_weight()
        if weight is None:
            return self._matrix
        return self._matrix.with_weight(weight, "the graph's edge_weight", self._matrix)

    def _live_weight(self) -> Tensor | None:
        for tie in self._ties:
            if tie.part is not None:
                return tie.weight()
        return self._weight

    def _all_origins(self) -> list[Origin]:
        return self._origins + [Origin(tie.tensor, tie.is_edges, tie.part) for tie in self._ties]

    def _add_tie(self, tie: Tie) -> None:
        self._ties.append(tie)
        if tie.part is not None:
            self._matrix, self._weight = Matrix(self._matrix.pattern, False), None

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        matrix = self._matrix
        target = fn(torch.empty(0, dtype=matrix.dtype, device=matrix.device))
        if matrix.device.type == "meta" and not target.is_meta:
            # No state dict will bring the edges back.
            matrix = self._before_meta or matrix
        if matrix.device.type != "meta":
            self._before_meta = matrix if target.is_meta else None
            self._matrix = matrix.to(target.device, accumulation_dtype(target.dtype))
        return self

    def reset_parameters(self) -> None:
        """For the programs that call this on each child of a module."""


_held: weakref.WeakSet[Member] = weakref.WeakSet()


def _on_child(module: torch.nn.Module, name: str, child: Any) -> Any:
    if isinstance(child, Member) and not torch.compiler.is_compiling():
        given, child = child, object.__new__(type(child))
        child._start(given._matrix, given._live_weight(), given._all_origins())
        _held.add(child)
    if isinstance(child, torch.nn.Module) and not torch.compiler.is_compiling() and _held:
        for graph in child.modules():
            if isinstance(graph, Member):
                for own_name, tensor in _tensors_of(module, ""):
                    _tie(module, graph, own_name, tensor)
        for own_name, tensor in _tensors_of(child, name):
            _on_tensor(module, own_name, tensor)
    return child


def _on_tensor(module: torch.nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and not torch.compiler.is_compiling():
        for graph in list(_held):
            is_origin = any(origin.find() is tensor for origin in graph._origins)
            if is_origin and graph in module.modules():
                _tie(module, graph, name, tensor)


def _tensors_of(module: torch.nn.Module, prefix: str) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(prefix), *module.named_buffers(prefix)]


def _tie(module: torch.nn.Module, graph: Member, name: str, tensor: Tensor) -> None:
    for origin in graph._origins:
        if origin.find() is tensor:
            graph._origins = [other for other in graph._origins if other is not origin]
            tie = Tie(module, name, graph, origin, tensor)
            weakref.finalize(graph, module.register_load_state_dict_post_hook(tie).remove)


modules.register_module_module_registration_hook(_on_child)
modules.register_module_parameter_registration_hook(_on_tensor)
modules.register_module_buffer_registration_hook(_on_tensor)
