import pytest
import torch
from tooling_cases import FORMS, WIDTH, assert_same, make_case, outcome, undirected

import gcnkern
from gcnkern import GCNConv, Graph


def twins(form, device):
    cases = []
    for _ in range(2):
        torch.manual_seed(0)
        cases.append(make_case(form, device))
    return cases


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("form", FORMS)
def test_evaluating_first_does_not_disturb_training(form, mode, device):
    (model, args), untouched = twins(form, device)
    expected = outcome(*untouched)
    with mode():
        assert_same(model(*args), expected["output"])
    assert_same(outcome(model, args), expected)


def test_inputs_made_and_edited_in_inference_mode(device):
    model, (x, edge_index, weight) = make_case("edge_index-fixed", device)
    expected = model(x, edge_index, weight), model(x, edge_index.flip(0), weight + 1)
    with torch.inference_mode():
        x, edge_index, weight = x.clone(), edge_index.clone(), weight.clone()
        before = model(x, edge_index, weight)
        after = model(x, edge_index.copy_(edge_index.flip(0)), weight.add_(1))
    assert_same((before, after), expected)


def test_a_cached_layer_trains_after_inference(device):
    _, args = make_case("edge_index-fixed", device)
    layer = GCNConv(WIDTH, 2, cached=True).to(device, torch.float64)
    with torch.inference_mode():
        layer(*args)
    actual = outcome(layer, args)
    layer.cached = False
    assert_same(actual, outcome(layer, args))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_graph_built_in_inference_mode_trains(weighted, device):
    model, (x, edge_index, weight) = make_case("edge_index-fixed", device)

    def build():
        return Graph.from_edge_index(edge_index, weight if weighted else None, len(x))

    with torch.inference_mode():
        graph = build()
        normalised = gcnkern.gcn_normalize(graph), gcnkern.scaled_laplacian(undirected(graph))
    assert_same(outcome(model, (x, graph)), outcome(model, (x, build())))
    model.graph, model.scaled = normalised
    actual = outcome(model, (x,))
    model.graph, model.scaled = (
        gcnkern.gcn_normalize(build()),
        gcnkern.scaled_laplacian(undirected(build())),
    )
    assert_same(actual, outcome(model, (x,)))
