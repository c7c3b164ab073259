"""A Graph survives copying and saving, and a bad file is refused on loading."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from random_matrices import random_matrix

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph
from gcnkern._graph import saved as _saved

MATRIX = random_matrix(np.random.default_rng(0), (9, 9), 30)


def weighted():
    return Graph.from_edge_index(MATRIX.edge_index(), torch.tensor(MATRIX.weights).float(), 9)


GRAPHS = {
    "unweighted": lambda: Graph.from_edge_index(MATRIX.edge_index(), num_nodes=9),
    "unweighted-float64": lambda: GRAPHS["unweighted"]().to(torch.float64),
    "weighted": weighted,
    "transposed": lambda: weighted().t(),
    "rectangular": lambda: random_matrix(np.random.default_rng(0), (4, 7), 9).graph(),
    "no-edges": lambda: Graph.from_edge_index(torch.zeros(2, 0).long(), torch.zeros(0), 3),
    "no-nodes": lambda: gcnkern.laplacian(Graph.from_edge_index(torch.zeros(2, 0).long())),
    "gcn_normalize": lambda: gcnkern.gcn_normalize(weighted()),
    "laplacian": lambda: gcnkern.laplacian(MATRIX.graph(), None),
    "scaled_laplacian": lambda: gcnkern.scaled_laplacian(weighted(), "rw"),
}


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def load(data, weights_only=True, **options):
    return torch.load(io.BytesIO(data), weights_only=weights_only, **options)


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: load(saved(value)),
}


def assert_same(graph, original):
    assert repr(graph) == repr(original)
    x = torch.randn(original.shape[1], 3, dtype=original.dtype, device=original.device)
    y = gcnkern.spmm(original, x)
    assert torch.equal(gcnkern.spmm(graph, x), y)
    assert torch.equal(gcnkern.spmm(graph.t(), y), gcnkern.spmm(original.t(), y))


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("name", GRAPHS)
def test_round_trip(device, name, copier):
    graph = GRAPHS[name]().to(device)
    assert_same(COPIERS[copier](graph), graph)


def test_map_location_and_mmap(device, tmp_path):
    graph = GRAPHS["gcn_normalize"]()
    assert_same(load(saved(graph.to(device)), map_location="cpu"), graph)
    assert_same(load(saved(graph), map_location=device), graph.to(device))
    torch.save(graph, tmp_path / "graph.pt")
    assert_same(torch.load(tmp_path / "graph.pt", weights_only=True, mmap=True), graph)


def test_what_layers_derive_from_a_graph_is_not_saved():
    graph = weighted()
    size = len(saved(graph))
    GCNConv(2, 2)(torch.ones(9, 2), graph)
    ChebConv(2, 2, 3)(torch.ones(9, 2), graph)
    assert len(saved(graph)) == size


@pytest.mark.parametrize("copier", ["deepcopy", "pickle", "torch.save"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_parameter_saved_with_its_graph_stays_shared(copier, dtype):
    weight = torch.nn.Parameter(torch.tensor(MATRIX.weights, dtype=dtype))
    graph = Graph.from_edge_index(MATRIX.edge_index(), weight, 9)
    new_weight, new_graph = COPIERS[copier]((weight, graph))
    gcnkern.spmm(new_graph, torch.ones(9, 1)).sum().backward()
    assert weight.grad is None
    assert torch.equal(new_weight.grad, torch.ones_like(weight))


@pytest.mark.parametrize("copier", COPIERS)
def test_computed_weights_are_saved_as_fixed_ones(copier):
    weight = torch.tensor(MATRIX.weights, requires_grad=True)
    graph = gcnkern.gcn_normalize(Graph.from_edge_index(MATRIX.edge_index(), weight, 9))
    loaded = COPIERS[copier](graph)
    assert_same(loaded, graph)
    assert not gcnkern.spmm(loaded, torch.ones(9, 1)).requires_grad


def test_a_model_is_saved_with_its_cached_graph():
    layer, x = GCNConv(2, 3, cached=True), torch.randn(9, 2)
    expected = layer(x, MATRIX.edge_index())
    loaded = load(saved(layer), weights_only=False)
    assert torch.equal(loaded(x, MATRIX.edge_index()), expected)


def test_a_version_1_file_opens():
    """The file must never be written again: it stands for those that users already have."""
    graphs = torch.load(Path(__file__).parent / "graphs_v1.pt", weights_only=True)
    expected = {
        "unweighted": ("unweighted, torch.float32", [[0, 1, 0], [2, 0, 1], [0, 0, 0]]),
        "rectangular": ("weighted, torch.float64", [[0, 0.5, 0], [-2, 0, 3]]),
        "learnable": ("weighted, torch.float32", [[0, 2], [1, 0]]),
        "gcn_normalize": ("gcn_normalize, torch.float32", [[0.25, 0.75], [0.75, 0.25]]),
        "laplacian": ("laplacian, torch.float32", [[3, -3], [-3, 3]]),
        "scaled_laplacian": ("scaled_laplacian, torch.float32", [[0, -1], [-1, 0]]),
    }
    assert graphs.keys() == expected.keys()
    for name, (description, matrix) in expected.items():
        assert description in repr(graphs[name])
        product = gcnkern.spmm(graphs[name], torch.eye(len(matrix[0])))
        assert product.tolist() == matrix
        assert product.requires_grad == (name == "learnable")


def file_holding(state, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Graph, "__getstate__", lambda self: state)
        return saved(weighted())


def good_state():
    """That of a Laplacian with 3 nodes and 2 edges."""
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]))
    return gcnkern.laplacian(graph).__getstate__()


@pytest.mark.parametrize("version", [2, 0, "1", 1.0, True, None])
def test_another_format_version_is_refused(version, monkeypatch):
    data = file_holding({"version": version, "layout": "unknown"}, monkeypatch)
    with pytest.raises(ValueError, match=f"format version {version!r}.*upgrade gcnkern"):
        load(data)


@pytest.mark.parametrize("state", [[1], "graph", 1, torch.ones(2)], ids=str)
def test_a_state_of_another_type_is_refused(state, monkeypatch):
    with pytest.raises(ValueError, match="format version None"):
        load(file_holding(state, monkeypatch))


def test_missing_and_unknown_fields_are_refused(monkeypatch):
    state = good_state()
    states = [{key: state[key] for key in state if key != gone} for gone in state]
    for spoiled in [*states, state | {"offsets": None}]:
        with pytest.raises(ValueError, match="the saved Graph has (fields|format version)"):
            load(file_holding(spoiled, monkeypatch))


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        ("shape", 3, ValueError, "shape must be a pair of sizes, got 3"),
        ("shape", (3, 3, 3), ValueError, "shape must be a pair"),
        ("shape", (3.0, 3.0), TypeError, "shape must be an integer, got 3.0"),
        ("shape", (-3, -3), ValueError, "shape must be at least 0, got -3"),
        ("shape", (2**31, 2**31), ValueError, "shape is 2147483648"),
        ("shape", (3, 4), ValueError, "must be square"),
        ("edge_index", None, TypeError, "edge_index must be a torch.Tensor"),
        ("edge_index", torch.zeros(2, 2), TypeError, "edge_index must be int32 or int64"),
        ("edge_index", torch.zeros(3, 2).int(), ValueError, r"edge_index .* got \[3, 2\]"),
        ("edge_index", torch.zeros(2, 5).int(), ValueError, r"weight must have shape \[5\]"),
        ("dtype", torch.float16, ValueError, "dtype must be float32 or float64"),
        ("dtype", "float32", ValueError, "dtype must be float32 or float64"),
        ("weight", None, ValueError, "have weights"),
        ("weight", [1.0, 1.0], TypeError, "weight must be a torch.Tensor"),
        ("weight", torch.ones(1), ValueError, r"weight .* got \[1\]"),
        ("weight", torch.ones(2).double(), ValueError, "weight is torch.float64"),
        ("weight", torch.ones(2).cfloat(), TypeError, "weight must hold real"),
        ("diagonal", 1.0, TypeError, "diagonal must be a torch.Tensor"),
        ("diagonal", torch.ones(2), ValueError, r"diagonal \(\[2\]"),
        ("diagonal", torch.ones(3).double(), ValueError, "diagonal .*float64"),
        ("diagonal", torch.ones(3, device="meta"), ValueError, "diagonal is on meta"),
        ("kind", "sage", ValueError, "kind must be one of .*'sage'"),
        ("kind", torch.ones(2), ValueError, "kind must be one of"),
        ("kind", None, ValueError, "diagonal .* kind None"),
        ("checksum", torch.ones(2), ValueError, "checksum"),
    ],
)
def test_a_malformed_field_is_refused(field, value, error, message, monkeypatch):
    with pytest.raises(error, match=f"saved.*{message}"):
        load(file_holding(good_state() | {field: value}, monkeypatch))


@pytest.mark.parametrize("index", [3, -1, 2**32])
def test_indices_are_checked_even_when_the_checksum_fits(backend, index, monkeypatch):
    state = good_state() | {"edge_index": torch.tensor([[0, 1], [1, index]])}
    data = file_holding(state | {"checksum": _saved._checksum(state)}, monkeypatch)
    with pytest.raises(IndexError, match=f"saved edge_index holds the index {index}"):
        load(data, map_location=backend)


@pytest.mark.parametrize("field", ["edge_index", "weight", "diagonal"])
def test_one_flipped_bit_is_noticed(field):
    graph = GRAPHS["gcn_normalize"]()
    data = bytearray(saved(graph))
    data[data.index(graph.__getstate__()[field].numpy().tobytes()) + 4] ^= 1
    # A torch that verifies the archive's own checksums notices first.
    with pytest.raises((ValueError, RuntimeError), match="damaged|CRC"):
        load(data)


@pytest.mark.parametrize("change", [{"shape": (10, 10)}, {"kind": "gcn_normalize"}], ids=str)
def test_the_checksum_covers_the_description(change, monkeypatch):
    with pytest.raises(ValueError, match="damaged"):
        load(file_holding(weighted().__getstate__() | change, monkeypatch))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_raises_or_gives_the_same_graph():
    graph = GRAPHS["gcn_normalize"]()
    data, refusals = saved(graph), 0
    for place in range(0, len(data), 11):
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        try:
            loaded = load(damaged)
        except Exception:  # torch's reader has an error for each part of the file
            refusals += 1
        else:
            assert_same(loaded, graph)
    assert refusals > 0


def test_the_legacy_format_never_gives_a_wrong_graph():
    graph = GRAPHS["gcn_normalize"]()
    data = saved(graph, _use_new_zipfile_serialization=False)
    try:
        loaded = load(data, weights_only=False)
    except ValueError as error:
        assert "legacy format" in str(error)
    else:  # the unfilled memory happened to hold what was just saved
        assert_same(loaded, graph)
