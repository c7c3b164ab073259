"""`gcnkern.pyg` and `accelerate` under PyG's containers, explainers and TorchScript."""

import copy
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from layer_cases import (
    adjacency,
    assert_close,
    assert_same_results,
    loopless_edges,
    messy_edges,
    twins,
    weights_for,
)

import gcnkern

pytest.importorskip("torch_geometric")

from accelerated_cases import needs_to_hetero
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import get_embeddings, get_num_hops

import gcnkern.pyg
from gcnkern.pyg import _fused, accelerate

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)")
each_layer = pytest.mark.parametrize("name, terms", [("GCNConv", ()), ("ChebConv", (3,))])


class Net(torch.nn.Module):
    def __init__(self, source=pyg, in_channels=4, cached=False):
        super().__init__()
        self.first = source.GCNConv(in_channels, 6, cached=cached)
        self.second = source.ChebConv(6, 3, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The layers whose calls ran on our kernels."""
    calls = []

    def recording(forward):
        return lambda graph, layer, *args: (calls.append(layer), forward(graph, layer, *args))[1]

    for name in ("gcn_forward", "cheb_forward"):
        monkeypatch.setattr(_fused, name, recording(getattr(_fused, name)))
    return calls


@pytest.fixture
def inputs(device):
    return torch.randn(9, 4).to(device), messy_edges(device=device)


@pytest.fixture(params=["built", "accelerated"])
def nets(request, device):
    """A model on our layers, and its equal on PyG's."""
    reference = Net().to(device)
    if request.param == "accelerated":
        return accelerate(copy.deepcopy(reference)), reference
    net = Net(gcnkern.pyg).to(device)
    net.load_state_dict(reference.state_dict())
    return net, reference


def test_accelerate_converts_in_place(device, inputs, kernel_calls):
    net = Net().to(device)
    model = torch.nn.ModuleDict({"net": net, "shared": net.first, "other": pyg.SAGEConv(4, 4)})
    modules, parameters = list(model.modules()), list(model.parameters())
    keys, expected, seen = list(model.state_dict()), net(*inputs), []
    net.first.register_forward_hook(lambda *_: seen.append(1))
    assert accelerate(accelerate(model)) is model
    assert all(a is b for a, b in zip(modules, model.modules(), strict=True))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys and type(model["other"]) is gcnkern.pyg.SAGEConv
    assert_close(net(*inputs), expected)
    assert kernel_calls == [net.first, net.second] and seen == [1]


def test_accelerate_takes_a_bare_layer_and_nothing_but_modules():
    assert type(accelerate(pyg.ChebConv(2, 2, 2))) is gcnkern.pyg.ChebConv
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got list"):
        accelerate([])


def test_subclasses_keep_their_forward_and_pygs_classes_are_left_alone(inputs, kernel_calls):
    class Mine(pyg.GCNConv):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index).tanh()

    reference = Mine(4, 2).to(inputs[0].device)
    layer = accelerate(copy.deepcopy(reference))
    assert isinstance(layer, Mine)
    assert_same_results(layer, reference, lambda conv: conv(*inputs))
    assert kernel_calls == [layer]


def test_a_base_that_comes_after_ours_keeps_its_steps(inputs):
    class Negating(pyg.MessagePassing):
        def aggregate(self, inputs, index, ptr, dim_size):
            return -super().aggregate(inputs, index, ptr, dim_size)

    class Ours(gcnkern.pyg.GCNConv, Negating):
        pass

    layer, reference = twins(Ours, pyg.GCNConv, 4, 3, bias=False, device=inputs[0].device)
    assert_close(layer(*inputs), -reference(*inputs))


@each_layer
def test_decomposed_layers_take_a_graph(device, inputs, name, terms):
    kinds = getattr(gcnkern.pyg, name), getattr(pyg, name)
    layer, reference = twins(*kinds, 4, 4, *terms, decomposed_layers=2, device=device)
    graph = gcnkern.Graph.from_edge_index(inputs[1], num_nodes=9)
    assert_close(layer(inputs[0], graph), reference(*inputs))


@pytest.mark.parametrize("cached", [False, True])
def test_a_live_optimizer_goes_on_training(device, inputs, kernel_calls, cached):
    def train(convert):
        torch.manual_seed(1)
        net = Net(in_channels=-1, cached=cached).to(device, torch.float64)
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        for step in range(4):
            if step == convert:
                accelerate(net)
            optimizer.zero_grad()
            net(inputs[0].double(), inputs[1]).square().mean().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(net.parameters())

    expected = train(None)
    assert_close(train(0), expected)
    assert_close(train(2), expected)
    assert len(kernel_calls) == 2 * (4 + 2)


@needs_to_hetero
def test_to_hetero(device, nets, kernel_calls):
    relations = [("paper", "cites", "paper"), ("paper", "follows", "paper")]
    x = {"paper": torch.randn(9, 4).to(device)}
    edges = {relation: messy_edges(device=device) for relation in relations}
    ours, theirs = (pyg.to_hetero(net, (["paper"], relations)) for net in nets)
    ours.load_state_dict(theirs.state_dict())
    for model in (ours, accelerate(copy.deepcopy(theirs))):
        assert_same_results(model, theirs, lambda net: net(x, edges)["paper"])
    assert len(kernel_calls) == 8


def hetero_conv(source):
    convs = {("a", "to", "a"): source.GCNConv(-1, 3), ("a", "by", "a"): source.ChebConv(4, 3, 2)}
    return pyg.HeteroConv(convs), lambda net, x, edges: net(
        {"a": x}, {("a", "to", "a"): edges, ("a", "by", "a"): edges.flip(0)}
    )["a"]


def sequential(source):
    steps = [
        (source.GCNConv(4, 6), "x, e -> x"),
        torch.nn.Tanh(),
        (source.ChebConv(6, 3, 3), "x, e -> x"),
    ]
    return pyg.Sequential("x, e", steps), lambda net, x, edges: net(x, edges)


def gcn_model(source):
    class Model(pyg.GCN):
        def init_conv(self, in_channels, out_channels, **kwargs):
            return source.GCNConv(in_channels, out_channels, **kwargs)

    model = (pyg.GCN if source is pyg else Model)(4, 6, 2, 3, jk="cat", improved=True)
    return model, lambda net, x, edges: net(x, edges, edges[0] + 1.0)


@pytest.mark.parametrize("container", [hetero_conv, sequential, gcn_model])
@pytest.mark.parametrize("way", ["nn", "pyg", "accelerate"])
def test_containers(device, inputs, kernel_calls, container, way):
    def build(source):
        torch.manual_seed(1)
        model, call = container(source)
        call(model.to(device), *inputs)
        return model, call

    reference, call = build(pyg)
    model = accelerate(build(pyg)[0]) if way == "accelerate" else build(getattr(gcnkern, way))[0]
    kernel_calls.clear()
    assert_same_results(model, reference, lambda net: call(net, *inputs))
    assert len(kernel_calls) == (0 if way == "nn" else 2)


def test_hops_and_embeddings(nets, inputs):
    assert get_num_hops(nets[0]) == 2
    for actual, expected in zip(*(get_embeddings(net, *inputs) for net in nets), strict=True):
        assert_close(actual, expected)


def test_gnn_explainer(device, nets, kernel_calls):
    x, edges = torch.randn(9, 4).to(device, torch.float64), loopless_edges(device=device)

    def explain(net):
        torch.manual_seed(1)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(
            net.double(), GNNExplainer(3), "phenomenon", config, "attributes", "object"
        )
        return explainer(x, edges, target=x[:, :3])

    ours, theirs = map(explain, nets)
    assert ours.edge_mask.any() and not kernel_calls
    assert_close(ours.edge_mask, theirs.edge_mask)
    assert_close(ours.node_mask, theirs.node_mask)
    assert_close(nets[0](x, edges), nets[1](x, edges))
    assert len(kernel_calls) == 2


def test_torchscript(nets, inputs, kernel_calls):
    net, reference = nets
    net.first.cached = True
    net(*inputs)
    scripted = torch.jit.script(net)
    assert_same_results(scripted, reference, lambda model: model(*inputs))
    assert len(kernel_calls) == 2
    net(*inputs)
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_stay_accelerated(nets, inputs, kernel_calls, duplicate):
    twin = duplicate(nets[0])
    assert_same_results(twin, nets[1], lambda net: net(*inputs))
    assert kernel_calls == [twin.first, twin.second]


def test_whole_graph_compilation(nets, inputs):
    targets = []

    def record(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert_close(torch.compile(nets[0], fullgraph=True, backend=record)(*inputs), nets[1](*inputs))
    assert {"gcnkern.spmm.default", "gcnkern.convolve.default"} & set(targets)


@each_layer
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_hooks_get_their_messages(device, inputs, kernel_calls, name, terms, step, when):
    layers = twins(getattr(gcnkern.pyg, name), getattr(pyg, name), 4, 3, *terms, device=device)
    seen = []

    def hook(module, arguments, *output):
        seen.append(module)
        return 2 * output[0] if output else None

    handles = [getattr(layer, f"register_{step}_{when}_hook")(hook) for layer in layers]
    assert_same_results(*layers, lambda conv: conv(*inputs))
    assert seen.count(layers[0]) == seen.count(layers[1]) > 0 and not kernel_calls
    handles[0].remove()
    layers[0](*inputs)
    assert kernel_calls == [layers[0]]


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_hooks_on_the_fused_step(inputs, when):
    x, edges = inputs
    layer, seen = gcnkern.pyg.GCNConv(4, 3).to(x.device), []
    getattr(layer, f"register_message_and_aggregate_{when}_hook")(lambda *_: seen.append(1))
    layer(x, adjacency(edges, weights_for(edges), (9, 9), torch.sparse_csr))
    assert seen == [1]


@each_layer
@pytest.mark.parametrize("aggr", ["mean", "max", "softmax", pyg.SumAggregation()], ids=str)
def test_aggregations(device, inputs, kernel_calls, name, terms, aggr):
    kinds = getattr(gcnkern.pyg, name), getattr(pyg, name)
    layers = twins(*kinds, 4, 3, *terms, aggr=aggr, device=device)
    assert_same_results(*layers, lambda conv: conv(*inputs))
    assert bool(kernel_calls) == (not isinstance(aggr, str))


def test_a_large_sum_under_float16_autocast_and_a_bias_that_broadcasts():
    reference = pyg.GCNConv(4, 8, normalize=False)
    reference.bias = torch.nn.Parameter(torch.ones(1))
    inputs = torch.ones(2, 4), torch.tensor([[0], [1]]), torch.tensor([1e5])
    with torch.autocast("cpu", torch.float16):
        out, expected = (one(*inputs) for one in (accelerate(copy.deepcopy(reference)), reference))
    assert_close(out, expected, torch.float16)


def test_a_graph_cannot_give_messages(inputs):
    layer = gcnkern.pyg.GCNConv(4, 3, aggr="max")
    with pytest.raises(TypeError, match="pass the edge list"):
        layer(inputs[0], gcnkern.Graph.from_edge_index(inputs[1]))


@pytest.mark.parametrize("given", ["graph", "matrix", "edges while lazy"])
@pytest.mark.parametrize("how", ["each", "global"])
def test_hooks_on_every_module_refuse_no_input(inputs, given, how):
    x, edges = inputs
    layer = gcnkern.pyg.ChebConv(-1, 3, 3).to(x.device)
    if given == "graph":
        edges = gcnkern.Graph.from_edge_index(edges, num_nodes=9)
    elif given == "matrix":
        edges = adjacency(edges, weights_for(edges), (9, 9), torch.sparse_csr)
    if given != "edges while lazy":
        layer(x, edges)
    register = layer.aggr_module.register_forward_hook
    if how == "global":
        register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda *_: None):
        out = layer(x, edges)
    assert_close(out, layer(x, edges))


@each_layer
def test_a_hook_on_the_aggregation_sees_an_edge_lists_sums(device, inputs, name, terms):
    layers = twins(getattr(gcnkern.pyg, name), getattr(pyg, name), 4, 3, *terms, device=device)
    for layer in layers:
        layer.aggr_module.register_forward_hook(lambda module, arguments, out: 2 * out)
    assert_same_results(*layers, lambda conv: conv(*inputs))


@pytest.mark.parametrize("weights_only", [False, True])
def test_layers_that_the_first_release_saved(weights_only):
    path = Path(__file__).parent / "layers_v1.pt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    allowed = [(pkgutil.resolve_name(name), name) for name in names if "gcnkern" not in name]
    with torch.serialization.safe_globals([gcnkern.pyg.GCNConv, gcnkern.pyg.ChebConv, *allowed]):
        stored = torch.load(path, weights_only=weights_only)
    for layer, expected in zip(stored["layers"], stored["outputs"], strict=True):
        assert_close(layer(*stored["inputs"]), expected)


def test_subclasses_of_ours_keep_their_steps(device, inputs, kernel_calls):
    class Unchanged(gcnkern.pyg.GCNConv):
        pass

    class DoubledMessages(gcnkern.pyg.GCNConv):
        def message(self, x_j, edge_weight):
            return 2 * super().message(x_j, edge_weight)

    class DoubledPropagation(gcnkern.pyg.GCNConv):
        def propagate(self, *args, **kwargs):
            return 2 * super().propagate(*args, **kwargs)

    def patched(*args, **kwargs):
        layer = gcnkern.pyg.GCNConv(*args, **kwargs)
        layer.update = lambda out: 2 * out
        return layer

    for kind, factor in (
        (DoubledMessages, 2),
        (DoubledPropagation, 2),
        (patched, 2),
        (Unchanged, 1),
    ):
        layer, reference = twins(kind, pyg.GCNConv, 4, 3, bias=False, device=device)
        assert_close(layer(*inputs), factor * reference(*inputs))
    assert kernel_calls == [layer]
