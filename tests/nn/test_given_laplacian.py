"""ChebConv takes a result of scaled_laplacian only where that is the layer's own operator."""

import copy
import itertools

import numpy as np
import pytest
import torch
from layer_cases import assert_close

from gcnkern import ChebConv, Graph, scaled_laplacian

BOTH_WAYS = "pass the layer the original graph.*chebyshev_basis or chebyshev_filter"
NORMALIZATIONS = ["sym", "rw", None]


def both_ways(edges):
    return torch.cat([edges, edges.flip(0)], 1)


def graphs():
    ring = torch.stack([torch.arange(6), torch.arange(6).roll(1)])
    some, weights = torch.randint(6, (2, 14)), torch.rand(14) + 0.5
    return {
        "undirected": (both_ways(some), None),
        "undirected with weights": (both_ways(some), weights.repeat(2)),
        "undirected with zeros": (both_ways(some), (weights * (some != 0).all(0)).repeat(2)),
        "ring": (both_ways(ring), None),
        "directed ring": (ring, None),
        "directed ring with weights": (ring, weights[:6]),
        "directed": (some, None),
        "one edge": (ring[:, :1], None),
        "a source before a pair": (torch.tensor([[0, 1, 2], [1, 2, 1]]), None),
        "unequal weights": (both_ways(some), torch.rand(28) + 0.5),
        "no edges": (ring[:, :0], None),
    }


@pytest.mark.parametrize("name", graphs())
def test_it_gives_the_original_graphs_numbers_or_refuses(name, device):
    graph = Graph.from_edge_index(*graphs()[name], 7).to(device)
    x = torch.randn(7, 3, device=device)
    for of_layer, of_graph in itertools.product(NORMALIZATIONS, repeat=2):
        if (name, of_layer, of_graph) == ("directed ring with weights", "sym", "rw"):
            continue  # "rw" cancels the weights, and leaves the plain ring's "sym" Laplacian
        layer, scaled = ChebConv(3, 2, 3, of_layer).to(device), scaled_laplacian(graph, of_graph)
        is_plain = name.startswith(("undirected", "ring")) and of_layer == of_graph != "rw"
        for given in (scaled, copy.deepcopy(scaled)):
            try:
                out = layer(x, given)
            except ValueError as error:
                assert not is_plain and "original graph" in str(error)
            else:
                assert_close(out, layer(x, graph))


def test_a_tighter_lambda_max_is_the_layers_too(device):
    graph = Graph.from_edge_index(*graphs()["undirected with weights"], 7).to(device)
    layer, x = ChebConv(3, 2, 3).to(device), torch.randn(7, 3, device=device)
    assert_close(layer(x, scaled_laplacian(graph, "sym", 1.7)), layer(x, graph, lambda_max=1.7))


def test_the_road_network_is_refused(data_folder):
    with np.load(data_folder / "metr_la.npz") as data:
        edges, weight = (torch.from_numpy(data[key]) for key in ("edge_index", "edge_weight"))
    graph = Graph.from_edge_index(edges, weight)
    with pytest.raises(ValueError, match=BOTH_WAYS):
        ChebConv(3, 2, 3)(torch.randn(graph.shape[0], 3), scaled_laplacian(graph))


@pytest.mark.slow
def test_it_is_refused_under_a_compiler_or_a_transform():
    edges, weight = graphs()["unequal weights"]
    layer, x = ChebConv(3, 2, 3), torch.randn(7, 3)

    def run(weight):
        return layer(x, scaled_laplacian(Graph.from_edge_index(edges, weight, 7)))

    with pytest.raises(ValueError, match=BOTH_WAYS):
        torch.vmap(run)(torch.stack([torch.ones(28), weight]))
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(compiled(torch.ones(28)), run(torch.ones(28)))
    with pytest.raises(RuntimeError, match=BOTH_WAYS):
        compiled(weight)
