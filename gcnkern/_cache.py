"""What was built from a user's tensors, kept while they live and stay the same.

Threads may race to build a result, which is harmless: they build the same one.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gcnkern._backend import kernels, selection
from gcnkern._backend.torch_internals import inference_guard, set_grad_enabled

Result = TypeVar("Result")

# A data set may keep thousands of small graphs or weight vectors alive.
MOST_INPUTS = 128


class _Entry(NamedTuple):
    watches: list[weakref.ref[Any]]
    stamp: Hashable
    copies: list[Tensor]
    result: Any


entries: OrderedDict[tuple[int, ...], _Entry] = OrderedDict()


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_contiguous() else tensor.contiguous()


def is_unchanged(copy: Tensor, tensor: Tensor) -> bool:
    """Whether `tensor` holds what its `snapshot` does. A GPU is waited for.

    Only contents can tell: torch's version counter misses writes through NumPy, `.data`, DLPack,
    a fused optimizer or a replayed CUDA graph.
    """
    if copy.device != tensor.device:
        return False
    if selection.is_native(tensor):
        return kernels.same(copy, tensor)  # type: ignore[no-any-return]
    return copy.dtype is tensor.dtype and torch.equal(copy, tensor)


def recall(
    owners: Sequence[Any],
    stamp: Hashable,
    compared: Sequence[Tensor],
    build: Callable[..., Result],
    *arguments: Any,
    shares: bool = False,
) -> Result:
    """`build(*arguments)`, kept while all `owners` live and it is among the latest used.

    It is built again when `stamp` or the contents of `compared` change. If it `shares` the
    cache's copies of those, it gets them as further arguments.
    """
    key = tuple(map(id, owners))
    entry = entries.pop(key, None)
    if entry and entry.stamp == stamp and all(map(is_unchanged, entry.copies, compared)):
        entries[key] = entry
        return entry.result  # type: ignore[no-any-return]
    if torch.is_inference_mode_enabled():
        again = partial(recall, shares=shares)
        return for_training_too(again, owners, stamp, compared, build, *arguments)
    if shares:
        copies = list(map(snapshot, compared))
        result = build(*arguments, *copies)
    else:  # it may refuse what is too large to copy
        result, copies = build(*arguments), list(map(snapshot, compared))
    forget = [partial(entries.pop, key)] * len(owners)  # the dead reference is pop's default
    entries[key] = _Entry(list(map(weakref.ref, owners, forget)), stamp, copies, result)
    if len(entries) > MOST_INPUTS:
        entries.popitem(last=False)
    return result


def for_training_too(function: Callable[..., Result], *arguments: Any) -> Result:
    """A later training step could not use inference tensors."""
    with inference_guard(False):  # which also restores the mode of gradients
        set_grad_enabled(False)
        return function(*arguments)
