"""Bad input raises at once, naming the argument and the value, and never reaches a kernel."""

import math
import re
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse
import torch

import gcnkern
from gcnkern import ChebConv, GCNConv, Graph
from gcnkern._backend import kernels as _kernels
from gcnkern._graph.differentiable import Formula

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* is in beta state")

EDGES = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
X = torch.ones(3, 4)
NORMALISERS = [gcnkern.gcn_normalize, gcnkern.laplacian, gcnkern.scaled_laplacian]


def path():
    return Graph.from_edge_index(EDGES)


def rectangle():
    return Graph.from_scipy(scipy.sparse.csr_array(np.ones((2, 3))))


@contextmanager
def refused(error, *words):
    """Expects `error`, with `words` in its message in this order."""
    with pytest.raises(error, match="(?s)" + ".*".join(re.escape(word) for word in words)):
        yield


def cases(*rows):
    """Each row is a bad value, the error, and the words that must follow the argument's name."""
    return pytest.mark.parametrize(
        ("value", "error", "words"),
        [pytest.param(row[0], row[1], row[2:], id=" ".join(row[2:])) for row in rows],
    )


bad_edge_lists = cases(
    (None, TypeError, "NoneType"),
    (EDGES.tolist(), TypeError, "list"),
    (EDGES.numpy(), TypeError, "ndarray"),
    (EDGES.float(), TypeError, "float32"),
    (EDGES.short(), TypeError, "int16"),
    (EDGES.bool(), TypeError, "bool"),
    (EDGES[0], ValueError, "[4]"),
    (EDGES.t(), ValueError, "[4, 2]"),
    (EDGES[None], ValueError, "[1, 2, 4]"),
    (torch.tensor(1), ValueError, "[]"),
    (torch.tensor([[0, 3], [1, 0]]), IndexError, "index 3", "3 nodes"),
    (torch.tensor([[0, 1], [7, 0]]).int(), IndexError, "index 7", "3 nodes"),
    (torch.tensor([[-1, 1], [1, 0]]), IndexError, "index -1"),
    (torch.tensor([[0, 1], [1, -(2**63)]]), IndexError, str(-(2**63))),
    (torch.tensor([[0, 2**32 + 1], [1, 0]]), IndexError, str(2**32 + 1)),
    (torch.zeros(1, dtype=torch.int32).expand(2, 2**31), ValueError, str(2**31), "limit"),
)
bad_weights = cases(
    ([1.0] * 4, TypeError, "list"),
    (np.ones(4), TypeError, "ndarray"),
    (torch.ones(4).to_sparse(), TypeError, "sparse_coo"),
    (torch.ones(4, dtype=torch.complex64), TypeError, "complex64"),
    (torch.ones(4).to(torch.float8_e5m2), TypeError, "float8_e5m2"),
    (torch.ones(3), ValueError, "[4]", "[3]"),
    (torch.ones(5, requires_grad=True), ValueError, "[4]", "[5]"),
    (torch.ones(4, 2), ValueError, "[4, 2]"),
    (torch.ones(1, 4), ValueError, "[1, 4]"),
    (torch.tensor(1.0), ValueError, "got []"),
    (torch.ones(4, device="meta"), ValueError, "meta", "cpu"),
)
bad_features = cases(
    (None, TypeError, "NoneType"),
    (X.numpy(), TypeError, "ndarray"),
    (X.long(), TypeError, "int64"),
    (X.bool(), TypeError, "bool"),
    (X.cfloat(), TypeError, "complex64"),
    (X.to(torch.float8_e4m3fn), TypeError, "float8_e4m3fn"),
    (X[0], ValueError, "[4]"),
    (X[0, 0], ValueError, "got []"),
    (X[:2], ValueError, "2 nodes", "has 3"),
    (torch.ones(3, 5, 4), ValueError, "5 nodes", "has 3"),
    (X.to("meta"), ValueError, "meta", "cpu"),
)
bad_lambda_max = cases(
    (0, ValueError, "got 0"),
    (-1.5, ValueError, "-1.5"),
    (math.inf, ValueError, "inf"),
    (math.nan, ValueError, "nan"),
    (torch.tensor(-2.0), ValueError, "-2"),
    (torch.tensor([math.nan]), ValueError, "finite", "nan"),
    (torch.ones(2), ValueError, "2"),
    ("two", TypeError, "'two'"),
    (2j, TypeError, "2j"),
    (torch.tensor(2 + 1j), TypeError, "2.+1.j"),
)


# Constructors


def test_graph_has_no_direct_constructor():
    with refused(TypeError, "from_edge_index"):
        Graph(EDGES)


@bad_edge_lists
def test_edge_index(backend, value, error, words):
    if isinstance(value, torch.Tensor) and value.is_contiguous():
        value = value.to(backend)
    with refused(error, "edge_index", *words):
        Graph.from_edge_index(value, num_nodes=3)


@cases(
    (torch.tensor([[-3], [-2]]), IndexError, "index -2"),
    (torch.tensor([[0], [2**31 - 1]]), ValueError, str(2**31), "limit"),
    (torch.tensor([[0], [2**63 - 1]]), ValueError, str(2**63), "limit"),
    (torch.zeros(1, dtype=torch.int32).expand(2, 2**31), ValueError, "limit"),
    (EDGES.to_sparse(), TypeError, "sparse_coo"),
)
def test_edge_index_without_num_nodes(value, error, words):
    with refused(error, "edge_index", *words):
        Graph.from_edge_index(value)


@bad_weights
def test_edge_weight(value, error, words):
    with refused(error, "edge_weight", *words):
        Graph.from_edge_index(EDGES, value)


@cases(
    (3.0, TypeError, "3.0"),
    ("3", TypeError, "'3'"),
    (True, TypeError, "True"),
    (torch.tensor(3.5), TypeError, "3.5"),
    (torch.tensor([3, 3]), TypeError, "[3, 3]"),
    (-1, ValueError, "-1"),
    (2**31, ValueError, str(2**31), "limit"),
    (2**70, ValueError, str(2**70), "limit"),
)
def test_num_nodes(value, error, words):
    with refused(error, "num_nodes", *words):
        Graph.from_edge_index(EDGES, num_nodes=value)


def tampered(layout, **arrays):
    """SciPy checks a matrix when it is made, but not when its arrays are replaced."""
    matrix = scipy.sparse.coo_array(np.eye(3)).asformat(layout)
    for name, values in arrays.items():
        setattr(matrix, name, np.array(values))
    return matrix


@cases(
    (np.eye(3), TypeError, "ndarray"),
    (torch.eye(3).to_sparse(), TypeError, "Tensor"),
    (scipy.sparse.csr_array(np.eye(3) * 1j), TypeError, "complex128"),
    (scipy.sparse.coo_array((2, 2**31)), ValueError, str(2**31), "limit"),
    (tampered("coo", row=[0, 1, 3]), IndexError, "index 3"),
    (tampered("coo", col=[0, -1, 2]), IndexError, "index -1"),
    (tampered("coo", row=[0, 1]), ValueError, "[2]", "[3]"),
    (tampered("coo", data=[1.0]), ValueError, "[3]", "[1]"),
)
def test_scipy_matrix(value, error, words):
    with refused(error, "matrix", *words):
        Graph.from_scipy(value)


# Each replaces one array of the compressed 3 x 3 identity.
bad_compressed_arrays = cases(
    ({"indptr": [0, 1, 3]}, ValueError, "4 offsets", "[3]"),
    ({"indptr": [0, 1, 2, 3, 3]}, ValueError, "4 offsets", "[5]"),
    ({"indptr": [1, 1, 2, 3]}, ValueError, "[1, 1, 2, 3]"),
    ({"indptr": [0, 2, 1, 3]}, ValueError, "[0, 2, 1, 3]"),
    ({"indptr": [0, 1, 2, 9]}, ValueError, "[0, 1, 2, 9]"),
    ({"indptr": [0, 10**6, 2, 3]}, ValueError, "1000000"),
    ({"indptr": [0, -(10**6), 2, 3]}, ValueError, "-1000000"),
    ({"indptr": [0, 1, 2, -3]}, ValueError, "-3"),
    ({"indices": [0, 1, 3]}, IndexError, "index 3"),
    ({"indices": [0, -1, 2]}, IndexError, "index -1"),
    ({"indices": [0, 1, 2**32]}, IndexError, str(2**32)),
    ({"data": [1.0, 1.0]}, ValueError, "[3]", "[2]"),
)


@bad_compressed_arrays
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_compressed_scipy_matrix(layout, value, error, words):
    with refused(error, "matrix", *words):
        Graph.from_scipy(tampered(layout, **value))


@cases(
    (tampered("csr", indptr=np.zeros(0, int)), ValueError, "4 offsets", "[0]"),
    (tampered("csr", indices=[0.0, 1.5, 2.0]), TypeError, "float64"),
    (tampered("csr", indices=[[0], [1], [2]]), ValueError, "[3, 1]"),
    (tampered("bsr", indptr=[0, 10**6, 2, 3]), ValueError, "1000000"),
)
def test_scipy_index_arrays(value, error, words):
    with refused(error, "matrix", *words):
        Graph.from_scipy(value)


def unchecked_coo(indices, size=(3, 3), requires_grad=False):
    values = torch.ones(len(indices[0]), requires_grad=requires_grad)
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=False)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.eye(3), TypeError, "torch.strided"),
        (lambda: scipy.sparse.csr_array(np.eye(3)), TypeError, "csr_array"),
        (lambda: torch.eye(4).to_sparse_bsr(2), TypeError, "sparse_bsr"),
        (lambda: torch.eye(3).cfloat().to_sparse(), TypeError, "complex64"),
        (lambda: torch.ones(3).to_sparse(), ValueError, "[3]"),
        (lambda: torch.ones(2, 3, 3).to_sparse_csr(), ValueError, "[2, 3, 3]"),
        (lambda: torch.eye(3).to_sparse(1), ValueError, "1 dense"),
        (lambda: unchecked_coo([[0], [0]], (2, 2**31)), ValueError, str(2**31)),
        (lambda: unchecked_coo([[0, 3], [0, 0]]), IndexError, "index 3"),
        (lambda: unchecked_coo([[0, 1], [0, -1]]), IndexError, "index -1"),
        (lambda: unchecked_coo([[1, 0], [1, 4]], requires_grad=True), IndexError, "index 4"),
    ],
)
def test_torch_matrix(make, error, words):
    matrix = make()
    with refused(error, "sparse", words):
        Graph.from_torch(matrix)


@bad_compressed_arrays
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
def test_compressed_torch_matrix(layout, value, error, words):
    arrays = {"indptr": [0, 1, 2, 3], "indices": [0, 1, 2], "data": [1.0] * 3} | value
    try:
        matrix = torch.sparse_compressed_tensor(
            *map(torch.tensor, arrays.values()), (3, 3), layout=layout, check_invariants=False
        )
    except RuntimeError:
        pytest.skip("this torch cannot make such a matrix")
    with refused(error, "sparse", *words):
        Graph.from_torch(matrix)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_graph_dtype(dtype):
    with refused(TypeError, "dtype", str(dtype)):
        path().to(dtype)


# Functions and normalisers

FUNCTIONS = {
    "spmm": gcnkern.spmm,
    "chebyshev_basis": lambda graph, x: gcnkern.chebyshev_basis(graph, x, 3),
    "chebyshev_filter": lambda graph, x: gcnkern.chebyshev_filter(graph, x, [1.0, 2.0]),
}


@bad_features
@pytest.mark.parametrize("name", FUNCTIONS)
def test_features(name, value, error, words):
    with refused(error, "x ", *words):
        FUNCTIONS[name](path(), value)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_take_a_graph_and_dense_features(name):
    with refused(TypeError, "graph" if name == "spmm" else "operator", "Graph", "Tensor"):
        FUNCTIONS[name](EDGES, X)
    with refused(TypeError, "x ", "sparse_coo"):
        FUNCTIONS[name](path(), X.to_sparse())


@pytest.mark.parametrize("name", ["chebyshev_basis", "chebyshev_filter"])
def test_recurrences_need_a_square_graph(name):
    with refused(ValueError, name, "square", "(2, 3)"):
        FUNCTIONS[name](rectangle(), X)


def test_trailing_isolated_nodes_are_blamed_on_num_nodes():
    with refused(ValueError, "4 nodes", "has 3", "num_nodes"):
        gcnkern.spmm(path(), torch.ones(4, 1))


@cases(
    (0, ValueError, "got 0"),
    (-2, ValueError, "-2"),
    (2.0, TypeError, "2.0"),
    (True, TypeError, "True"),
    (None, TypeError, "None"),
)
def test_number_of_terms(value, error, words):
    with refused(error, "K ", *words):
        gcnkern.chebyshev_basis(path(), X, value)
    with refused(error, "K ", *words):
        ChebConv(4, 2, value)


@cases(
    ([], ValueError, "[0]"),
    (1.0, ValueError, "got []"),
    (torch.ones(2, 2), ValueError, "[2, 2]"),
    ([torch.ones(2), 1.0], ValueError, "one number"),
    (None, TypeError, "None"),
    ("12", TypeError, "'12'"),
    ([[1.0], 2.0], TypeError, "[[1.0], 2.0]"),
    ([1.0, 2j], TypeError, "2j"),
    (np.array([1.0, 2j]), TypeError, "array", "2.j"),
    (np.array(["1"]), TypeError, "array", "'1'"),
    (torch.tensor([1.0, 2j]), TypeError, "tensor", "2.j"),
    (torch.ones(2).to_sparse(), TypeError, "sparse_coo"),
    (torch.ones(2, device="meta"), ValueError, "meta", "cpu"),
)
def test_coefficients(value, error, words):
    with refused(error, "coefficients", *words):
        gcnkern.chebyshev_filter(path(), X, value)


@pytest.mark.parametrize("normaliser", NORMALISERS)
def test_normalisers_take_a_square_unnormalised_graph(normaliser):
    with refused(TypeError, "graph", "Tensor"):
        normaliser(EDGES)
    with refused(ValueError, normaliser.__name__, "square", "(2, 3)"):
        normaliser(rectangle())
    for first in NORMALISERS:
        with refused(ValueError, f"result of {first.__name__}", normaliser.__name__):
            normaliser(first(path()).t().to(torch.float64))


@pytest.mark.parametrize("value", ["SYM", "none", "", 0, True])
def test_normalization(value):
    for normaliser in NORMALISERS[1:]:
        with refused(ValueError, "normalization", f"got {value!r}"):
            normaliser(path(), value)
    with refused(ValueError, "normalization", f"got {value!r}"):
        ChebConv(4, 2, 2, normalization=value)


@bad_lambda_max
def test_lambda_max(value, error, words):
    with refused(error, "lambda_max", *words):
        gcnkern.scaled_laplacian(path(), lambda_max=value)
    with refused(error, "lambda_max", *words):
        ChebConv(4, 2, 2)(X, EDGES, lambda_max=value)


def test_a_zero_tensor_is_no_lambda_max():
    with refused(ValueError, "lambda_max", "positive", "got 0.0"):
        gcnkern.scaled_laplacian(path(), lambda_max=torch.tensor(0.0))


def test_mixed_devices(device):
    other = "meta" if device.type == "cpu" else "cpu"
    graph = path().to(device)
    with refused(ValueError, "x is on " + other, "graph is on " + device.type):
        gcnkern.spmm(graph, X.to(other))
    with refused(ValueError, "x is on " + other, "graph is on " + device.type):
        GCNConv(4, 2).to(other)(X.to(other), graph)


# Layers

LAYERS = {"GCNConv": GCNConv, "ChebConv": lambda *args, **kwargs: ChebConv(*args, 3, **kwargs)}


@pytest.fixture(params=LAYERS)
def make_layer(request):
    return LAYERS[request.param]


@bad_edge_lists
def test_layer_edge_index(make_layer, value, error, words):
    with refused(error, "edge_index", *words):
        make_layer(4, 2)(X, value)


@bad_weights
def test_layer_edge_weight(make_layer, value, error, words):
    for edges in (EDGES, path()):
        with refused(error, "edge_weight", *words):
            make_layer(4, 2)(X, edges, value)


@bad_features
def test_layer_features(make_layer, value, error, words):
    with refused(error, "x ", *words):
        make_layer(4, 2)(value, path())


@cases(
    (torch.ones(3, 5), ValueError, "5 features", "in_channels is 4"),
    (X.double(), TypeError, "float64", "float32"),
    ((X, X), ValueError, "tuple", "bipartite"),
    (X[:, :3].to_sparse(), ValueError, "3 features"),
    (X[:2].to_sparse(), ValueError, "2 nodes"),
    (X[None].to_sparse(), ValueError, "[1, 3, 4]"),
    (unchecked_coo([[0], [4]], (3, 4)), IndexError, "index 4"),
)
def test_features_must_fit_the_layer(make_layer, value, error, words):
    with refused(error, "x ", *words):
        make_layer(4, 2)(value, path())


def test_layer_graphs(make_layer):
    layer = make_layer(4, 2)
    with refused(ValueError, "square", "(2, 3)"):
        layer(X, rectangle())
    with refused(ValueError, "result of laplacian", type(layer).__name__):
        layer(X, gcnkern.laplacian(path()))
    foreign = gcnkern.scaled_laplacian if isinstance(layer, GCNConv) else gcnkern.gcn_normalize
    with refused(ValueError, f"result of {foreign.__name__}"):
        layer(X, foreign(path()))
    with refused(ValueError, "edge_weight", "already has weights"):
        layer(X, Graph.from_edge_index(EDGES, torch.ones(4)), torch.ones(4))
    with refused(ValueError, "3 nodes", "has 5"):
        layer(X, torch.eye(5).to_sparse())
    with refused(IndexError, "edge_index", "index 3"):
        layer(X, unchecked_coo([[0], [3]]))


def test_an_edge_list_is_checked_again_after_it_changes(make_layer):
    layer, edges = make_layer(4, 2), EDGES.clone()
    layer(X, edges)
    with refused(IndexError, "edge_index", "index 2", "2 nodes"):
        layer(X[:2], edges)
    edges.numpy()[0, 0] = 10**9
    with refused(IndexError, "edge_index", str(10**9)):
        layer(X, edges)


def test_layer_constructors(make_layer):
    with refused(TypeError, "in_channels", "4.0"):
        make_layer(4.0, 2)
    with refused(ValueError, "out_channels", "-2"):
        make_layer(4, -2)
    with refused(ValueError, "aggr", "'max'"):
        make_layer(4, 2, aggr="max")
    with refused(ValueError, "flow", "'up'"):
        make_layer(4, 2, flow="up")
    with refused(ValueError, "node_dim=2", "[3, 4]"):
        make_layer(4, 2, node_dim=2)(X, EDGES)


@cases(
    ([0, 0, 1], TypeError, "list"),
    (torch.zeros(3), TypeError, "float32"),
    (torch.tensor([0, 1]), ValueError, "[3]", "[2]"),
    (torch.tensor([0, 1, 2]), IndexError, "graph 2", "2 values"),
    (torch.tensor([0, -1, 1]), IndexError, "graph -1"),
)
def test_batch(value, error, words):
    with refused(error, "batch", *words):
        ChebConv(4, 2, 2)(X, EDGES, batch=value, lambda_max=torch.tensor([2.0, 3.0]))


# The private ops, which trust the contents of their indices but nothing else


def op_arguments(name, device):
    graph = path().to(device)
    offsets, columns, plan, order = graph._matrix.own.pattern.by_row
    x = X.to(device)
    pattern = {"offsets": offsets, "columns": columns, "plan": plan}
    operator = pattern | {"values": x.new_ones(4), "diagonal": x.new_ones(3)}
    factors = {"alpha": 1.0, "beta": 1.0, "gamma": 1.0}
    return {
        "spmm": operator | {"x": x, "p": x, "q": x, "bias": x[0]} | factors,
        "basis": operator | {"x": x, "terms": 3, "interleaved": False},
        "filter": operator | {"x": x, "coefficients": x[0]},
        "clenshaw": operator | {"z": x.expand(2, 3, 4), "bias": x[0]},
        "sddmm": pattern | {"order": order, "left": x, "right": x},
        "prepare": {"edge_rows": columns, "edge_columns": columns, "rows": 3, "columns": 3}
        | {"transposes": True, "trims": True, "waits": True},
        "normalize": {"pattern": graph._matrix.pattern.tensors(), "weight": x.new_ones(4)}
        | {"has_loops": True, "wide": False}
        | Formula("gcn", "keep", 1.0)._asdict(),
    }[name]


OPERATOR_FAULTS = [
    ("offsets", lambda t: t.long(), "offsets must be Int"),
    ("offsets", lambda t: t[:0], "offsets must not be empty"),
    ("offsets", lambda t: t.view(2, 2), "offsets must be a vector"),
    ("columns", lambda t: t.long(), "columns must be Int"),
    ("columns", lambda t: t[:3], "values must be a vector of 3"),
    ("plan", lambda t: t.float(), "plan must be Int"),
    ("values", lambda t: t[:3], "values must be a vector of 4"),
    ("values", lambda t: t.double(), "values must be Float"),
    ("diagonal", lambda t: t[:2], "diagonal must be a vector of 3"),
    ("diagonal", lambda t: t.half(), "diagonal must be Float"),
]
OP_FAULTS = [
    *[(op, *fault) for op in ("spmm", "basis", "filter", "clenshaw") for fault in OPERATOR_FAULTS],
    ("spmm", "x", lambda t: t[0], "at least 2 dimensions"),
    ("spmm", "x", lambda t: t.int(), "features must be"),
    ("spmm", "x", lambda t: t[:2], "diagonal needs a square"),
    ("spmm", "p", lambda t: t[:2], "p has the wrong shape"),
    ("spmm", "p", lambda t: t.half(), "p must be Float"),
    ("spmm", "q", lambda t: t[None], "q has the wrong shape"),
    ("spmm", "bias", lambda t: t[:3], "bias must be a vector of 4"),
    ("basis", "x", lambda t: t[:2], "3 rows but the features have 2"),
    ("basis", "terms", lambda _: 1, "at least 2 terms"),
    ("basis", "terms", lambda _: -1, "at least 2 terms"),
    ("filter", "x", lambda t: t[:2], "3 rows but the features have 2"),
    ("filter", "coefficients", lambda t: t[:1], "at least 2 terms"),
    ("filter", "coefficients", lambda t: t.double(), "coefficients must be Float"),
    ("filter", "coefficients", lambda t: t.view(2, 2), "coefficients must be a vector"),
    ("clenshaw", "z", lambda t: t[0], "at least 3 dimensions"),
    ("clenshaw", "z", lambda t: t[:1], "at least 2 terms"),
    ("clenshaw", "z", lambda t: t[:, :2], "3 rows but the features have 2"),
    ("clenshaw", "bias", lambda t: t[:3], "bias must be a vector of 4"),
    ("sddmm", "order", lambda t: t[:3], "order must be a vector of 4"),
    ("sddmm", "order", lambda t: t.long(), "order must be Int"),
    ("sddmm", "left", lambda t: t[:2], "left has the wrong shape"),
    ("sddmm", "left", lambda t: t.double(), "left must be Float"),
    ("sddmm", "right", lambda t: t[:, :3], "left has the wrong shape"),
    ("prepare", "edge_rows", lambda t: t.float(), "must be int32 or int64"),
    ("prepare", "edge_columns", lambda t: t.long(), "edge_columns must be Int"),
    ("prepare", "edge_columns", lambda t: t[:3], "edge_columns must be a vector of 4"),
    ("prepare", "rows", lambda _: -1, "-1 rows"),
    ("prepare", "rows", lambda _: 2**31, "do not fit 32-bit"),
    ("prepare", "waits", lambda _: False, "needs a wait"),
    ("normalize", "pattern", lambda t: t[:5], "4 or 8 tensors"),
    ("normalize", "pattern", lambda t: [*t[:4], t[4][:3], *t[5:]], "square pattern"),
    ("normalize", "pattern", lambda t: [*t[:3], t[3][:3]], "order must be a vector of 4"),
    ("normalize", "weight", lambda t: t[:3], "weight must be a vector of 4"),
    ("normalize", "wide", lambda _: True, "weight must be Double"),
    ("normalize", "kind", lambda _: "both", "unknown kind 'both'"),
    ("normalize", "bound", lambda _: "entry", "do not suit the kind gcn"),
]


@pytest.mark.parametrize(
    ("op", "argument", "spoil", "message"),
    [pytest.param(*fault, id=f"{fault[0]}-{fault[1]}-{fault[3]}") for fault in OP_FAULTS],
)
def test_private_ops(device, op, argument, spoil, message):
    arguments = op_arguments(op, device)
    getattr(_kernels, op)(**arguments)
    arguments[argument] = spoil(arguments[argument])
    with refused(RuntimeError, message):
        getattr(_kernels, op)(**arguments)


def test_an_impossible_output_size_is_an_error(device):
    x = torch.ones(1, 1, device=device)
    for terms, width in [(2**62, 4), (2**40, 2**30), (3, 2**61)]:
        with pytest.raises(RuntimeError):
            gcnkern.chebyshev_basis(path().to(device), x.expand(3, width), terms)
