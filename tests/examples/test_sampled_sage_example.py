import numpy as np
import pytest
import sampled_sage
import scipy.sparse
import torch

from gcnkern import Graph


@pytest.fixture
def adjacency():
    """Directed, and node 0 receives nothing."""
    matrix = np.random.default_rng(0).random((40, 40)) < 0.15
    matrix[0] = False
    return scipy.sparse.csr_array(matrix.astype(np.float32))


def test_samples_are_distinct_true_neighbours_and_vary(adjacency):
    seeds, seen = torch.tensor([7, 0, 3]), set()
    for _ in range(20):
        nodes, (block,) = sampled_sage.sample(adjacency, seeds, [4])
        assert torch.equal(nodes[: block.targets], seeds)
        assert len(nodes.unique()) == len(nodes)
        edges = set(map(tuple, nodes[block.edge_index].t().tolist()))
        for seed in seeds.tolist():
            assert sum(receiver == seed for _, receiver in edges) == min(adjacency[[seed]].nnz, 4)
        seen |= edges
    assert seen == {(other, seed) for seed in seeds.tolist() for other in adjacency[[seed]].indices}


def test_whole_neighbourhoods_give_the_result_of_the_whole_graph(adjacency):
    x, seeds, model = torch.randn(40, 5), torch.tensor([7, 0, 3]), sampled_sage.Network(5, 3).eval()
    nodes, blocks = sampled_sage.sample(adjacency, seeds, [None, None])
    graph = Graph.from_scipy(adjacency)
    expected = model.second(model.first(x, graph).relu(), graph)[seeds]
    torch.testing.assert_close(model(x[nodes], blocks), expected)


def test_it_learns_a_generated_data_set(tmp_path, monkeypatch, capsys, device):
    monkeypatch.setenv("GCNKERN_DATA", str(tmp_path))
    with pytest.raises(SystemExit, match="1"):
        sampled_sage.main([])
    assert "pubmed.npz" in capsys.readouterr().err

    nodes = np.arange(60)
    x, following = scipy.sparse.csr_array(np.eye(3, dtype=np.float32)[nodes % 3]), (nodes + 3) % 60
    np.savez(
        tmp_path / "pubmed.npz",
        edge_index=np.hstack([[nodes, following], [following, nodes]]),
        y=nodes % 3,
        **{f"x_{part}": getattr(x, part) for part in ("data", "indices", "indptr", "shape")},
        **{f"{part}_mask": nodes // 20 == i for i, part in enumerate(["train", "val", "test"])},
    )
    sampled_sage.main(["--epochs", "10", "--seeds", "1", "--device", str(device)])
    assert "100.0 +- 0.0" in capsys.readouterr().out


def test_it_reaches_75_percent_on_pubmed(data_folder, device, emulated):
    if emulated:
        pytest.skip("a whole run on real data is too slow there")
    data = sampled_sage.load("pubmed", None, device)
    assert sampled_sage.train_and_test(data, epochs=30, seed=0) >= 75
