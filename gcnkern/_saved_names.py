"""The names that files of earlier releases hold, for what has since moved."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gcnkern import nn
from gcnkern._backend import kernels, selection
from gcnkern._graph import normalize
from gcnkern._graph.graph import Graph
from gcnkern._ops import pattern
from gcnkern.nn import _pool
from gcnkern.spectral import ChebyshevSeries, FourierBasis, _lambda_max


class _PatternAsTuple:
    def __new__(cls, by_row: pattern.Csr, by_column: pattern.Csr) -> Any:
        return pattern.Pattern(by_row, by_column)


class _Clustering:
    """A GraphPool on the meta device saved this pair, of which it now needs only the pattern."""

    def __new__(cls, membership: pattern.Pattern, tables: Any) -> Any:
        return membership


class _MemberTables:
    def __new__(cls, *parts: Any) -> Any:
        return None


def _prepare(rows: Tensor, columns: Tensor, height: int, width: int, name: str) -> list[Tensor]:
    return pattern.prepare_opaquely((columns, rows), (height, width), name).tensors()


_old_pattern = ModuleType("gcnkern._pattern")
vars(_old_pattern).update(Csr=pattern.Csr, Pattern=_PatternAsTuple)
_old_cluster_max = ModuleType("gcnkern.nn._cluster_max")
vars(_old_cluster_max).update(MemberTables=_MemberTables)
vars(_pool).update(_Clustering=_Clustering)
_MODULES = {
    "_pattern": _old_pattern,
    "_normalize": normalize,
    "_native": selection,
    "_lambda_max": _lambda_max,
    "nn._cluster_max": _old_cluster_max,
}
sys.modules.update({f"gcnkern.{name}": module for name, module in _MODULES.items()})

# Under weights_only, torch knows a class by its present home alone.
_LAYERS = "GCNConv", "ChebConv", "SAGEConv", "GraphPool", "LocallyConnected", "SpectralConv"
torch.serialization.add_safe_globals(
    [(Graph, "gcnkern.Graph"), (FourierBasis, "gcnkern.spectral.FourierBasis")]
    + [ChebyshevSeries]
    + [(getattr(nn, name), f"gcnkern.nn.{name}") for name in _LAYERS]
)

kernels.library.define(
    "prepare(Tensor rows, Tensor columns, SymInt height, SymInt width, str name) -> Tensor[]"
)
kernels.library.impl("prepare", _prepare, "CompositeImplicitAutograd")
