"""opcheck of every op, on the arguments that the table of sample calls gives it."""

from unittest import mock

import pytest
import torch
from sample_calls import SAMPLES, prepared
from tooling_cases import learners, loss_of, make_edges
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from gcnkern import Graph
from gcnkern._backend import devices, selection
from gcnkern._graph.differentiable import Formula
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import dense
from gcnkern._ops.define import Operation

OPS = sorted(
    name.removeprefix("gcnkern::")
    for name in torch._C._dispatch_get_all_op_names()
    # No tracer sees these, most of whose results depend on the data.
    if name.startswith("gcnkern::")
    and name
    not in (
        "gcnkern::csr_prepare",
        "gcnkern::csr_schedule",
        "gcnkern::same_bits",
        "gcnkern::dense_outruns_blas",
        "gcnkern::dense_rounded",
    )
)
CPUS_OWN = ("batch_moments", "standardize", "convolve", "dense", "dropout", "masked", "rectified")
CPUS_OWN += ("softplus",)


class Recorder(TorchFunctionMode):
    """The first arguments of each op. A dispatch mode would change the route that calls take."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def note(self, op, args, learns):
        def copy(tensor):
            return tensor.detach().clone().requires_grad_(learns and tensor.requires_grad)

        self.calls.setdefault(
            op.name().removeprefix("gcnkern::"), tree_map_only(torch.Tensor, copy, args)
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "namespace", None) == "gcnkern":
            self.note(func, args, learns=False)
        return func(*args, **kwargs or {})


def recorded_calls(device):
    recorder, call = Recorder(), Operation.__call__

    def noting(operation, *args):
        recorder.note(operation.op, operation._for_op(*args), learns=True)
        return call(operation, *args)

    for sample in SAMPLES.values():
        model, args = prepared(sample, device)
        with recorder, mock.patch.object(Operation, "__call__", noting):
            loss, inputs = loss_of(model(*args)), tuple(learners(model, args).values())
            # torch.autograd.grad would suspend the mode.
            run_backward = torch.autograd.graph._engine_run_backward
            run_backward((loss,), (torch.ones_like(loss),), False, False, inputs, False, False)
    return recorder.calls


def other_calls(device, calls):
    """The ops that only a tracer, a shard or a stored program calls."""
    columns, rows = edges = make_edges(6, 13, device)
    pattern = matrix_of(Graph.from_edge_index(edges, num_nodes=6)).pattern
    weight = torch.rand(13, dtype=torch.float64, device=device, requires_grad=True)
    *operator, x = calls["csr_spmm"][:6]
    return {
        "dropout": (weight, 0.3, True),
        "normalize": (
            pattern.tensors(),
            weight,
            True,
            *Formula("sym", "replace", 0, True, "entry"),
        ),
        "prepare_edges": (edges, edges.new_empty(6, 7, 0), "edge_index"),
        "prepare": (rows, columns, 6, 7, "edge_index"),
        "nonzero_degrees": (weight.detach(),),
        "to_chebyshev": (weight[:4], "jacobi", 0.5, 1.0),
        "csr_spmm_into": (*operator, torch.zeros_like(x), x),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_opcheck(name, device):
    is_cpu = devices.is_host(torch.empty(0, device=device))
    if any(part in name for part in CPUS_OWN) and not (
        is_cpu and selection.backend() in dense.FASTER_ON
    ):
        pytest.skip("torch does this work here")
    calls = recorded_calls(device)
    calls |= other_calls(device, calls)
    assert name in calls, "no row of SAMPLES reaches this op"
    results = torch.library.opcheck(getattr(torch.ops.gcnkern, name).default, calls[name])
    assert set(results.values()) == {"SUCCESS"}
