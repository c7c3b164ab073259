"""One benchmark case: checks every contestant's result, then times them in turns."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from numpy.typing import NDArray

from bench import graphs

Call = Callable[[], Any]

_TURN_SECONDS = 0.005
_CASE_SECONDS = 0.8
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_FAR_BEHIND = 4
_LIMIT = "the limit"
# A turn stalled if a thread waited this share of it for a core, or if it took this many times as
# long as the contestant's best, which catches what a virtual machine's host takes away.
_STALLED_SHARE, _STALLED_FACTOR = 0.2, 2.5


class Turn(NamedTuple):
    seconds: float  # of one call
    waited: float  # the largest share of the turn that a thread spent waiting for a core


class Pace(NamedTuple):
    """In seconds of one call."""

    warm_below: float = _TURN_SECONDS  # a shorter call gets an untimed one before each turn
    once_above: float = 0.2  # a slower peer is timed once, if it is also far behind ours


Round = dict[str, Turn]
_USUAL_PACE = Pace()


class Case:
    def __init__(self, benchmark: Any, device: torch.device) -> None:
        self._benchmark = benchmark
        self.device = device
        self.note(device=device.type)

    def note(self, **facts: Any) -> None:
        """Adds to what the JSON holds for this case."""
        self._benchmark.extra_info.update(facts)

    def race(
        self,
        work: str,
        ours: Call,
        peers: Mapping[str, Call],
        check: Callable[[Any], None],
        variants: Mapping[str, Call] | None = None,
        pace: Pace = _USUAL_PACE,
        limit: Call | None = None,
    ) -> float:
        """Records each contestant's median time for one call, and returns ours.

        `variants` are other forms of ours, by their work's name, to be set against the same peers.
        `limit` makes only the memory traffic of ours, so it has no result to check.
        """
        variants = variants or {}
        calls = {work: ours, **variants, **peers}
        for call in calls.values():
            check(call())
        if limit:
            calls[_LIMIT] = limit
        rough = {name: self._first_turn(call).seconds for name, call in calls.items()}
        slowest = max(pace.once_above, _FAR_BEHIND * rough[work])
        repeats = {
            name: math.ceil(_TURN_SECONDS / seconds)
            for name, seconds in rough.items()
            if seconds <= slowest or name not in peers
        }
        rounds: list[Round] = []
        # Whoever follows a single-threaded peer finds a core asleep, so the order varies.
        order, others = random.Random(0), [name for name in repeats if name != work]

        def turn(name: str) -> Turn:
            return self._turn(calls[name], repeats[name], rough[name] < pace.warm_below)

        def let_others_run() -> None:
            rounds.append({name: turn(name) for name in order.sample(others, len(others))})

        def finish_round() -> None:
            rounds[-1][work] = turn(work)

        round_seconds = sum(count * rough[name] for name, count in repeats.items())
        wanted = min(max(int(_CASE_SECONDS / round_seconds), _FEWEST_ROUNDS), _MOST_ROUNDS)
        self._benchmark.pedantic(finish_round, setup=let_others_run, rounds=wanted)
        while len(_unstalled(rounds)) < wanted and len(rounds) < 2 * wanted:
            let_others_run()
            finish_round()
        clean = _unstalled(rounds)
        stalled = 2 * len(clean) < wanted
        medians = rough | {
            name: statistics.median(one[name].seconds for one in (rounds if stalled else clean))
            for name in repeats
        }
        self.note(
            work=work,
            seconds=medians[work],
            calls_per_round=repeats[work],
            peers={name: medians[name] for name in peers},
            variants={name: medians[name] for name in variants},
            repeated_rounds=len(rounds) - wanted,
            stalled=stalled,
        )
        if limit:
            self.note(limit=medians[_LIMIT])
        return medians[work]

    def _first_turn(self, call: Call) -> Turn:
        turn = self._turn(call)
        return turn if turn.waited <= _STALLED_SHARE else min(turn, self._turn(call))

    def _turn(self, call: Call, calls: int = 1, warms_up: bool = False) -> Turn:
        waits, opened = _seconds_waited(), time.perf_counter()
        # The last contestant evicted this one's operands, which a short call would feel.
        if warms_up:
            self._repeat(call, 1)
        start = time.perf_counter()
        self._repeat(call, calls)
        end = time.perf_counter()
        waited = [total - waits.get(thread, 0) for thread, total in _seconds_waited().items()]
        return Turn((end - start) / calls, max(waited, default=0) / (end - opened))

    def _repeat(self, call: Call, calls: int) -> None:
        for _ in range(calls):
            call()
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _unstalled(rounds: list[Round]) -> list[Round]:
    best = {name: min(one[name].seconds for one in rounds) for name in rounds[0]}
    return [
        one
        for one in rounds
        if all(
            turn.waited <= _STALLED_SHARE and turn.seconds <= _STALLED_FACTOR * best[name]
            for name, turn in one.items()
        )
    ]


def _seconds_waited() -> dict[Path, float]:
    """How long each of our threads has been ready to run with no core to run on, says Linux."""
    waits = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            waits[thread] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits


def data_or_skip(name: str) -> Path:
    return graphs.data_file(name) or pytest.skip("GCNKERN_DATA does not name a folder of real data")


def matches(expected: NDArray[np.float64], tolerance: float = 1e-4) -> Callable[[Any], None]:
    """A check that every element is within `tolerance` times the largest expected value."""
    wanted = torch.from_numpy(expected).float()
    bound = tolerance * float(max(wanted.max(), -wanted.min()))

    def check(result: Any) -> None:
        found = torch.as_tensor(result).detach().to("cpu", torch.float32, copy=True)
        assert found.shape == wanted.shape
        assert found.sub_(wanted).abs_().max() <= bound

    return check
