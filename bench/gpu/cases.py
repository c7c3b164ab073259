"""What the benchmark and the sweep measure, in the order in which they do."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch

from bench import graphs
from bench.gpu import attention, contenders, problems, training
from bench.gpu.contenders import Contest
from bench.gpu.problems import Problem, Source
from bench.gpu.sweep_values import PANEL_SWEEP, PREPARATION_SWEEP, STEP_SWEEP

WIDTHS = (16, 32, 64, 128, 256)
FEW_WIDTHS = (16, 64, 256)
ODD_WIDTHS = (7, 41, 47)  # the classes of Cora, Reddit and ogbn-products
_GRID: dict[str, Source] = {"grid_28": partial(graphs.grid, 28)}
_ANY: Source = partial(graphs.grid, 2)


class Kind(NamedTuple):
    """A row of the report."""

    work: str
    contest: Callable[[Problem, int], Contest]
    widths: tuple[int, ...]
    alternatives: Mapping[str, tuple[int, ...]] = {}  # for the sweep


class Case(NamedTuple):
    kind: Kind
    graph: str
    source: Source
    width: int


def first_table(device: torch.device) -> list[Case]:
    """A case or two for each target. The benchmark includes them."""
    smallest = dict(list(problems.ordinary_graphs(device).items())[:2])
    kinds = [kind._replace(widths=(64,)) for kind in (*_products(), *_layers("", WIDTHS))]
    return [
        *_cases([_many_signals(10)], _GRID, device),
        *_cases(kinds, smallest, device),
        *_cases(_layers(", new molecules", (64,), True), problems.molecule_batches(), device),
        *_cases(_accelerated((64,)), smallest, device),
        *_unedited_models(device),
    ]


def benchmark(device: torch.device) -> list[Case]:
    products = [
        *_products(),
        Kind("spmm, odd widths", contenders.spmm, ODD_WIDTHS),
        _filter("filter K=10, odd widths", 10, ODD_WIDTHS),
        _filter("filter K=3", 3, FEW_WIDTHS),
        Kind("spmm, float16", partial(contenders.spmm, dtype=torch.float16), FEW_WIDTHS),
        Kind("spmm, bfloat16", partial(contenders.spmm, dtype=torch.bfloat16), FEW_WIDTHS),
        Kind("sampled product", contenders.sampled_product, FEW_WIDTHS),
        Kind("maximum and its gradient", contenders.maximum, (64,)),
    ]
    layers = [*_layers("", WIDTHS), *_layers(", new edges", (64,), True)]
    steps = [
        *_layers(", odd widths", ODD_WIDTHS),
        Kind("captured step", training.captured_step, (16, 64)),
        *_accelerated((64, 256)),
    ]
    large = problems.large_graphs(device)
    cases = [
        *first_table(device),
        *_cases([*products, *layers, *steps], problems.ordinary_graphs(device), device),
        *_cases(products, large, device),
        *_cases(layers, large, device),  # PyG's per-edge buffers make these the slowest
    ]
    return list({name_of(case): case for case in cases}.values())


def sweep(device: torch.device) -> list[Case]:
    kinds = []
    for suffix, widths in (("", FEW_WIDTHS), (", odd widths", ODD_WIDTHS)):
        kinds.append(Kind(f"spmm{suffix}", contenders.spmm, widths, STEP_SWEEP))
        kinds += [_filter(f"filter K={terms}{suffix}", terms, widths) for terms in (3, 10)]
    preparation = Kind("preparation", contenders.preparation, (64,), PREPARATION_SWEEP)
    kinds.append(preparation)
    return [
        *_cases([_many_signals(3), _many_signals(10)], _GRID, device),
        *_cases([preparation], problems.molecule_batches(), device),
        *_cases(kinds, problems.ordinary_graphs(device) | problems.large_graphs(device), device),
    ]


def name_of(case: Case) -> str:
    return f"{case.kind.work} on {case.graph} at width {case.width}"


def _products() -> list[Kind]:
    return [Kind("spmm", contenders.spmm, WIDTHS), _filter("filter K=10", 10, WIDTHS)]


def _filter(work: str, terms: int, widths: tuple[int, ...]) -> Kind:
    return Kind(work, partial(contenders.chebyshev_filter, terms=terms), widths, PANEL_SWEEP)


def _many_signals(terms: int) -> Kind:
    return _filter(f"many signals K={terms}", terms, (256,))


def _layers(suffix: str, widths: tuple[int, ...], new_edges: bool = False) -> list[Kind]:
    return [
        Kind(name + suffix, partial(training.layer, name, new_edges=new_edges), widths)
        for name in training.LAYERS
    ]


def _accelerated(widths: tuple[int, ...]) -> list[Kind]:
    kinds = [Kind(name, partial(attention.attention, name), widths) for name in attention.ATTENTION]
    for name in attention.WITH_EDGE_FEATURES:
        kinds.append(Kind(name, partial(attention.with_edge_features, name), (64,)))
    return kinds if attention.HAS_PYG else []


def _unedited_models(device: torch.device) -> list[Case]:
    """A model stands in the graph's place, and has no one width. A rehearsal takes two."""
    if not attention.HAS_PYG:
        return []
    unedited = import_module("bench.gpu.unedited")
    return [
        Case(Kind("unedited model", partial(unedited.training_steps, name), ()), name, _ANY, 0)
        for name in (unedited.NAMES[-2:] if device.type == "cpu" else unedited.NAMES)
    ]


def _cases(kinds: Iterable[Kind], sources: dict[str, Source], device: torch.device) -> list[Case]:
    """Graph by graph, as one is kept at a time. A rehearsal takes one width of each kind."""
    return [
        Case(kind, graph, source, width)
        for graph, source in sources.items()
        for kind in kinds
        for width in (kind.widths[:1] if device.type == "cpu" else kind.widths)
    ]
