"""Whatever a user's layer does with its x_j, the results are PyG's."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from layer_cases import adjacency, assert_close, messy_edges
from torch.utils.checkpoint import checkpoint

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, compare, features, verdicts
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter, spmm

from gcnkern.pyg import accelerate, report

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)"),
]


class Given(pyg.MessagePassing):
    """Its message is `rule(x_j, w)`."""

    def __init__(self, rule, **kwargs):
        super().__init__(**kwargs)
        self.rule = rule

    def forward(self, x, edge_index, w=None, size=None):
        return self.propagate(edge_index, x=x, w=w, size=size)

    def message(self, x_j, w):
        return self.rule(x_j, w)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def squared(x):
    return x * x


def doubled_in_place(x):
    return x.mul_(2)


def scripted(function, x):
    return torch.jit.script(function)(x)


def edits_after_the_product(x_j, w):
    w = w.detach().clone()
    product = w * x_j.detach()
    w.zero_()
    return product + x_j


def edits_x_j_after_the_product(x_j, w):
    product = x_j * w.detach()
    x_j.add_(1)
    return product


def edits_the_weights_after_the_product(x_j, w):
    w = w.detach().clone()
    product = w * x_j
    w.data.zero_()
    return product


def edits_and_returns_x_j(x_j, w):
    x_j[:, 0] = 1
    x_j[:, 1].mul_(3)
    return x_j


def edits_before_a_function(x_j, w):
    x_j.tanh_()
    return Cube.apply(x_j)


def multiplies_without_gradients(x_j, w):
    with torch.no_grad():
        product = x_j * w
    return product + w


def looks_without_gradients(x_j, w):
    with torch.no_grad():
        scale = x_j.abs().max()
    return x_j / scale


def asks_questions(x_j, w):
    assert isinstance(x_j, torch.Tensor) and torch.is_tensor(x_j) and x_j.requires_grad
    assert x_j.shape == x_j.size() == (len(x_j), WIDTH) == (w.shape[0], x_j.size(-1))
    assert (x_j.dim(), x_j.dtype, x_j.device) == (2, w.dtype, w.device)
    return x_j


def hooks_the_gradient(x_j, w):
    x_j.register_hook(lambda grad: 2 * grad)
    return x_j


def writes_into_it(x_j, w):
    with torch.no_grad():
        torch.mul(x_j, w, out=x_j)
    return x_j


WEIGHTED_SUMS = {
    "plain": lambda x_j, w: x_j,
    "left": lambda x_j, w: w * x_j,
    "right": lambda x_j, w: x_j * w,
    "functions": lambda x_j, w: torch.mul(w, x_j).mul(w.cos()).div(w + 1),
    "quotient": lambda x_j, w: x_j / w,
    "numbers": lambda x_j, w: 2 * x_j * 0.3 / 7,
    "one weight": lambda x_j, w: w.mean() * x_j * w[:1],
    "integers": lambda x_j, w: x_j * (4 * w).long(),
    "mask": lambda x_j, w: x_j * (w > 1),
    "narrower weights": lambda x_j, w: x_j * w.float(),
    "unused product": lambda x_j, w: (x_j * w, x_j * w.sin())[1],
    "each channel": lambda x_j, w: x_j * w[:WIDTH, 0],
    "questions": asks_questions,
}
OTHER_MESSAGES = {
    "twice": lambda x_j, w: w * x_j + x_j,
    "square": lambda x_j, w: x_j * x_j,
    "two products": lambda x_j, w: (w * x_j) * (x_j * 2),
    "weights from x_j": lambda x_j, w: x_j * x_j.norm(dim=1, keepdim=True),
    "new axis": lambda x_j, w: x_j * w[None],
    "inverse": lambda x_j, w: w / x_j,
    "rounded": lambda x_j, w: torch.div(x_j, w, rounding_mode="floor") + x_j,
    "in place": lambda x_j, w: x_j.mul_(w),
    "in a list": lambda x_j, w: torch.cat([x_j, w * x_j], 1),
    "by keyword": lambda x_j, w: torch.add(input=w, other=x_j),
    "slice": lambda x_j, w: x_j[:, :2],
    "module": lambda x_j, w: torch.nn.functional.dropout(x_j),
    "numpy": lambda x_j, w: x_j * float(np.asarray(x_j.detach().cpu()).sum()),
    "list": lambda x_j, w: x_j * x_j.tolist()[0][0],
    "text": lambda x_j, w: x_j * len(repr(x_j.detach())),
    "pickle": lambda x_j, w: x_j + pickle.loads(pickle.dumps(x_j)).detach(),
    "function": lambda x_j, w: Cube.apply(x_j) + x_j,
    "function of a product": lambda x_j, w: Cube.apply(w * x_j),
    "checkpoint": lambda x_j, w: checkpoint(torch.sin, w * x_j, use_reentrant=False),
    "vmap": lambda x_j, w: torch.vmap(torch.sin)(x_j),
    "script": lambda x_j, w: scripted(squared, w * x_j) + x_j,
    "script in place": lambda x_j, w: scripted(doubled_in_place, x_j) + x_j,
    "product in a checkpoint": lambda x_j, w: checkpoint(
        lambda a: (a * w).sin(), x_j, use_reentrant=False
    ),
    "compiled": torch.compile(lambda x_j, w: x_j * w, backend="eager", fullgraph=True),
    "compiled out of sight": lambda x_j, w: torch.compile(squared, backend="aot_eager")(x_j),
    **{
        rule.__name__: rule
        for rule in (
            edits_after_the_product,
            edits_x_j_after_the_product,
            edits_and_returns_x_j,
            edits_before_a_function,
            multiplies_without_gradients,
            looks_without_gradients,
            hooks_the_gradient,
            writes_into_it,
        )
    },
}


@pytest.fixture
def inputs(device):
    edges = messy_edges(device=device).unique(dim=1)
    weight = (torch.rand(edges.shape[1], 1, dtype=torch.float64) + 0.5).to(device)
    return features(device=device), edges, weight.requires_grad_()


def verdict(reference, x, edges, w=None, **kwargs):
    leaves = [one for one in (*(x if isinstance(x, tuple) else [x]), w) if one is not None]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    return verdicts(compare(reference, lambda layer: layer(x, edges, w, **kwargs), leaves))[0]


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("rule", WEIGHTED_SUMS)
def test_weighted_sums_run_on_the_kernels(inputs, rule, aggr):
    if (rule, aggr) == ("mask", "max"):
        inputs = inputs[0], inputs[1], inputs[2].detach() + 1  # zeros would tie
    layer = Given(WEIGHTED_SUMS[rule], aggr=aggr)
    if rule == "narrower weights":
        inputs = *inputs[:2], inputs[2].detach()  # its gradient is rounded to float32
    assert verdict(layer, *inputs) == "yes"


@pytest.mark.parametrize("rule", OTHER_MESSAGES)
def test_other_messages_get_a_real_tensor(inputs, rule):
    assert verdict(Given(OTHER_MESSAGES[rule]), *inputs) == "no"


def test_weights_edited_after_the_product(inputs):
    layer = Given(edits_the_weights_after_the_product)
    assert_close(accelerate(copy.deepcopy(layer))(*inputs), layer(*inputs))


def test_complex_weights(inputs):
    x, edges, w = inputs
    assert verdict(Given(torch.mul), x, edges, w.detach() * 1j) == "no"


def test_as_many_channels_as_edges(device):
    edges = messy_edges(device=device)
    x, w = features(NODES, edges.shape[1], device=device), features(edges.shape[1], device=device)
    assert verdict(Given(torch.mul), x, edges, w) == "yes"
    assert verdict(Given(lambda x_j, w: x_j * w[:, None]), x, edges, w) == "yes"


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("node_dim", [0, 1, 2, -1, -2, -3])
def test_node_dim_and_the_axis_of_the_weights(device, node_dim, axis):
    edges = torch.randint(5, (2, 5)).to(device)
    x, w = features(5, 5, 5, device=device), features(5, *[1] * (2 - axis), device=device)
    is_weighted_sum = node_dim % 3 in (0, axis)
    found = verdict(Given(torch.mul, node_dim=node_dim), x, edges, w)
    assert found == ("yes" if is_weighted_sum else "no")


def test_one_number_for_each_node(inputs):
    x, edges, w = inputs
    x, w = (one.detach()[:, 0].requires_grad_() for one in (x, w))
    assert verdict(Given(torch.mul, node_dim=0), x, edges, w) == "yes"


DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64]


@pytest.mark.parametrize("w_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("x_dtype", DTYPES, ids=str)
def test_dtypes_promote_as_in_pyg(inputs, x_dtype, w_dtype):
    x, edges, w = inputs
    # Small whole numbers, which every type adds exactly.
    x, w = x.detach().round().to(x_dtype), (2 * w.detach()).round().to(w_dtype)
    for factor in (w, w[0, 0]):
        expected = Given(torch.mul)(x, edges, factor)
        layer = accelerate(Given(torch.mul))
        torch.testing.assert_close(layer(x, edges, factor), expected, rtol=0, atol=0)
        assert verdicts(layer) == ["yes" if x.is_floating_point() else "no"]


@pytest.mark.parametrize("name", ["SGConv", "SAGEConv", "ARMAConv", "GCN2Conv", "APPNP"])
def test_autocast(inputs, name):
    x, edges = inputs[0].detach().float(), inputs[1]
    arguments = {"GCN2Conv": (WIDTH, 0.1), "APPNP": (3, 0.1)}.get(name, (WIDTH, WIDTH))
    reference = getattr(pyg, name)(*arguments).to(x.device)
    layer = accelerate(copy.deepcopy(reference))
    with torch.autocast(x.device.type, torch.bfloat16):
        for given in (x, x.bfloat16()):
            given = (given, given) if name == "GCN2Conv" else (given,)
            assert_close(layer(*given, edges), reference(*given, edges), torch.bfloat16)
    assert verdicts(layer) == ["yes"]


@pytest.mark.parametrize("aggr", ["sum", "mean", "min"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("given", ["pair", "size", "neither"])
def test_bipartite_input(device, aggr, flow, given):
    edges = torch.stack([torch.randint(5, (20,)), torch.randint(4, (20,))]).unique(dim=1).to(device)
    source, target = features(7, WIDTH, device=device), features(5, 3, device=device)
    x = (source, target) if given == "pair" else (source, None)
    layer = Given(lambda x_j, w: x_j, aggr=aggr, flow=flow)
    assert verdict(layer, x, edges, size=(7, 6) if given == "size" else None) == "yes"


def test_decomposed_layers(inputs):
    assert verdict(Given(torch.mul, decomposed_layers=2), *inputs) == "yes"
    layer = accelerate(Given(torch.mul))
    for count in (4, 1):
        layer.decomposed_layers = count
        assert_close(layer(*inputs), Given(torch.mul)(*inputs))
        assert verdicts(layer) == ["yes"]


class Weighted(pyg.MessagePassing):
    def forward(self, x, edge_index, edge_weight=None):
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j, edge_weight):
        return edge_weight.view(-1, 1) * x_j


class WithoutTemplate(Weighted):
    def propagate(self, *args, **kwargs):
        return 2 * pyg.MessagePassing.propagate(self, *args, **kwargs)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("kind", [Weighted, WithoutTemplate, pyg.SimpleConv])
def test_a_rectangular_adjacency_whose_values_learn(inputs, kind, aggr, layout):
    x, edges, w = inputs
    if kind is pyg.SimpleConv and aggr == "max" and x.is_cuda:
        pytest.skip("PyG has no sparse maximum on CUDA")

    if kind is WithoutTemplate and layout is torch.sparse_coo:
        x, w = x.detach(), w.detach()  # PyG's general propagate has no backward on a COO matrix
        matrix = adjacency(edges, w[:, 0], (NODES + 2, NODES))
        return assert_close(accelerate(kind(aggr=aggr))(x, matrix), kind(aggr=aggr)(x, matrix))

    def call(layer):
        return layer(x, adjacency(edges, w[:, 0], (NODES + 2, NODES), layout))

    # The general propagate gathers from a matrix by itself.
    expected = "no" if kind is WithoutTemplate else "yes"
    assert verdicts(compare(kind(aggr=aggr), call, [x, w])) == [expected]


def test_duplicates_in_a_coo_matrix_are_one_entry(inputs):
    x, edges = inputs[0], messy_edges(device=inputs[0].device)
    values = x.new_ones(edges.shape[1])
    matrix = torch.sparse_coo_tensor(edges, values, (NODES, NODES), check_invariants=True)
    assert verdict(pyg.SimpleConv("mean"), x, matrix) == "yes"


class OwnAggregate(Weighted):
    def aggregate(self, inputs, index, dim_size):
        return scatter(inputs, index, 0, dim_size, "mean")


class OtherReceivers(Weighted):
    def aggregate(self, inputs, index, dim_size):
        return super().aggregate(2 * inputs, index // 2, dim_size=dim_size + 1)


class Receivers(Weighted):
    def message(self, x_i, edge_weight):
        return edge_weight.view(-1, 1) * x_i


class EditsX(Weighted):
    def message(self, x_j, x):
        x.add_(1)
        return x_j

    def forward(self, x, edge_index, edge_weight=None):
        return self.propagate(edge_index, x=x.clone())


class Residual(Weighted):
    def forward(self, x, edge_index, edge_weight=None):
        x = x.clone()
        x += super().forward(x, edge_index, edge_weight).relu_()
        return x


class KeepsMessages(Weighted):
    def message(self, x_j, edge_weight):
        self.kept = edge_weight.view(-1, 1) * x_j
        return self.kept

    def forward(self, x, edge_index, edge_weight=None):
        x = x.clone()
        out = self.propagate(edge_index, x=x, edge_weight=edge_weight)
        x.zero_()
        return out + vars(self).pop("kept").square().sum()


class Nested(Weighted):
    def __init__(self):
        super().__init__()
        self.inner = Weighted()

    def message(self, x_j, edge_weight):
        loops = torch.arange(len(x_j), device=x_j.device).expand(2, -1)
        return self.inner(x_j, loops, edge_weight)


class SwapsAggregation(Weighted):
    def aggregate(self, inputs, index, dim_size):
        outs = []
        for self.aggr_module in (pyg.MeanAggregation(), pyg.SumAggregation()):
            outs.append(super().aggregate(inputs, index, dim_size=dim_size))
        return torch.cat(outs, 1)


class TakesTriples(Weighted):
    def forward(self, x, edge_index, edge_weight):
        return self.propagate(torch.cat([edge_index, edge_index[:1]]), x=x, edge_weight=edge_weight)

    def propagate(self, triples, **kwargs):
        return pyg.MessagePassing.propagate(self, triples[:2], **kwargs)


class EditsInUpdate(Weighted):
    def forward(self, x, edge_index, edge_weight):
        return self.propagate(edge_index, x=x.clone(), edge_weight=edge_weight)

    def update(self, inputs, x, x_j):
        x.data.zero_()
        return inputs + x_j.sum()


class EditsInAggregate(Weighted):
    def forward(self, x, edge_index, edge_weight):
        return self.propagate(edge_index, x=x.clone(), edge_weight=edge_weight)

    def aggregate(self, inputs, index, dim_size, x):
        x.data.zero_()
        return super().aggregate(inputs, index, dim_size=dim_size)


class StaticMessage(Weighted):
    @staticmethod
    def message(x_j, edge_weight):
        return edge_weight.view(-1, 1) * x_j


class OwnSteps(Weighted):
    def propagate(self, edge_index, x, edge_weight):
        x = x.clone()
        found = self._collect(self._user_args, edge_index, [None, None], {"x": x})
        x.data.zero_()
        return self.aggregate(self.message(found["x_j"], edge_weight), edge_index[1], None, len(x))


class CheckpointsMessages(Weighted):
    def propagate(self, edge_index, **kwargs):
        general = pyg.MessagePassing.propagate
        return checkpoint(general, self, edge_index, use_reentrant=False, **kwargs)


class CheckpointsProduct(Weighted):
    def forward(self, x, edge_index, edge_weight):
        matrix = adjacency(edge_index, edge_weight[:, 0], (NODES, NODES), torch.sparse_csr)
        return self.propagate(matrix, x=x, edge_weight=None)

    def message_and_aggregate(self, adj_t, x):
        return checkpoint(spmm, adj_t, x, use_reentrant=False)


@pytest.mark.parametrize(
    "kind, expected",
    [
        (OwnAggregate, "no"),
        (OtherReceivers, "no"),
        (Receivers, "yes"),
        (EditsX, "yes"),
        (Residual, "yes"),
        (KeepsMessages, "no"),
        (Nested, "no"),
        (WithoutTemplate, "yes"),
        (SwapsAggregation, "no"),
        (TakesTriples, "yes"),
        (CheckpointsMessages, "yes"),
        (CheckpointsProduct, "yes"),
        (EditsInUpdate, "no"),
        (EditsInAggregate, "no"),
        (OwnSteps, "no"),
        (StaticMessage, "yes"),
    ],
)
def test_layers_with_steps_of_their_own(inputs, kind, expected):
    assert verdict(kind(), *inputs) == expected


EDITS = {
    "in place": lambda tensor: tensor.copy_(tensor.roll(1, -1)),
    "data": lambda tensor: tensor.data.copy_(tensor.roll(1, -1)),
    "numpy": lambda tensor: tensor.detach().cpu().numpy().fill(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edited", ["features", "edges"])
@pytest.mark.parametrize("edit", EDITS)
def test_x_j_shows_no_later_edit(inputs, edit, edited, mode):
    outputs = []
    for convert in (accelerate, lambda layer: layer):
        with mode():
            given = {"features": inputs[0].clone(), "edges": inputs[1].clone()}
            layer = convert(Given(lambda x_j, w, t=given[edited]: (EDITS[edit](t), w * x_j)[1]))
            outputs.append(layer(*given.values(), inputs[2]))
        assert verdicts(layer) == ["yes" if convert is accelerate else "no"]
    assert_close(*outputs)


class EditsByOperator(Weighted):
    def forward(self, x, edge_index, edge_weight):
        x = x.clone()
        return self.propagate(edge_index, x=x, other=x)

    def message(self, x_j, other):
        other *= 2
        return x_j


class EditsByIndex(EditsByOperator):
    def message(self, x_j, other):
        other[0] = 2
        return x_j


class EditsByArgument(Weighted):
    def forward(self, x, edge_index, edge_weight):
        x = x.clone()
        return self.propagate(edge_index, x=x, edit=x.data.zero_)

    def message(self, x_j, edit):
        edit()
        return x_j


@pytest.mark.parametrize("kind", [EditsByOperator, EditsByIndex, EditsByArgument])
def test_nor_one_by_a_message_that_names_nothing(inputs, kind):
    assert verdict(kind(), *inputs) == "yes"


@pytest.mark.parametrize("which", range(3))
def test_the_output_comes_from_messages_that_are_kept(inputs, which):
    def gradient(convert):
        kept = []

        def rule(x_j, w):
            steps = [x_j, (product := w * x_j), 2 * product]
            kept.append(steps[which])
            return steps[-1]

        out = convert(Given(rule))(*inputs)
        return torch.autograd.grad(out.square().sum(), kept)[0]

    assert_close(gradient(accelerate), gradient(lambda layer: layer))


@pytest.mark.parametrize("row, index", [(0, NODES), (1, NODES), (0, -1), (1, -1)])
def test_a_bad_index_gets_pygs_error(row, index):
    x, edges = features(), messy_edges()
    edges[row, 3] = index
    with pytest.raises((IndexError, ValueError, RuntimeError)) as theirs:
        pyg.SimpleConv()(x, edges)
    with pytest.raises(theirs.type) as ours:
        accelerate(pyg.SimpleConv())(x, edges)
    assert str(ours.value) == str(theirs.value)


def test_the_first_of_equal_maxima_takes_the_gradient():
    x, edges = torch.ones(3, 1, requires_grad=True), torch.tensor([[1, 0], [2, 2]])
    accelerate(pyg.SimpleConv("max"))(x, edges).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0]


def test_no_tensor_of_messages_is_made():
    x, edges, w = features(NODES, 64), torch.randint(NODES, (2, 4000)), features(4000)
    layer = accelerate(pyg.SimpleConv())
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        layer(x, edges, w).sum().backward()
    sizes = [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]
    assert 0 < max(sizes) < 4000 * 64, report(layer)


def test_threads_share_a_layer(device):
    reference = pyg.SGConv(WIDTH, WIDTH, 3).to(device, torch.float64)
    layer = accelerate(copy.deepcopy(reference))
    cases = [(features(device=device), messy_edges(device=device)) for _ in range(4)] * 25
    with ThreadPoolExecutor(4) as pool:
        for case, out in zip(cases, pool.map(lambda case: layer(*case), cases), strict=True):
            assert_close(out, reference(*case))


def test_a_kept_x_j_can_be_saved(inputs):
    kept, buffer = [], io.BytesIO()
    accelerate(Given(lambda x_j, w: (kept.append(x_j), x_j)[1]))(*inputs)
    torch.save(kept[0], buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert torch.equal(loaded, inputs[0][inputs[1][0]])
