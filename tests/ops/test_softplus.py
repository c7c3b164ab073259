"""Our own softplus, against torch's in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from gcnkern._backend import selection
from gcnkern._ops.softplus import softplus


@pytest.fixture(params=selection.cpu_backends(), autouse=True)
def instruction_set(request):
    with selection.forced_backend(request.param):
        yield


def value_and_gradient(function, x, grad, *settings):
    x = x.detach().requires_grad_()
    y = function(x, *settings)
    return y, *torch.autograd.grad(y, x, grad)


def assert_as_torchs(x, beta=1.0, threshold=20.0):
    grad, limits = torch.rand_like(x) + 1, torch.finfo(x.dtype)
    found = value_and_gradient(softplus, x, grad, beta, threshold)
    exact = value_and_gradient(F.softplus, x.double(), grad.double(), beta, threshold)
    tolerance = (1 if x.dtype is torch.bfloat16 else 4) * limits.eps
    for ours, torchs in zip(found, exact, strict=True):
        torch.testing.assert_close(
            ours.double(), torchs, rtol=tolerance, atol=tolerance * limits.tiny, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("settings", [(1.0, 20.0), (0.5, 80.0), (4.0, 2.0), (1.0, -3.0)], ids=str)
def test_every_element_is_within_a_few_roundings(settings, dtype):
    x = torch.cat([torch.linspace(-120, 120, 40_001), torch.randn(30_000), torch.randn(99) * 1e-20])
    assert_as_torchs(x.to(dtype), *settings)


def test_a_tiny_result_is_not_zero():
    assert softplus(torch.tensor([-88.0, -95.0, -103.0]), 1.0, 20.0).log().isfinite().all()


def test_numbers_at_the_ends():
    assert_as_torchs(torch.tensor([math.inf, -math.inf, math.nan, -math.nan, 3e38, -3e38, 0, -0.0]))


@pytest.mark.parametrize("size", [0, 1, 7, 15, 16, 17, 33])
def test_sizes_around_a_vector(size):
    assert_as_torchs(torch.randn(size))


def test_an_expanded_gradient():
    x = torch.randn(40, 9, requires_grad=True)
    softplus(x, 1.0, 20.0).sum().backward()
    torch.testing.assert_close(x.grad, x.sigmoid())
