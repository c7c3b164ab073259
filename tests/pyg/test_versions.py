"""The range of PyG's releases, and what the others get."""

import copy
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from layer_cases import assert_close, loopless_edges

pytest.importorskip("torch_geometric")

import torch_geometric
from accelerated_cases import verdicts
from pieces import surveys

from gcnkern.pyg import _changes, _internals, accelerate, report


def test_every_shortcut_knows_the_installed_release():
    """Read what a new release has changed, and then add its digests to STOOD_FOR."""
    assert not {name: (one.digest, one.change) for name, one in surveys().items() if one.change}


@pytest.mark.parametrize("version", ["1.7.2", "2.5.3", "2.6.0", "2.10.0.dev20270101"])
def test_an_older_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(torch_geometric, "__version__", version)
    module = importlib.util.module_from_spec(_internals.__spec__)
    if version in ("1.7.2", "2.5.3"):
        with pytest.raises(ImportError, match=f"2.6 or later .* 2.8.* {version} is installed"):
            _internals.__spec__.loader.exec_module(module)
    else:
        _internals.__spec__.loader.exec_module(module)
        assert module.STOOD_FOR == _internals.STOOD_FOR


def test_a_later_release_loses_only_the_shortcuts_whose_code_it_changed(monkeypatch, any_size):
    monkeypatch.setattr(_changes, "_verdicts", {})
    monkeypatch.setitem(_internals.STOOD_FOR, "GCNConv", (_internals.STOOD_FOR["GCNConv"][0], ""))
    layers = torch_geometric.nn.GCNConv(4, 3), torch_geometric.nn.ChebConv(4, 3, 2)
    model, inputs = (
        accelerate(torch.nn.ModuleList(copy.deepcopy(layers))),
        (torch.randn(9, 4), loopless_edges()),
    )
    for layer, reference in zip(model, layers, strict=True):
        assert_close(layer(*inputs), reference(*inputs))
    assert verdicts(model) == ["partly", "yes"]
    assert "the code of GCNConv differs from that of the tested releases" in report(model)


def test_the_range_is_stated_alike_everywhere():
    root, oldest = Path(__file__).parents[2], _internals.OLDEST
    required = re.findall(r'"torch_geometric([^."][^"]*)?"', (root / "pyproject.toml").read_text())
    assert set(required) == {f">={oldest}"}
    assert f"torch_geometric=={oldest}.0" in (root / ".ci" / "run").read_text()
    assert f"PyG {oldest} to {_internals.NEWEST_TESTED}" in (root / "docs/migration.md").read_text()
