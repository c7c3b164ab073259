"""How a Graph belongs to a module.

torch converts only a module's children, so a Graph is one. As with a buffer, converting the module
must not change the object that was assigned, so the module gets a copy that shares its memory.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules

from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._backend.torch_internals import child_of
from gcnkern._graph.matrix import Matrix
from gcnkern._graph.ties import Origin, Tie, origin_in

# Graphs outside modules share these empty tables, which take as long to make as a small graph.
_EMPTY_MODULE = dict(vars(Module()))


class Member(Module):
    _matrix: Matrix  # the structure alone, if the weights are read in each call
    _weight: Tensor | None  # held by reference
    _origins: list[Origin]  # those with no tie yet
    _ties: list[Tie]
    _before_meta: Matrix | None = None

    # Its tensors are no parameters or buffers of the module.
    __setattr__ = object.__setattr__  # type: ignore[assignment]
    # TorchScript compiles each child of a module.
    __jit_ignored_attributes__ = ["_matrix", "_weight", "_origins", "_ties", "_before_meta"]

    def __init_subclass__(cls) -> None:
        cls.__jit_unused_properties__ = dir(cls)  # type: ignore[attr-defined]

    def _start(self, matrix: Matrix, weight: Tensor | None, origins: list[Origin]) -> None:
        if torch.compiler.is_dynamo_compiling():
            super().__init__()
        else:
            self.__dict__ = _EMPTY_MODULE.copy()
        self._matrix, self._weight, self._origins, self._ties = matrix, weight, origins, []

    @property
    def device(self) -> torch.device:
        return self._matrix.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the weights: float32 or float64."""
        weight = self._live_weight()
        return self._matrix.dtype if weight is None else accumulation_dtype(weight.dtype)

    def _current(self) -> Matrix:
        weight = self._live_weight()
        if weight is None:
            return self._matrix
        # functional_call gives real weights to a model on the meta device.
        matrix = self._before_meta if self._before_meta and not weight.is_meta else self._matrix
        return matrix.with_weight(weight, "the graph's edge_weight", matrix)

    def _live_weight(self) -> Tensor | None:
        for tie in self._ties:
            if tie.part is not None:
                weight, edges = tie.weight(), self._matrix.pattern.by_row.order.shape
                return weight.reshape(1).expand(edges) if tie.part[1] == tie.part[0] + 1 else weight
        return self._weight

    def _all_origins(self) -> list[Origin]:
        if not self._ties or torch.compiler.is_compiling():
            return self._origins
        return self._origins + list(filter(None, map(Tie.origin, self._ties)))

    def _add_tie(self, tie: Tie) -> None:
        self._ties.append(tie)
        if tie.part is not None:
            self._matrix, self._weight = Matrix(self._matrix.pattern, False), None

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        matrix = self._before_meta or self._matrix  # no state dict will bring the edges back
        target = fn(torch.empty(0, dtype=self._matrix.dtype, device=self._matrix.device))
        if matrix.device.type != "meta":
            self._before_meta = matrix if target.is_meta else None
            self._matrix = matrix.to(target.device, accumulation_dtype(target.dtype))
        for tie in self._ties:
            tie.move_to(target.device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *_: Any) -> None:
        if self._before_meta and metadata.get("assign_to_params_buffers"):
            self._matrix, self._before_meta = self._before_meta, None

    def reset_parameters(self) -> None:
        """For the programs that call this on each child of a module."""

    @torch.jit.ignore  # type: ignore[untyped-decorator]
    def forward(self, x: Any, *others: Any) -> Any:
        """For those that pass `x` through each child, as Sequential does."""
        return x


# The graphs in modules, by the memory of their origins.
_awaiting: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Member]] = weakref.WeakKeyDictionary()
_parents: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()


def _on_child(module: Module, name: str, child: Any) -> Any:
    if torch.compiler.is_compiling():
        return child
    if isinstance(child, Member):
        child = _copy_to_hold(child)
    is_graph = isinstance(child, Member) or isinstance(child_of(module, name), Member)
    if is_graph and hasattr(type(module), name):  # a default or a property would hide the child
        object.__setattr__(module, name, child)
    if _awaiting and child is not None:
        graphs = _graphs_in(child)
        _make_ties(module, _tensors_of(child, name), graphs)
        for holder in _lineage(module) if graphs else ():
            _make_ties(holder, _tensors_of(holder, ""), graphs)
    if child is not None and child.__hash__ is not None:
        _parents[child] = weakref.ref(module)
    # What this module lacks stays tied to the one that the graph was taken from.
    for origin in child._origins if isinstance(child, Member) else ():
        if origin.tie and (home := origin.tie.module()) is not None:
            child._origins = [other for other in child._origins if other is not origin]
            Tie(home, origin.tie.name, child, origin, origin.tie.tensor())
    return child


def _on_tensor(module: Module, name: str, tensor: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and _awaiting:
        _make_ties(module, [(name, tensor)], [])


def _make_ties(module: Module, tensors: list[tuple[str, Any]], arriving: list[Member]) -> None:
    for name, tensor in tensors:
        own = origin_in(tensor, "source")
        for graph in list(_awaiting.get(own.storage(), ())) if own else ():
            found = [origin for origin in graph._origins if own and origin.lies_in(own)]
            if found and (graph in arriving or graph in _graphs_in(module)):
                # The first serves: a view of a parameter also has that as a source.
                graph._origins = [origin for origin in graph._origins if origin not in found]
                Tie(module, name, graph, found[0], tensor)


def _copy_to_hold(given: Member) -> Member:
    copy = object.__new__(type(given))
    copy._start(given._matrix, given._live_weight(), given._all_origins())
    Module.__init__(copy)
    for origin in copy._origins:
        if (storage := origin.storage()) is not None:
            _awaiting.setdefault(storage, weakref.WeakSet()).add(copy)
    return copy


def _lineage(module: Module) -> list[Module]:
    line = [module]
    while (link := _parents.get(line[-1])) and (parent := link()) not in (None, *line):
        line.append(parent)  # type: ignore[arg-type]
    return line


# These go through the class, as a user's module may have given the names another meaning.
def _graphs_in(module: Module) -> list[Member]:
    return [one for _, one in Module.named_modules(module) if isinstance(one, Member)]


def _tensors_of(module: Module, prefix: str) -> list[tuple[str, Tensor]]:
    return [*Module.named_parameters(module, prefix), *Module.named_buffers(module, prefix)]


modules.register_module_module_registration_hook(_on_child)
modules.register_module_parameter_registration_hook(_on_tensor)
modules.register_module_buffer_registration_hook(_on_tensor)
