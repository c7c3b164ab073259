"""One model that runs both layers and the three functions, and every way to hand it a graph."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph

# Scalar code spares Inductor its slow search for an instruction set.
QUICK_INDUCTOR = {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}

WIDTH = 4
NATIVE = (
    "gcnkern::csr_",
    "gcnkern::dense_",
    "gcnkern::keyed_",
    "gcnkern::elementwise_",
    "gcnkern::batch_",
    "gcnkern::standardize",
)

# How the graph reaches the model, then what its weights are.
FORMS = [
    f"{route}-{weights}"
    for route in ("edge_index", "argument", "attribute")
    for weights in ("unweighted", "fixed", "learnable")
] + ["normalised-fixed"]


# A layer takes its two products in one order when it narrows, and in the other when it widens.
LAYERS = {
    "gcn_narrowing": lambda: GCNConv(WIDTH, 2),
    "gcn_widening": lambda: GCNConv(WIDTH, 5),
    "cheb_narrowing": lambda: ChebConv(WIDTH, 2, 3),
    "cheb_widening": lambda: ChebConv(WIDTH, 5, 3),
}
EVERYTHING = (*LAYERS, "functions")


class Model(torch.nn.Module):
    """Outputs its parts' results side by side. Tracing is slow, so its tests share them out."""

    def __init__(self, parts=EVERYTHING):
        super().__init__()
        self.layers = torch.nn.ModuleDict(
            {name: LAYERS[name]() for name in parts if name in LAYERS}
        )
        for layer in self.layers.values():
            torch.nn.init.normal_(layer.bias)
        self.coefficients = torch.nn.Parameter(torch.randn(3)) if "functions" in parts else None
        self.graph = self.scaled = None

    def forward(self, x, edges=None, weight=None):
        edges = self.graph if edges is None else edges
        scaled, results = self.scaled, []
        for name, layer in self.layers.items():
            takes_scaled = scaled is not None and name.startswith("cheb")
            results.append(layer(x, scaled if takes_scaled else edges, weight))
        if self.coefficients is not None:
            if not isinstance(edges, Graph):
                edges = Graph.from_edge_index(edges, weight, x.shape[-2])
            if scaled is None:
                scaled = gcnkern.scaled_laplacian(edges, "rw", 1.75)
            results += [
                gcnkern.spmm(edges, x),
                gcnkern.chebyshev_basis(scaled, x, 3).movedim(0, -2).flatten(-2),
                gcnkern.chebyshev_filter(scaled, x, self.coefficients),
            ]
        return torch.cat(results, -1)


class Case(NamedTuple):
    model: Model
    args: tuple  # features first


def make_edges(nodes, edges, device="cpu"):
    """Directed, with duplicates and repeated self-loops; the last node is isolated."""
    special = torch.tensor([[0, 0, 1, 1], [0, 0, 2, 2]])
    return torch.cat([special, torch.randint(nodes - 1, (2, edges - 4))], 1).to(device)


def undirected(graph):
    """ChebConv takes the scaled Laplacian of no other graph."""
    edges, weight = graph.edge_index, graph.edge_weight
    weight = None if weight is None else weight.repeat(2)
    return Graph.from_edge_index(torch.cat([edges, edges.flip(0)], 1), weight, graph.shape[0])


def make_case(form, device="cpu", parts=EVERYTHING, dtype=torch.float64, nodes=11, edges=29):
    route, weights = form.split("-")
    x = torch.randn(nodes, WIDTH, dtype=dtype, device=device, requires_grad=True)
    edge_index, weight = make_edges(nodes, edges, device), None
    if weights != "unweighted":
        weight = torch.rand(edges, dtype=dtype, device=device) + 0.5
        weight.requires_grad_(weights == "learnable")
    model = Model(parts).to(device, dtype)
    if route == "edge_index":
        return Case(model, (x, edge_index) if weight is None else (x, edge_index, weight))
    if route == "attribute" and weights == "learnable":
        model.edge_weight = weight = torch.nn.Parameter(weight.detach())
    graph = Graph.from_edge_index(edge_index, weight, nodes)
    if route == "argument":
        return Case(model, (x, graph))
    if route == "attribute":
        model.graph = graph
    else:
        model.graph, model.scaled = (
            gcnkern.gcn_normalize(graph),
            gcnkern.scaled_laplacian(undirected(graph)),
        )
    return Case(model, (x,))


def learners(model, args):
    """Everything that should get a gradient, by name."""
    inputs = {
        f"input {place}": leaf for place, leaf in enumerate(tree_leaves(args)) if leaf.requires_grad
    }
    return inputs | dict(model.named_parameters())


def loss_of(output):
    """Nonlinear, so that each element has its own gradient and second derivatives are not zero."""
    return output.sin().sum()


def outcome(model, args, run=None):
    """The output and all gradients of `run`, which defaults to the model itself."""
    wanted = learners(model, args)
    for tensor in wanted.values():
        tensor.grad = None
    output = (model if run is None else run)(*args)
    loss_of(output).backward()
    assert [name for name, tensor in wanted.items() if tensor.grad is None] == []
    return {"output": output.detach()} | {name: tensor.grad for name, tensor in wanted.items()}


def assert_same(actual, expected):
    """Allows for sums in another order: 64 roundings at the size of the largest element."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual = [actual[name] for name in expected]
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        size = max(float(theirs.detach().abs().max()), 1.0)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=64 * torch.finfo(theirs.dtype).eps * size
        )


def kernels_run(function):
    """The native ops that calling `function` runs."""
    with torch.autograd.profiler.profile() as profile:
        function()
    names = {event.name for event in profile.function_events}
    return {name.removeprefix("gcnkern::") for name in names if name.startswith(NATIVE)}
