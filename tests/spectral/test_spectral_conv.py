import io
import pickle

import numpy as np
import pytest
import torch
from scipy.interpolate import make_interp_spline
from spectral_cases import assert_near, irregular, laplacian, signals

from gcnkern.nn import SpectralConv
from gcnkern.spectral import FourierBasis


def make_layer(coefficients=None, bias=True):
    layer = SpectralConv(2, 3, FourierBasis(laplacian(irregular()), 9), coefficients, bias).double()
    if bias:
        torch.nn.init.normal_(layer.bias)
    return layer


@pytest.mark.parametrize("coefficients", [None, 1, 2, 3, 6, 9])
@pytest.mark.parametrize("batch, bias", [((), True), ((2, 4), False), ((0,), True)])
def test_dense_formula(device, coefficients, batch, bias):
    layer, x = make_layer(coefficients, bias), signals(*batch, 14, 2)
    assert layer.weight.shape == (coefficients or 9, 2, 3)
    multipliers, vectors = layer.weight.detach(), layer.basis.eigenvectors
    if coefficients:
        knots, degree = np.linspace(0, 8, coefficients), min(3, coefficients - 1)
        spline = make_interp_spline(knots, multipliers.numpy(), degree)
        multipliers = torch.from_numpy(spline(np.arange(9)))
    expected = torch.zeros(*batch, 14, 3, dtype=torch.float64)
    for i, j in np.ndindex(2, 3):
        expected[..., j] += x[..., i] @ (vectors @ multipliers[:, i, j].diag() @ vectors.T)
    expected = expected + layer.bias if bias else expected
    assert_near(layer.to(device)(x.to(device)), expected)


@pytest.mark.parametrize("coefficients", [None, 4])
def test_gradients(coefficients):
    layer = make_layer(coefficients)

    def run(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    inputs = signals(2, 14, 2).requires_grad_(), layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


def test_a_checkpoint_carries_its_basis():
    saved, restored, x, file = make_layer(4), make_layer(4), signals(14, 2), io.BytesIO()
    restored.basis.eigenvectors.copy_(saved.basis.eigenvectors.flip(1))
    keys = {"weight", "bias", "spline", "basis.eigenvalues", "basis.eigenvectors"}
    assert set(saved.state_dict()) == keys
    torch.save(saved.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(restored(x), saved(x))
    assert torch.equal(pickle.loads(pickle.dumps(saved))(x), saved(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_dtypes(device, dtype):
    layer, x = make_layer(4).to(device), signals(14, 2).to(device)
    expected, found = layer(x), layer.to(dtype)(x.to(dtype))
    assert found.dtype is layer.basis.eigenvectors.dtype is layer.spline.dtype is dtype
    assert_near(found.double(), expected, 4 * torch.finfo(dtype).eps * expected.abs().max().item())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_changes_neither_result_nor_gradient(device, half):
    layer = make_layer(4).to(device, torch.float32)
    x = torch.full((14, 2), 3e4, device=device)  # whose spectrum is beyond float16's range
    with torch.autocast(device.type, half):
        found = layer(x)
    outs = found, layer(x)
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), layer.weight)[0] for out in outs))


def test_compile_and_vmap():
    layer, x = make_layer(4), signals(3, 14, 2)
    assert_near(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert_near(torch.vmap(layer)(x), layer(x))


def test_bad_arguments():
    layer = make_layer()
    for call, error, message in [
        (lambda: SpectralConv(0, 3, layer.basis), ValueError, "in_channels must be at least 1"),
        (lambda: SpectralConv(2, 3, laplacian(irregular())), TypeError, "FourierBasis, got Graph"),
        (lambda: SpectralConv(2, 3, layer.basis, 10), ValueError, "is 10 but the basis has 9"),
        (lambda: SpectralConv(2, 3, layer.basis, 0), ValueError, "num_coefficients must be"),
        (lambda: layer(signals(13, 2)), ValueError, "x has 13 nodes"),
        (lambda: layer(signals(14, 1)), ValueError, "in_channels is 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
