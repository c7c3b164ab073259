import re

import pytest
import torch

from examples import polynomial_filters as example


def test_each_network_learns_a_generated_data_set(
    save_generated_cora, tmp_path, monkeypatch, capsys, device, emulated
):
    save_generated_cora(has_split=False)
    monkeypatch.setattr(example, "EPOCHS", 25)
    plot = tmp_path / "responses.png"
    splits = 1 if emulated else 2
    example.main(f"--datasets cora --splits {splits} --device {device} --plot {plot}".split())
    assert re.findall(r"cora +(\w+) +100\.0 ", capsys.readouterr().out) == list(example.FILTERS)
    assert plot.read_bytes().startswith(b"\x89PNG")

    with pytest.raises(SystemExit, match="1"):
        example.main(["--datasets", "pubmed"])
    assert "pubmed.npz" in capsys.readouterr().err


def test_a_split_is_balanced_and_covers_each_node_once():
    labels = torch.tensor([0] * 50 + [1] * 40 + [2] * 10)
    data = example.split(example.Dataset(None, None, labels, None, None, None), 0)
    assert labels[data.train].bincount().tolist() == [20, 20, 10]
    assert data.validation.sum() == 20
    assert (data.train.int() + data.validation + data.test == 1).all()


def test_chebnetii_responds_with_its_values_at_the_chebyshev_nodes():
    filter = example.ChebNetII(1)
    torch.nn.init.uniform_(filter.values)
    frequencies = 1 - torch.cos((torch.arange(example.K) + 0.5) * torch.pi / example.K)
    torch.testing.assert_close(example.response(filter, frequencies, 1)[:, 0], filter.values)
