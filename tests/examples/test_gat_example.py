import pytest

pytest.importorskip("torch_geometric")

import citation
import gat
import torch


def test_it_learns_a_generated_data_set(save_generated_cora, monkeypatch, capsys):
    save_generated_cora(has_split=True)
    monkeypatch.setattr(gat, "MOST_EPOCHS", 30)
    gat.main(["--seeds", "1"])
    assert "100.0 +- 0.0 (published: 83.0" in capsys.readouterr().out


def test_its_attention_on_cora_runs_on_the_kernels(data_folder, monkeypatch):
    monkeypatch.setattr(gat, "MOST_EPOCHS", 15)
    data = citation.load("cora", None, torch.device("cpu"))
    model, _ = gat.train(data, seed=0)
    assert gat.evaluate(model, data, data.validation)[1] > 50
    assert gat.report(model).splitlines()[1].split() == ["first", "GATConv", "yes"]
