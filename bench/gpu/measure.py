"""The benchmark and the sweep. Each record is written at once, so a stopped run keeps its own."""

import dataclasses
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import gcnkern
from bench.gpu import cases, cusparse, problems
from bench.gpu.cases import Case, name_of
from bench.gpu.contenders import Contest, Work
from bench.gpu.report import Record, read_records
from bench.gpu.timing import seconds_per_call
from bench.gpu.watchdog import SUSPECT_DEATHS, Watchdog

Time = float | str  # seconds, or why there are none
Timer = Callable[[], float]

MODES = {"first": cases.first_table, "benchmark": cases.benchmark, "sweep": cases.sweep}
# Far above each type's rounding, and far below any wrong term.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_TUNING = "GCNKERN_CUDA_TUNING"


class Disagreement(Exception):
    """A contender's result is not gcnkern's, so its time would mean nothing."""


class Trial:
    """One case's contenders, each checked against gcnkern's first result and then timed."""

    def __init__(self, case: Case, problem: problems.Problem) -> None:
        self._case, self._problem = case, problem
        self.contest = self._contest_on(problem)
        self._expected = self.contest.ours().clone()

    def time(self, make: Callable[[], Work]) -> float:
        work, expected = make(), self._expected.float()
        error = float((work() - expected).norm() / expected.norm())
        if not error < (TOLERANCES[self._expected.dtype] if self.contest.repeats else math.inf):
            raise Disagreement(f"differs by {error:.1e}")
        return seconds_per_call(work, expected.device, self.contest.with_host)

    def time_with(self, setting: str) -> float:
        """Prepares the graph again, since some thresholds act only then."""
        os.environ[_TUNING] = setting
        try:
            return self.time(lambda: self._contest_on(dataclasses.replace(self._problem)).ours)
        finally:
            del os.environ[_TUNING]

    def _contest_on(self, problem: problems.Problem) -> Contest:
        torch.manual_seed(0)
        return self._case.kind.contest(problem, self._case.width)


class Referee:
    """Gives each contender a step of its own, so that a broken one costs only its own figure."""

    def __init__(self, device: torch.device, watchdog: Watchdog, sweeping: bool) -> None:
        self._device, self._watchdog, self._sweeping = device, watchdog, sweeping
        self._prepared: dict[str, problems.Problem] = {}

    def run(self, planned: list[Case], results: Path) -> None:
        """Adds the cases that `results` lacks."""
        results.touch()
        recorded = {(r["work"], r["graph"], r["width"]) for r in read_records(results)}
        due = [case for case in planned if (case.kind.work, case.graph, case.width) not in recorded]
        due = self._watchdog.suspects_last(due, lambda case: case.kind.work)
        for case in self._watchdog.counting_down(due):
            line = json.dumps(self._record(case))
            with results.open("a") as file:
                file.write(line + "\n")

    def _record(self, case: Case) -> Record:
        name, work = name_of(case), case.kind.work
        others: dict[str, Timer] = {}

        def time_ours() -> float:
            trial = Trial(case, self._problem(case))
            seconds = trial.time(lambda: trial.contest.ours)
            others.update(self._others(case, trial))
            return seconds

        seconds = self._attempt(name, work, time_ours)
        times = {
            other: self._attempt(f"{name}: {other}", _family_of(other), timer, dispensable=True)
            for other, timer in others.items()
        }
        record = {"work": work, "graph": case.graph, "width": case.width, "seconds": seconds}
        return record | {"settings" if self._sweeping else "rivals": times}

    def _others(self, case: Case, trial: Trial) -> dict[str, Timer]:
        if not self._sweeping:
            return {name: partial(trial.time, make) for name, make in trial.contest.rivals.items()}
        choices = case.kind.alternatives.items()
        settings = [f"{name}={value}" for name, values in choices for value in values]
        # Timing the defaults once more shows the noise.
        timers = {"defaults again": partial(trial.time_with, "")}
        return {**timers, **{setting: partial(trial.time_with, setting) for setting in settings}}

    def _problem(self, case: Case) -> problems.Problem:
        if case.graph not in self._prepared:
            self._prepared.clear()
            self._prepared[case.graph] = problems.prepare(case.source(), self._device)
        return self._prepared[case.graph]

    def _attempt(self, name: str, family: str, timer: Timer, dispensable: bool = False) -> Time:
        earlier = self._watchdog.journal.steps.get(name)
        if earlier and earlier.fatal:
            return earlier.reason
        if dispensable and self._watchdog.journal.deaths().count(family) >= SUSPECT_DEATHS:
            return "left out, after it crashed or hung in other cases"
        with self._watchdog.step(name, family) as step:
            try:
                return timer()
            except cusparse.Refusal as refusal:
                step.status, step.reason = "skipped", str(refusal)
            except torch.OutOfMemoryError:
                step.status, step.reason = "skipped", "out of memory"
            except Exception as error:
                print(f"FAILED {name}", traceback.format_exc(), sep="\n", flush=True)
                step.fail(f"{type(error).__name__}: {error}")
        return step.reason


def _family_of(rival: str) -> str:
    """The loops over one cuSPARSE algorithm stand or fall with it."""
    return " ".join(rival.split()[:2])


def main(mode: str, device_name: str, results: str, step_seconds: str = "3600") -> None:
    device = torch.device(device_name)
    if gcnkern.backend(device) == "torch":
        sys.exit(f"the native kernels do not run on {device}")
    os.environ.pop(_TUNING, None)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
    watchdog = Watchdog(device, float(step_seconds))
    Referee(device, watchdog, mode == "sweep").run(MODES[mode](device), Path(results))
    steps = watchdog.journal.steps.values()
    if failures := sum(step.status == "failed" for step in steps):
        sys.exit(f"{failures} of {len(steps)} timings failed")
    print("every result that was timed agrees with gcnkern's")


if __name__ == "__main__":
    main(*sys.argv[1:])
