"""Models in plain torch, and how to compare them with their accelerated copies."""

import copy

import torch
import torch.nn.functional as F
from layer_cases import assert_same_results

from gcnkern import accelerate, report

NODES, WIDTH = 600, 64


def features(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape or (NODES, WIDTH), dtype=dtype).to(device).requires_grad_()


def adjacency(rows=NODES, columns=NODES, dtype=torch.float32):
    """Directed, weighted and with repeated entries."""
    indices = torch.stack([torch.randint(size, (3000,)) for size in (rows, columns)])
    values = torch.randn(3000, dtype=dtype) / 3
    return torch.sparse_coo_tensor(indices, values, (rows, columns), check_invariants=True)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.adjacency = adjacency()
        self.first, self.last = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 4)

    def block(self, x):
        return F.dropout(torch.sparse.mm(self.adjacency, self.first(x)).tanh(), 0.5, self.training)

    def forward(self, x):
        return self.last(self.block(x))


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def verdicts(model):
    """The report's last two columns, for each function."""
    rows = [line.split(None, 2) for line in report(model).splitlines()[1:]]
    return {name: " ".join(rest.split()) for name, kind, rest in rows if kind == "function"}


def compare(reference, *args):
    """Checks outputs and gradients against the plain model's. Returns the verdicts."""
    reference = reference if isinstance(reference, torch.nn.Module) else Calls(reference)
    model = accelerate(copy.deepcopy(reference))
    inputs = [one for one in args if one.requires_grad]
    assert_same_results(model, reference, lambda net: seeded(net, *args), inputs)
    return verdicts(model)
