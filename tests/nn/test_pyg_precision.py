"""Where PyG's result is finite, broadcast or promoted, ours is too."""

import pytest
import torch

import gcnkern

pyg = pytest.importorskip("torch_geometric.nn")


def twins(name, *args, device, **options):
    ours, theirs = (getattr(home, name)(*args, **options).to(device) for home in (gcnkern, pyg))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_alike_in_float16(layers, x, *graph):
    with torch.autocast(x.device.type, torch.float16):
        ours, theirs = (layer(x, *graph) for layer in layers)
    assert theirs.isfinite().all()
    allowed = 4 * torch.finfo(torch.float16).eps * float(theirs.abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("outputs", [2, 4, 8])
def test_a_heavy_edge(outputs, bias, device):
    layers = twins("GCNConv", 4, outputs, normalize=False, bias=bias, device=device)
    edges, weight = torch.tensor([[0], [1]], device=device), torch.tensor([1e6], device=device)
    assert_alike_in_float16(layers, torch.ones(2, 4, device=device), edges, weight)


def scaled(layers, factor):
    for layer in layers:
        for parameter in layer.parameters():
            parameter.data.fill_(factor)
    return layers


def star(leaves, device):
    senders = torch.arange(1, leaves + 1, device=device)
    return torch.stack([senders, torch.zeros_like(senders)])


@pytest.mark.parametrize("normalize", [False, True])
def test_a_hub_whose_inputs_sum_beyond_float16(normalize, device):
    layers = scaled(twins("GCNConv", 2, 8, normalize=normalize, device=device), 2**-10)
    assert_alike_in_float16(layers, torch.full((65, 2), 2.0**15, device=device), star(64, device))


def test_a_mean_of_messages_that_alone_would_overflow(device):
    layers = scaled(twins("SAGEConv", 8, 2, root_weight=False, device=device), 1)
    x = torch.zeros(65, 8, device=device)
    x[1] = 2.0**15
    assert_alike_in_float16(layers, x, star(64, device))


def test_chebyshev_terms_that_are_smaller_than_their_input(device):
    layers = scaled(twins("ChebConv", 8, 2, 2, device=device), 1)
    for layer in layers:
        layer.lins[0].weight.data.zero_()
    x, edges = torch.zeros(65, 8, device=device), star(64, device)
    x[1] = 2.0**15
    assert_alike_in_float16(layers, x, torch.cat([edges, edges.flip(0)], 1))


BIASES = {
    "one number": lambda nodes, width: torch.ones(1),
    "a scalar": lambda nodes, width: torch.tensor(2.0),
    "a row": lambda nodes, width: torch.randn(1, width),
    "for each node": lambda nodes, width: torch.randn(nodes, 1),
    "float64": lambda nodes, width: torch.randn(width, dtype=torch.float64),
}


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize(("nodes", "width"), [(9, 2), (600, 8), (600, 12)])
@pytest.mark.parametrize("name", ["GCNConv", "ChebConv", "SAGEConv"])
def test_a_bias_broadcasts_and_promotes(name, nodes, width, bias, device):
    if (name, bias) == ("SAGEConv", "float64"):
        pytest.skip("torch's linear map refuses it")
    x, edges = torch.randn(nodes, 8, device=device), torch.randint(nodes, (2, 40), device=device)
    value, results = BIASES[bias](nodes, width).to(device), []
    for layer in twins(name, 8, width, *[3] * (name == "ChebConv"), device=device):
        owner = layer.lin_l if name == "SAGEConv" else layer
        owner.bias = torch.nn.Parameter(value.clone())
        out = layer(x, edges)
        results.append((out, torch.autograd.grad(out.mean(), owner.bias)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
