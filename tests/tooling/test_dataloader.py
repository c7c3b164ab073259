import pytest
import torch
from tooling_cases import Model, assert_same, make_case, outcome, undirected
from torch.utils.data import DataLoader, Dataset

import gcnkern


class Graphs(Dataset):
    """Builds, normalises and applies each graph in whichever process asks for it."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        torch.manual_seed(index)
        form = "argument-fixed" if index else "argument-unweighted"
        x, graph = make_case(form, parts=(), nodes=9 + index).args
        scaled = gcnkern.scaled_laplacian(undirected(graph))
        return gcnkern.spmm(scaled, x.detach()), graph, scaled


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_graphs_built_in_a_worker_arrive_whole(device):
    # Coming first, this starts the thread pool that a forked worker must do without.
    dataset = Graphs()
    expected = [dataset[index] for index in range(len(dataset))]
    loader = DataLoader(dataset, None, num_workers=1, pin_memory=device.type == "cuda", timeout=120)
    model = Model().to(device, torch.float64)

    def train(x, graph, scaled):
        model.scaled = scaled.to(device)
        return outcome(model, (x.to(device).requires_grad_(), graph.to(device)))

    for sent, local in zip(loader, expected, strict=True):
        assert list(map(repr, sent[1:])) == list(map(repr, local[1:]))
        assert_same(train(*sent), train(*local))
