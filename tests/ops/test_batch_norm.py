"""Our own batch norm, against torch's in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import gcnkern
from gcnkern._backend import kernels, selection
from gcnkern._ops import dense
from gcnkern._ops.batch_norm import batch_norm, suits

pytestmark = pytest.mark.skipif(
    gcnkern.backend() not in dense.FASTER_ON, reason="batch norm is torch's"
)


def operands(rows, width):
    """x, the running mean and variance, the weight and the bias."""
    return [torch.randn(rows, width) * 2 + 1, *(torch.rand(width) + 0.5 for _ in range(4))]


def step(function, tensors, grad, training, dtype=None):
    x, mean, variance, *affine = (
        one if one is None else one.to(dtype or one.dtype, copy=True) for one in tensors
    )
    learners = [one.requires_grad_() for one in (x, *affine) if one is not None]
    y = function(x, mean, variance, *affine, training, 0.3, 1e-3)
    gradients = torch.autograd.grad(y, learners, grad.to(y.dtype))
    return [one for one in (y, *gradients, mean, variance) if one is not None]


def assert_as_torchs(tensors, training):
    assert suits(*tensors, training, 0.3, 1e-3)
    grad = torch.randn_like(tensors[0])
    expected = step(F.batch_norm, tensors, grad, training, torch.float64)
    for found, exact in zip(step(batch_norm, tensors, grad, training), expected, strict=True):
        roundings = 1 if found.dtype is torch.bfloat16 else 16
        bound = roundings * torch.finfo(found.dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=bound)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_widths_and_row_counts(training, dtype):
    shapes = [(301, width) for width in (2, 7, 8, 9, 31, 32, 33, 64, 65, 150)]
    for shape in [*shapes, (5, 40), (32, 40), (257, 40), (5003, 70)]:
        x, *vectors = operands(*shape)
        assert_as_torchs([x.to(dtype), *vectors], training)


def test_an_output_too_large_for_the_cache():
    assert_as_torchs(operands(2**14, 256), True)


def test_absent_parameters_and_running_moments():
    for absent in [(1, 2), (3,), (4,), (1, 2, 3, 4)]:
        tensors = [None if at in absent else one for at, one in enumerate(operands(300, 12))]
        assert_as_torchs(tensors, True)


@pytest.mark.parametrize("name", selection.cpu_backends())
def test_a_large_mean_or_an_outlier_in_front_costs_the_variance_no_digits(name):
    x = torch.randn(4001, 37) * 0.01 + 1000
    x[0, :5] = 0
    with selection.forced_backend(name):
        mean, variance = kernels.moments(x, None, None, 0.1)
    torch.testing.assert_close(mean.double(), x.double().mean(0), rtol=1e-7, atol=0)
    torch.testing.assert_close(variance.double(), x.double().var(0, False), rtol=2e-5, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_nan_and_infinity_go_where_torchs_do(training):
    tensors, grad = operands(300, 9), torch.randn(300, 9)
    spots = itertools.product([0, 32, 299], [float("nan"), float("inf")])
    for column, (row, value) in enumerate(spots):
        tensors[0][row, column] = value
    results = (step(one, tensors, grad, training) for one in (batch_norm, F.batch_norm))
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_same_bits_on_any_number_of_threads():
    tensors, grad = operands(9000, 24), torch.randn(9000, 24)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(step(batch_norm, tensors, grad, True))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training):
    tensors, results = operands(300, 5), []
    for function in (batch_norm, F.batch_norm):
        x, mean, variance, *affine = (one.clone() for one in tensors)
        learners = [one.requires_grad_() for one in (x, *affine)]
        loss = function(x, mean, variance, *affine, training).sin().sum()
        first = torch.autograd.grad(loss, learners, create_graph=True)
        results.append(torch.autograd.grad(sum(one.square().mean() for one in first), learners))
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


OTHER_CALLS = {
    "one row": lambda x, *rest: (x[:1], *rest, True, 0.1, 1e-5),
    "float64": lambda *tensors: (*(one.double() for one in tensors), True, 0.1, 1e-5),
    "channels": lambda x, *rest: (x.view(-1, 6, 1), *rest, True, 0.1, 1e-5),
    "strided": lambda x, *rest: (x.t().contiguous().t(), *rest, True, 0.1, 1e-5),
    "short bias": lambda *tensors: (*tensors[:4], tensors[4][1:], True, 0.1, 1e-5),
    "no moments in eval": lambda x, _, __, *rest: (x, None, None, *rest, False, 0.1, 1e-5),
    "one moment": lambda x, _, *rest: (x, None, *rest, True, 0.1, 1e-5),
    "learning moment": lambda x, mean, *rest: (x, mean.requires_grad_(), *rest, False, 0.1, 1e-5),
    "no momentum": lambda *tensors: (*tensors, True, None, 1e-5),
    "negative eps": lambda *tensors: (*tensors, True, 0.1, -1.0),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_are_left_to_torch(name):
    assert not suits(*OTHER_CALLS[name](*operands(300, 6)))
