"""The rules of docs/architecture.md that keep the Python layer thin."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import gcnkern

PACKAGE = Path(gcnkern.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
# Each may import only itself and those before it.
LEVELS = [
    "_backend",
    "_checks",
    "_cache",
    "_ops",
    "_graph",
    "_functional",
    "_files",
    "spectral",
    "nn",
]
LEVELS += ["distributed", "_scope", "_accelerate", "pyg", "_cli"]


def test_imports_go_one_way():
    for name, text in SOURCES.items():
        own = name.removesuffix(".py").split("/")[0]
        if own not in LEVELS or own == "_cli":
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "gcnkern":
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert not set(used) & set(LEVELS[LEVELS.index(own) + 1 :]), name


def test_no_two_modules_import_each_other():
    imports = {}
    for name, text in SOURCES.items():
        used = imports[f"gcnkern/{name}".removesuffix(".py").replace("/", ".")] = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom):
                used |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(SOURCES)


def test_only_its_own_files_use_a_graphs_private_members():
    graph = gcnkern.Graph.from_edge_index(torch.tensor([[0], [0]]))
    members = set(dir(graph)) - set(dir(torch.nn.Module()))
    private = re.compile(rf"\.({'|'.join(name for name in members if name[0] == '_')})\b")
    users = {name for name, text in SOURCES.items() if private.search(text)}
    # Graph and ShardedGraph are the two subclasses of Member.
    subclasses = {"_graph/graph.py", "distributed/_graph.py"}
    assert users == subclasses | {"_graph/member.py", "_graph/ties.py"}


def test_torchs_private_api_is_in_one_file():
    private = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]|from torch(\.\S+)? import .*\b_\w|"
        r"\._(version|indices|values|parameters|buffers|modules|forward_hooks|dynamo_\w+)\b"
    )
    users = [name for name, text in SOURCES.items() if private.search(text)]
    assert users == ["_backend/torch_internals.py"]


def test_pygs_private_names_are_in_one_file():
    pyg = pytest.importorskip("torch_geometric")
    layer, edges = pyg.nn.GCNConv(1, 1), pyg.EdgeIndex([[0], [0]])
    names = {*dir(layer), *dir(layer.aggr_module), *dir(layer.inspector), *dir(edges)}
    names -= {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    either = "|".join(name for name in names if name[0] == "_")
    private = re.compile(rf"\b({either})\b|torch_geometric(\.\w+)*(\.| import .*\b)_[a-z]")
    users = [name for name, text in SOURCES.items() if name[:3] == "pyg" and private.search(text)]
    assert users == ["pyg/_internals.py"]
    importers = [name for name, text in SOURCES.items() if "import torch_geometric" in text]
    assert {name[:3] for name in importers} == {"pyg"}


def test_only_the_predicates_ask_about_the_device():
    question = re.compile(r"\.is_(cpu|cuda)\b|is_current_stream_capturing")
    askers = {name for name, text in SOURCES.items() if question.search(text)}
    assert askers == {"_backend/devices.py", "_backend/selection.py"}


@pytest.mark.parametrize("module", [gcnkern, gcnkern.nn, gcnkern.spectral, gcnkern.distributed])
def test_public_names_show_their_source_and_a_docstring(module):
    for name in module.__all__:
        public = getattr(module, name)
        if not inspect.ismodule(public):
            assert re.search(rf"^(class|def) {name}\b", inspect.getsource(public), re.M)
            assert public.__doc__
