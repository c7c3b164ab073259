import importlib
import sys

import numpy as np
import pytest
import scipy.sparse
import torch

import gcnkern
from gcnkern import Graph, coarsen


def random_graph(nodes=60, edges=200):
    """Directed, with loops, duplicates and an isolated last node."""
    weight = torch.rand(edges, dtype=torch.float64)
    return Graph.from_edge_index(torch.randint(nodes - 1, (2, edges)), weight, nodes)


def ring(nodes):
    return Graph.from_edge_index(torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)]))


def of_matrix(rows, dtype=np.float64):
    return Graph.from_scipy(scipy.sparse.csr_array(np.array(rows, dtype)))


def dense(graph):
    return graph.to_scipy().toarray()


def all_clusters(graph, levels=1, **options):
    return [clusters.tolist() for _, clusters in coarsen(graph, levels, **options)]


@pytest.mark.parametrize("row_normalize", [False, True])
def test_each_level_matches_the_formula(device, row_normalize):
    fine = random_graph().to(device)
    hierarchy = coarsen(fine, 4, row_normalize=row_normalize)
    assert len(hierarchy) == 4
    for coarse, clusters in hierarchy:
        assert (clusters.dtype, coarse.dtype) == (torch.int64, torch.float64)
        assert clusters.device == coarse.device == fine.device
        membership = np.eye(coarse.shape[0])[clusters.cpu()]
        expected = membership.T @ dense(fine) @ membership
        if row_normalize:
            sums = expected.sum(1, keepdims=True)
            expected /= np.where(sums > 0, sums, 1)
        np.testing.assert_allclose(dense(coarse), expected, rtol=1e-14)
        fine = coarse


@pytest.mark.parametrize("seed", range(3))
def test_clusters_are_a_maximal_matching_in_order_of_first_members(seed):
    graph = random_graph()
    clusters = np.array(all_clusters(graph, seed=seed)[0])
    linked = (dense(graph) + dense(graph).T > 0) & ~np.eye(60, dtype=bool)
    sizes = np.bincount(clusters)
    assert set(sizes) == {1, 2}
    assert all(linked[tuple(np.flatnonzero(clusters == c))] for c in np.flatnonzero(sizes == 2))
    single = sizes[clusters] == 1
    assert not linked[single][:, single].any()
    assert (np.diff(np.unique(clusters, return_index=True)[1]) > 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_heavy_edges_are_merged(seed):
    square = of_matrix([[0, 1, 0, 9], [1, 0, 9, 0], [0, 9, 0, 1], [9, 0, 1, 0]])
    assert all_clusters(square, seed=seed) == [[0, 1, 1, 0]]


def test_weights_count_relative_to_degrees():
    # Node 0 chooses first. Its heavier edge leads to node 1, where it is a small part of the whole.
    graph = of_matrix([[0, 3, 2], [3, 100, 1], [2, 1, 0.1]])
    assert all_clusters(graph) == [[0, 1, 0]]


def test_a_zero_weight_joins_nothing():
    graph = Graph.from_edge_index(torch.tensor([[0], [1]]), torch.zeros(1))
    [(coarse, clusters)] = coarsen(graph, 1, row_normalize=True)
    assert clusters.tolist() == [0, 1]
    assert not dense(coarse).any()


def test_a_seed_gives_the_same_clusters_everywhere():
    assert all_clusters(ring(12)) == [[0, 0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6]]
    assert all_clusters(ring(12), seed=2**64 - 1) != all_clusters(ring(12))


def test_edge_order_direction_and_global_generators_do_not_matter():
    edge_index = torch.randint(40, (2, 150))
    shuffled = edge_index[:, torch.randperm(150)]
    state = torch.get_rng_state()
    graphs = [Graph.from_edge_index(e, num_nodes=40) for e in (edge_index, shuffled.flip(0))]
    assert all_clusters(graphs[0], 3) == all_clusters(graphs[1], 3)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("row_normalize", [False, True])
def test_gradients_reach_the_weights(device, row_normalize):
    edge_index = torch.randint(8, (2, 20), device=device)
    weight = torch.rand(20, dtype=torch.float64, device=device, requires_grad=True)

    def coarsest(weight):
        graph = Graph.from_edge_index(edge_index, weight)
        coarse, _ = coarsen(graph, 2, row_normalize=row_normalize)[-1]
        return gcnkern.spmm(coarse, torch.eye(coarse.shape[0], dtype=weight.dtype, device=device))

    assert torch.autograd.gradcheck(coarsest, weight)


@pytest.mark.parametrize("nodes", [0, 1, 3])
def test_a_graph_with_no_edges_stays_as_it_is(nodes):
    graph = Graph.from_edge_index(torch.empty(2, 0, dtype=torch.int64), num_nodes=nodes)
    assert all_clusters(graph, 2, row_normalize=True) == [list(range(nodes))] * 2


def test_no_levels_and_more_than_enough():
    assert coarsen(ring(5), 0) == []
    assert dense(coarsen(ring(5), 6)[-1][0]).tolist() == [[5]]


@pytest.mark.parametrize(
    ("graph", "options", "error", "message"),
    [
        (torch.eye(2), {}, TypeError, "graph must be a gcnkern.Graph, got Tensor"),
        (of_matrix([[1, 1]]), {}, ValueError, "coarsen needs a square graph"),
        (gcnkern.gcn_normalize(ring(3)), {}, ValueError, "a result of gcn_normalize"),
        (of_matrix([[0, -2], [1, 0]]), {}, ValueError, "not negative, got -2.0"),
        (of_matrix([[np.nan]]), {}, ValueError, "finite .* got nan"),
        (of_matrix([[np.inf]]), {}, ValueError, "finite .* got inf"),
        (of_matrix([[0, 3e38], [3e38, 0]], np.float32), {}, OverflowError, "torch.float32"),
        (ring(3), {"levels": -1}, ValueError, "levels must be at least 0, got -1"),
        (ring(3), {"levels": 1.0}, TypeError, "levels must be an integer, got 1.0"),
        (ring(3), {"seed": -1}, ValueError, "seed must be at least 0, got -1"),
        (ring(3), {"seed": 2**64}, ValueError, "seed must be below"),
        (ring(3), {"seed": None}, TypeError, "seed must be an integer, got None"),
    ],
)
def test_bad_input(graph, options, error, message):
    with pytest.raises(error, match=message):
        coarsen(graph, **{"levels": 1, **options})


@pytest.mark.parametrize(
    ("offsets", "columns", "weights", "message"),
    [
        ([], [], [], "offsets must have"),
        ([0, 1], [0], [], "same length"),
        ([0, 2], [0], [1], "offsets must rise"),
        ([0, 2, 1], [0], [1], "offsets must rise"),
        ([0, 1], [1], [1], "out of range"),
        ([0, 1], [-1], [1], "out of range"),
    ],
)
def test_the_native_module_checks_its_arrays(offsets, columns, weights, message):
    arrays = np.array(offsets, np.int64), np.array(columns, np.int32), np.array(weights, float)
    with pytest.raises(ValueError, match=message):
        importlib.import_module("gcnkern._host").match_heavy_edges(*arrays, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_the_fallback_finds_the_same_clusters(seed, monkeypatch):
    importlib.import_module("gcnkern._host")  # or the fallback would be compared with itself
    nobody = Graph.from_edge_index(torch.empty(2, 0, dtype=torch.int64), num_nodes=0)
    zeros = Graph.from_edge_index(torch.randint(30, (2, 90)), torch.randint(3, (90,)).double(), 30)
    for graph in (random_graph(300, 900), ring(101), ring(1), zeros, nobody):
        native = all_clusters(graph, 3, seed=seed)
        with monkeypatch.context() as changed:
            changed.setitem(sys.modules, "gcnkern._host", None)
            assert all_clusters(graph, 3, seed=seed) == native


def test_weights_may_be_edited_before_backward():
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    [(coarse, _)] = coarsen(Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), weight), 1)
    weight.detach().clamp_(max=0.5)
    coarse.edge_weight.sum().backward()
    assert weight.grad.tolist() == [1, 1]


def test_a_modules_hierarchy_does_not_outlive_its_weights():
    model, ring = torch.nn.Module(), torch.stack([torch.arange(8), torch.arange(8).roll(1)])
    model.register_buffer("weight", torch.ones(8))
    model.coarse, _ = coarsen(Graph.from_edge_index(ring, model.weight), 2)[-1]
    x = torch.ones(model.coarse.shape[0], 1)
    assert gcnkern.spmm(model.coarse, x).sum() == 8
    model.load_state_dict({"weight": torch.full((8,), 2.0)})
    with pytest.raises(RuntimeError, match="'weight' has changed"):
        gcnkern.spmm(model.coarse, x)
