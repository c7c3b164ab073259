"""Every convolution that PyG exports gives the same outputs and gradients after `accelerate`."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from layer_cases import adjacency, messy_edges

pytest.importorskip("torch_geometric")

from accelerated_cases import NODES, WIDTH, compare, features, verdicts
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]

METADATA = ["a"], [("a", "to", "a")]
# A required argument's value by its name. Functions give each layer its own module.
ARGUMENTS = {
    **dict.fromkeys(["in_channels", "out_channels", "channels", "hidden_channels"], WIDTH),
    **dict.fromkeys(["K", "num_layers", "num_relations", "kernel_size", "num_edge_types"], 2),
    **dict.fromkeys(["num_node_types", "edge_type_emb_dim", "edge_attr_emb_dim"], 2),
    **dict.fromkeys(["dim", "edge_dim"], WIDTH),
    **dict.fromkeys(["nn", "mlp_g"], lambda: torch.nn.Linear(WIDTH, WIDTH)),
    "alpha": 0.2,
    "first_aggr": True,
    "metadata": METADATA,
    "aggregators": ["mean", "max"],
    "scalers": ["identity"],
    "deg": torch.ones(4),
    "conv": lambda: pyg.GraphConv(WIDTH, WIDTH),
    "convs": lambda: {METADATA[1][0]: pyg.SAGEConv(WIDTH, WIDTH)},
    "mlp_h": lambda: torch.nn.Linear(WIDTH, 3),
    "mlp_f": lambda: torch.nn.Linear(WIDTH + 3, WIDTH),
}
OWN_ARGUMENTS = {
    "EdgeConv": {"nn": lambda: torch.nn.Linear(2 * WIDTH, WIDTH)},
    "NNConv": {"nn": lambda: torch.nn.Linear(WIDTH, WIDTH * WIDTH)},
    "RGATConv": {"edge_dim": WIDTH},
    "EGConv": {"aggregators": ["symnorm", "max"], "num_heads": 2},
}
NEED_A_COMPILED_EXTENSION = {
    *("DynamicEdgeConv", "GravNetConv", "XConv", "SplineConv", "PANConv", "FusedGATConv"),
    *("CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv"),
}
NAMES = sorted(set(pyg.conv.__all__) - NEED_A_COMPILED_EXTENSION - {"MessagePassing"})


def listed_in_the_docs():
    text = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    section = text.split("### Layers that it speeds up")[1].split("\n#")[0]
    table = "\n".join(line for line in section.splitlines() if line.startswith("|"))
    return set(re.findall(r"`(\w+)`", table))


def build(name, device, **options):
    kind = getattr(pyg.conv, name)
    required = [
        parameter.name
        for parameter in inspect.signature(kind).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    ]
    values = {key: ARGUMENTS[key] for key in required} | OWN_ARGUMENTS.get(name, {})
    values = {key: value() if inspect.isfunction(value) else value for key, value in values.items()}
    return kind(**values | options).to(device, torch.float64)


def call_of(layer, graph, edges, weighted):
    """A call with each required input, and the tensors that have gradients."""
    count, device = edges.shape[1], edges.device
    x, pos = features(device=device), features(NODES, 3, device=device)
    edge_attr = features(count, WIDTH, device=device)
    weight = (torch.rand(count, dtype=torch.float64) + 0.5).to(device).requires_grad_()
    inputs = {
        **dict.fromkeys(["edge_index", "pos_edge_index", "hyperedge_index"], graph),
        "x": x[:, None].expand(-1, 2, -1) if isinstance(layer, pyg.DNAConv) else x,
        "x_0": x.sin(),
        "pos": pos,
        "normal": pos.cos(),
        "edge_attr": edge_attr,
        "edge_weight": weight,
        "edge_type": edges[0] % 2,
        "node_type": torch.arange(NODES, device=device) % 2,
        "neg_edge_index": edges.flip(0),
        "x_dict": {"a": x},
        "edge_index_dict": {METADATA[1][0]: graph},
    }
    needed = {"edge_type", "edge_attr"} if type(layer).__name__ in NEED_EDGE_INPUTS else set()
    needed |= {"edge_weight"} if weighted else set()
    parameters = inspect.signature(layer.forward).parameters
    names = [n for n, p in parameters.items() if p.default is p.empty or n in needed]
    names = [name for name in names if "args" not in name]

    def call(layer):
        given = inputs | {"x_0": x.sin(), "normal": pos.cos()}
        if isinstance(layer, pyg.HeteroConv):
            return layer(given["x_dict"], given["edge_index_dict"])["a"]
        out = layer(**{name: given[name] for name in names})
        return out["a"] if isinstance(out, dict) else out

    return call, [x, pos, edge_attr, weight]


NEED_EDGE_INPUTS = {
    *("GINEConv", "GMMConv", "NNConv", "ECConv", "PDNConv", "HEATConv"),
    *("RGCNConv", "FastRGCNConv", "RGATConv"),
}


def edges_for(name, device):
    if name == "MeshCNNConv":  # four neighbours for each node, in order
        return torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(4 * NODES) // 4]).to(
            device
        )
    # PyG's gradient is NaN at a node of degree zero, and too large for repeated weighted loops.
    edges, ring = messy_edges(), torch.arange(NODES)
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.stack([ring, ring.roll(1)])], 1)
    return edges.to(device)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "WLConv"])
def test_on_an_edge_list(device, name):
    reference, edges = build(name, device), edges_for(name, device)
    takes_weights = "edge_weight" in inspect.signature(reference.forward).parameters
    for weighted in {False, takes_weights and name != "FAConv"}:
        layer = compare(reference, *call_of(reference, edges, edges, weighted))
        assert (set(verdicts(layer)) == {"yes"}) == (name in listed_in_the_docs()), verdicts(layer)


@pytest.mark.filterwarnings("error")
def test_wl_conv_is_no_message_passing_layer(device):
    from gcnkern.pyg import accelerate

    assert type(accelerate(pyg.WLConv())) is pyg.WLConv


FUSED = [
    name
    for name in NAMES
    if "message_and_aggregate" in vars(getattr(pyg.conv, name)) and name != "RGCNConv"
]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize(
    "name",
    sorted(set(FUSED) - {"ARMAConv", "ClusterGCNConv", "MFConv", "PDNConv", "WLConvContinuous"}),
)
def test_on_a_sparse_adjacency(device, name, layout):
    # torch has no sparse maximum on CUDA.
    options = {"aggregators": ["symnorm", "sum"]} if name == "EGConv" else {}
    reference, edges = build(name, device, **options), edges_for(name, device)
    values = (torch.rand(edges.shape[1], dtype=torch.float64) + 0.5).to(device)
    matrix = adjacency(edges, values, (NODES, NODES), layout)
    layer = compare(reference, *call_of(reference, matrix, edges, False))
    assert set(verdicts(layer)) == {"yes"}


@pytest.mark.parametrize("order", [None, "row", "col"])
@pytest.mark.parametrize("name", ["GraphConv", "SAGEConv", "SGConv", "LGConv", "GATConv"])
def test_on_an_edge_index(device, name, order):
    edges = EdgeIndex(edges_for(name, device), sparse_size=(NODES, NODES))
    edges = edges if order is None else edges.sort_by(order)[0]
    reference = build(name, device)
    # Without weights, PyG's product with a sorted EdgeIndex takes float32 alone.
    for weighted in (True,) if (name, order) == ("GraphConv", "col") else (False, True):
        layer = compare(reference, *call_of(reference, edges, edges.as_tensor(), weighted))
        assert verdicts(layer) == ["yes"]


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("name", ["GraphConv", "SAGEConv", "GCNConv", "ChebConv", "APPNP"])
def test_reductions_and_flows(device, name, aggr, flow):
    reference, edges = build(name, device, aggr=aggr, flow=flow), edges_for(name, device)
    # Equal maxima share PyG's gradient, so no edge repeats.
    edges = edges.unique(dim=1)
    for weighted in (False, name != "ChebConv"):
        assert verdicts(compare(reference, *call_of(reference, edges, edges, weighted))) == ["yes"]
