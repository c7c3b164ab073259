"""A whole layer in one native call, against the same layer in parts and in float64."""

import itertools
from functools import partial

import pytest
import torch
from tooling_cases import kernels_run

from gcnkern import ChebConv, GCNConv, Graph, scaled_laplacian
from gcnkern._backend import kernels, selection
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import convolution, dense

ORDERS = [(1, 1), (0, 2), (0, 3), (0, 5)]  # the first, and how many
uses_own_product = pytest.mark.skipif(
    selection.backend() not in dense.FASTER_ON, reason="layers use torch's product"
)


def problem(nodes, inputs, outputs, count, batch=()):
    edges = torch.randint(nodes, (2, 4 * nodes))
    graph = scaled_laplacian(Graph.from_edge_index(edges, num_nodes=nodes), "rw", 2.5)
    weights = [torch.randn(outputs, inputs) for _ in range(count)]
    return graph, [torch.randn(*batch, nodes, inputs), torch.randn(outputs), *weights]


def assert_near(found, expected):
    """About a hundred float32 roundings of the largest element."""
    for ours, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(
            ours.double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item()
        )


def in_float64(graph, tensors, first, grad):
    x, bias, *weights = leaves = [tensor.double().requires_grad_() for tensor in tensors]
    y = convolution._in_parts(matrix_of(graph).operator_in(torch.float64), x, bias, first, *weights)
    to_x, to_bias, *to_weights = torch.autograd.grad(y, leaves, grad.double())
    return [y.detach(), to_x, *to_weights, to_bias]


def natively(graph, tensors, first, grad, wanted=(True, True, True)):
    (x, bias, *weights), operator = tensors, matrix_of(graph).operator_in(torch.float32)
    y = kernels.convolve(*operator.kernel_arguments(), x, weights, bias, first)
    transposed = operator.t().kernel_arguments()
    return [y, *kernels.convolve_backward(*transposed, grad, x, weights, first, *wanted)]


@pytest.mark.parametrize("instruction_set", selection.cpu_backends())
@pytest.mark.parametrize(("first", "count"), ORDERS)
def test_the_native_layer(instruction_set, first, count):
    widths = [(1, 7), (19, 19), (70, 5), (64, 64)]
    for nodes, (inputs, outputs) in itertools.product([1, 95, 97, 1100], widths):
        graph, tensors = problem(nodes, inputs, outputs, count)
        grad = torch.randn(outputs, nodes).t()
        with selection.forced_backend(instruction_set):
            found = natively(graph, tensors, first, grad)
        assert_near(found, in_float64(graph, tensors, first, grad))


@pytest.mark.parametrize(("first", "count"), ORDERS)
def test_features_that_are_mostly_zeros(first, count):
    for inputs, outputs in [(70, 70), (150, 20), (20, 70)]:
        graph, tensors = problem(500, inputs, outputs, count)
        tensors[0] *= torch.rand(500, inputs) < 0.1
        arguments = graph, tensors, first, torch.randn(500, outputs).relu()
        assert_near(natively(*arguments), in_float64(*arguments))


@pytest.mark.parametrize(("first", "count"), ORDERS[::3])
@pytest.mark.parametrize(("inputs", "outputs"), [(9, 9), (12, 5)])
@pytest.mark.parametrize(
    ("batch", "nodes"), [((2, 3), 5), ((37,), 50), ((3,), 800), ((70,), 770)], ids=str
)
def test_a_batch_on_any_number_of_threads(batch, nodes, inputs, outputs, first, count, set_threads):
    graph, tensors = problem(nodes, inputs, outputs, count, batch)
    arguments, results = (graph, tensors, first, torch.randn(*batch, nodes, outputs)), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(natively(*arguments))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
    assert_near(results[0], in_float64(*arguments))


@pytest.mark.parametrize("batch", [(), (11,)], ids=str)
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_gradient_alone(wanted, batch):
    arguments = *problem(300, 9, 9, 2, batch), 0, torch.randn(*batch, 300, 9)
    kept = [True, wanted[0], wanted[1], wanted[1], wanted[2]]
    expected = list(itertools.compress(natively(*arguments), kept))
    torch.testing.assert_close(natively(*arguments, wanted), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("first", "count"), ORDERS[:3:2])
def test_same_bits_on_any_number_of_threads(first, count, set_threads):
    arguments, results = (*problem(5000, 40, 40, count), first, torch.randn(5000, 40)), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(natively(*arguments))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@uses_own_product
@pytest.mark.parametrize("order", ["first", "second", "batched"])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
@pytest.mark.parametrize(
    ("first", "count", "batch", "width"),
    [(1, 1, (), 8), (0, 3, (), 8), (0, 3, (2, 3), 64)],
    ids=str,
)
def test_derivatives(first, count, batch, width, frozen, order):
    graph, tensors = problem(30, width, width, count, batch)
    grads = torch.randn(2, *batch, 30, width)

    def results(dtype):
        x, bias, *weights = inputs = [tensor.to(dtype, copy=True) for tensor in tensors]
        leaves = [one.requires_grad_() for place, one in enumerate(inputs) if place != frozen]
        y = convolution.convolve(matrix_of(graph).operator_in(dtype), x, weights, bias, first)
        if order == "second":
            gradients = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
            return torch.autograd.grad(sum(one.square().sum() for one in gradients), leaves)
        grad = (grads if order == "batched" else grads[0]).to(dtype)
        return torch.autograd.grad(y, leaves, grad, is_grads_batched=order == "batched")

    assert "csr_convolve" in kernels_run(lambda: results(torch.float32))
    assert_near(results(torch.float32), results(torch.float64))


@pytest.mark.parametrize(
    ("x", "weights", "first", "message"),
    [
        (torch.ones(3, 2), [torch.ones(4, 2)], 0, "at least two orders"),
        (torch.ones(3, 2), [torch.ones(4, 2)] * 2, 1, "order 1 alone"),
        (torch.ones(3, 2), [torch.ones(4, 2), torch.ones(5, 2)], 0, "equal matrices"),
        (torch.ones(3, 2), [torch.ones(4, 3)], 1, "of 2 columns"),
        (torch.ones(3, 2), [torch.ones(4, 2).double()], 1, "each weight must be Float"),
        (torch.ones(4, 2), [torch.ones(4, 2)], 1, "3 rows but the features have 4"),
        (torch.ones(0, 3, 2), [torch.ones(4, 2)], 1, "must not be empty"),
    ],
)
def test_the_op_refuses_what_does_not_fit(x, weights, first, message):
    operator = matrix_of(problem(3, 1, 1, 1)[0]).operator_in(torch.float32)
    with pytest.raises(RuntimeError, match=message):
        kernels.convolve(*operator.kernel_arguments(), x, weights, None, first)


LAYERS = {
    f"{kind.__name__} 8 to {outputs}": partial(kind, 8, outputs, *terms)
    for kind, terms in ((GCNConv, ()), (ChebConv, (3,)))
    for outputs in (4, 8, 12)
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_without_a_bias(name):
    layer, edges, x = LAYERS[name](bias=False), torch.randint(9, (2, 30)), torch.randn(9, 8)

    def penalty_gradients(dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        loss = layer.to(dtype)(leaf, edges).square().sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [leaf, *layer.parameters()])

    assert_near(penalty_gradients(torch.float32), penalty_gradients(torch.float64))


@pytest.mark.parametrize(
    ("name", "learns"),
    [(name, False) for name in LAYERS]
    + [(name, True) for name in ("GCNConv 8 to 12", "ChebConv 8 to 8", "ChebConv 8 to 12")],
)
def test_the_input_may_be_edited_where_the_layer_has_no_need_of_it(name, learns):
    layer, edges = LAYERS[name]().requires_grad_(learns), torch.randint(9, (2, 30))
    x = torch.randn(9, 8, requires_grad=True)
    leaves = [x, *layer.parameters()] if learns else [x]
    expected = torch.autograd.grad(layer(x, edges).square().sum(), leaves)
    hidden = x * 1
    loss = layer(hidden, edges).square().sum()
    hidden += 1
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


@uses_own_product
@pytest.mark.parametrize(("outputs", "is_transposed"), [(16, True), (32, True), (32, False)])
def test_a_batch_may_be_edited_where_the_layer_has_no_need_of_it(outputs, is_transposed):
    layer, edges = ChebConv(32, outputs, 3), torch.randint(20, (2, 60))
    leaf = torch.randn(20, 20, 32, requires_grad=True)

    def gradients(edits):
        x = (leaf.transpose(0, 1) if is_transposed else leaf).clone()
        y = layer(x, edges)
        if edits:
            x.zero_()
        return torch.autograd.grad(y.square().sum(), [leaf, *layer.parameters()])

    assert "csr_convolve_backward" in kernels_run(lambda: gradients(False))
    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)
