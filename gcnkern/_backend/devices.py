"""The three questions that decide between what a CPU and a GPU can afford.

Call them through this module, so that the tests can give a GPU's answers for CPU tensors.
"""

import torch
from torch import Tensor

from gcnkern._backend.torch_internals import EAGER, mode_of, raw_stream


def is_host(tensor: Tensor) -> bool:
    """Whether the processor itself computes with `tensor`, so that reading it waits for nothing."""
    return tensor.is_cpu


def stream_of(tensor: Tensor) -> int | None:
    """The CUDA stream that work on `tensor` would join."""
    return raw_stream(tensor) if tensor.is_cuda else None


def is_capturing(tensor: Tensor) -> bool:
    """Whether that work is being recorded in a CUDA graph, and so has not run."""
    if not tensor.is_cuda:
        return False
    if tensor.device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(tensor.device):  # each device has its own current stream
        return torch.cuda.is_current_stream_capturing()


def may_wait(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or not is_capturing(tensor)


def has_values(tensor: Tensor) -> bool:
    """Whether what is computed from `tensor` is real and final, and so can be kept."""
    return mode_of(tensor) is EAGER and not is_capturing(tensor)


def is_free_to_read(tensor: Tensor) -> bool:
    return is_host(tensor) and mode_of(tensor) is EAGER
