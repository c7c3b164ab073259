"""A response's values, its Chebyshev coefficients, and how many of those it needs."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from gcnkern import _checks
from gcnkern._backend import devices
from gcnkern._backend.torch_internals import pytree

Response = Callable[[Tensor], Any]

# Beyond this many terms, an eigenvalue that float32 rounded to below zero starts to grow in them.
MOST_TERMS = 4096
_SHARES = np.sin(np.linspace(0, np.pi / 2, 2 * MOST_TERMS + 1)) ** 2


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if tensor.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def gains_at(frequencies: Tensor, response: Any, dtype: torch.dtype, checks: bool = True) -> Tensor:
    """[frequencies], or for a bank [frequencies, filters]."""
    # The copy protects the frequencies from a response that works in place.
    values = response(frequencies.clone()) if callable(response) else response
    gains = _checks.as_real_tensor(values, "response", dtype, frequencies.device)
    count = frequencies.shape[0]
    gains = gains.expand(count) if gains.dim() == 0 else gains
    if gains.dim() > 2 or gains.shape[0] != count or 0 in gains.shape[1:]:
        raise ValueError(
            f"response must give one value for each frequency, shape [{count}], or for a bank"
            f" [{count}, filters], got {list(gains.shape)}"
        )
    if checks and devices.is_free_to_read(gains):
        _check_finite(gains, frequencies)
    return gains


def _check_finite(gains: Tensor, frequencies: Tensor) -> None:
    if not gains.isfinite().all():
        first = tuple((~gains.isfinite()).nonzero()[0])
        raise ValueError(
            f"response must be finite, got {gains[first].item()} at the frequency"
            f" {frequencies[first[0]].item():.6g}"
        )


def interpolate(response: Response, count: int, low: float, high: Tensor, dtype: Any) -> Tensor:
    """The float64 series that equals `response` at the Chebyshev points, given to it in `dtype`."""
    angles = torch.arange(count, dtype=torch.float64, device=high.device) * (math.pi / (2 * count))
    points = low + (high - low) * torch.cos(angles + math.pi / (4 * count)).square()
    samples = gains_at(points.to(dtype), response, torch.float64).movedim(0, -1)
    # A cosine transform. Taking one sample out first makes a constant response exact.
    varying = samples - samples[..., :1]
    spectrum = torch.fft.rfft(torch.cat([varying, varying.flip(-1)], -1))[..., :count]
    doubled = (spectrum.real * angles.cos() + spectrum.imag * angles.sin()) / count
    first = doubled[..., :1] / 2 + samples[..., :1]
    return torch.cat([first, doubled[..., 1:]], -1).movedim(-1, 0)


class _Nudged(TorchFunctionMode):
    """Moves each tensor that learns a little way from zero, as a response reads it.

    A gain that starts at zero hides its part of the response, whose terms its gradient needs.
    """

    def __init__(self, distance: float) -> None:
        self.distance, self.random, self.has_moved = distance, np.random.default_rng(0), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _moved(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad and unpack_dual(tensor).tangent is None:
            return tensor
        self.has_moved, tensor = True, tensor.detach()
        shares = torch.tensor(self.random.uniform(0.5, 1, tensor.shape)).to(tensor)
        return tensor + self.distance * shares.copysign(tensor)


@torch.no_grad()
def terms_needed(response: Response, low: float, high: float, x: Tensor, dtype: Any) -> int:
    """For the precision of `x`. The samples are dense, and hold both ends of the spectrum."""
    if x.is_meta or torch.compiler.is_exporting() or not devices.may_wait(x):
        raise ValueError("the response's values cannot be read here; give ChebyshevSeries a K")
    points = torch.from_numpy(low + (high - low) * _SHARES).to(x.device, dtype)
    # Far enough to show in a gain, and not so far that a diffusion's time outgrows the terms.
    with without_autocast(x), _Nudged((high - low + 256) ** -0.5) as nudged:
        samples = gains_at(points, response, torch.float64, False).reshape(len(points), -1)
    if nudged.has_moved:
        moved = torch.where(samples.isfinite().all(0), samples, 0.0)
        with without_autocast(x):
            samples = torch.column_stack([gains_at(points, response, torch.float64), moved])
    eps = torch.finfo(x.dtype).eps
    count, error = (float(torch.func.debug_unwrap(one).max()) for one in _truncate(samples.T, eps))
    if not error <= max(2 * eps, 1e-10 if x.dtype is torch.float64 else 1e-5):
        _check_finite(samples, points)
        raise ValueError(
            f"response does not converge in {x.dtype}: with {MOST_TERMS} terms, its series is still"
            f" off by {error:.1g} of its largest value. Make it smoother, or give ChebyshevSeries a"
            " K, the number of terms"
        )
    return max(int(count), 1)


def _truncate(samples: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """For each row of samples, the terms that matter, and the relative error without the rest."""
    samples = samples / samples.abs().amax(1, keepdim=True).clamp(min=1e-300)
    series = torch.fft.hfft(samples, norm="forward")[:, : samples.shape[1]]
    sizes = 2 * series.abs()
    # The upper half shows the level of the samples' own rounding.
    noise = 2 * sizes[:, MOST_TERMS:].amax(1, keepdim=True)
    is_kept = torch.where(sizes > noise, sizes, 0.0).flip(1).cumsum(1).flip(1) > eps / 2
    errors = torch.fft.hfft(torch.where(is_kept, 0.0, series))
    return is_kept.sum(1), errors.abs().amax(1)
