"""Each of the twelve models keeps its loss and gradients, and reaches the kernels."""

import pytest
import torch

from bench.unedited import tasks
from gcnkern import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.RECIPES)
def test_a_whole_model(name):
    task = tasks.RECIPES[name].task(torch.device("cpu"))
    tasks.check_accelerated(task)
    model = accelerate(task.model, dropout=True)
    assert tasks.steps(model, task.examples[:1])().isfinite()
    assert " yes" in report(model)
