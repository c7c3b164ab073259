"""Whatever changes what PyG would compute changes an accelerated layer in the same way."""

import contextlib
import copy
import functools
import importlib
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from layer_cases import adjacency, assert_close, loopless_edges, weights_for

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, verdicts
from torch_geometric import EdgeIndex, utils
from torch_geometric import nn as pyg
from torch_geometric.nn import aggr
from torch_geometric.nn.conv import appnp, cheb_conv, gcn_conv, sage_conv, sg_conv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import OptTensor
from torch_geometric.utils import laplacian, loop

import gcnkern.pyg
from gcnkern.pyg import accelerate, report

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)"),
]


class Own(pyg.MessagePassing):
    def forward(self, x, edge_index, edge_weight):
        return self.propagate(edge_index, x=self.prepare(x), edge_weight=edge_weight)

    def prepare(self, x):
        return x.sin()

    def message(self, x_j, edge_weight):
        return edge_weight.view(-1, 1) * x_j


class Derived(pyg.GCNConv):
    def forward(self, x, edge_index, edge_weight):
        return super().forward(x, edge_index, edge_weight).tanh()


LAYERS = {
    "GCNConv": lambda: pyg.GCNConv(WIDTH, 3),
    "ChebConv": lambda: pyg.ChebConv(WIDTH, 3, 3),
    "APPNP": lambda: pyg.APPNP(4, 0.1),
    "SGConv": lambda: pyg.SGConv(WIDTH, 3, 2),
    "SAGEConv": lambda: pyg.SAGEConv(WIDTH, 3),
    "SAGEConv on a matrix": lambda: pyg.SAGEConv(WIDTH, 3),
    "GCNConv on a matrix": lambda: pyg.GCNConv(WIDTH, 3),
    "GraphConv on an EdgeIndex": lambda: pyg.GraphConv(WIDTH, 3),
    "Own": Own,
    "Derived": lambda: Derived(WIDTH, 3),
}
for build in LAYERS.values():
    build()  # PyG generates a class's propagate for the options of its first instance
SUMS = "GCNConv", "ChebConv", "APPNP", "SGConv", "Own", "Derived"
# What is changed, and the layers whose result that changes.
TARGETS = [
    (pyg.GCNConv, "forward", ["GCNConv", "Derived"]),
    (pyg.GCNConv, "message", ["GCNConv", "Derived"]),
    (pyg.GCNConv, "propagate", ["GCNConv"]),
    (pyg.GCNConv, "message_and_aggregate", ["GCNConv on a matrix"]),
    (pyg.ChebConv, "forward", ["ChebConv"]),
    (pyg.ChebConv, "__norm__", ["ChebConv"]),
    (pyg.APPNP, "forward", ["APPNP"]),
    (pyg.APPNP, "message", ["APPNP"]),
    (pyg.SAGEConv, "forward", ["SAGEConv"]),
    (pyg.SAGEConv, "message", ["SAGEConv"]),
    (pyg.SAGEConv, "message_and_aggregate", ["SAGEConv on a matrix"]),
    (pyg.GraphConv, "message_and_aggregate", ["GraphConv on an EdgeIndex"]),
    (EdgeIndex, "matmul", ["GraphConv on an EdgeIndex"]),
    *[(Own, name, ["Own"]) for name in ("forward", "prepare", "message", "propagate")],
    (Derived, "forward", ["Derived"]),
    *[(pyg.MessagePassing, name, SUMS) for name in ("aggregate", "update", "_index_select_safe")],
    (pyg.MessagePassing, "_index_select", ["GCNConv", "Own"]),
    (pyg.Aggregation, "reduce", [*SUMS, "SAGEConv"]),
    (pyg.Aggregation, "__call__", ["GCNConv", "SAGEConv"]),
    (pyg.SumAggregation, "forward", ["ChebConv", "Own"]),
    (aggr.base, "scatter", ["APPNP", "SAGEConv"]),
    (pyg.Linear, "forward", ["GCNConv", "ChebConv", "SAGEConv"]),
    (torch.nn.functional, "linear", ["GCNConv", "SAGEConv"]),
    (gcn_conv, "gcn_norm", ["GCNConv", "Derived"]),
    (appnp, "gcn_norm", ["APPNP"]),
    (sg_conv, "gcn_norm", ["SGConv"]),
    (gcn_conv, "scatter", ["GCNConv", "APPNP", "SGConv"]),
    (gcn_conv, "spmm", ["GCNConv on a matrix"]),
    (sage_conv, "spmm", ["SAGEConv on a matrix"]),
    (gcn_conv, "add_remaining_self_loops", ["GCNConv", "APPNP", "SGConv"]),
    (loop, "compute_loop_attr", ["GCNConv", "APPNP", "SGConv"]),
    (cheb_conv, "get_laplacian", ["ChebConv"]),
    (laplacian, "scatter", ["ChebConv"]),
]


def call_of(name):
    x, edges = torch.randn(NODES, WIDTH), loopless_edges().unique(dim=1).contiguous()
    weight = weights_for(edges)
    if name.endswith("matrix"):
        return lambda layer: layer(x, adjacency(edges, weight, (NODES, NODES), torch.sparse_csr))
    if name.endswith("EdgeIndex"):
        edges = EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0]
    return lambda layer: layer(x, edges, *[weight] * (name != "SAGEConv"))


def altered(function):
    def replacement(*args, **kwargs):
        out = function(*args, **kwargs)
        return (out[0], out[1] + 0.25) if isinstance(out, tuple) else out + 0.25

    return replacement


def replaced(owner, name):
    return mock.patch.object(owner, name, altered(getattr(owner, name)))


def wrapped(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(function)(altered(function)))


@contextlib.contextmanager
def recompiled(owner, name):
    """Gives the function other code, as IPython's autoreload does."""

    def calls_its_constant(*args, **kwargs):
        constant = "replaced"
        return constant(*args, **kwargs)

    function, template = getattr(owner, name), calls_its_constant.__code__
    old = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    constants = [altered(old) if one == "replaced" else one for one in template.co_consts]
    function.__code__ = template.replace(co_consts=tuple(constants))
    try:
        yield
    finally:
        function.__code__ = old.__code__


def check(name, change):
    reference, call = LAYERS[name](), call_of(name)
    early = accelerate(copy.deepcopy(reference))
    before = call(early)
    with change():
        expected = call(reference)
        assert not torch.allclose(expected, before)
        assert_close(call(early), expected)
        late = accelerate(copy.deepcopy(reference))
        assert_close(call(late), call(copy.deepcopy(reference)))
    assert torch.equal(call(early), before) and verdicts(early) == ["yes"], report(early)
    return call, late, before


@pytest.mark.parametrize("way", [replaced, wrapped, recompiled])
@pytest.mark.parametrize(
    "owner, attribute, names", TARGETS, ids=[f"{one[0].__name__}.{one[1]}" for one in TARGETS]
)
def test_classes_and_helpers(owner, attribute, names, way, monkeypatch):
    if attribute == "propagate":  # PyG notes a replacement in these when it copies a layer
        LAYERS[names[0]]()
        for noted in ("_orig_propagate", "_jinja_propagate"):
            monkeypatch.setattr(owner, noted, getattr(owner, noted))
    if way is recompiled and getattr(getattr(owner, attribute), "__closure__", True):
        way = replaced  # it has no code, or code that needs its cells
    for name in names:
        call, late, before = check(name, lambda: way(owner, attribute))
        assert_close(call(late), before)
        assert verdicts(late) == ["yes"], report(late)


@pytest.mark.parametrize("way", [replaced, wrapped])
@pytest.mark.parametrize(
    "path", ["forward", "propagate", "message", "aggregate", "update", "aggr_module.reduce"]
)
@pytest.mark.parametrize("name", ["GCNConv", "ChebConv", "APPNP", "SAGEConv"])
def test_instances(name, path, way):
    reference, call = LAYERS[name](), call_of(name)
    early, late = accelerate(copy.deepcopy(reference)), copy.deepcopy(reference)
    before, (child, _, attribute) = call(early), path.rpartition(".")
    with contextlib.ExitStack() as changes:
        for layer in (early, late, reference):
            changes.enter_context(way(layer.get_submodule(child), attribute))
        assert not torch.allclose(call(reference), before)
        for layer in (early, accelerate(late)):
            assert_close(call(layer), call(reference))
    assert torch.equal(call(early), before) and torch.equal(call(late), before)


def with_heavier_loops(code):
    return code.replace(
        co_consts=tuple(3.0 if one == 1.0 and type(one) is float else one for one in code.co_consts)
    )


OTHER_CHANGES = {
    "another of PyG's": ("Own", pyg.SumAggregation, "forward", pyg.MeanAggregation.forward),
    "a Mock": ("GCNConv", gcn_conv, "gcn_norm", mock.Mock(side_effect=altered(gcn_norm))),
    "a partial": ("SGConv", gcn_conv, "scatter", functools.partial(altered(utils.scatter))),
    "an added method": ("GCNConv", pyg.GCNConv, "update", staticmethod(torch.tanh)),
    "a constant": ("SGConv", gcn_norm, "__code__", with_heavier_loops(gcn_norm.__code__)),
}


@pytest.mark.parametrize("kind", OTHER_CHANGES)
def test_other_kinds_of_change(kind):
    @contextlib.contextmanager
    def change():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*OTHER_CHANGES[kind][1:])
            yield

    check(OTHER_CHANGES[kind][0], change)


def test_a_change_to_our_own_class(monkeypatch):
    layer, call = gcnkern.pyg.GCNConv(WIDTH, 3, bias=False), call_of("GCNConv")
    before = call(layer)
    monkeypatch.setattr(gcnkern.pyg.GCNConv, "update", lambda self, out: 2 * out)
    assert_close(call(layer), 2 * before)


def test_a_layer_that_is_built_after_a_change_is_undone():
    earlier = LAYERS["GCNConv"]()
    with replaced(pyg.GCNConv, "message"):
        accelerate(earlier)
    layer, call = gcnkern.pyg.GCNConv(WIDTH, 3), call_of("GCNConv")
    before = call(layer)
    layer.decomposed_layers, layer.update = 3, lambda out: 2 * out  # PyG's general propagate
    assert_close(call(layer), 2 * before)


@pytest.mark.parametrize("build", [gcnkern.pyg.GCNConv, lambda *a: accelerate(pyg.GCNConv(*a))])
def test_a_layer_that_is_built_under_a_change(build, monkeypatch):
    def message(self, x_j, edge_weight):
        return x_j.tanh()

    reference, call = LAYERS["GCNConv"](), call_of("GCNConv")
    monkeypatch.setattr(pyg.GCNConv, "message", message)
    layer = build(WIDTH, 3)
    layer.load_state_dict(reference.state_dict())
    assert_close(call(layer), call(reference))


def test_a_changed_default(monkeypatch):
    class Looped(Own):
        def forward(self, x, edge_index, edge_weight):
            edges, norm = gcn_norm(edge_index, edge_weight, NODES)
            return self.propagate(edges, x=x, edge_weight=norm)

    layer, call, defaults = accelerate(Looped()), call_of("Own"), gcn_norm.__defaults__
    before = call(layer)
    monkeypatch.setattr(gcn_norm, "__defaults__", (*defaults[:2], True, *defaults[3:]))
    assert not torch.allclose(call(layer), before)
    assert_close(call(layer), call(Looped()))


@pytest.mark.parametrize(
    "name, owner, attribute, verdict, reason",
    [
        ("GCNConv", pyg.GCNConv, "forward", "partly", "GCNConv.forward is not PyG's own"),
        ("ChebConv", cheb_conv, "get_laplacian", "partly", "get_laplacian is not PyG's own"),
        ("SGConv", loop, "compute_loop_attr", "partly", "compute_loop_attr is not PyG's own"),
        ("SAGEConv", pyg.Aggregation, "reduce", "no", "MeanAggregation.reduce is not PyG's own"),
        ("APPNP", aggr.base, "scatter", "no", "scatter is not PyG's own"),
        ("SAGEConv on a matrix", sage_conv, "spmm", "no", "spmm is not PyG's own"),
        ("Own", pyg.MessagePassing, "aggregate", "no", "Own.aggregate is not PyG's own"),
    ],
)
def test_the_report_names_the_change(name, owner, attribute, verdict, reason):
    layer = accelerate(LAYERS[name]())
    with wrapped(owner, attribute):
        call_of(name)(layer)
    assert verdicts(layer) == [verdict] and reason in report(layer)


def test_a_graph_is_refused_where_pygs_forward_must_run():
    layer, graph = gcnkern.pyg.GCNConv(WIDTH, 3), gcnkern.Graph.from_edge_index(loopless_edges())
    with wrapped(gcn_conv, "gcn_norm"), pytest.raises(TypeError, match="gcn_norm is not PyG's own"):
        layer(torch.randn(graph.shape[0], WIDTH), graph)


def test_a_compiled_layer_follows():
    reference, call = LAYERS["GCNConv"](), call_of("GCNConv")
    torch.compiler.reset()
    compiled = torch.compile(accelerate(copy.deepcopy(reference)), backend="eager", fullgraph=True)
    assert_close(call(compiled), call(reference))
    with replaced(gcn_conv, "scatter"):
        assert_close(call(compiled), call(reference))
    assert_close(call(compiled), call(reference))


def test_torchscript_compiles_the_code_that_is_there(monkeypatch):
    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.lin(x).cos()

    layer, x = accelerate(pyg.SGConv(WIDTH, 3)), torch.randn(NODES, WIDTH)
    monkeypatch.setattr(pyg.SGConv, "forward", forward)
    assert_close(torch.jit.script(layer)(x, loopless_edges()), layer.lin(x).cos())


def test_also_that_of_the_base_class(monkeypatch):
    def aggregate(
        self, inputs: torch.Tensor, index: torch.Tensor, ptr: OptTensor, dim_size: int | None
    ) -> torch.Tensor:
        return inputs.cos()

    reference, inputs = pyg.LGConv(), (torch.randn(NODES, WIDTH), loopless_edges())
    layer = accelerate(copy.deepcopy(reference))
    monkeypatch.setattr(pyg.MessagePassing, "aggregate", aggregate)
    assert_close(torch.jit.script(layer)(*inputs), reference(*inputs))


def test_a_users_module_that_is_edited_and_reloaded(tmp_path, monkeypatch):
    source = """if True:
        from torch_geometric.nn import MessagePassing
        from torch_geometric.nn.conv.gcn_conv import gcn_norm
        class Layer(MessagePassing):
            def forward(self, x, edge_index, weight):
                edges, norm = gcn_norm(edge_index, weight, len(x))
                return self.propagate(edges, x=x, norm=norm)
            def message(self, x_j, norm):
                return norm.view(-1, 1) * x_j
    """
    (file := tmp_path / "edited_layers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module, call = importlib.import_module("edited_layers"), call_of("Own")
    reference, layer = module.Layer(), accelerate(module.Layer())
    before = call(layer)
    file.write_text(source + "    def gcn_norm(edges, weight, nodes): return edges, weight\n")
    importlib.reload(module)
    assert not torch.allclose(call(reference), before)
    for one in (layer, accelerate(module.Layer())):
        assert_close(call(one), call(reference))


def test_changes_before_the_import_and_a_reload_of_pygs_module():
    script = """if True:
        import copy, functools, importlib, torch
        from torch_geometric import nn
        from torch_geometric.nn.conv import gcn_conv, sg_conv
        def doubled(function):
            return functools.wraps(function)(lambda *a, **k: 2 * function(*a, **k))
        changes = [(gcn_conv, "scatter"), (nn.ChebConv, "message"), (nn.MeanAggregation, "forward")]
        undo = [(owner, name, getattr(owner, name)) for owner, name in changes]
        for owner, name, function in undo:
            setattr(owner, name, doubled(function))
        from gcnkern.pyg import accelerate, report
        x, edges = torch.randn(500, 64), torch.randint(500, (2, 5000))
        def check(theirs, verdicts):
            ours = accelerate(copy.deepcopy(theirs))
            for pair in zip(ours, theirs):
                torch.testing.assert_close(*(layer(x, edges) for layer in pair))
            found = [line.split()[2] for line in report(ours).splitlines()[1:]]
            assert found == verdicts.split(), report(ours)
        layers = nn.GCNConv(64, 64), nn.SGConv(64, 2), nn.ChebConv(64, 2, 2), nn.SAGEConv(64, 2)
        model = torch.nn.ModuleList(layers)
        check(model, "partly partly no no")
        for change in undo:
            setattr(*change)
        check(model, "yes yes yes yes")
        importlib.reload(gcn_conv)
        check(model.append(gcn_conv.GCNConv(64, 2)), "yes yes yes yes yes")
        gcn_conv.GCNConv.message = doubled(gcn_conv.GCNConv.message)
        check(model, "yes yes yes yes no")
    """
    subprocess.run([sys.executable, "-c", script], check=True)
