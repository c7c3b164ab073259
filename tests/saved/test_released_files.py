"""What users stored with a release opens whole. Each folder is named after the commit."""

import copy
import importlib
import io
import pickle
from pathlib import Path

import pytest
import torch

import gcnkern
from gcnkern import nn

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/inputs.pt"))
WITHOUT_EDGES = (nn.SpectralConv, nn.LocallyConnected, nn.GraphPool, nn.Dropout)


class Release:
    def __init__(self, folder):
        self.folder = folder
        inputs = torch.load(folder / "inputs.pt", weights_only=True)
        self.x, self.edge_index, self.expected = (
            inputs[k] for k in ("x", "edge_index", "expected")
        )

    def modules(self):
        pytest.importorskip("torch_geometric")
        return torch.load(self.folder / "modules.pt", weights_only=False)

    def assert_output(self, name, layer):
        arguments = (self.x,) if isinstance(layer, WITHOUT_EDGES) else (self.x, self.edge_index)
        torch.testing.assert_close(layer(*arguments), self.expected[name], msg=name)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


def test_every_stored_output_is_checked(release):
    graphs = [f"graph_{name}" for name in torch.load(release.folder / "graphs.pt")]
    assert set(release.expected) <= {*release.modules(), *graphs, "exported"}


def test_pickled_layers(release):
    for name, saved in release.modules().items():
        if name in release.expected:
            for layer in (saved, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
                release.assert_output(name, layer)
        elif isinstance(saved, torch.nn.Module):  # still lazy
            assert saved(release.x, release.edge_index).shape == (
                len(release.x),
                saved.out_channels,
            )
        else:
            assert saved is gcnkern.spmm


def test_state_dicts(release):
    modules = release.modules()
    for name, state in torch.load(release.folder / "state_dicts.pt", weights_only=True).items():
        for parameter in modules[name].parameters():
            torch.nn.init.zeros_(parameter)
        modules[name].load_state_dict(state)
        release.assert_output(name, modules[name])


def test_graphs(release, backend):
    for name, graph in torch.load(release.folder / "graphs.pt", weights_only=True).items():
        y = gcnkern.spmm(graph.to(backend), release.x.to(backend))
        torch.testing.assert_close(y.cpu(), release.expected[f"graph_{name}"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no later release's programs")
@pytest.mark.slow
def test_the_exported_program(release):
    program = torch.export.load(release.folder / "exported.pt2")
    for module in (program.module(), program.run_decompositions().module()):
        torch.testing.assert_close(
            module(release.x, release.edge_index), release.expected["exported"]
        )


# Every home that a pickle of a public object has named.
NAMES = {
    "_functional": "spmm chebyshev_basis chebyshev_filter",
    "_normalize": "gcn_normalize laplacian scaled_laplacian",
    "_graph.normalize": "gcn_normalize laplacian scaled_laplacian",
    "_graph.graph": "Graph",
    "_coarsen": "coarsen",
    "_files.read": "read_graph",
    "_lambda_max": "lambda_max",
    "spectral._lambda_max": "lambda_max",
    "spectral._filters": "FourierBasis chebyshev_coefficients",
    "_native": "backend",
    "_backend.selection": "backend",
    "_pattern": "Csr Pattern",
    "_ops.pattern": "Csr Pattern",
    "nn._linear": "Linear LazyLinear FanInLinear LazyFanInLinear",
    "nn._gcn": "GCNConv",
    "nn._cheb": "ChebConv",
    "nn._sage": "SAGEConv",
    "nn._local": "LocallyConnected",
    "nn._spectral": "SpectralConv",
    "nn._pool": "GraphPool _Clustering",
    "nn._cluster_max": "MemberTables",
    "pyg": "GCNConv ChebConv accelerate",
    "pyg._layers": "GCNConv ChebConv SAGEConv",
    "pyg._linear": "Linear",
    "pyg._subclass": "new_layer",
    "pyg._accelerate": "accelerate",
    "pyg._report": "report",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_names_in_pickles_stay_importable(module):
    home = pytest.importorskip("gcnkern.pyg") if module.startswith("pyg") else gcnkern
    for name in NAMES[module].split():
        found = pickle.loads(f"cgcnkern.{module}\n{name}\n.".encode())
        assert found is getattr(importlib.import_module(f"gcnkern.{module}"), name)
        assert found is getattr(home, name, getattr(nn, name, found) if home is gcnkern else found)


@pytest.mark.parametrize("name", ["max", "mean", "local"])
def test_layers_that_were_pickled_on_the_meta_device(name):
    """They hold the kernels' own form of their structure."""
    stored = torch.load(Path(__file__).parent / "on_meta_v1.pt", weights_only=False)
    layer = stored["layers"][name]
    buffer = io.BytesIO()
    torch.save(layer, buffer)
    for one in (layer, torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        assert one(stored["x"].to("meta")).shape == stored["expected"][name].shape
        one.to_empty(device="cpu").load_state_dict(stored["states"][name])
        torch.testing.assert_close(one(stored["x"]), stored["expected"][name])


def test_a_whole_layer_opens_under_weights_only():
    with torch.serialization.safe_globals([nn.GCNConv, type(nn.GCNConv(1, 1).lin)]):
        stored = torch.load(Path(__file__).parent / "layer_v1.pt", weights_only=True)
    torch.testing.assert_close(stored["layer"](*stored["inputs"]), stored["expected"])
