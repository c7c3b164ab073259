"""Sparse matrix products and Chebyshev recurrences for graph convolutions in PyTorch."""

from gcnkern import _saved_names, distributed, nn, reference, spectral  # noqa: F401
from gcnkern._accelerate import accelerate, report
from gcnkern._backend.selection import backend
from gcnkern._coarsen import coarsen
from gcnkern._dropout import dropout, relu_dropout
from gcnkern._files.read import read_graph
from gcnkern._functional import (
    chebyshev_basis,
    chebyshev_filter,
    edge_softmax,
    polynomial_filter,
    sddmm,
    spmm,
)
from gcnkern._graph.graph import Graph
from gcnkern._graph.normalize import gcn_normalize, laplacian, scaled_laplacian
from gcnkern.nn import ChebConv, GCNConv, SAGEConv
from gcnkern.spectral._lambda_max import lambda_max

__all__ = [
    "ChebConv",
    "GCNConv",
    "Graph",
    "SAGEConv",
    "accelerate",
    "backend",
    "chebyshev_basis",
    "chebyshev_filter",
    "coarsen",
    "distributed",
    "dropout",
    "edge_softmax",
    "gcn_normalize",
    "lambda_max",
    "laplacian",
    "nn",
    "polynomial_filter",
    "read_graph",
    "reference",
    "relu_dropout",
    "report",
    "scaled_laplacian",
    "sddmm",
    "spectral",
    "spmm",
]
