"""Six wavelets on a mesh as one bank, against six separate calls and against PyGSP's bank."""

from functools import partial

import numpy as np
import pygsp
import pytest
import torch
from torch import Tensor

import gcnkern
from bench import graphs, peers
from bench.case import Case, Pace, data_or_skip, matches
from gcnkern.spectral import ChebyshevSeries

_ORDER = 30  # PyGSP's default
_SCALES = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0]


def _wavelet(scales: Tensor, frequencies: Tensor) -> Tensor:
    scaled = torch.tensordot(frequencies, scales.to(frequencies), 0)
    return scaled * torch.exp(-scaled)


@pytest.mark.parametrize("width", [1, 3, 64])
@pytest.mark.parametrize("precision", ["float32", "float64"])
def bench_bank(case: Case, precision: str, width: int) -> None:
    """PyGSP works only in float64. Each side's time includes its coefficients."""
    edges, dtype = graphs.load(data_or_skip("mesh_bunny")), getattr(torch, precision)
    adjacency, scales = peers.adjacency(edges), torch.tensor(_SCALES, device=case.device)
    graph = gcnkern.Graph.from_scipy(adjacency).to(case.device, dtype)
    series = ChebyshevSeries(gcnkern.laplacian(graph, None), _ORDER + 1)
    x = torch.randn(edges.num_nodes, width, dtype=dtype, device=case.device)

    mesh, signals = pygsp.graphs.Graph(adjacency.astype(np.float64)), x.cpu().double().numpy()
    mesh.estimate_lmax()
    theirs = pygsp.filters.Filter(mesh, [lambda f, s=s: s * f * np.exp(-s * f) for s in _SCALES])

    def with_pygsp() -> np.ndarray:
        found = theirs.filter(signals[..., None], method="chebyshev", order=_ORDER)
        return np.moveaxis(found.reshape(*x.shape, -1), -1, 0)

    def separately() -> list[Tensor]:
        return [series.filter(x, partial(_wavelet, scale)) for scale in scales]

    check = matches(with_pygsp())
    case.race(
        f"six wavelets K={_ORDER + 1}, {precision}",
        lambda: series.filter(x, partial(_wavelet, scales)),
        {"six calls": separately} | ({"PyGSP": with_pygsp} if dtype is torch.float64 else {}),
        lambda found: check(torch.stack(found) if isinstance(found, list) else found),
        pace=Pace(once_above=1.0),
    )
    case.note(graph="mesh_bunny", real=True, width=width)
