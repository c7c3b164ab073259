import re

import pytest
import torch

from gcnkern.__main__ import main
from gcnkern._backend import selection
from gcnkern._cli import report, timing, training, verify

MATRIX = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(report, "_DEMO_NODES", 400)
    monkeypatch.setattr(timing, "_SECONDS_PER_CASE", 0)


def test_demo(capsys):
    assert main([]) == 0
    out = capsys.readouterr().out
    for text in (selection.backend(), *selection.build_facts().values()):
        assert text in out
    devices = 1 + torch.cuda.is_available()
    assert out.count(" ok,") == 4 * devices
    assert len(re.findall(r"ms +\d+\.\dx +\d+\.\dx", out)) == 3 * devices
    assert len(re.findall(r"(GCN|ChebNet) .*accuracy (9\d|100)\.", out)) == 2 * devices


@pytest.mark.parametrize("name", ["spmm", "chebyshev_basis", "chebyshev_filter"])
@pytest.mark.parametrize("error", [1e-3, float("nan")])
def test_one_wrong_element_fails_the_run(monkeypatch, capsys, name, error):
    right = getattr(verify, name)

    def wrong(*arguments):
        out = right(*arguments).clone(memory_format=torch.contiguous_format)
        out.view(-1)[-1] += error
        return out

    monkeypatch.setattr(verify, name, wrong)
    assert main([]) == 1
    out, err = capsys.readouterr()
    assert re.search(f"{name} +WRONG in 1 of", out) and "wrong result" in err
    assert "Speed-up" not in out


def test_a_network_that_does_not_learn_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(training, "EPOCHS", 1)
    assert main([]) == 1
    assert "DID NOT LEARN" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "description"),
    [
        ("0 1\n1 2\n2 2\n", "3 nodes, directed, 3 edges, unweighted"),
        ("% sym signed\n1 2 -1\n2 3 0.5\n", "4 nodes, symmetric, 4 edges, weights from -1 to 0.5"),
        ("0 1 1e8\n0 1 1\n0 1 -1e8\n", "3 edges"),
        ("0 1 1e60\n1 0 1e-60\n", "float64"),
        (MATRIX + "2 3 1\n1 3 2\n", "2 receivers, 3 senders"),
        (MATRIX + "2 2 0\n", "0 edges"),
        (MATRIX + "0 0 0\n", "0 nodes"),
    ],
)
def test_own_file(backend, tmp_path, capsys, content, description):
    (tmp_path / "graph").write_text(content)
    assert main([str(tmp_path / "graph")]) == 0
    out = capsys.readouterr().out
    assert description in out and "spmm, width 64" in out and "Training" not in out


@pytest.mark.parametrize("columns", ["0,2,3", "h,t,w"])
def test_columns(tmp_path, capsys, columns):
    (path := tmp_path / "graph").write_text("h r t w\n0 likes 1 2\n1 likes 2 5\n")
    assert main([str(path)]) == 2
    assert "--columns" in capsys.readouterr().err
    assert main(["--columns", columns, str(path)]) == 0
    assert "3 nodes, directed, 2 edges, weights from 2 to 5" in capsys.readouterr().out


def test_bad_input_gets_a_message(tmp_path, capsys):
    path = tmp_path / "graph"
    assert main([str(path)]) == 2
    assert "No such file" in capsys.readouterr().err
    path.write_text("35 1033\n")
    assert main([str(path)]) == 2
    assert "--relabel" in capsys.readouterr().err
    assert main([str(path), "--relabel"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main(["--relabel"])
