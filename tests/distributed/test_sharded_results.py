"""Sharded calls give the rows of one process's results and gradients. `on_*` runs on each rank."""

import contextlib
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from sharded_cases import LAYOUTS, Case, assert_close, compare, make_case
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gcnkern
from gcnkern import ChebConv, GCNConv
from gcnkern._backend import selection
from gcnkern.distributed import ShardedGraph


def compare_layer(case, layer, weights=None, shape=(), prepare=None, extra=(), order=1, **options):
    layer = layer.double()
    torch.nn.init.normal_(layer.bias)

    def call(graph, x, weight):
        return layer(x, prepare(graph) if prepare else graph, weight, **options)

    x = case.features(*shape, layer.in_channels)
    compare(case, call, x, weights, [*layer.parameters(), *extra], order)


def on_layout(layout):
    case = make_case(layout)
    coefficients = torch.randn(4, dtype=torch.float64, requires_grad=True)

    def filtered(graph, x, _):
        return gcnkern.chebyshev_filter(gcnkern.scaled_laplacian(graph, None), x, coefficients)

    for weights in ("fixed", "learnable"):
        compare(case, lambda graph, x, _: gcnkern.spmm(graph, x), case.features(2, 3), weights)
        compare(case, filtered, case.features(3), weights, [coefficients])
    compare_layer(case, GCNConv(3, 5))
    compare_layer(case, GCNConv(5, 3), "argument")
    compare_layer(case, ChebConv(3, 5, 3))
    compare_layer(case, ChebConv(5, 3, 3, None), "learnable")


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, "even"),
        (2, "empty_last"),
        *((3, layout) for layout in LAYOUTS),
        (4, "even"),
        (4, "islands"),
    ],
)
def test_functions_and_layers_on_each_layout(pool_of, size, layout):
    pool_of(size).run(on_layout, layout)


def on_polynomials(layout):
    case = make_case(layout)
    for basis, shape, weights, order in [
        ("monomial", (4, 3), "fixed", 2),
        ("monomial", (4,), "learnable", 1),
        ("bernstein", (4,), "fixed", 1),
        (("jacobi", 1, 0.5), (3, 3), "learnable", 2),
        ("chebyshev", (1, 3), "fixed", 1),
    ]:
        coefficients = torch.randn(shape, dtype=torch.float64, requires_grad=True)

        def call(graph, x, _, coefficients=coefficients, basis=basis):
            return gcnkern.polynomial_filter(gcnkern.gcn_normalize(graph), x, coefficients, basis)

        compare(case, call, case.features(2, 3), weights, [coefficients], order)


@pytest.mark.parametrize(("size", "layout"), [(2, "empty_last"), (3, "even")])
def test_every_polynomial_basis(pool_of, size, layout):
    pool_of(size).run(on_polynomials, layout)


def on_normalisers():
    case = make_case()
    normalisers = [gcnkern.gcn_normalize, lambda g: gcnkern.scaled_laplacian(g, "sym", 1.5)]
    scaled, unscaled = (
        [partial(function, normalization=kind) for kind in ("sym", "rw", None)]
        for function in (gcnkern.scaled_laplacian, gcnkern.laplacian)
    )
    for normalise in normalisers + scaled + unscaled:

        def call(graph, x, _, normalise=normalise):
            operator = normalise(graph)
            if normalise in unscaled:  # which the Chebyshev functions refuse
                return gcnkern.spmm(operator, gcnkern.spmm(operator, x))
            return gcnkern.chebyshev_basis(operator, x, 3)

        compare(case, call, case.features(2), "learnable")


def test_normalisers(pool_of):
    pool_of(3).run(on_normalisers)


def on_gcn_options():
    case = make_case()
    for options in (
        {"improved": True},
        {"add_self_loops": False},
        {"normalize": False},
        {"flow": "target_to_source"},
    ):
        compare_layer(case, GCNConv(4, 2, **options), "learnable", shape=[2])
    compare_layer(case, GCNConv(2, 4), "fixed", prepare=gcnkern.gcn_normalize)
    cached = GCNConv(2, 4, cached=True)
    compare_layer(case, cached, "fixed")
    assert cached._cached_graph.shape == case.whole().shape


def on_cheb_options():
    case = make_case()
    for kind, flow in itertools.product(
        ("sym", "rw", None), ("source_to_target", "target_to_source")
    ):
        compare_layer(case, ChebConv(4, 2, 3, kind, flow=flow), "argument")
    compare_layer(case, ChebConv(2, 4, 1))
    compare_layer(case, ChebConv(2, 4, 2, None), "fixed", shape=[2])
    undirected = case._replace(edge_index=torch.cat([case.edge_index, case.edge_index.flip(0)], 1))
    compare_layer(undirected, ChebConv(2, 4, 4), prepare=gcnkern.scaled_laplacian)
    compare_layer(case, ChebConv(2, 4, 3), lambda_max=1.7)
    learned = torch.tensor(1.7, dtype=torch.float64, requires_grad=True)
    compare_layer(case, ChebConv(2, 4, 3), extra=[learned], lambda_max=learned)

    layer, batch = ChebConv(4, 2, 3).double(), torch.arange(case.boundaries[-1]) % 2
    layer.lins[1].register_forward_hook(lambda module, args, out: 2 * out)

    def call(graph, x, _):
        own = batch[case.own] if isinstance(graph, ShardedGraph) else batch
        return layer(x, graph, None, own, [1.5, 2.5])

    compare(case, call, case.features(4), None, list(layer.parameters()))


def on_second_derivatives():
    case = make_case("empty_first")
    compare_layer(case, GCNConv(3, 2), "learnable", order=2)
    compare_layer(case, ChebConv(2, 3, 3, None), "learnable", order=2)
    compare_layer(case, ChebConv(3, 2, 3), "fixed", order=2)


def on_mixed_kernels():
    """Rank 0 has rows enough for the native dense product, and rank 1 has no native kernels."""
    case = make_case(nodes=700)._replace(boundaries=[0, 600, 650, 700])
    with selection.forced_backend("torch") if dist.get_rank() == 1 else contextlib.nullcontext():
        for layer, weights in ((ChebConv(8, 16, 3), None), (ChebConv(16, 8, 3), "fixed")):
            x = case.features(layer.in_channels, dtype=torch.float32)
            compare(case, lambda g, x, _, layer=layer: layer(x, g), x, weights)


def on_sparse_features():
    case = make_case("empty_last")
    x = case.features(6).relu()
    for layer in (GCNConv(6, 2).double(), ChebConv(6, 2, 3).double()):
        expected = layer(x, case.whole())[case.own]
        assert_close(layer(x[case.own].to_sparse(), case.sharded()), expected)


def on_low_precision():
    case = make_case()
    graph = case.sharded()
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        # Sums of these small integers are exact in every type.
        x = torch.randint(-2, 3, (case.boundaries[-1], 5)).to(dtype).requires_grad_()
        y, local_x = gcnkern.spmm(case.whole(), x), x.detach()[case.own].requires_grad_()
        local_y = gcnkern.spmm(graph, local_x)
        (y.sum() + local_y.sum()).backward()
        assert local_y.dtype is dtype and torch.equal(local_y, y[case.own])
        assert torch.equal(local_x.grad, x.grad[case.own])
    layer = GCNConv(5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = layer(local_x, graph), layer(x, case.whole())
    tolerance = 2 * torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
    torch.testing.assert_close(found, expected[case.own], rtol=0, atol=tolerance)


def on_parts_that_cancel():
    """Each rank's share of node 0's sum is beyond float16, and the whole is not."""
    senders = torch.arange(5)
    edges = torch.stack([senders, torch.zeros_like(senders)])
    x = torch.tensor([[4e4], [4e4], [-4e4], [-4e4], [3]], dtype=torch.float16)
    expected = torch.tensor([[3], [0], [0], [0], [0]], dtype=torch.float16)
    case = Case(edges, [0, 2, 4, 5])
    assert torch.equal(gcnkern.spmm(case.sharded(), x[case.own]), expected[case.own])
    terms = gcnkern.chebyshev_basis(case.sharded(), x[case.own], 2)
    assert torch.equal(terms[1], expected[case.own])
    own = x[case.own].clone().requires_grad_()
    gcnkern.spmm(case._replace(edge_index=edges.flip(0)).sharded(), own).backward(x[case.own])
    assert torch.equal(own.grad, expected[case.own])


def on_a_module_that_holds_the_graph():
    case = make_case()
    x, loaded = case.features(3), case.weights()
    for holder in (torch.nn.Parameter, torch.nn.Buffer):
        model = torch.nn.Module()
        model.weight = holder(torch.ones(case.local_edges.shape[1], 1))
        model.graph = case.sharded(model.weight)
        model.normalised = gcnkern.gcn_normalize(model.graph)
        assert model.double().graph.dtype is torch.float64
        # Only the first rank's weights change.
        is_first = case.edge_index[1] < case.boundaries[1]
        weight = torch.where(is_first, loaded, 1)
        model.load_state_dict({"weight": weight[case.received, None]})
        expected = gcnkern.spmm(case.whole(weight), x)
        assert_close(gcnkern.spmm(model.graph, x[case.own]), expected[case.own])
        with pytest.raises(RuntimeError, match="'weight' has changed"):
            gcnkern.spmm(model.normalised, x[case.own])


def on_modes():
    case = make_case("empty_first")
    layer, x = ChebConv(3, 2, 3).double(), case.features(3)
    with torch.inference_mode():
        graph = case.sharded().to(torch.float64)
        first = layer(x[case.own], graph)
    assert graph.dtype is torch.float64
    again = layer(x[case.own], graph)
    again.sum().backward()
    assert torch.equal(again, first)
    for reentrant in (False, True):
        local_x, whole_x = x[case.own].clone().requires_grad_(), x.clone().requires_grad_()
        checkpoint(layer, local_x, graph, use_reentrant=reentrant).square().sum().backward()
        layer(whole_x, case.whole()).square().sum().backward()
        assert_close(local_x.grad, whole_x.grad[case.own])


def on_weights_changed_by_one_rank():
    case = make_case()
    graph, layer, x = case.sharded(), GCNConv(3, 2).double(), case.features(3)
    weight = case.weights()
    own = weight[case.received]
    layer(x[case.own], graph, own)
    weight[case.edge_index[1] < case.boundaries[1]] *= 3
    own.copy_(weight[case.received])
    assert_close(layer(x[case.own], graph, own), layer(x, case.whole(weight))[case.own])


@pytest.mark.parametrize(
    "check",
    [
        on_gcn_options,
        on_cheb_options,
        on_second_derivatives,
        on_mixed_kernels,
        on_sparse_features,
        on_low_precision,
        on_parts_that_cancel,
        on_a_module_that_holds_the_graph,
        on_modes,
        on_weights_changed_by_one_rank,
    ],
)
def test_on_three_ranks(pool_of, check):
    pool_of(3).run(check)


def on_compile():
    case = make_case()
    layer, x = GCNConv(3, 2).double(), case.features(3)
    compiled = torch.compile(lambda x, graph: layer(x, graph).relu(), backend="eager")
    assert_close(compiled(x[case.own], case.sharded()), layer(x, case.whole()).relu()[case.own])


def test_a_compiled_model_runs_the_sharded_calls_eagerly(pool_of):
    pool_of(2).run(on_compile)


def on_subgroups():
    edges, x = make_case().edge_index, torch.randn(24, 3)
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    half, team = divmod(dist.get_rank(), 2)
    boundaries = [0, 5 + team, 24]
    low, high = boundaries[half : half + 2]
    own = edges[:, (edges[1] >= low) & (edges[1] < high)].int()
    graph = ShardedGraph.from_edge_index(own, boundaries=boundaries, group=groups[team])
    assert graph.shape == (24, 24) and graph.boundaries == tuple(boundaries)
    expected = gcnkern.spmm(gcnkern.Graph.from_edge_index(edges, num_nodes=24), x)
    assert_close(gcnkern.spmm(graph, x[low:high]), expected[low:high])
    with pytest.raises(TypeError, match="group must be a ProcessGroup that this rank is in"):
        ShardedGraph.from_edge_index(own, boundaries=boundaries, group=groups[1 - team])


def test_two_groups_shard_independently(pool_of):
    pool_of(4).run(on_subgroups)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([GCNConv(3, 6), ChebConv(6, 4, 3), GCNConv(4, 4)])

    def forward(self, x, graph):
        hidden = self.layers[1](self.layers[0](x, graph).tanh(), graph)
        return hidden + self.layers[2](hidden, graph)


def on_ddp(layout):
    case = make_case(layout)
    model, x, y = Network().double(), case.features(3), case.features(4)
    (model(x, case.whole()) - y)[:8].square().sum().div(8).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    # Tiny buckets put DDP's reductions between our exchanges. The last rank has no labels.
    parallel, graph = DistributedDataParallel(model, bucket_cap_mb=1e-5), case.sharded()
    is_labelled = (torch.arange(len(y)) < 8)[case.own]
    for _ in range(3):
        model.zero_grad()
        errors = (parallel(x[case.own], graph) - y[case.own])[is_labelled]
        (errors.square().sum() * dist.get_world_size() / 8).backward()
        for parameter, gradient in zip(model.parameters(), expected, strict=True):
            assert_close(parameter.grad, gradient)


@pytest.mark.parametrize("layout", ["even", "empty_first"])
def test_ddp_with_a_scaled_loss_gives_one_process_s_gradients(ranks, layout):
    ranks.run(on_ddp, layout)
