import io

import pytest
import torch
from sample_calls import SAMPLES, SampleModel, arguments_of, prepared
from tooling_cases import assert_same, make_case, make_edges
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import gcnkern
from gcnkern import ChebConv, GCNConv, SAGEConv

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.slow
ANY_SIZE = {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}


def exported(model, args, **options):
    """The model as a function that onnxruntime runs."""
    file, inputs = io.BytesIO(), tree_leaves(args)
    names = [f"input{place}" for place in range(len(inputs))]
    if options.get("dynamo", True):
        proto = torch.onnx.export(
            model.eval(), args, input_names=names, verbose=False, **options
        ).model_proto
    else:
        torch.onnx.export(model.eval(), args, file, input_names=names, **options)
        proto = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def run(*args):
        given = dict(zip(names, tree_leaves(args), strict=True))
        feed = {slot.name: given[slot.name].detach().numpy() for slot in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def test_one_file_serves_every_edge_list():
    form, parts = "edge_index-fixed", ("gcn_narrowing",)
    model, args = make_case(form, "cpu", parts, torch.float32)
    run = exported(model, args, dynamic_shapes=ANY_SIZE)
    args = make_case(form, "cpu", parts, torch.float32, nodes=7, edges=40).args
    assert_same(run(*args), model(*args))


def test_a_graph_that_the_model_holds():
    model, args = make_case("normalised-fixed", "cpu", ("cheb_narrowing",), torch.float32)
    assert_same(exported(model, args)(*args), model(*args))


class Functions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        names = "mean", "max", "min", "sddmm", "adjoint", "one term", "heads", "softmax"
        self.parts = torch.nn.ModuleList(SampleModel(SAMPLES[name]) for name in names)

    def forward(self, x, edges, weight):
        return torch.cat([part(x, edges, weight).flatten() for part in self.parts])


def test_the_functions():
    model, sample = Functions(), SAMPLES["max"]
    run = exported(model, arguments_of(sample, "cpu", torch.float32), dynamic_shapes=ANY_SIZE)
    args = arguments_of(sample, "cpu", torch.float32, more_nodes=3)
    assert_same(run(*args), model(*args))
    args[0].detach()[args[1][0, -1], 1] = torch.nan
    torch.testing.assert_close(run(*args), model(*args), equal_nan=True)


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(3, 2, "max")
        self.pool = gcnkern.nn.GraphPool(torch.tensor([0, 3, 0, 1, 1, 0]))

    def forward(self, source, target, edge_index):
        return self.pool(self.conv((source, target), edge_index))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_bipartite_maximum_and_a_pool(dynamo):
    model, args = Pooled(), (torch.randn(8, 3), torch.randn(6, 3), make_edges(6, 15))
    assert_same(exported(model, args, dynamo=dynamo)(*args), model(*args))


def test_chebconv_with_weights():
    layer, args = ChebConv(1, 1, 2), (torch.randn(6, 1), make_edges(6, 15), torch.rand(15))
    assert_same(exported(layer, args)(*args), layer(*args))


LAYERS = {
    "cheb narrowing": lambda: ChebConv(3, 2, 3),
    "cheb widening": lambda: ChebConv(3, 5, 3, None),
    "gcn narrowing": lambda: GCNConv(3, 2),
    "gcn widening": lambda: GCNConv(3, 5),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_older_exporter_on_the_layers(name, weighted):
    def arguments():
        return (torch.randn(6, 3), make_edges(6, 15), torch.rand(15))[: 2 + weighted]

    layer, other = LAYERS[name](), arguments()
    assert_same(exported(layer, arguments(), dynamo=False)(*other), layer(*other))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in SAMPLES if not SAMPLES[name].is_random])
def test_the_older_exporter(name):
    model, args = prepared(SAMPLES[name], "cpu", torch.float32)
    other = arguments_of(SAMPLES[name], "cpu", torch.float32)
    assert_same(exported(model, args, dynamo=False)(*other), model(*other))
