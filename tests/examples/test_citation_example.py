import re
import shutil

import pytest
import torch

from examples import citation


def test_both_layers_learn_a_generated_data_set(save_generated_cora, monkeypatch, capsys, device):
    save_generated_cora(has_split=True)
    monkeypatch.setattr(citation, "EPOCHS", 50)
    citation.main(["--datasets", "cora", "--seeds", "1", "--device", str(device)])
    assert len(re.findall(r"cora +(gcn|cheb) +100\.0 \+- 0\.0", capsys.readouterr().out)) == 2

    with pytest.raises(SystemExit, match="1"):
        citation.main(["--datasets", "pubmed"])
    assert "pubmed.npz" in capsys.readouterr().err


def test_gcn_reaches_the_published_accuracy_on_cora(data_folder, device, emulated):
    if emulated:
        pytest.skip("a whole run on real data is too slow there")
    accuracy, _ = citation.train_and_test("gcn", citation.load("cora", None, device), seed=0)
    assert abs(accuracy - 81.5) < 2.5  # four standard deviations of one run


def test_planetoid_gives_the_same_data(data_folder, tmp_path, monkeypatch):
    pytest.importorskip("torch_geometric")
    cpu = torch.device("cpu")
    expected = citation.load("cora", None, cpu)
    shutil.copytree(data_folder / "raw", tmp_path / "Cora" / "raw")  # so PyG downloads nothing
    monkeypatch.delenv("GCNKERN_DATA")
    found = citation.load("cora", tmp_path, cpu)
    assert (found.graph.to_scipy() != expected.graph.to_scipy()).nnz == 0
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert torch.equal(ours.to_dense(), theirs.to_dense())
