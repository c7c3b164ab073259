"""A Graph in a module moves with it, and never answers from weights that it no longer has."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from layer_cases import assert_close, loopless_edges
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gcnkern
from gcnkern import Graph
from gcnkern._graph.graph import matrix_of

EDGES = 24
# The module's tensor, and the edge weights in it.
FORMS = {
    "vector": ((EDGES,), lambda w: w),
    "column": ((EDGES, 1), lambda w: w),
    "flattened": ((EDGES, 1), lambda w: w.view(-1)),
    "one column of two": ((EDGES, 2), lambda w: w[:, 1]),
    "one for all": ((), lambda w: w.expand(EDGES)),
}


class Model(nn.Module):
    def __init__(self, edges, kind="parameter", form="vector", finish=lambda graph: graph):
        super().__init__()
        w = torch.rand(FORMS[form][0], device=edges.device) + 0.5
        if kind == "buffer":
            self.register_buffer("w", w)
        else:
            self.w = nn.Parameter(w, requires_grad=kind == "parameter")
        self.edges, self.form = edges, form
        self.graph = finish(Graph.from_edge_index(edges, FORMS[form][1](self.w), 9))

    def forward(self, x):
        return gcnkern.spmm(self.graph, x)


def assert_reads_its_own(model):
    w, edges = model.w, model.edges
    x = torch.randn(9, 3, dtype=w.dtype, device=w.device)
    weight = FORMS[model.form][1](w).reshape(-1, 1)
    found, expected = model(x), torch.zeros_like(x).index_add(0, edges[1], weight * x[edges[0]])
    assert_close(found, expected)
    assert found.requires_grad == w.requires_grad
    if w.requires_grad:
        assert_close(*(torch.autograd.grad(y.sin().sum(), w)[0] for y in (found, expected)))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(model, **options):
    model.load_state_dict({"w": torch.rand_like(model.w)}, strict=True, **options)
    return model


def reassigned(model):
    new = torch.rand_like(model.w)
    model.w = nn.Parameter(new) if isinstance(model.w, nn.Parameter) else new
    return model


def averaged(model):
    average = AveragedModel(model, use_buffers=True)
    for _ in range(2):
        average.update_parameters(loaded(model))
    return average.module


CHANGES = {
    "double": nn.Module.double,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "load": loaded,
    "load by assignment": lambda model: loaded(model, assign=True),
    "assignment": reassigned,
    "average": averaged,
    "unfreeze": lambda model: model.requires_grad_(),
    "through meta": lambda model: loaded(model.to("meta").to_empty(device=model.edges.device)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["parameter", "frozen", "buffer"])
def test_it_reads_the_modules_weights(kind, form, change, device):
    model = Model(loopless_edges(device=device), kind, form)
    assert_reads_its_own(model)
    changed = CHANGES[change](model)
    assert_reads_its_own(changed)
    changed.w.data.mul_(2)
    assert_reads_its_own(changed)
    assert_reads_its_own(loaded(copy.deepcopy(changed).double()))
    assert_reads_its_own(model)
    assert list(changed.state_dict()) == ["w"]


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_functional_call_swaps_the_weights(kind, device):
    model, x = Model(loopless_edges(device=device), kind, "column"), torch.randn(9, 3).to(device)
    assert_close(torch.func.functional_call(model, {"w": 2 * model.w}, x), 2 * model(x))


def test_an_ensemble_runs_through_a_copy_on_the_meta_device():
    edges, x = loopless_edges(), torch.randn(9, 3)
    models = [Model(edges), Model(edges)]
    base, (weights, _) = copy.deepcopy(models[0]).to("meta"), torch.func.stack_module_state(models)
    found = torch.vmap(lambda one: torch.func.functional_call(base, one, x))(weights)
    assert_close(found, torch.stack([model(x) for model in models]))


def test_a_parametrization_reaches_the_graph():
    model = Model(loopless_edges())
    nn.utils.parametrize.register_parametrization(model, "w", nn.Softplus())
    assert_close(model.graph.edge_weight, model.w)


def test_the_weights_may_be_anywhere_in_the_model():
    edges, w = loopless_edges(), torch.rand(EDGES)
    graph = Graph.from_edge_index(edges, w, 9)

    def holding(name, value):
        module = nn.Module()
        module.register_buffer(name, value) if value is w else setattr(module, name, value)
        return module

    parent, child, later = holding("w", w), holding("graph", graph), holding("graph", graph)
    parent.child, child.child = holding("graph", graph), holding("w", w)
    later.register_buffer("w", w)
    siblings = nn.Sequential(holding("graph", graph.t()), holding("w", w))
    for model in map(copy.deepcopy, (parent, child, later, siblings)):
        (name,) = model.double().state_dict()
        model.load_state_dict({name: 3 * w})
        (held,) = (module for module in model.modules() if isinstance(module, Graph))
        assert torch.equal(held.edge_weight, (3 * w).double())
    assert torch.equal(graph.edge_weight, w)


def test_it_moves_with_its_module_and_leaves_the_original(device):
    graph = gcnkern.gcn_normalize(Graph.from_edge_index(loopless_edges(), num_nodes=9))
    model, other, x = nn.Module(), nn.Module(), torch.randn(9, 3)
    model.graph = other.graph = graph
    assert model.to("meta").graph.device.type == "meta"
    model.to_empty(device=device).double()
    assert (model.graph.dtype, model.graph.device.type) == (torch.float64, device.type)
    assert_close(gcnkern.spmm(model.graph, x.to(device)).cpu(), gcnkern.spmm(graph, x))
    for unmoved in (graph, other.graph):
        assert (unmoved.dtype, unmoved.device.type) == (torch.float32, "cpu")
    assert model.half().graph.dtype is torch.float32 and not model.state_dict()


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
@pytest.mark.parametrize("finish", [gcnkern.gcn_normalize, lambda g: g.to(torch.float64)])
@pytest.mark.parametrize("change", [loaded, reassigned, lambda model: model.w.data.add_(1)])
def test_a_graph_computed_from_weights_that_changed_is_refused(kind, finish, change, device):
    model = Model(loopless_edges(device=device), kind, finish=finish)
    x = torch.randn(9, 3, device=device)
    expected = model(x)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model = copy.deepcopy(model).double()
    assert_close(model(x), expected)
    change(model)
    with pytest.raises(
        RuntimeError, match="'w' has changed since this Graph.*build the Graph again"
    ):
        model(x)
    model.graph = finish(Graph.from_edge_index(model.edges, model.w, 9))
    assert not torch.equal(model(x), expected)


def test_a_function_of_the_weights_is_refused_likewise():
    model, x = Model(loopless_edges()), torch.randn(9, 3)
    model.graph = Graph.from_edge_index(model.edges, model.w.sigmoid(), 9)
    assert_close(copy.deepcopy(model)(x), model(x))
    for changed in (loaded(copy.deepcopy(model)), loaded(model)):
        with pytest.raises(RuntimeError, match="'w' has changed"):
            changed(x)


def test_other_edges_in_a_state_dict_are_refused(device):
    model, x = nn.Module(), torch.randn(9, 3, device=device)
    model.register_buffer("edges", loopless_edges(device=device))
    model.graph = Graph.from_edge_index(model.edges, num_nodes=9)
    own, expected = copy.deepcopy(model.state_dict()), gcnkern.spmm(model.graph, x)
    model.load_state_dict({"edges": loopless_edges()})
    with pytest.raises(RuntimeError, match="'edges' has changed"):
        gcnkern.spmm(model.graph, x)
    model.load_state_dict(own)
    assert torch.equal(gcnkern.spmm(model.graph, x), expected)


def test_nothing_piles_up_or_outlives_the_module():
    model, x = Model(loopless_edges()), torch.randn(9, 3)
    gc.disable()
    try:
        for _ in range(5):
            model.graph = Graph.from_edge_index(model.edges, model.w, 9)
        assert len(model._load_state_dict_post_hooks) == 1
        graph, expected, gone = model.graph, model(x), weakref.ref(model)
        del model
        assert gone() is None
    finally:
        gc.enable()
    assert torch.equal(gcnkern.spmm(graph, x), expected)
    assert torch.equal(gcnkern.spmm(saved_and_loaded(graph), x), expected)


def test_a_column_of_weights_holds_no_autograd_node():
    """One from before a CUDA graph's capture would tie the capture to another stream."""
    weight = torch.rand(EDGES, 1, requires_grad=True)
    graph, x = Graph.from_edge_index(loopless_edges(), weight, 9), torch.randn(9, 3)
    results = [gcnkern.spmm(graph, x) for _ in range(2)]
    first, second = (result.grad_fn.next_functions for result in results)
    assert not {node for node, _ in first if node} & {node for node, _ in second}
    twin, own = copy.deepcopy((graph, weight))
    assert torch.autograd.grad(gcnkern.spmm(twin, x).sum(), own)[0].shape == (EDGES, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["compile", "export", "strict export", "jit.trace"])
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_traced_model_reads_its_weights_too(tool, kind):
    model, x = Model(loopless_edges(), kind, "column"), torch.randn(9, 3)
    if tool == "compile":
        traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif tool == "jit.trace":
        traced = torch.jit.trace(model, x, check_trace=False)
    else:
        traced = torch.export.export(model, (x,), strict=tool != "export").module()
    expected = 2 * traced(x)
    (w,) = traced.state_dict(keep_vars=True).values()
    w.data.mul_(2)
    assert_close(traced(x), expected)
    assert kind == "buffer" or torch.autograd.grad(traced(x).sum(), w)[0].any()


def with_buffers(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[:, None], torch.detach])
def test_a_buffer_may_itself_be_a_view(view, mode):
    with mode():
        table, new = torch.rand(EDGES, 2), torch.rand(EDGES)
        model = with_buffers(other=table[:, 0], w=table[:, 1])
        model.graph = Graph.from_edge_index(loopless_edges(), view(model.w), 9)
        model.load_state_dict({"w": new, "other": 2 * new})
        assert torch.equal(model.graph.edge_weight, new)


def test_a_parameters_initial_or_detached_values_stay_fixed():
    model, initial = nn.Module(), torch.rand(EDGES)
    model.w, expected = nn.Parameter(initial), initial.clone()
    model.graphs = nn.ModuleList(
        Graph.from_edge_index(loopless_edges(), weight, 9) for weight in (initial, model.w.detach())
    )
    for graph in loaded(model).graphs:
        assert torch.equal(graph.edge_weight, expected) and not graph.edge_weight.requires_grad


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("learns", [False, True])
def test_a_sparse_tensor_that_changed_is_refused(layout, learns):
    dense, x = torch.rand(9, 9).triu(), torch.randn(9, 3)
    sparse = dense.to_sparse(layout=layout)
    model = with_buffers(adjacency=sparse)
    if learns:
        model.adjacency = nn.Parameter(sparse)
    model.graph = Graph.from_torch(model.adjacency)
    assert_close(gcnkern.spmm(pickle.loads(pickle.dumps(model)).graph, x), dense @ x)
    model.load_state_dict({"adjacency": (2 * dense).to_sparse(layout=layout)})
    with pytest.raises(RuntimeError, match="'adjacency' has changed"):
        gcnkern.spmm(model.graph, x)


def test_a_graph_taken_from_a_module_still_reads_that_module():
    model = Model(loopless_edges(), "buffer")
    model.layer = nn.Module()
    model.layer.graph, model.layer.normalized = model.graph, gcnkern.gcn_normalize(model.graph)
    for changed in (reassigned(copy.deepcopy(model)), loaded(model)):
        assert torch.equal(changed.layer.graph.edge_weight, changed.w)
        for graph in (changed.layer.normalized, nn.ModuleList([changed.layer.normalized])[0]):
            with pytest.raises(RuntimeError, match="'w' has changed"):
                gcnkern.spmm(graph, torch.randn(9, 3))


def test_the_module_may_let_go_of_its_tensors():
    model, x = with_buffers(edges=loopless_edges(), w=torch.rand(EDGES)), torch.randn(9, 3)
    model.graph = Graph.from_edge_index(model.edges, model.w, 9)
    expected, model.edges = gcnkern.spmm(model.graph, x), None
    del model.w
    model.load_state_dict({})
    assert torch.equal(gcnkern.spmm(copy.deepcopy(model).graph, x), expected)


def test_it_opens_under_weights_only():
    file = io.BytesIO()
    torch.save(Model(loopless_edges(), "buffer", "one column of two"), file)
    with torch.serialization.safe_globals([Model]):
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_reads_its_own(loaded(model))


def test_the_edges_come_back_from_the_meta_device():
    model, graph = nn.Linear(3, 3), Graph.from_edge_index(loopless_edges(), torch.rand(EDGES))
    model.graph, state = graph, model.state_dict()
    twin = copy.deepcopy(model.to("meta")).to_empty(device="cpu")
    model.load_state_dict(state, assign=True)
    for one in (model, twin):
        assert torch.equal(one.graph.edge_weight, graph.edge_weight)


class WithDefault(nn.Module):
    graph = None


class WithProperty(nn.Module):
    held = None
    graph = property(lambda self: self.held, lambda self, graph: setattr(self, "held", graph))


@pytest.mark.parametrize("kind", [WithDefault, WithProperty])
def test_an_attribute_of_the_class_does_not_hide_it(kind):
    model = kind()
    model.graph = Graph.from_edge_index(loopless_edges())
    assert copy.deepcopy(model).double().graph.dtype is torch.float64
    model.graph = None
    assert model.graph is None


@pytest.mark.filterwarnings("ignore")
def test_programs_that_go_through_a_modules_children():
    chain, linear, x = nn.Sequential(nn.ReLU()), nn.Linear(3, 3), torch.randn(9, 3)
    chain.graph = linear.graph = Graph.from_edge_index(loopless_edges())
    assert torch.equal(chain(x), x.relu())
    assert torch.equal(torch.jit.script(linear)(x), linear(x))


def test_other_modules_may_be_of_any_kind():
    model, odd = Model(loopless_edges()), nn.LazyLinear(2)
    odd.modules = odd.named_parameters = odd.named_buffers = ["taken"]
    odd.register_buffer("blocks", torch.ones(2, 2, 2).to_sparse(2))
    model.odd = odd
    assert_reads_its_own(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_refuses_weights_that_changed_too():
    model, x = Model(loopless_edges(), "buffer", finish=gcnkern.gcn_normalize), torch.randn(9, 3)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), model(x))
    model.w.add_(1)
    with pytest.raises(RuntimeError, match="'w' has changed"):
        compiled(x)


def test_a_graph_may_be_given_to_a_layer_of_the_finished_model():
    model = with_buffers(w=torch.rand(EDGES))
    model.blocks = nn.Sequential(nn.Module())
    model.double()
    model.blocks[0].graph = Graph.from_edge_index(loopless_edges(), model.w, 9)
    for changed in (loaded(copy.deepcopy(model)), loaded(model)):
        assert torch.equal(changed.blocks[0].graph.edge_weight, changed.w)


def test_layers_that_hold_one_graph_save_its_edges_once():
    graph, layers = Graph.from_edge_index(torch.randint(99, (2, 9000))), [nn.ReLU(), nn.ReLU()]
    layers[0].graph = layers[1].graph = graph
    assert len(pickle.dumps(layers)) < 1.1 * len(pickle.dumps(graph))
    for first, second in (copy.deepcopy(layers), saved_and_loaded(layers)):
        assert matrix_of(first.graph).pattern is matrix_of(second.graph).pattern
        assert torch.equal(second.graph.edge_index, graph.edge_index)
