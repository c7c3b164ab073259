"""Attention and edge features run on the kernels, in PyG's layers and in layers of other styles."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
from layer_cases import adjacency, assert_close, assert_same_results, loopless_edges, messy_edges
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, compare, features, verdicts
from torch_geometric import EdgeIndex, utils
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import gatv2_conv
from torch_geometric.nn.models.schnet import CFConv
from torch_geometric.utils import softmax

from gcnkern import _cache
from gcnkern._ops import attention
from gcnkern._ops import leaky as leaky_sums
from gcnkern.pyg import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)")
on_any_size = pytest.mark.usefixtures("any_size")

HEADS, CHANNELS = 2, 3
ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
OPTIONS = [
    {},
    {"heads": 1},
    {"heads": 5, "concat": False},
    {"out_channels": 1},
    {"edge_dim": WIDTH},
    {"dropout": 0.4, "edge_dim": WIDTH, "aggr": "mean"},
    {"flow": "target_to_source"},
]
OWN_OPTIONS = {
    "GATConv": [{"residual": True, "negative_slope": 0.5}, {"add_self_loops": False}],
    "GATv2Conv": [{"residual": True, "share_weights": True}, {"add_self_loops": False}],
    "TransformerConv": [{"beta": True}, {"root_weight": False, "bias": False}],
}


def build(name, like, **options):
    if name == "GINEConv":
        return pyg.GINEConv(torch.nn.Linear(like.shape[1], 3), train_eps=True, **options).to(like)
    options = {"in_channels": like.shape[1], "out_channels": CHANNELS, "heads": HEADS} | options
    return getattr(pyg, name)(**options).to(like)


@pytest.fixture
def graph(device):
    edges = messy_edges(device=device)
    return features(device=device), edges, features(edges.shape[1], WIDTH, device=device)


@pytest.fixture
def blocks(monkeypatch):
    """The names of the blocks that were called."""
    called = set()
    names = dict.fromkeys(["summed_messages", "dots", "edge_softmax"], attention)
    for name, home in (names | {"derivative": leaky_sums}).items():
        block = getattr(home, name)
        spy = lambda *args, name=name, block=block: (called.add(name), block(*args))[1]  # noqa: E731
        monkeypatch.setattr(home, name, spy)
    return called


def with_weights(layer, *inputs, **options):
    out, (edges, weights) = layer(*inputs, return_attention_weights=True, **options)
    return torch.cat([out.flatten(), weights.flatten(), edges.flatten().to(out.dtype)])


@on_any_size
@pytest.mark.parametrize(
    "name, options",
    [(name, options) for name in ATTENTION for options in OPTIONS + OWN_OPTIONS[name]],
    ids=str,
)
def test_pygs_attention(graph, blocks, name, options):
    x, edges, e = graph
    inputs = graph if "edge_dim" in options else (x, edges)
    layer = compare(build(name, x, **options), lambda conv: with_weights(conv, *inputs), [x, e])
    assert verdicts(layer) == ["yes"], report(layer)
    scores = "dots" if name == "TransformerConv" and "edge_dim" not in options else "derivative"
    assert blocks >= {scores, "edge_softmax"}
    assert "summed_messages" in blocks or options.get("heads") == 1


@on_any_size
@pytest.mark.parametrize("name", [*ATTENTION, "GINEConv", "GATConv without targets"])
def test_bipartite_input(device, name):
    edges = torch.stack([torch.randint(7, (20,)), torch.randint(4, (20,))]).to(device)
    x, y, e = (features(rows, WIDTH, device=device) for rows in (7, 5, 20))
    name, _, is_alone = name.partition(" ")
    options = {} if name == "GINEConv" else {"in_channels": (WIDTH, WIDTH)}
    reference = build(name, x, edge_dim=WIDTH, **options)
    pair, size = ((x, None), {"size": (7, 5)}) if is_alone else ((x, y), {})
    layer = compare(reference, lambda conv: conv(pair, edges, e, **size), [x, y, e])
    # Without targets, GATConv's scores have no x_i.
    assert verdicts(layer) == ["partly" if is_alone else "yes"]


@on_any_size
@pytest.mark.parametrize("kind", ["sorted EdgeIndex", "int32", "CSR"])
@pytest.mark.parametrize("name", ATTENTION)
def test_other_kinds_of_graph(graph, name, kind):
    x, edges, _ = graph
    if kind == "CSR":
        given = adjacency(edges, x.new_ones(edges.shape[1]), (NODES, NODES), torch.sparse_csr)
    elif kind == "int32":
        given = edges.int()
    else:
        given = EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0]
    reference = build(name, x, **{} if name == "TransformerConv" else {"add_self_loops": False})
    # With int32 indices, PyG's own gradient is wrong on the CPU.
    theirs = edges if kind == "int32" else given
    layer = compare(reference, lambda conv: conv(x, theirs if conv is reference else given), [x])
    assert verdicts(layer) == ["yes"]


@on_any_size
def test_a_graph_without_loops_is_copied_and_not_masked(device):
    edges = loopless_edges(device=device)
    x, e = features(device=device), features(edges.shape[1], WIDTH, device=device)
    reference = build("GATv2Conv", x, edge_dim=WIDTH)
    layer = compare(reference, lambda conv: with_weights(conv, x, edges, e), [x, e])
    with torch.autograd.profiler.profile() as profile:
        layer(x, edges, e)
    assert "aten::index" not in {event.name for event in profile.function_events}
    with mock.patch.object(gatv2_conv, "remove_self_loops", lambda a, b: (a[:, 1:], b[1:])):
        assert_close(layer(x, edges, e), reference(x, edges, e))


@on_any_size
@pytest.mark.parametrize("options", [{}, {"edge_dim": WIDTH}, {"aggr": "mean"}], ids=str)
def test_gine_conv(graph, blocks, options):
    layer = compare(build("GINEConv", graph[0], **options), lambda conv: conv(*graph), graph[::2])
    assert verdicts(layer) == ["yes"] and blocks == {"summed_messages", "derivative"}


@on_any_size
def test_schnets_continuous_filter(graph, blocks):
    x, edges, e = graph
    reference = CFConv(WIDTH, 3, 6, torch.nn.Linear(WIDTH, 6), cutoff=5.0).to(x)
    layer = compare(reference, lambda conv: conv(x, edges, e.norm(dim=1), e), [x, e])
    assert verdicts(layer) == ["yes"] and blocks == {"summed_messages"}


class Own(pyg.MessagePassing):
    """Its message is `mix(v_j, shares, e)`, with the softmax of `score(q_i, k_j, e, att)`."""

    def __init__(self, score, mix, **options):
        super().__init__(node_dim=0, **options)
        self.score, self.mix = score, mix
        self.att = torch.nn.Parameter(torch.randn(HEADS, CHANNELS))

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, q=x.sin(), k=x.cos(), v=x, e=e)

    def message(self, q_i, k_j, v_j, e, index):
        return self.mix(v_j, softmax(self.score(q_i, k_j, e, self.att), index), e)


class Updating(Own):
    """Scores in `edge_update`, on flat features."""

    def forward(self, x, edge_index, e):
        shares = self.edge_updater(edge_index, x=x.flatten(1), e=e)
        return self.propagate(edge_index, v=x, shares=shares, e=e)

    def edge_update(self, x_i, x_j, e, index, dim_size):
        q, k = x_i.view(-1, HEADS, CHANNELS), x_j.unflatten(1, (HEADS, -1))
        return softmax(self.score(q, k, e, self.att), index=index, num_nodes=dim_size)

    def message(self, v_j, shares, e):
        return self.mix(v_j, shares, e)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def dots(q, k, e, att):
    return (q * k).sum(-1)


def weighted(v, shares, e):
    return v * shares.unsqueeze(-1)


def edits_the_addend(q, k, e, att):
    e = e.clone()
    keys = k + e
    e.zero_()
    return dots(q, keys, e, att)


def edits_a_term(q, k, e, att):
    total = q + k
    k.mul_(2)
    return ((total + k) * att).sum(-1)


def edits_a_view(q, k, e, att):
    k.flatten(1).tanh_()
    return dots(q, k, e, att)


def edits_the_shares(v, shares, e):
    shares += 1
    return weighted(v, shares, e)


leaky = torch.nn.LeakyReLU(0.3)
SCORES = {
    "dots": dots,
    "scale first": lambda q, k, e, att: (0.5 * q * k).sum(dim=2),
    "root": lambda q, k, e, att: torch.sum(k * q / math.sqrt(q.size(-1)), -1),
    "keepdim": lambda q, k, e, att: ((e + k) * q).sum(-1, keepdim=True).squeeze(-1) * 0.5,
    "diagonal": lambda q, k, e, att: (q * att * k * att[0]).sum(-1),
    "each head": lambda q, k, e, att: (q * k * e[..., :1]).sum(-1),
    "einsum": lambda q, k, e, att: torch.einsum("ehc, ehc -> eh", q, k),
    "matmul": lambda q, k, e, att: (q.unsqueeze(-2) @ k.unsqueeze(-1)).view(-1, HEADS),
    "additive": lambda q, k, e, att: (att * leaky(k + q)).sum(-1),
    "with edges": lambda q, k, e, att: (functional.leaky_relu(q + e + k + e) * att).sum(-1),
    "relu and einsum": lambda q, k, e, att: torch.einsum("hc,ehc->eh", att, torch.relu(q + k)),
    "vector": lambda q, k, e, att: torch.matmul(leaky(q + k), att[0]),
    "column": lambda q, k, e, att: (leaky(q + k) @ att[0, :, None])[..., 0],
    "halves": lambda q, k, e, att: leaky((q * att).sum(-1) + (leaky(k) * att).sum(-1)),
    "edited addend": edits_the_addend,
}
OTHER_SCORES = {
    "tanh": lambda q, k, e, att: ((q + k).tanh() * att).sum(-1),
    "difference": lambda q, k, e, att: (q - k).square().sum(-1),
    "three terms": lambda q, k, e, att: (q + k + k).sum(-1),
    "edge factor": lambda q, k, e, att: (q * k * e).sum(-1),
    "factor under relu": lambda q, k, e, att: ((q + k) * att).relu().sum(-1),
    "two activations": lambda q, k, e, att: leaky(leaky(q + k)).sum(-1),
    "activated keys": lambda q, k, e, att: (q * (k + e).relu()).sum(-1),
    "other axis": lambda q, k, e, att: (q * k).sum(1)[:, :HEADS],
    "other einsum": lambda q, k, e, att: torch.einsum("ehc,egc->eh", q, k),
    "outer product": lambda q, k, e, att: (q @ k.transpose(1, 2)).sum(-1),
    "scaled sum": lambda q, k, e, att: torch.add(q, k, alpha=2).sum(-1),
    "relu in place": lambda q, k, e, att: functional.relu(q + k, inplace=True).sum(-1),
    "other rows": lambda q, k, e, att: (q * k).view(-1, CHANNELS).sum(-1).view(-1, HEADS),
    "function": lambda q, k, e, att: Doubled.apply(leaky(q + k + e) * att).sum(-1),
    "checkpoint": lambda *given: checkpoint(dots, *given, use_reentrant=False),
    "edited term": edits_a_term,
    "edited view": edits_a_view,
}
MIXES = {
    "left": lambda v, s, e: s[..., None] * v,
    "flat": lambda v, s, e: (v * s.view(-1, HEADS, 1)).reshape(v.size(0), -1),
    "einsum": lambda v, s, e: torch.einsum("eh,ehc->ehc", s, v),
    "plus edges": lambda v, s, e: (v + e) * s[..., None] / 2,
    "relu": lambda v, s, e: s[..., None] * functional.relu(e + v),
    "ReLU": lambda v, s, e: torch.nn.ReLU()(v + e) * s[:, :1, None],
    "gates": lambda v, s, e: v * e.sigmoid() * s[..., None],
    "quotient": lambda v, s, e: v.relu() / (s[..., None] + 1),
    "other heads": lambda v, s, e: (v * s[..., None]).view(-1, 3, 2) * e[:, 0, :, None],
    "edited shares": edits_the_shares,
}
OTHER_MIXES = {
    "each channel": lambda v, s, e: v * e[:, :1] * s[..., None],
    "leaky": lambda v, s, e: leaky(v + e) * s[..., None],
    "weight first": lambda v, s, e: v * s[..., None] + e,
    "broadcast addend": lambda v, s, e: (v + e[:, :1]) * s[..., None],
    "function": lambda v, s, e: Doubled.apply((v + e) * s[..., None]),
}


@pytest.fixture
def split(device):
    """Features with an axis for the heads."""
    edges = messy_edges(device=device)
    x, e = (features(rows, HEADS, CHANNELS, device=device) for rows in (NODES, edges.shape[1]))
    return x, edges, e


def verdict(reference, inputs):
    return verdicts(compare(reference.to(inputs[0]), lambda conv: conv(*inputs), inputs[::2]))[0]


@on_any_size
@pytest.mark.parametrize("kind", [Own, Updating])
@pytest.mark.parametrize("score", SCORES | OTHER_SCORES)
def test_scores_in_any_style(split, score, kind):
    layer = kind((SCORES | OTHER_SCORES)[score], weighted)
    assert verdict(layer, split) == ("yes" if score in SCORES else "partly")


@on_any_size
@pytest.mark.parametrize("mix", MIXES | OTHER_MIXES)
def test_messages_in_any_style(split, mix):
    layer = Own(dots, (MIXES | OTHER_MIXES)[mix])
    assert verdict(layer, split) == ("yes" if mix in MIXES else "partly")


@on_any_size
def test_one_x_j_for_the_scores_and_for_a_function(split):
    class Shared(Own):
        def message(self, q_i, k_j, e, index):
            shares = softmax(dots(q_i, k_j, e, None), index)
            return Doubled.apply(weighted(k_j, shares, e))

    assert verdict(Shared(None, None), split) == "partly"


class Keeping(Own):
    def message(self, q_i, k_j, v_j, e, index):
        shares = softmax(dots(q_i, k_j, e, None), index)
        self.queries, self.keys = q_i, k_j
        return weighted(v_j, shares, e)


class Hooking(Own):
    def message(self, q_i, k_j, v_j, e, index):
        shares = softmax(dots(q_i, k_j, e, None), index)
        k_j.register_hook(lambda grad: 2 * grad)
        return weighted(v_j, shares, e)


@on_any_size
def test_features_that_are_watched_after_scoring_get_their_whole_gradient(split):
    assert verdict(Hooking(None, None), split) != "yes"
    reference = Keeping(None, None).to(split[0])
    layers = accelerate(copy.deepcopy(reference)), reference
    assert_close(*(torch.autograd.grad(one(*split).sin().sum(), one.keys)[0] for one in layers))
    assert "keeps or hooks x_i or x_j" in report(layers[0])


@on_any_size
def test_a_maximum_with_heads_stays_with_pyg(split):
    layer = compare(Own(dots, weighted, aggr="max").to(split[0]), lambda conv: conv(*split))
    assert "do not know this message under this aggregation" in report(layer)


@on_any_size
def test_edge_update_returns_real_tensors(graph):
    class Sums(pyg.MessagePassing):
        def forward(self, x, edge_index):
            return self.edge_updater(edge_index, x=x)

        def edge_update(self, x_i, x_j):
            return x_i + x_j

    x, edges, _ = graph
    layer = compare(Sums(), lambda conv: conv(x, edges), [x])
    assert type(layer(x, edges)) is torch.Tensor and "not one that the kernels" in report(layer)


LAYERS = [*ATTENTION, "GINEConv"]


def pair(name, like, **options):
    reference = build(name, like, edge_dim=like.shape[1], **options)
    return accelerate(copy.deepcopy(reference)), reference


@on_any_size
@pytest.mark.parametrize("name", LAYERS)
def test_double_backward(graph, name):
    def slopes(layer):
        loss = layer(*graph).sin().sum()
        return torch.cat(torch.autograd.grad(loss, graph[::2], create_graph=True))

    assert_same_results(*pair(name, graph[0]), slopes, graph[::2])


@on_any_size
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_checkpoints_with_the_cache_cold_warm_and_emptied(graph, name, reentrant):
    x, gradients = graph[0], []
    layer, reference = pair(name, x, **{} if name == "GINEConv" else {"dropout": 0.3})
    _cache.entries.clear()
    for model, empties in ((layer, False), (layer, False), (layer, True), (reference, False)):
        torch.manual_seed(1)
        out, x.grad = checkpoint(model, *graph, use_reentrant=reentrant), None
        if empties:
            _cache.entries.clear()
        out.sin().sum().backward()
        gradients.append(x.grad)
    assert all(torch.equal(one, gradients[0]) for one in gradients[:3])
    assert_close(gradients[0], gradients[3])
    assert verdicts(layer) == ["yes"]


class Filter(pyg.MessagePassing):
    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_j, e):
        return x_j * e


@on_any_size
@pytest.mark.parametrize("name", ["GINEConv", "Filter", "Own"])
def test_edits_that_pygs_backward_accepts(split, name):
    x, edges, e = split
    reference = {
        "GINEConv": pyg.GINEConv(torch.nn.Identity(), node_dim=0),
        "Filter": Filter(node_dim=0),
        "Own": Own(SCORES["additive"], MIXES["relu"]),
    }[name].to(x)

    def call(layer):
        nodes, links, ends = x.detach().clone(), e.clone(), edges.clone()
        out = layer(nodes, ends, links)
        nodes.add_(1), links.mul_(2)
        return out.mul_(2)

    assert verdicts(compare(reference, call, [e])) == ["yes"]


@on_any_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_half_types_and_autocast(graph, name, autocasts, dtype):
    x, e = (one.detach().to(torch.float32 if autocasts else dtype) for one in graph[::2])
    layer, reference = pair(name, x)
    with torch.autocast(x.device.type, dtype, enabled=autocasts):
        assert_close(layer(x, graph[1], e), reference(x, graph[1], e), dtype)
        if name != "GINEConv":
            ours, theirs = (
                conv(x, graph[1], e, return_attention_weights=True)[1][1]
                for conv in (layer, reference)
            )
            assert_close(ours, theirs, dtype)
    assert verdicts(layer) == ["yes"]


@on_any_size
def test_a_node_whose_edges_are_all_masked_gets_zeros(split):
    x, edges, e = split
    mask = torch.where(edges[1] == 1, -math.inf, 0.0)[:, None].to(x)
    reference = Own(lambda *given: dots(*given) + mask, weighted).to(x)
    ours, theirs = accelerate(copy.deepcopy(reference))(*split), reference(*split)
    assert theirs[1].isnan().all() and not ours[1].any()
    assert_close(ours, theirs.nan_to_num())


@on_any_size
@pytest.mark.parametrize(
    "owner, name",
    [
        (gatv2_conv, "softmax"),
        (utils._softmax, "scatter"),
        (functional, "leaky_relu"),
        (pyg.GATv2Conv, "edge_update"),
        (pyg.GATv2Conv, "edge_updater"),
        (pyg.GATv2Conv, "message"),
    ],
)
def test_changed_code_is_run(graph, owner, name):
    layer, reference = pair("GATv2Conv", graph[0])
    before, function = layer(*graph), getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kw: function(*args, **kw).tanh()):
        assert_same_results(layer, reference, lambda conv: conv(*graph), graph[::2])
        assert not torch.allclose(layer(*graph), before)
        assert name not in ("softmax", "scatter") or f"{name} is not PyG's own" in report(layer)
    assert torch.equal(layer(*graph), before) and verdicts(layer) == ["yes"]


@on_any_size
def test_a_hook_on_edge_update_sees_real_tensors(graph):
    layer, seen = pair("GATv2Conv", graph[0])[0], []
    layer.register_edge_update_forward_pre_hook(lambda _, given: seen.extend(given[2].values()))
    layer(*graph)
    assert seen and not any("Lazy" in type(one).__name__ for one in seen)
    assert "hook" in report(layer)


@on_any_size
@pytest.mark.parametrize("row, index", [(0, NODES), (1, NODES), (0, -1), (1, -1)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_bad_index_gets_pygs_error(name, row, index):
    x, edges = features(), messy_edges()
    edges[:, 3], edges[row, 3] = 2, index
    errors = []
    for layer in pair(name, x, **{"fill_value": 1.0} if "GAT" in name else {}):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as error:
            layer(x, edges, features(edges.shape[1], WIDTH))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


class Model(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.convs = torch.nn.ModuleList(getattr(pyg, name)(WIDTH, 2, 2) for name in names)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        for conv in self.convs:
            x = conv(x, edge_index)
        return x


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager")


@on_any_size
@pytest.mark.parametrize("tool", [torch.jit.script, compiled, saved_and_loaded, copy.deepcopy])
def test_tools(tool):
    # PyG 2.8 itself cannot script the other two.
    names = ATTENTION[2:] if tool is torch.jit.script else ATTENTION
    reference, inputs = Model(names), (torch.randn(NODES, WIDTH), messy_edges())
    model = accelerate(copy.deepcopy(reference))
    for candidate in (model, tool(model), model):
        assert_close(candidate(*inputs), reference(*inputs))
    assert verdicts(model) == ["yes"] * len(names)


@pytest.mark.parametrize(
    "name, copies",
    [*[(name, 0) for name in (*ATTENTION, "Filter", "einsum", "matmul")], ("GINEConv", 1)],
)
def test_nothing_of_size_edges_by_features_is_made(name, copies):
    """At the real thresholds. Edge features that are added are copied, as they may be edited."""
    count, shape = 2**15, (HEADS, 32) if name in SCORES else (64,)
    x, edges = features(200, *shape, dtype=torch.float32), torch.randint(200, (2, count))
    inputs = (x, edges) if name in ATTENTION else (x, edges, torch.randn(count, *shape))
    if name in SCORES:
        layer = Own(SCORES[name], MIXES["einsum"])
    elif name in ATTENTION:
        layer = build(name, x, heads=4, out_channels=16)
    else:
        layer = Filter() if name == "Filter" else build(name, x)
    accelerate(layer)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        layer(*inputs).sum().backward()
    sizes = [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]
    assert sum(size >= count * 64 for size in sizes) == copies and max(sizes) > 0
    assert verdicts(layer) == ["yes"]
