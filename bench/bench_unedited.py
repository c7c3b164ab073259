"""A whole training step of twelve unedited models, with and without the one call."""

import copy

import pytest
from torch import Tensor

from bench import datasets
from bench.case import Case, Pace
from bench.unedited import tasks
from gcnkern import accelerate

# In a training loop each step follows another, which leaves the caches and the threads warm.
_PACE = Pace(warm_below=0.1, once_above=float("inf"))


@pytest.mark.parametrize("name", tasks.RECIPES)
@pytest.mark.parametrize("size", ["whole", "tiny"])
def bench_unedited(case: Case, size: str, name: str) -> None:
    recipe = tasks.RECIPES[name]
    plain, examples = task = recipe.task(case.device, size == "tiny")
    tasks.check_accelerated(task)
    ours = tasks.steps(accelerate(copy.deepcopy(plain), dropout=True), examples)
    peers = {"plain": tasks.steps(plain, examples)}
    work = "unedited model" if size == "whole" else "unedited model, tiny input"
    case.race(work, ours, peers, _check_loss, pace=_PACE)
    facts = datasets.describe(recipe.data)
    case.note(graph=f"{facts['graph']}, {name}", real=facts["real"], steps=len(examples))


def _check_loss(loss: Tensor) -> None:
    assert loss.isfinite()
