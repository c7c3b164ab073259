"""Runs the checks, timings and training on each device, and prints what they find."""

import platform
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from gcnkern._backend import selection
from gcnkern._cli import timing, training, verify
from gcnkern._files.entries import Entries
from gcnkern._graph.graph import Graph
from gcnkern._graph.normalize import scaled_laplacian

_DEMO_NODES = 20_000
_say = partial(print, flush=True)


def run(name: str, entries: Entries | None) -> bool:
    """Whether every result was right. With no entries, generates a graph and also trains."""
    is_demo = entries is None
    entries = entries or training.community_graph(_DEMO_NODES, 16, 8)[0]
    _print_facts()
    _print_graph(name, entries)
    devices = map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    return all(_check_and_time(entries, on) and (not is_demo or _train(on)) for on in devices)


def _print_facts() -> None:
    facts = {
        "Running on": f"Python {platform.python_version()}, torch {torch.__version__}",
        "CPU back end": f"{selection.backend('cpu')} (threads: {torch.get_num_threads()})",
        "GPU back end": "none, as torch sees no GPU",
    }
    if torch.cuda.is_available():
        facts["GPU back end"] = f"{selection.backend('cuda')} ({torch.cuda.get_device_name()})"
    _say("gcnkern")
    for label, text in (facts | selection.build_facts()).items():
        _say(f"  {label + ':':<18}{text}")


def _print_graph(name: str, entries: Entries) -> None:
    matrix, (height, width) = entries.to_scipy(), entries.shape
    size = f"{height:,} receivers, {width:,} senders"
    if height == width:
        size = f"{height:,} nodes, {'directed' if (matrix != matrix.T).nnz else 'symmetric'}"
    weights, values = "unweighted", entries.values()
    if entries.weights is not None and len(values):
        weights = f"weights from {values.min():g} to {values.max():g}"
    _say(f"\n{name}: {size}, {len(values):,} edges, {weights}")


def _check_and_time(entries: Entries, device: torch.device) -> bool:
    values = entries.values()
    sizes = np.abs(values[values != 0])
    fits_float32 = ((sizes > 1e-30) & (sizes < 1e30)).all()
    graph = entries.to_graph().to(device, torch.float32 if fits_float32 else torch.float64)
    operator = None
    if graph.shape[0] == graph.shape[1]:
        # Negative weights can make a degree negative, which "sym" refuses.
        operator = scaled_laplacian(graph, None if (values < 0).any() else "sym")

    _say(f"\nChecks against SciPy ({device}, {str(graph.dtype).removeprefix('torch.')})")
    is_right = _print_verdicts(verify.check_products(entries, graph))
    if operator is not None:
        is_right &= _print_verdicts(verify.check_recurrences(operator))
    if is_right:
        _print_timings(graph, operator)
    return is_right


def _print_verdicts(verdicts: Iterable[verify.Verdict]) -> bool:
    all_right = True
    for name, result, is_right in verdicts:
        _say(f"  {name:<18}{result}")
        all_right &= is_right
    return all_right


def _print_timings(graph: Graph, operator: Graph | None) -> None:
    def print_row(name: str, times: timing.Timing) -> None:
        ours, scipy, torch_csr = times
        _say(f"  {name:<34}{ours * 1e3:>9.3f} ms{scipy / ours:>12.1f}x{torch_csr / ours:>15.1f}x")

    title = f"Speed-up ({graph.device.type}; SciPy on one core)"
    _say(f"\n{title:<36}{'gcnkern':>12}{'over SciPy':>13}{'over torch CSR':>16}")
    for width in (16, 64):
        print_row(f"spmm, width {width}", timing.time_spmm(graph, width))
    if operator is not None:
        print_row("chebyshev_filter, K=10, width 32", timing.time_filter(operator, 32, 10))


def _train(device: torch.device) -> bool:
    _say(
        f"\nTraining ({device}): {training.CLASSES} communities, {training.NODES:,} nodes,"
        f" {training.LABELLED} labels, {training.EPOCHS} epochs"
    )
    return _print_verdicts(training.train_networks(device))
