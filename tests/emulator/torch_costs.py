"""What torch's own ops, seen on CPU tensors, would cost on a GPU.

It uses the profiler, since a dispatch mode would change the route that gcnkern takes.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

# The host needs their result, or the size of it.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_consecutive", "unique_dim"),
}
# These read a CPU tensor without an op, so they get events of their own.
_READING_METHODS = ("tolist", "numpy", "cpu")
# They only allocate or describe memory. So does any op whose schema calls it a view.
_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"),
    *("_unsafe_view", "as_strided_", "detach_", "set_", "result_type", "item", "is_nonzero"),
}


@dataclass
class Costs:
    """The names of the ops, filled in when the block ends."""

    launches: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    native_ops: set = field(default_factory=set)


@contextmanager
def torch_costs():
    costs = Costs()
    with profile(activities=[ProfilerActivity.CPU]) as profiler, ExitStack() as patches:
        for name in _READING_METHODS:
            recorded = record_function(f"read::{name}")(getattr(torch.Tensor, name))
            patches.enter_context(mock.patch.object(torch.Tensor, name, recorded))
        yield costs
    for event in profiler.events():
        if event.cpu_parent is None:
            _add(event, costs)


def _add(event, costs):
    """An op that computes counts as the ops that it calls, or as one launch if those are free."""
    namespace, _, name = event.name.partition("::")
    if namespace == "read" or (namespace == "aten" and name in _WAITING):
        costs.waits.append(name)
        costs.launches.append(name)
        return
    if name == "_assert_async":  # only on the CPU does it read its argument
        costs.launches.append(name)
        return
    before = len(costs.launches)
    for child in event.cpu_children:
        _add(child, costs)
    if namespace == "gcnkern":
        costs.native_ops.add(event.name)
    elif namespace == "aten" and not _is_free(name) and len(costs.launches) <= before + 1:
        costs.launches[before:] = [name]


def _is_free(name):
    op = getattr(torch.ops.aten, name)
    return name in _FREE or any(getattr(op, overload).is_view for overload in op.overloads())
