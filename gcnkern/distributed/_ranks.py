"""The process group: its collectives, and how its ranks come to fail together."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# What every rank must have in common, by the name that an error gives it.
Facts = dict[str, Any]

_ERROR_TYPES = (TypeError, ValueError, IndexError, NotImplementedError)


class Ranks:
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                "gcnkern.distributed needs a process group: launch with torchrun, and call"
                " torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, got {group!r}")
        self.group = group
        self._unsettled: Callable[[], Facts] | None = None
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"

    def check_carries(self, device: torch.device, name: str) -> None:
        if f"{device.type}:" not in self._backends:
            raise ValueError(f"{name} is on {device}, but the group has only {self._backends}")

    @contextlib.contextmanager
    def together(self, call: str, late_facts: Callable[[], Facts] = dict) -> Iterator[Facts]:
        """Raises on every rank if the body raises on one, or if the facts of two ranks differ.

        The ranks compare just before the body first communicates, or else when it ends. So what
        can fail on one rank alone must come before any exchange.
        """
        self._settle()
        facts: Facts = {"the call": call}
        self._unsettled = lambda: facts | late_facts()
        try:
            yield facts
        except BaseException as error:
            was_unsettled, self._unsettled = self._unsettled is not None, None
            if was_unsettled and isinstance(error, Exception):
                self._find_fault(facts, error)
            raise
        self._settle()

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """Sends sent[r] of `rows` [..., rows, width] to each rank r.

        The result waits for the rows that come back.
        """
        self._settle()
        rows = rows.movedim(-2, 0).contiguous()
        arrivals = rows.new_empty((sum(received), *rows.shape[1:]))
        work = dist.all_to_all_single(arrivals, rows, received, sent, self.group, async_op=True)
        assert work is not None

        def finish() -> Tensor:
            work.wait()
            return arrivals.movedim(0, -2)

        return finish

    def _settle(self) -> None:
        if self._unsettled is not None:
            facts, self._unsettled = self._unsettled(), None
            if fault := self._find_fault(facts, None):
                raise fault

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        self._settle()
        # These are a few numbers that the host waits for, so they stay on it if they can.
        device = "cpu" if "cpu:" in self._backends else self._backends.partition(":")[0]
        total = tensor.detach().to(device, copy=True)
        dist.all_reduce(total, operation, self.group)
        return total.to(tensor.device)

    def _find_fault(self, facts: Facts, error: Exception | None) -> Exception | None:
        digest = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7], "big")
        summary = torch.tensor([error is not None, digest, -digest], device="cpu")
        failed, most, negated_least = self.max(summary).tolist()
        if not failed and most == -negated_least:
            return None

        kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), RuntimeError)
        texts = {name: repr(value) for name, value in facts.items()}
        reports: list[Any] = [None] * self.size
        # gloo fills the tensors from its own thread, which is not in inference mode.
        with torch.inference_mode(False):
            dist.all_gather_object(reports, (error and (kind, str(error)), texts), self.group)
        for rank, (failure, _) in enumerate(reports):
            if failure:
                return failure[0](f"on rank {rank}: {failure[1]}")  # type: ignore[no-any-return]
        return _disagreement([texts for _, texts in reports])


def _disagreement(facts: list[dict[str, str]]) -> ValueError:
    name, rank = next(
        (name, rank)
        for rank, theirs in enumerate(facts)
        for name in facts[0] | theirs
        if theirs.get(name) != facts[0].get(name)
    )
    return ValueError(
        f"the ranks must agree on {name}, but rank 0 has {facts[0].get(name)} and rank {rank} has"
        f" {facts[rank].get(name)}"
    )
