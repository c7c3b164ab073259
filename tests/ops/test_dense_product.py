"""The layers' own dense product. Small integers make every order of summation exact."""

import itertools

import pytest
import torch

import gcnkern
from gcnkern._backend import kernels, selection
from gcnkern._ops import dense

WIDTHS = [1, 4, 7, 8, 9, 16, 17, 33, 48, 63, 64, 65, 150]


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


@pytest.fixture(params=selection.cpu_backends())
def instruction_set(request):
    with selection.forced_backend(request.param):
        yield


def with_zeros(tensor, share):
    return tensor * (torch.rand_like(tensor) >= share)


def check_ops(rows, inputs, outputs, x_terms=0, y_terms=0, transposed=False, zeros=(0, 0)):
    weight = integers(outputs * max(y_terms, 1), inputs * max(x_terms, 1))
    x = with_zeros(integers(*rows, weight.shape[1]), zeros[0])
    grad = with_zeros(integers(*rows, weight.shape[0]), zeros[1])
    bias, stack = integers(weight.shape[0]), dense.split(x, x_terms)
    matrix, form = weight.t().contiguous() if transposed else weight, (x_terms, y_terms, transposed)
    y = kernels.dense(stack, matrix, bias, *form)
    assert torch.equal(y, dense.split(x @ weight.t() + bias, y_terms))

    arguments = dense.split(grad, y_terms), stack, matrix, *form, False
    to_x, to_matrix, to_bias = kernels.dense_backward(*arguments, True, True, True)
    assert torch.equal(to_x, dense.split(grad @ weight, x_terms))
    to_weight = to_matrix.t() if transposed else to_matrix
    assert torch.equal(to_weight, grad.flatten(0, -2).t() @ x.flatten(0, -2))
    assert torch.equal(to_bias, grad.flatten(0, -2).sum(0))


def results_of(x, weight, grad):
    y = kernels.dense(x, weight, None, 0, 0, False)
    return y, *kernels.dense_backward(grad, x, weight, 0, 0, False, False, True, True, True)


# Shares of zeros in x and in the gradient, each of which takes its own way.
ZEROS = pytest.mark.parametrize("zeros", [(0, 0), (0.8, 0), (0, 0.8), (0.98, 0.97)], ids=str)


@ZEROS
def test_every_pair_of_widths(instruction_set, zeros):
    for inputs, outputs in itertools.product(WIDTHS, WIDTHS):
        check_ops((19,), inputs, outputs, zeros=zeros)


@ZEROS
def test_row_counts_around_the_blocks_and_chunks(instruction_set, zeros):
    for rows in [*range(1, 18), 32, 33, 64, 65, 95, 96, 97, 384, 386, 767, 768, 2000, 17_001]:
        check_ops((rows,), 20, 67, zeros=zeros)


@ZEROS
@pytest.mark.parametrize("transposed", [False, True])
def test_large_weights(instruction_set, transposed, zeros):
    for inputs, outputs in [(701, 130), (130, 701), (3, 400), (400, 3)]:
        check_ops((210,), inputs, outputs, transposed=transposed, zeros=zeros)


@ZEROS
@pytest.mark.parametrize("terms", [(3, 0), (0, 3), (2, 4), (1, 1)], ids=str)
def test_stacks_of_terms(instruction_set, terms, zeros):
    for transposed in (False, True):
        check_ops((2, 151), 19, 64, *terms, transposed, zeros)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("place", range(3), ids=["x", "weight", "grad"])
@ZEROS
def test_zeros_still_meet_what_is_not_finite(instruction_set, zeros, place, value):
    x, grad = with_zeros(integers(500, 70), zeros[0]), with_zeros(integers(500, 75), zeros[1])
    operands = x, integers(75, 70), grad
    operands[place][-1, -1] = value
    x, weight, grad = (one.double() for one in operands)
    expected = x @ weight.t(), grad @ weight, grad.t() @ x, grad.sum(0)
    for found, exact in zip(results_of(*operands), expected, strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=0, equal_nan=True)


def test_a_row_has_the_same_bits_among_any_others(instruction_set):
    x, weight = torch.randn(400, 200), torch.randn(70, 200)
    x[:5] = with_zeros(x[:5], 0.9)
    among_full, alone = (kernels.dense(one, weight, None, 0, 0, False) for one in (x, x[:5]))
    assert torch.equal(among_full[:5], alone)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_gradient_alone(wanted):
    arguments = integers(600, 5), integers(600, 9), integers(5, 9), 0, 0, False, False
    everything = kernels.dense_backward(*arguments, True, True, True)
    found = kernels.dense_backward(*arguments, *wanted)
    for one, full, is_wanted in zip(found, everything, wanted, strict=True):
        assert torch.equal(one, full) if is_wanted else one.numel() == 0


@ZEROS
def test_same_bits_on_any_number_of_threads(zeros):
    x, grad = (
        with_zeros(torch.randn(800, 300), zeros[0]),
        with_zeros(torch.randn(800, 40), zeros[1]),
    )
    weight = torch.randn(40, 300)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(results_of(x, weight, grad))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize(
    ("x", "weight", "terms", "message"),
    [
        (torch.ones(5, 3), torch.ones(2, 4), (0, 0), "3 columns"),
        (torch.ones(2, 5, 3), torch.ones(2, 9), (3, 0), "3 terms"),
        (torch.ones(5, 3), torch.ones(5, 3), (0, 2), "2 terms"),
        (torch.ones(0, 3), torch.ones(2, 3), (0, 0), "non-empty"),
        (torch.ones(5, 3).double(), torch.ones(2, 3), (0, 0), "x must be Float"),
    ],
)
def test_ops_refuse_what_does_not_fit(x, weight, terms, message):
    with pytest.raises(RuntimeError, match=message):
        kernels.dense(x, weight, None, *terms, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("zeros", [0, 0.9])
def test_rounding_gives_autocasts_numbers(instruction_set, zeros, create_graph, widens, dtype):
    # Rounding removes the small excess, after which all sums are exact.
    x, matrix, bias, grad = (
        integers(*shape) * 1.001 for shape in [(400, 150), (150, 37), (37,), (400, 37)]
    )
    inputs = [one.requires_grad_() for one in (with_zeros(x, zeros).to(dtype), matrix, bias)]
    exact = [one.detach().round().double().requires_grad_() for one in inputs]
    y = dense.rounded_linear(inputs[0], matrix.t(), bias, widens)
    expected = exact[0] @ exact[1] + exact[2]
    assert y.dtype is (torch.float32 if widens else torch.bfloat16)
    found = y, *torch.autograd.grad(y, inputs, grad.to(y.dtype), create_graph=create_graph)
    wanted = expected, *torch.autograd.grad(expected, exact, grad.round().double())
    for ours, unrounded in zip(found, wanted, strict=True):
        assert torch.equal(ours, unrounded.bfloat16().to(ours.dtype))


def test_rounding_keeps_nan_and_breaks_ties_as_torch_does(instruction_set):
    bits = torch.tensor(
        [0x7FFFFFFF, -1, 0x7F800001, 0x7F7FFFFF, 0x3F808000, 0x3F818000, 0x3F808001]
    )
    x = bits.int().view(torch.float32).unsqueeze(1)
    for widens in (False, True):
        y = dense.rounded_linear(x, torch.ones(1, 1), None, widens)
        torch.testing.assert_close(y, x.bfloat16().to(y.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_strided_batch_may_be_edited_as_after_torchs_product(rounds):
    x, weight = integers(300, 2, 8).bfloat16(), integers(8, 8).requires_grad_()
    x = (x if rounds else x.float()).transpose(0, 1)
    expected = x.float().sum((0, 1)).to(x.dtype).float().expand(8, 8)
    with torch.autocast("cpu", torch.bfloat16, rounds):
        x += dense.own_linear(x, weight, None, 0, 0)
    assert torch.equal(torch.autograd.grad(x.sum(), weight)[0], expected)


def under_autocast(linear, learners, loss_of):
    torch.manual_seed(0)
    leaves = [integers(*shape).sign() for shape in [(300, 24), (20, 24), (20,)]]
    learning = [leaves[place].requires_grad_() for place in learners]
    x, weight, bias = (leaf.clone() for leaf in leaves)
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(x, weight, bias)
    x.zero_(), weight.zero_()  # autocast has saved copies
    return torch.autograd.grad(loss_of(y, learning), learning)


@pytest.mark.parametrize("learners", [(0,), (1,), (2,), (0, 1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("is_second", [False, True])
def test_autocast_has_torchs_derivatives_after_an_edit_of_the_operands(is_second, learners):
    def loss_of(y, learning):
        loss = y.float().square().sum()
        if not is_second:
            return loss
        first = torch.autograd.grad(loss, learning, create_graph=True)
        return sum(one.square().sum() for one in first)

    ours = under_autocast(lambda *operands: dense.own_linear(*operands, 0, 0), learners, loss_of)
    torchs = under_autocast(torch.nn.functional.linear, learners, loss_of)
    for found, expected in zip(ours, torchs, strict=True):
        bound = 2 * torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=bound)


@pytest.mark.skipif(dense.HAS_BFLOAT16_PRODUCTS, reason="autocast's product is torch's")
@pytest.mark.skipif(gcnkern.backend() not in dense.FASTER_ON, reason="the product is torch's")
@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize(
    ("kind", "outputs"),
    [*((gcnkern.GCNConv, width) for width in (16, 32, 48)), (gcnkern.SAGEConv, 32)],
)
def test_layers_cast_no_features_under_autocast(kind, outputs, is_accelerated):
    layer, edges = kind(32, outputs), torch.randint(700, (2, 3000))
    x, grad = torch.randn(700, 32, requires_grad=True), torch.randn(700, outputs)
    expected = layer(x, edges)
    expected = expected, *torch.autograd.grad(expected, (x, *layer.parameters()), grad)
    layer = gcnkern.accelerate(layer) if is_accelerated else layer
    grad = grad if kind is gcnkern.GCNConv else grad.bfloat16()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x, edges)
        found = y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)
    casts = [one.input_shapes[0] for one in profile.function_events if one.name == "aten::_to_copy"]
    assert y.dtype is grad.dtype and [700, 32] not in casts and [700, outputs] not in casts
    for ours, exact in zip(found, expected, strict=True):
        bound = 2 * torch.finfo(torch.bfloat16).eps * exact.abs().max().item()
        torch.testing.assert_close(ours.float(), exact, rtol=0, atol=bound)


@pytest.mark.skipif(gcnkern.backend() not in dense.FASTER_ON, reason="the product is torch's")
def test_a_large_weight_is_ours_only_where_it_gains():
    x, weight = torch.randn(600, 1000), torch.randn(1000, 1000)
    assert not dense.is_faster(x, weight)
    assert dense.is_faster(with_zeros(x, 0.9), weight)


LAYERS = {
    "gcn-widening": lambda: gcnkern.GCNConv(9, 20),
    "gcn-narrowing": lambda: gcnkern.GCNConv(20, 9),
    "cheb-widening": lambda: gcnkern.ChebConv(9, 20, 3),
    "cheb-narrowing": lambda: gcnkern.ChebConv(20, 9, 3),
    "cheb-from-narrow": lambda: gcnkern.ChebConv(1, 20, 3),
    "cheb-to-narrow": lambda: gcnkern.ChebConv(20, 2, 3),
}


@pytest.mark.skipif(gcnkern.backend() not in dense.FASTER_ON, reason="layers use torch's product")
@pytest.mark.parametrize("order", ["first", "second", "batched"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_torchs_product_in_float64(name, order):
    layer, nodes = LAYERS[name](), 150
    torch.nn.init.normal_(layer.bias)
    edge_index, weight = torch.randint(nodes, (2, 700)), torch.rand(700) + 0.5
    x, grads = (
        torch.randn(4, nodes, layer.in_channels),
        torch.randn(2, 4, nodes, layer.out_channels),
    )

    def results(dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weight)]
        out = layer.to(dtype)(inputs[0], edge_index, inputs[1])
        inputs += layer.parameters()
        if order == "second":
            first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
            return out, *torch.autograd.grad(sum(one.square().sum() for one in first), inputs)
        grad = (grads if order == "batched" else grads[0]).to(dtype)
        return out, *torch.autograd.grad(out, inputs, grad, is_grads_batched=order == "batched")

    with torch.autograd.profiler.profile() as profile:
        single = results(torch.float32)
    assert "gcnkern::dense_forward" in {event.name() for event in profile.kineto_results.events()}
    for found, expected in zip(single, results(torch.float64), strict=True):
        # About a hundred float32 roundings of the largest element.
        bound = 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=bound)


def test_a_very_wide_input_stays_with_torch():
    with torch.autocast("cpu"):
        assert not dense.is_faster(torch.ones(8, 2**17), torch.ones(2, 2**17))
