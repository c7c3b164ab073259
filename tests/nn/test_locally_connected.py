import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gcnkern
from gcnkern import Graph
from gcnkern.nn import LocallyConnected


def random_graph(nodes=9, edges=40):
    """Directed, with loops, duplicates, negative weights and an isolated last node."""
    weight = torch.rand(edges, dtype=torch.float64) - 0.2
    return Graph.from_edge_index(torch.randint(nodes - 1, (2, edges)), weight, nodes)


def by_formula(layer, x, graph, threshold):
    is_neighbour = torch.from_numpy(graph.to_scipy().toarray() > threshold).fill_diagonal_(True)
    dense = layer.weight.new_zeros(*graph.shape, layer.out_channels, layer.in_channels)
    dense[is_neighbour] = layer.weight
    return torch.einsum("jiqp,...ip->...jq", dense, x) + layer.bias


@pytest.mark.parametrize("threshold", [0.0, 0.4, np.inf])
@pytest.mark.parametrize(("batch", "channels"), [((), (1, 1)), ((19,), (1, 4)), ((2, 3), (3, 2))])
def test_values_and_gradients_match_the_formula(backend, threshold, batch, channels):
    graph = random_graph()
    layer = LocallyConnected(*channels, graph, threshold).to(backend, torch.float64)
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(*batch, 9, channels[0], dtype=torch.float64, device=backend, requires_grad=True)
    results = layer(x), by_formula(layer, x, graph, threshold)
    torch.testing.assert_close(*results, rtol=0, atol=1e-13)
    grad = torch.randn_like(results[0])
    grads = [torch.autograd.grad(out, [x, *layer.parameters()], grad) for out in results]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-13)


def test_neighbours_send_with_a_summed_weight_strictly_above_the_threshold():
    edge_index = torch.tensor([[0, 1, 1, 2, 2], [1, 2, 2, 0, 2]])
    graph = Graph.from_edge_index(edge_index, torch.tensor([0.1, 0.06, 0.06, 5, 5]))
    layer = LocallyConnected(2, 3, graph, threshold=0.1, bias=False)
    assert layer.edge_index.t().tolist() == [[0, 0], [2, 0], [1, 1], [1, 2], [2, 2]]
    assert [parameter.shape for parameter in layer.parameters()] == [(5, 3, 2)]
    assert repr(layer) == "LocallyConnected(2, 3, nodes=3, neighbours=5, bias=False)"


def test_higher_and_forward_derivatives(device):
    layer = LocallyConnected(2, 1, random_graph(4, 5)).to(device, torch.float64)
    x = torch.randn(2, 4, 2, dtype=torch.float64, device=device, requires_grad=True)

    def call(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert torch.autograd.gradcheck(call, (x, layer.weight), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, (x, layer.weight))


def test_no_buffer_grows_as_batch_times_edges(device):
    nodes, batch, channels = 40, 64, 3
    graph = Graph.from_scipy(scipy.sparse.csr_array(np.ones((nodes, nodes))))
    layer = LocallyConnected(channels, channels, graph).to(device)
    x = torch.randn(batch, nodes, channels, device=device, requires_grad=True)
    sizes = {True: [], False: []}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for leaf in filter(torch.is_tensor, tree_leaves(result)):
                sizes[leaf.is_floating_point()].append(leaf.numel())
            return result

    with Recorder():
        layer(x).sum().backward()
    # Under a dispatch mode the call sorts its structure, which has two indices for each weight.
    assert max(sizes[False]) == 2 * layer.weight.numel() < batch * nodes**2
    assert max(sizes[True]) == layer.weight.numel()


def test_initial_weights_scale_with_each_neighbourhood():
    star = torch.stack([torch.arange(1, 25), torch.zeros(24, dtype=torch.int64)])
    layer = LocallyConnected(4, 8, Graph.from_edge_index(star))
    at_hub = layer.edge_index[1] == 0
    assert 0.09 < layer.weight[at_hub].abs().max() <= (25 * 4) ** -0.5
    assert 0.45 < layer.weight[~at_hub].abs().max() <= 4**-0.5
    assert not layer.bias.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once_before_the_bias(device, dtype):
    layer = LocallyConnected(3, 2, random_graph()).to(device, dtype)
    x = torch.randn(4, 9, 3, device=device).to(dtype)
    out = layer(x)
    exact = layer.double()(x.double())
    torch.testing.assert_close(out, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6)
    with torch.autocast(device.type, dtype):
        assert torch.equal(layer.float()(x), out)


@pytest.mark.parametrize(("batch", "nodes"), [(0, 3), (2, 0), (2, 3)])
def test_no_samples_nodes_or_edges(device, batch, nodes):
    graph = Graph.from_edge_index(torch.empty(2, 0, dtype=torch.int64), num_nodes=nodes)
    layer = LocallyConnected(2, 4, graph.to(device))
    out = layer(torch.ones(batch, nodes, 2, device=device))
    out.sum().backward()
    assert out.shape == (batch, nodes, 4)
    assert torch.equal(layer.weight.grad, torch.full((nodes, 4, 2), batch, device=device))


PAIR = Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1, PAIR), ValueError, "in_channels must be at least 1, got 0"),
        ((1, 2.0, PAIR), TypeError, "out_channels must be an integer, got 2.0"),
        ((2**15, 2**15, PAIR), ValueError, "neighbours x out_channels x in_channels is 4294967296"),
        ((1, 1, torch.eye(2)), TypeError, "graph must be a gcnkern.Graph, got Tensor"),
        ((1, 1, Graph.from_scipy(scipy.sparse.eye(2, 3))), ValueError, "needs a square graph"),
        ((1, 1, Graph.from_scipy(scipy.sparse.eye(2) * np.nan)), ValueError, "got nan"),
        ((1, 1, gcnkern.laplacian(PAIR)), ValueError, "graph is a laplacian"),
        ((1, 1, PAIR, -0.5), ValueError, "threshold must be at least 0, got -0.5"),
        ((1, 1, PAIR, np.nan), ValueError, "threshold must be at least 0, got nan"),
        ((1, 1, PAIR, False), TypeError, "threshold must be a number, got False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        LocallyConnected(*arguments)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(3, 2), ValueError, r"shape \[\.\.\., 2, 3\] .* got \[3, 2\]"),
        (torch.ones(2, 3, dtype=torch.float64), TypeError, "x is torch.float64 but"),
        (torch.ones(2, 3, device="meta"), ValueError, "x is on meta but the layer is on cpu"),
        (np.ones((2, 3)), TypeError, "x must be a torch.Tensor"),
    ],
)
def test_bad_features(x, error, message):
    with pytest.raises(error, match=message):
        LocallyConnected(3, 1, PAIR)(x)
