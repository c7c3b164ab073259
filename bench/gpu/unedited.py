"""The twelve unedited models' training steps after `accelerate`, against the same before."""

import copy

from bench.gpu.contenders import Contest
from bench.gpu.problems import Problem
from bench.unedited import tasks
from gcnkern import accelerate

NAMES = list(tasks.RECIPES)


def training_steps(name: str, problem: Problem, _: int) -> Contest:
    """Each model brings its own data, so `problem` gives only the device."""
    device = problem.edge_index.device
    task = tasks.RECIPES[name].task(device, is_tiny=device.type == "cpu")
    tasks.check_accelerated(task)
    ours = tasks.steps(accelerate(copy.deepcopy(task.model), dropout=True), task.examples)
    rivals = {"plain": lambda: tasks.steps(task.model, task.examples)}
    return Contest(ours, rivals, with_host=True, repeats=False)
