"""Each function that `accelerate` takes gives torch's results, gradients and errors."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from layer_cases import assert_close
from scope_cases import NODES, WIDTH, Calls, Net, adjacency, compare, features, seeded, verdicts

import gcnkern
from gcnkern import accelerate, report
from gcnkern._backend import kernels
from gcnkern._ops import dense
from gcnkern._ops.dense import FASTER_ON, HAS_BFLOAT16_PRODUCTS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PRODUCTS = {
    "torch.sparse.mm": torch.sparse.mm,
    "torch.spmm": lambda a, x: torch.spmm(a, x),
    "torch.mm": lambda a, x: torch.mm(a, mat2=x),
    "a.mm": lambda a, x: a.mm(x),
    "@": lambda a, x: a @ x,
    "torch.matmul": torch.matmul,
    "from the right": lambda a, x: x.t() @ a.t(),
    "F.linear": lambda a, x: F.linear(a, x.t(), x[0]),
}
LAYOUTS = {
    "coo": lambda a: a,
    "coalesced": torch.Tensor.coalesce,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}
GRAPHS = 40


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_sparse_products(name, layout):
    matrix = LAYOUTS[layout](adjacency(500))
    if name == "F.linear" and layout in ("csr", "csc"):  # torch has no backward to compare with
        x = features().detach()
        assert_close(accelerate(Calls(PRODUCTS[name]))(matrix, x), PRODUCTS[name](matrix, x))
    else:
        assert list(compare(PRODUCTS[name], matrix, features()).values()) == ["yes"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sparse_product_on_each_device(device, dtype):
    matrix, x = adjacency(dtype=dtype).to(device), features(NODES, 4, dtype=dtype, device=device)
    assert compare(torch.sparse.mm, matrix, x) == {"torch.sparse.mm": "yes"}


def test_a_matrix_is_prepared_once_while_it_stays_the_same():
    matrix, x, model = adjacency(), features(), accelerate(Calls(torch.sparse.mm))
    with mock.patch.object(kernels, "prepare", wraps=kernels.prepare) as sorts:
        model(matrix, x), model(matrix, x.cos())
        matrix._values().numpy()[:] += 1
        assert_close(model(matrix, x), matrix @ x)
        assert sorts.call_count == 1
        matrix._indices().numpy()[0, :100] = 0
        assert_close(model(matrix, x), matrix @ x)


@pytest.mark.parametrize("name", ["torch.sparse.mm", "torch.mm"])
@pytest.mark.parametrize("layout", ["coo", "coalesced", "csr"])
def test_a_matrix_that_learns_gets_torchs_gradient(name, layout):
    matrix, x = LAYOUTS[layout](adjacency()).requires_grad_(), features()
    model = accelerate(Calls(PRODUCTS[name]))
    ours, torchs = (
        torch.autograd.grad(product(matrix, x).square().sum(), matrix)[0]
        for product in (model, PRODUCTS[name])
    )
    assert ours.layout is torchs.layout
    assert_close(ours.to_dense(), torchs.to_dense())
    is_taken = (name, layout) == ("torch.sparse.mm", "coalesced")
    assert (verdicts(model)[name] == "yes") == is_taken


def test_second_derivatives_of_a_model():
    def forces(net, x):
        return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]

    class Forces(Net):
        def forward(self, x):
            return forces(super().forward, x)

    assert compare(Forces().eval(), features())["torch.sparse.mm"] == "yes"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_product_under_autocast(dtype):
    matrix, x = adjacency(), features(dtype=dtype)
    model = accelerate(Calls(torch.sparse.mm))
    with torch.autocast("cpu"):
        found, expected = model(matrix, x), torch.sparse.mm(matrix, x)
    assert_close(found, expected, torch.bfloat16)
    assert verdicts(model) == {"torch.sparse.mm": "yes"}


def by_rows(reduce, start=0.0):
    def pool(x, batch):
        out, index = x.new_full((GRAPHS, x.shape[1]), start), batch.view(-1, 1).expand_as(x)
        if reduce == "sum":
            assert out.scatter_add_(0, index, x) is out
            return out
        return out.scatter_reduce_(0, index, x, reduce=reduce, include_self=False)

    return pool


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("start", [0.0, 2.0])
@pytest.mark.parametrize("reduce", ["sum", "amax", "amin"])
def test_pools_with_ties_and_empty_graphs(reduce, start, is_sorted):
    batch = torch.randint(3, GRAPHS - 2, (1100,))
    x = features(1100, WIDTH).detach().round().relu().requires_grad_()
    found = compare(by_rows(reduce, start), x, batch.sort().values if is_sorted else batch)
    assert list(found.values()) == ["yes"]


@pytest.mark.parametrize("name", ["add", "mean", "max"])
def test_pygs_pools(device, name):
    pool = getattr(pytest.importorskip("torch_geometric.nn"), f"global_{name}_pool")
    batch = torch.randint(GRAPHS, (1100,)).sort().values.to(device)
    assert list(compare(pool, features(1100, WIDTH, device=device), batch).values()) == ["yes"]


def test_a_pool_follows_an_edited_batch():
    x, batch = features(1100, WIDTH), torch.randint(GRAPHS, (1100,))
    model = accelerate(Calls(by_rows("sum")))
    first = model(x, batch)
    expected = torch.autograd.grad(by_rows("sum")(x, batch)[0].sum(), x)[0]
    batch.numpy()[:500] = 0
    assert_close(model(x, batch), by_rows("sum")(x, batch))
    assert torch.equal(torch.autograd.grad(first[0].sum(), x)[0], expected)


def test_a_scatter_of_single_elements_is_left_alone():
    def scatter(x, index):
        return torch.zeros_like(x).scatter_add_(0, index, x)

    assert compare(scatter, features(1100, WIDTH), torch.randint(9, (1100, WIDTH))) == {}


@pytest.mark.parametrize(
    "dense",
    [
        lambda x, w: F.linear(x, w, w[:, 0]),
        lambda x, w: F.linear(input=x.view(2, -1, WIDTH), weight=w),
        lambda x, w: x @ w.t(),
        lambda x, w: torch.mm(x, w.t().contiguous()),
        lambda x, w: torch.addmm(w[:, 0], x, w.t()),
        lambda x, w: torch.addmm(x, x, w.repeat(2, 1), beta=0.7, alpha=0.3),
        lambda x, w: x.addmm(x, mat2=w.repeat(2, 1), beta=0),
    ],
)
def test_dense_products(dense):
    found = compare(dense, features(2100, WIDTH), features(32, WIDTH))
    is_timed = gcnkern.backend() in FASTER_ON
    assert [verdict == "yes" for verdict in found.values()] == [is_timed]


@pytest.mark.parametrize(
    "dense", [F.linear, torch.matmul, lambda x, w: torch.addmm(x, x, w, beta=0.7, alpha=0.3)]
)
def test_dense_products_under_autocast(dense):
    x, weight, model = features(), features(WIDTH, WIDTH), accelerate(Calls(dense))
    with torch.autocast("cpu"):
        found, expected = model(x, weight), dense(x, weight)
    assert found.dtype is expected.dtype
    assert_close(found, expected, torch.bfloat16)
    is_ours = gcnkern.backend() in FASTER_ON and not HAS_BFLOAT16_PRODUCTS
    assert [verdict == "yes" for verdict in verdicts(model).values()] == [is_ours]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.linear(x, w, w[0, :1]),
        lambda x, w: F.linear(x, w[0]),
        lambda x, w: x @ w[0],
        lambda x, w: x[0] @ w.t(),
        lambda x, w: x.view(2, -1, WIDTH) @ w.view(2, WIDTH, -1),
        lambda x, w: x[:0] @ w.t(),
        lambda x, w: F.linear(x, w[:0]).sum() + w,
        lambda x, w: torch.addmm(w[:, 0], x, w.t(), beta=2),
        lambda x, w: torch.addmm(x.cos(), x, w.repeat(2, 1)),
        lambda x, w: torch.addmm(x, x, w.repeat(2, 1), alpha=0),
        lambda x, w: torch.mm(x.detach(), w.detach().t(), out=torch.empty(0)) * w[0, 0] + x[0, 0],
    ],
)
def test_other_forms_are_torchs(call):
    assert "yes" not in compare(call, features(2100, WIDTH), features(32, WIDTH)).values()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.sparse.mm(adjacency(columns=7), x),
        lambda x: torch.sparse.mm(adjacency(dtype=torch.float64), x),
        lambda x: torch.mm(x.view(2, -1, WIDTH), x[:WIDTH]),
        lambda x: F.linear(x, x[:, :7]),
        lambda x: F.linear(x, x[:9].double()),
        lambda x: F.linear(x, x[:9], x[0]),
        lambda x: torch.addmm(x, x, x[:WIDTH, :7]),
        lambda x: F.batch_norm(x.repeat(16, 1), None, None),
        lambda x: F.batch_norm(x.repeat(16, 1), x[0].detach(), x[0, 1:].detach()),
        lambda x: F.batch_norm(x.repeat(16, 1).view(1, -1), None, None, training=True),
        lambda x: F.softplus(x.long()),
        lambda x: F.softplus(x, 1e300),
        lambda x: F.dropout(x, 1.5),
        lambda x: F.dropout(x.long(), 0.5),
        lambda x: F.dropout(x, 0.5, inplace=True),
        lambda x: by_rows("sum")(x.repeat(2, 1), torch.full((2 * NODES,), GRAPHS)),
        lambda x: by_rows("sum")(x.repeat(2, 1), torch.full((2 * NODES,), 2**32)),
        lambda x: by_rows("amax")(x.repeat(2, 1), torch.full((2 * NODES,), -1)),
    ],
)
def test_errors_are_torchs(call):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as torchs:
        call(features())
    with pytest.raises(torchs.type, match=re.escape(str(torchs.value)[:24])):
        accelerate(Calls(call), dropout=True)(features())


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_batch_norm_keeps_torchs_running_statistics(options):
    plain, ours = torch.nn.BatchNorm1d(WIDTH, **options), torch.nn.BatchNorm1d(WIDTH, **options)
    accelerate(ours)
    for training in (True, True, False):
        x = features(8200, WIDTH) * 3 + 2
        assert_close(ours.train(training)(x), plain.train(training)(x))
        assert (verdicts(ours)["F.batch_norm"] == "yes") == (gcnkern.backend() in FASTER_ON)
    for found, expected in zip(ours.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("call", "is_taken"),
    [
        (F.softplus, True),
        (torch.nn.Softplus(2, 1), True),
        (lambda x: F.softplus(input=x, threshold=0.5), True),
        (lambda x: F.softplus(x.t()), False),
        (lambda x: F.softplus(x.double()), False),
        (lambda x: F.softplus(x, -1), False),
        (lambda x: F.softplus(x, 1, 1000), False),
    ],
)
def test_softplus(call, is_taken):
    is_taken = is_taken and gcnkern.backend() in FASTER_ON
    assert compare(call, features())["F.softplus"].split()[0] == ("yes" if is_taken else "no")


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_is_taken_on_request(inplace):
    x, model = features().detach(), Calls(lambda x: F.dropout(x, 0.3, inplace=inplace))
    assert torch.equal(seeded(accelerate(model), x.clone()), seeded(F.dropout, x, 0.3))
    found = seeded(accelerate(model, dropout=True), given := x.clone())
    assert torch.equal(found, seeded(gcnkern.dropout, x, 0.3)) and (found is given) == inplace
    with torch.no_grad():  # a second pass with gradients must be able to repeat the masks
        assert torch.equal(seeded(accelerate(model), x.clone()), found)


def test_dropout_inside_pygs_layers():
    pyg = pytest.importorskip("torch_geometric.nn")
    x, edges = features(), torch.randint(NODES, (2, 9000))
    layer = pyg.GATConv(WIDTH, 8, heads=8, dropout=0.5)
    plain = seeded(layer, x, edges)
    assert_close(seeded(accelerate(layer), x, edges), plain)
    assert "F.dropout" not in verdicts(layer)
    _, (_, alpha) = accelerate(layer, dropout=True)(x, edges, return_attention_weights=True)
    assert 0.48 < (alpha == 0).float().mean() < 0.52 and verdicts(layer)["F.dropout"] == "yes"


def test_seeded_training_gives_the_plain_losses():
    def losses(prepare):
        torch.manual_seed(0)
        net, x, y = prepare(Net()), features().detach(), torch.randint(4, (NODES,))
        optimizer, found = torch.optim.SGD(net.parameters(), 0.5), []
        for _ in range(10):
            optimizer.zero_grad()
            found.append(F.cross_entropy(net(x), y))
            found[-1].backward()
            optimizer.step()
        return torch.stack(found)

    assert_close(losses(accelerate), losses(lambda net: net))


def test_the_report():
    def both(x):
        return torch.sparse.mm(adjacency(), x), torch.sparse.mm(adjacency(), x[:, :1])

    model = accelerate(Calls(both))
    assert report(model).startswith("Calls has no MessagePassing layers, and has called none")
    model(features())
    assert report(model).splitlines() == [
        "Layer            Class     Kernels  Why not",
        "torch.sparse.mm  function  partly   too small to gain",
    ]
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got list"):
        report([])


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_product_from_the_right_has_torchs_strides(layout):
    matrix, x = LAYOUTS[layout](adjacency()), features(WIDTH, NODES).detach()
    assert accelerate(Calls(torch.mm))(x, matrix).stride() == torch.mm(x, matrix).stride()


def test_numpys_keywords():
    def scatter(x, index):
        return torch.zeros_like(x).scatter_add_(axis=0, index=index.expand_as(x), src=x)

    assert compare(scatter, features(1100, WIDTH), torch.randint(9, (1100, 1))) == {}


def test_scattering_by_both_rows_sorts_each_once():
    x, edges = features(1100, WIDTH), torch.randint(GRAPHS, (2, 1100))
    model = accelerate(Calls(lambda x: [by_rows("sum")(x, row) for row in edges]))
    with mock.patch.object(kernels, "prepare", wraps=kernels.prepare) as sorts:
        model(x), model(x)
    assert sorts.call_count == 2


@pytest.mark.slow
@pytest.mark.skipif(gcnkern.backend() not in dense.FASTER_ON, reason="the product is torch's")
def test_a_long_sum_for_a_large_weight_keeps_its_digits():
    rows = 2**16
    x, grad = torch.ones(rows, 512), torch.full((rows, 512), 0.1)
    weight, bias = torch.zeros(512, 512, requires_grad=True), torch.zeros(512, requires_grad=True)
    y = accelerate(Calls(F.linear))(x, weight, bias)
    for found in torch.autograd.grad(y, (weight, bias), grad):
        torch.testing.assert_close(found, torch.full_like(found, rows * 0.1), rtol=5e-5, atol=0)
