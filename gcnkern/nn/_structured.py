"""The base of layers that own their structure, such as a clustering or neighbourhoods."""

from typing import Any

import torch
from torch import Tensor

from gcnkern import _cache, _checks
from gcnkern._backend import devices
from gcnkern._ops.pattern import Pattern


class Structured(torch.nn.Module):
    """Keeps the structure in one integer buffer, whose present contents every call follows."""

    _buffer_name: str

    def _prepare(self, structure: Tensor, name: str) -> Pattern:
        """Validates `structure`, which errors call `name`."""
        raise NotImplementedError

    def _prepare_unread(self, structure: Tensor, name: str) -> Pattern:
        """Likewise where the values cannot be read, as under a tracer."""
        return self._prepare(structure, name)

    def _accept(self, structure: Tensor, name: str) -> None:
        """Validates what is about to become the buffer."""
        self._prepare(structure, name)

    def _pattern_for(self, x: Tensor) -> Pattern:
        name = self._buffer_name
        structure = getattr(self, name)
        _checks.check_device(x, "x", structure, "the layer")
        if not devices.has_values(structure):
            return self._prepare_unread(structure, name)
        stamp = devices.stream_of(structure)
        return _cache.recall((self, structure), stamp, (structure,), self._prepare, structure, name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        key = prefix + self._buffer_name
        saved, own = state_dict.get(key), getattr(self, self._buffer_name)
        # torch itself reports a missing key or another shape.
        fits = own is not None and isinstance(saved, Tensor) and saved.shape == own.shape
        if fits and not saved.is_meta:
            self._accept(saved, f"the saved {key}")
        super()._load_from_state_dict(state_dict, prefix, *args)
