"""A graph that is used often gets a plan with a better order of its rows, and nobody can tell."""

import copy
import ctypes
import mmap
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gcnkern
from gcnkern import Graph
from gcnkern._backend import kernels, selection
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import recurrences, renumbering

pytestmark = pytest.mark.skipif(selection.backend() == "torch", reason="plans are native")

SIDE, TERMS = 100, 6
NODES = SIDE * SIDE + 5


def both_ways(edges, directed=False):
    edges = torch.cat([edges, edges.flip(0)[:, :: 1 + 9 * directed]], 1)
    return Graph.from_edge_index(edges, torch.rand(edges.shape[1]), NODES)


def mesh(scrambled=True, directed=False):
    """With self-loops, a hub and lone nodes."""
    ids = (torch.randperm if scrambled else torch.arange)(SIDE * SIDE).view(SIDE, SIDE)
    pairs = [(ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]), (ids[:3], ids[:3])]
    pairs += [(ids[:-1, :-1], ids[1:, 1:]), (ids[:-1, 1:], ids[1:, :-1])]
    pairs += [(ids[:11], ids[0, 0].expand(11, SIDE))]
    return both_ways(torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1), directed)


def communities():
    """Of 100 nodes each. A tenth of the edges go to hubs, so that any two nodes are close."""
    first, second = torch.randint(SIDE * SIDE, (2, 40_000))
    second = torch.where(second % 10 == 0, second // 100 * 100, first // 100 * 100 + second % 100)
    return both_ways(torch.randperm(NODES)[torch.stack([first, second])])


def at_random():
    return both_ways(torch.randint(NODES, (2, 20_000)))


def plans_of(graph, dtype=torch.float32):
    """Without and with a search; None where there has been no attempt."""
    operator = matrix_of(graph).operator_in(kernels.accumulation_dtype(dtype))
    owners = id(operator.weight_by_row), id(operator.pattern.by_row.offsets)
    trials = [renumbering.trials.get((*owners, searches)) for searches in (False, True)]
    return [trial and trial.plan for trial in trials]


def plan_at_once(monkeypatch):
    monkeypatch.setattr(renumbering, "COLUMNS_TO_REPAY", (-1, -1))


def assert_a_plan_changes_no_bit(monkeypatch, function, *inputs):
    """Of the result and the gradients. The caller checks that there was a plan."""

    def bits():
        y = function(*inputs)
        leaves = [one for one in inputs if one.requires_grad]
        results = y, *torch.autograd.grad(y, leaves, y.detach())
        return [result.detach().contiguous().view(torch.uint8) for result in results]

    monkeypatch.setattr(renumbering, "COLUMNS_TO_REPAY", (2**60, 2**60))
    before = bits()
    plan_at_once(monkeypatch)
    assert all(map(torch.equal, bits(), before))


def features(*shape, dtype=torch.float32):
    return torch.randn(*shape).relu().to(dtype).requires_grad_()


@pytest.mark.parametrize("instruction_set", selection.cpu_backends())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [7, 136])
def test_products_keep_their_bits(instruction_set, dtype, width, monkeypatch):
    graph, x = mesh(), features(2, NODES, width, dtype=dtype)
    normalized = gcnkern.gcn_normalize(graph)

    def products(x):
        return gcnkern.spmm(normalized, gcnkern.spmm(graph, x, reduce="mean"))

    with selection.forced_backend(instruction_set):
        assert_a_plan_changes_no_bit(monkeypatch, products, x)
    assert all(len(plans_of(one, dtype)[width > 7]) for one in (graph, normalized))


@pytest.mark.parametrize("width", [1, 3, 7, 9, 15])
def test_a_narrow_product_takes_nothing_from_beside_its_rows(width, monkeypatch):
    graph, wide = at_random(), torch.full((NODES, width + 1), torch.nan)
    wide[:, :width] = x = torch.randn(NODES, width)
    expected = gcnkern.spmm(copy.deepcopy(graph), x)
    plan_at_once(monkeypatch)
    assert torch.equal(gcnkern.spmm(graph, wide[:, :width]), expected)
    assert len(plans_of(graph)[False])


@pytest.mark.parametrize("width", [1, 3, 7, 9, 15])
@pytest.mark.parametrize("rows", [NODES, 1], ids=["packed", "expanded"])
def test_a_narrow_product_reads_nothing_past_x(rows, width, monkeypatch):
    """`x` ends at a page that cannot be read."""
    size = -(-rows * width * 4 // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.float32)
    guard = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    x = memory[size // 4 - rows * width : size // 4].view(rows, width).normal_().expand(NODES, -1)
    graph = at_random()
    expected = gcnkern.spmm(copy.deepcopy(graph), x.clone())
    plan_at_once(monkeypatch)
    assert torch.equal(gcnkern.spmm(graph, x), expected)
    assert len(plans_of(graph)[False])


def test_a_rectangular_product_keeps_its_bits(monkeypatch):
    graph = Graph.from_scipy(at_random().to_scipy().astype("float32")[:, :9000])
    for width in (16, 64):
        x = features(9000, width)
        assert_a_plan_changes_no_bit(monkeypatch, lambda x: gcnkern.spmm(graph, x), x)
    assert [len(plan) > 0 for plan in plans_of(graph)] == [True, False]


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (mesh, (NODES, 40), torch.float32),
        (lambda: mesh(directed=True), (NODES, 17), torch.float64),
        (communities, (3, NODES, 56), torch.bfloat16),
        (at_random, (NODES, 16), torch.float32),
    ],
    ids=["mesh", "directed", "communities", "sorted by length"],
)
@pytest.mark.parametrize("learns", [False, True])
def test_filters_keep_their_bits(make, shape, dtype, learns, monkeypatch):
    graph = gcnkern.scaled_laplacian(make(), "rw", 3.0)
    coefficients = torch.randn(TERMS + learns, shape[-1], requires_grad=learns)

    def run(x, coefficients):
        return gcnkern.polynomial_filter(graph, x[..., 1:], coefficients, "bernstein")

    x = features(*shape[:-1], shape[-1] + 1, dtype=dtype)
    assert_a_plan_changes_no_bit(monkeypatch, run, x, coefficients)
    assert len(plans_of(graph, dtype)[True])


@pytest.mark.parametrize("make, width", [(mesh, 40), (mesh, 3), (at_random, 16)])
def test_a_bank_keeps_its_bits(make, width, monkeypatch):
    graph = gcnkern.scaled_laplacian(make(), "rw", 3.0)
    operator = matrix_of(graph).operator_in(torch.float32)
    inputs = features(1, NODES, width), features(10, 3, 1)
    assert_a_plan_changes_no_bit(
        monkeypatch, lambda x, c: recurrences.filter(operator, x, c, False), *inputs
    )
    assert len(plans_of(graph)[True])


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_basis_keeps_its_bits(interleaved, monkeypatch):
    graph = gcnkern.scaled_laplacian(mesh())
    operator = matrix_of(graph).operator_in(torch.float32)
    assert_a_plan_changes_no_bit(
        monkeypatch, lambda x: recurrences.basis(operator, x, 3, interleaved), features(NODES, 64)
    )
    assert len(plans_of(graph)[True])


@pytest.mark.parametrize(("inputs", "outputs"), [(40, 40), (20, 8)])
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_a_layer_keeps_its_bits(inputs, outputs, batch, monkeypatch):
    graph = gcnkern.scaled_laplacian(Graph.from_edge_index(mesh().edge_index, num_nodes=NODES))
    layer, x = gcnkern.ChebConv(inputs, outputs, 3), features(*batch, NODES, inputs)
    assert_a_plan_changes_no_bit(monkeypatch, lambda x, *_: layer(x, graph), x, *layer.parameters())
    assert any(plan is not None and len(plan) for plan in plans_of(graph))


def test_second_derivatives_pass_through_it(monkeypatch):
    graph = gcnkern.scaled_laplacian(mesh()).to(torch.float64)
    x = features(NODES, 16, dtype=torch.float64)

    def penalty_gradient(graph):
        y = gcnkern.chebyshev_filter(graph, x, torch.ones(TERMS))
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = penalty_gradient(copy.deepcopy(graph))
    plan_at_once(monkeypatch)
    assert torch.equal(penalty_gradient(graph), expected)
    assert len(plans_of(graph, torch.float64)[True])


@pytest.mark.parametrize(
    ("make", "has_plan"),
    [(mesh, True), (communities, True), (at_random, False), (lambda: mesh(False), False)],
    ids=["mesh", "communities", "random", "mesh in order"],
)
def test_wide_rows_get_a_plan_after_enough_use_if_it_saves_misses(make, has_plan, set_threads):
    set_threads(2)
    graph, x = make(), torch.ones(NODES, 512)
    with torch.inference_mode():
        for _ in range(9):
            gcnkern.spmm(graph, x)
        assert plans_of(graph) == [None, None]
        gcnkern.spmm(graph, x)
    assert plans_of(graph)[False] is None and (len(plans_of(graph)[True]) > 0) == has_plan


def test_a_loop_of_like_products_still_checks_another_x(monkeypatch):
    plan_at_once(monkeypatch)
    graph, x = at_random(), torch.randn(NODES, 4)
    expected = gcnkern.spmm(graph, x)
    assert torch.equal(gcnkern.spmm(graph, 2 * x), 2 * expected)
    with pytest.raises(ValueError, match="nodes"):
        gcnkern.spmm(graph, x[1:])
    with pytest.raises(TypeError, match="dense"):
        gcnkern.spmm(graph, x.to_sparse())
    with pytest.raises(ValueError, match="meta"):
        gcnkern.spmm(graph, x.to("meta"))
    torch.testing.assert_close(gcnkern.spmm(graph, x.double()).float(), expected)
    assert torch.equal(gcnkern.spmm(graph, x), expected)
    assert gcnkern.spmm(graph, x.clone().requires_grad_()).requires_grad
    monkeypatch.setattr(kernels, "spmm", None)
    with selection.forced_backend("torch"):
        torch.testing.assert_close(gcnkern.spmm(graph, x), expected)


def test_a_plan_follows_the_weights(monkeypatch):
    plan_at_once(monkeypatch)
    graph = Graph.from_edge_index(at_random().edge_index, num_nodes=NODES)
    weight, x = torch.rand(graph.num_edges), torch.randn(NODES, 4)
    before = gcnkern.spmm(graph, x, edge_weight=weight)
    weight.numpy()[:] *= 2
    assert torch.equal(gcnkern.spmm(graph, x, edge_weight=weight), 2 * before)


def test_a_dispatch_mode_sees_no_plan(monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    plan_at_once(monkeypatch)
    graph = at_random()
    with Watch():
        gcnkern.spmm(graph, torch.ones(NODES, 4))
    assert plans_of(graph) == [None, None]


def test_it_goes_with_the_graph(monkeypatch):
    plan_at_once(monkeypatch)
    graph = at_random()
    gcnkern.spmm(graph, torch.ones(NODES, 4))
    plan = weakref.ref(plans_of(graph)[False])
    del graph
    assert plan() is None
