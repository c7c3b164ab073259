"""One sample call for each operation. A row here gets every test of test_operations.py."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tooling_cases import WIDTH, make_edges

import gcnkern
from gcnkern import ChebConv, Graph, SAGEConv, polynomial_filter, spmm
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import attention, batch_norm, leaky, recurrences, softplus


class Sample(NamedTuple):
    call: Callable  # of a Graph, the features and the `part`
    kernels: str  # the native ops that one training step must run
    learns_edges: bool = False
    part: Callable = lambda: None  # makes the call's own parameter or layer
    nodes: int = 11
    cpu_float32: bool = False  # its kernels serve nothing else
    is_random: bool = False
    is_compiled: bool = True  # or else a compiler is left to fuse torch's ops


def numbers(*shape):
    return lambda: torch.nn.Parameter(torch.randn(shape))


def reduced(reduce):
    return lambda graph, x, _: spmm(graph, x, reduce=reduce)


def scored(graph, x, _):
    return gcnkern.sddmm(graph, x, x.cos()).unsqueeze(1)


def by_head(heads, reduce="sum"):
    def call(graph, x, _):
        edges, weight = graph.edge_index, graph.edge_weight
        weights = weight[:, None] * x[edges[0], :heads].cos()
        plain = Graph.from_edge_index(edges, None, x.shape[-2])
        return spmm(plain, x, edge_weight=weights, reduce=reduce)

    return call


def attended(graph, x, _):
    scores = gcnkern.sddmm(graph, x, x.cos(), heads=2) * graph.edge_weight[:, None]
    return gcnkern.edge_softmax(graph, scores)


def additive(graph, x, vector):
    addend = graph.edge_weight[:, None] * vector.cos()
    operands = x.sin(), x, addend, None, vector.unsqueeze(0)
    return leaky.derivative(matrix_of(graph).pattern, *operands, 0.2, 2, "weight")


def with_edge_features(relu):
    def call(graph, x, vector):
        addend = graph.edge_weight[:, None] * vector
        return attention.summed_messages(
            matrix_of(graph).pattern, x, addend[:, :2].cos(), addend, relu
        )

    return call


def basis(graph, x, _):
    return gcnkern.chebyshev_basis(gcnkern.scaled_laplacian(graph, "rw"), x, 3).sum(0)


def filtered(basis):
    return lambda graph, x, c: polynomial_filter(gcnkern.gcn_normalize(graph), x, c, basis)


def bank(graph, x, coefficients):
    operator = matrix_of(gcnkern.gcn_normalize(graph)).operator_in(x.dtype)
    return recurrences.filter(operator, x[None], coefficients, False).sin().sum(0)


def layer(graph, x, module):
    return module(x, graph)


def dropped(function, **options):
    return lambda graph, x, _: function(x * 1, 0.3, **options)


def standardized(graph, x, affine):
    weight, bias = affine.unbind()
    if batch_norm.suits(x, None, None, weight, bias, True, 0.1, 1e-5):
        return batch_norm.batch_norm(x, None, None, weight, bias, True, 0.1, 1e-5)
    # torch's own has wrong second derivatives in forward mode.
    return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt() * weight + bias


def softened(graph, x, _):
    return (softplus.softplus if softplus.suits(x, 1.5, 20) else F.softplus)(x, 1.5, 20.0)


SAMPLES = {
    "sum": Sample(reduced("sum"), "csr_spmm csr_sddmm", True),
    "mean": Sample(reduced("mean"), "csr_spmm csr_sddmm", True),
    "max": Sample(reduced("max"), "csr_extremum csr_winner_spmm csr_winner_sddmm", True),
    "min": Sample(reduced("min"), "csr_extremum csr_winner_spmm"),
    "sddmm": Sample(scored, "csr_sddmm csr_spmm"),
    "heads": Sample(by_head(2), "csr_head_spmm csr_head_sddmm", True),
    "features": Sample(by_head(WIDTH, "mean"), "csr_feature_spmm csr_feature_sddmm", True),
    "softmax": Sample(attended, "csr_head_sddmm csr_softmax_shares csr_softmax_changes", True),
    "additive": Sample(
        additive,
        "csr_leaky_sddmm csr_leaky_spmm csr_gated_spmm csr_gated_sddmm",
        True,
        numbers(WIDTH),
    ),
    "rectified": Sample(
        with_edge_features(True),
        "csr_leaky_spmm csr_leaky_sddmm csr_gated_spmm csr_gated_sddmm",
        True,
        numbers(WIDTH),
    ),
    "basis": Sample(basis, "csr_normalize csr_basis csr_clenshaw"),
    "clenshaw": Sample(layer, "csr_clenshaw csr_sddmm", True, lambda: ChebConv(WIDTH, 2, 2)),
    "filter": Sample(filtered("bernstein"), "csr_filter csr_sddmm", True, numbers(2)),
    "adjoint": Sample(filtered(("jacobi", 0.5, 1)), "csr_adjoint", part=numbers(3, WIDTH)),
    "one term": Sample(filtered("monomial"), "csr_filter csr_adjoint", part=numbers(1, WIDTH)),
    "bank": Sample(bank, "csr_filter csr_adjoint", part=numbers(3, 2, 1)),
    "convolve": Sample(
        layer,
        "csr_convolve csr_convolve_backward",
        part=lambda: ChebConv(WIDTH, WIDTH, 2),
        cpu_float32=True,
    ),
    "dense": Sample(
        layer,
        "dense_forward dense_backward",
        part=lambda: SAGEConv(WIDTH, WIDTH),
        nodes=520,
        cpu_float32=True,
    ),
    "batch_norm": Sample(
        standardized,
        "batch_moments standardize standardize_backward",
        part=numbers(2, WIDTH),
        cpu_float32=True,
        is_compiled=False,
    ),
    "softplus": Sample(softened, "elementwise_softplus", cpu_float32=True, is_compiled=False),
    "dropout": Sample(dropped(gcnkern.dropout, inplace=True), "keyed_dropout", is_random=True),
    "relu_dropout": Sample(dropped(gcnkern.relu_dropout), "keyed_dropout", is_random=True),
}


class SampleModel(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.call, self.part = sample.call, sample.part()

    def forward(self, x, edge_index, weight):
        return self.call(Graph.from_edge_index(edge_index, weight, x.shape[-2]), x, self.part)


def arguments_of(sample, device, dtype, more_nodes=0):
    nodes, edges = sample.nodes + more_nodes, 29 + 2 * more_nodes
    x = torch.randn(nodes, WIDTH, dtype=dtype, device=device, requires_grad=True)
    weight = (torch.rand(edges, dtype=dtype, device=device) + 0.5).requires_grad_(
        sample.learns_edges
    )
    return x, make_edges(nodes, edges, device), weight


def prepared(sample, device, dtype=None):
    """The sample as a module of features, edges and weights, and arguments for it."""
    dtype = dtype or (torch.float32 if sample.cpu_float32 else torch.float64)
    return SampleModel(sample).to(device, dtype), arguments_of(sample, device, dtype)
