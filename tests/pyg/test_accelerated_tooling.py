"""What a model could do before `accelerate`, it does after. And what `report` then says."""

import copy
import inspect
import io
import pickle
import re
import subprocess
import sys

import pytest
import torch
from layer_cases import assert_close, assert_same_results, loopless_edges, results
from torch.nn.utils import parametrize

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, features, needs_to_hetero, verdicts
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import OptTensor

import gcnkern
from gcnkern.pyg import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)")
on_any_size = pytest.mark.usefixtures("any_size")


class Own(pyg.MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        edges, norm = gcn_norm(edge_index, None, x.size(0), dtype=x.dtype)
        # propagate_type: (x: Tensor, norm: OptTensor)
        return self.propagate(edges, x=x, norm=norm)

    def message(self, x_j: Tensor, norm: OptTensor) -> Tensor:
        return x_j if norm is None else norm.view(-1, 1) * x_j


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sage, self.sg = pyg.SAGEConv(WIDTH, WIDTH), pyg.SGConv(WIDTH, WIDTH, 2)
        self.appnp, self.own = pyg.APPNP(4, 0.1), Own()
        self.graph, self.other = pyg.GraphConv(WIDTH, WIDTH), pyg.LEConv(WIDTH, 2)
        self.dropout = torch.nn.Dropout(0.0)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.sg(self.dropout(self.sage(x, edge_index)), edge_index)
        x = self.own(self.appnp(x, edge_index), edge_index)
        return self.other(self.graph(x, edge_index), edge_index)


EXPECTED = ["yes"] * 5 + ["no"]


@pytest.fixture
def inputs(device):
    return features(device=device), loopless_edges(device=device)


@pytest.fixture
def nets(any_size, device):
    reference = Net().to(device, torch.float64)
    return accelerate(copy.deepcopy(reference), dropout=True), reference


def assert_accelerated(net, reference, inputs):
    assert_same_results(net, reference, lambda model: model(*inputs), inputs[:1])
    assert verdicts(net) == EXPECTED


def saved_and_loaded(net):
    torch.save(net, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def pickled_as_text(net):
    return pickle.loads(pickle.dumps(net, protocol=0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, saved_and_loaded, pickled_as_text])
def test_copies(nets, inputs, duplicate):
    nets[0](*inputs)
    assert_accelerated(duplicate(nets[0]), nets[1], inputs)
    assert repr(nets[0]) == repr(nets[1]) and list(nets[0].state_dict()) == list(
        nets[1].state_dict()
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, pickled_as_text])
@pytest.mark.parametrize("name", ["GCNConv", "GraphConv", "SGConv"])
def test_a_copy_by_type(any_size, name, duplicate):
    reference = getattr(pyg, name)(WIDTH, 2)
    layer = type(accelerate(copy.deepcopy(reference)))(WIDTH, 2)
    reference.load_state_dict(layer.state_dict())
    twin, inputs = duplicate(layer), (torch.randn(NODES, WIDTH), loopless_edges())
    assert_close(twin(*inputs), reference(*inputs))
    assert type(twin) is type(layer) and verdicts(twin) == ["yes"]


def test_a_new_process_loads_a_pickle(tmp_path):
    model = torch.nn.ModuleList([pyg.TAGConv(64, 2), pyg.LGConv(), pyg.SAGEConv(64, 2)])
    model[1].explain = True
    model[1].explain = False
    x, edges = torch.randn(500, 64), torch.randint(500, (2, 5000))
    expected = [layer(x, edges).detach() for layer in model]
    (tmp_path / "model").write_bytes(pickle.dumps((accelerate(model), x, edges, expected)))
    script = """if True:
        import pickle, torch
        model, x, edges, expected = pickle.load(open("model", "rb"))
        torch.testing.assert_close([layer(x, edges) for layer in model], expected)
        from gcnkern.pyg import report
        assert report(model).count("yes") == 3, report(model)
    """.replace('"model"', repr(str(tmp_path / "model")))
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("ask", [inspect.signature, inspect.getfullargspec])
def test_a_model_can_ask_what_its_layers_take(ask):
    layer = pyg.GraphConv(WIDTH, WIDTH)
    expected = ask(layer.forward)
    assert ask(accelerate(layer).forward) == expected


def test_torchscript(nets, inputs):
    scripted = torch.jit.script(nets[0])
    assert_same_results(scripted, nets[1], lambda model: model(*inputs))
    assert_accelerated(*nets, inputs)


def test_torchscript_of_overloads_and_of_a_local_class():
    factor = torch.tanh

    class Local(pyg.MessagePassing):
        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            # propagate_type: (x: Tensor)
            return factor(self.propagate(edge_index, x=x))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.local, self.fa = Local(), pyg.FAConv(WIDTH)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.fa(self.local(x, edge_index), x, edge_index)

    model, inputs = Model(), (torch.randn(NODES, WIDTH), loopless_edges())
    expected = model(*inputs)
    assert_close(torch.jit.script(accelerate(model))(*inputs), expected)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_compilation(any_size, fullgraph):
    reference, inputs = Net().double(), (features(), loopless_edges())
    net = accelerate(copy.deepcopy(reference))
    torch.compiler.reset()
    compiled = torch.compile(net, fullgraph=fullgraph, backend="eager")
    assert_close(compiled(*inputs), reference(*inputs))
    assert "only compiled" in report(net)
    assert_accelerated(net, reference, inputs)


def test_each_layer_compiles_on_its_own(any_size):
    x, edges = features(), loopless_edges()
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in (pyg.SimpleConv(), pyg.LGConv(), pyg.GINConv(torch.nn.Identity())):
            expected = layer(x, edges)
            compiled = torch.compile(accelerate(layer), fullgraph=True, backend="eager")
            assert_close(compiled(x, edges), expected)


def test_export_and_trace(any_size):
    reference, inputs = pyg.GraphSAGE(WIDTH, 3, 2), (torch.randn(NODES, WIDTH), loopless_edges())
    net, others = accelerate(copy.deepcopy(reference)), (inputs[0].cos(), loopless_edges())
    for program in (torch.export.export(net, inputs).module(), torch.jit.trace(net, inputs)):
        assert_close(program(*others), reference(*others))


def test_func_and_double_backward(nets, inputs):
    x, edges = inputs

    def second(net):
        (slope,) = torch.autograd.grad(net(x, edges).sin().sum(), x, create_graph=True)
        return slope

    assert_same_results(*nets, second, [x])
    assert_close(*(torch.func.grad(lambda x, net=net: net(x, edges).sum())(x) for net in nets))
    assert "torch.func" in report(nets[0])


@on_any_size
@pytest.mark.parametrize("when", ["before", "after"])
@needs_to_hetero
def test_to_hetero_on_bipartite_relations(device, when):
    metadata = ["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
    x = {"a": features(7, 4, device=device), "b": features(5, 3, device=device)}
    edges = {relation: torch.randint(5, (2, 12)).to(device) for relation in metadata[1]}

    def build(before=lambda net: net, after=lambda net: net):
        torch.manual_seed(1)
        net = after(pyg.to_hetero(before(pyg.GraphSAGE(-1, 4, 2)), metadata))
        net.to(device, torch.float64)(x, edges)
        return net

    net = build(**{when: accelerate})
    assert_same_results(net, build(), lambda model: model(x, edges)["b"], x.values())
    assert verdicts(net) == ["yes"] * 6


@on_any_size
def test_an_explainer_gets_its_messages(inputs):
    reference = pyg.GIN(WIDTH, 3, 2).to(inputs[0])

    def explain(net):
        torch.manual_seed(1)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(net, GNNExplainer(3), "phenomenon", config, None, "object")
        return explainer(inputs[0].detach(), inputs[1], target=inputs[0].detach()[:, :3]).edge_mask

    net = accelerate(copy.deepcopy(reference))
    assert_close(explain(net), explain(reference))
    assert "explainer" in report(net)
    # PyG leaves a `propagate` on each layer that it has explained.
    for model in (net, accelerate(reference)):
        model(*inputs)
        assert verdicts(model) == ["yes", "yes"]


@on_any_size
@pytest.mark.parametrize("kind", [pyg.LGConv, lambda: pyg.APPNP(4, 0.1)])
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate", "aggr_module", "all"])
def test_hooks_see_real_tensors(inputs, step, kind):
    layer, seen = accelerate(kind()), []

    def hook(module, arguments, output):
        seen.append({type(output), *map(type, arguments)})

    if step == "all":
        register = torch.nn.modules.module.register_module_forward_hook
    elif step == "aggr_module":
        register = layer.aggr_module.register_forward_hook
    else:
        register = getattr(layer, f"register_{step}_forward_hook")
    with register(hook):
        out = layer(*inputs)
    assert seen and not any("Lazy" in kind.__name__ for kinds in seen for kind in kinds)
    assert verdicts(layer) == ["no"] and "hook" in report(layer)
    assert_close(layer(*inputs), out)
    assert verdicts(layer) == ["yes"]


@on_any_size
def test_sage_conv_and_subclasses_of_it(inputs):
    class Halved(gcnkern.pyg.SAGEConv):
        def message(self, x_j):
            return x_j / 2

    def build(kind, aggr):
        torch.manual_seed(1)
        return kind(WIDTH, 3, aggr, root_weight=False, bias=False).to(inputs[0])

    for aggr in ("mean", "max", "median"):
        reference = build(pyg.SAGEConv, aggr)
        expected = results(reference, lambda layer: layer(*inputs), ())
        for kind, factor in ((gcnkern.pyg.SAGEConv, 1), (Halved, 2)):
            layer = build(kind, aggr)
            assert_close(factor * layer(*inputs), expected[0])
            assert verdicts(layer) == ["no" if aggr == "median" else "yes"]
    assert gcnkern.SAGEConv is gcnkern.nn.SAGEConv


@pytest.mark.parametrize("name", ["SAGEConv", "TAGConv", "GIN"])
def test_large_float32_inputs_use_our_dense_kernel(name):
    x, edges = features(4200, 64, dtype=torch.float32), torch.randint(4200, (2, 2**14))
    reference = getattr(pyg, name)(64, 8, *[1] * (name == "GIN"))
    reference(x, edges)
    layer = accelerate(copy.deepcopy(reference))
    for model in (layer, saved_and_loaded(layer)):
        assert_same_results(model, reference, lambda net: net(x, edges), [x])
        assert verdicts(model) == ["yes"]
        assert re.search("F.linear +function +(yes|partly)", report(model))


def test_the_report_at_the_real_thresholds():
    class Twice(pyg.SimpleConv):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) + super().forward(x, edge_index[:, :10])

    layers = {
        "gin": pyg.GINConv(torch.nn.Identity()),
        "gcn": pyg.GCNConv(64, 2),
        "twice": Twice(),
        "edge": pyg.EdgeConv(torch.nn.Identity()),
        "softmax": pyg.SAGEConv(64, 2, "softmax"),
        "narrow": pyg.LGConv(),
        "cached": pyg.SGConv(64, 2, cached=True),
        "parametrized": pyg.GCNConv(64, 2),
        "unused": pyg.LGConv(),
    }
    parametrize.register_parametrization(layers["parametrized"], "bias", torch.nn.Identity())
    model = accelerate(torch.nn.ModuleDict(layers))
    model["late"] = pyg.LGConv()
    x, edges = torch.randn(500, 64), torch.randint(500, (2, 2**14))
    for name in (*list(layers)[:-1], "cached"):
        model[name](x[:, :2] if name == "narrow" else x, edges)
    rows = [" ".join(line.split()) for line in report(model).splitlines()]
    assert rows == [
        "Layer Class Kernels Why not",
        "gin GINConv yes",
        "gcn GCNConv yes",
        "twice Twice partly too small to gain (plain sum): 10 edges of width 64",
        "edge EdgeConv no the kernels do not know this message under this aggregation",
        "softmax SAGEConv no aggr='softmax' is not a sum, mean, max or min",
        "narrow LGConv no too small to gain (plain sum): 16384 edges of width 2",
        "cached SGConv no it reached no gather or spmm of PyG's",
        "parametrized ParametrizedGCNConv no it was parametrized before accelerate was called",
        "unused LGConv no it has not been called, or only compiled or scripted",
        "late LGConv no accelerate has not converted it",
    ]


@on_any_size
def test_torch_sparse_tensors_by_their_methods(inputs):
    """torch_sparse is a compiled package, so this stands in for its SparseTensor."""
    x, edges = inputs
    weight = features(edges.shape[1], device=x.device)

    class Matrix:
        def coo(self):
            return edges[1], edges[0], weight

        def sparse_sizes(self):
            return NODES, NODES

    class Fused(pyg.SimpleConv):
        def propagate(self, edge_index, x, **kwargs):
            if isinstance(edge_index, Matrix):
                return self.message_and_aggregate(edge_index, x)
            return super().propagate(edge_index, x=x, **kwargs)

    reference, layer = pyg.SimpleConv("mean"), accelerate(Fused("mean"))
    ours = results(layer, lambda conv: conv(x, Matrix()), [x, weight])
    theirs = results(reference, lambda conv: conv(x, edges, weight), [x, weight])
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)
