"""Rehearses `make gpu-check` as far as that goes without a GPU."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from cuda_cases import check_fused_spmm, random_matrix
from emulator.build import KERNELS
from emulator.library import emulated_kernels
from emulator.torch_costs import torch_costs
from gpu_answers import gpu_answers

import gcnkern
from bench import graphs
from bench.gpu import __main__ as check
from bench.gpu import (
    attention,
    cases,
    cusparse,
    measure,
    plan,
    problems,
    report,
    sweep_values,
    training,
)
from bench.gpu.stages import ROOT, Group, Stage, run_groups, run_together
from bench.gpu.watchdog import Watchdog

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SWEPT = sweep_values.STEP_SWEEP | sweep_values.PANEL_SWEEP

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")

# Like a sticky CUDA error: from here on, every op of this process fails.
POISON = """
import ctypes, torch

class Sticky(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, *arguments, **options):
        raise RuntimeError("an illegal memory access was encountered")

def poison():
    Sticky().__enter__()
    return torch.ones(1)

def crash():
    ctypes.string_at(0)
"""

TROUBLED_TESTS = f"""{POISON}
import os, pytest

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])

def test_fails(device):
    print("some output")
    assert 1 + 1 == 3

@pytest.mark.parametrize("n", range(3))
def test_poisons(device, n):
    os.write(2, b"poisoner %d\\n" % n)
    if n < 2:
        poison()

def test_is_skipped(device):
    pytest.skip()

def test_passes(device):
    os.write(2, b"bystander\\n")
    assert torch.ones(2).sum() == 2
"""

HANGING_TESTS = """
import ctypes, pytest

pytestmark = pytest.mark.parametrize("device", ["cpu"])

def test_hangs(device):
    ctypes.PyDLL(None).sleep(1000)  # in native code, and with the GIL

def test_passes(device):
    pass
"""

MANY_TESTS = """
import os, pytest

@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("n", range(20))
def test(device, n):
    os.write(2, b"ran %d\\n" % n)
"""

TROUBLED_BENCHMARK = f"""{POISON}
import sys
from bench import graphs
from bench.gpu import cases, measure
from bench.gpu.contenders import Contest

def ones():
    return torch.ones(4)

def too_large():
    raise torch.OutOfMemoryError

def case(work, ours, width=1, **rivals):
    contest = Contest(ours, {{name: lambda rival=rival: rival for name, rival in rivals.items()}})
    kind = cases.Kind(work, lambda *_: contest, ())
    return cases.Case(kind, "g", lambda: graphs.grid(2), width)

planned = [
    case("raises", lambda: 1 / 0, good=ones),
    case("crashes", crash, good=ones),
    case("rivals", ones, wrong=lambda: -ones(), large=too_large, good=ones),
    *(case("bad rival", ones, width, bad=poison, good=ones) for width in (1, 2, 3)),
]
measure.MODES["benchmark"] = lambda device: planned
measure.main("benchmark", "cpu", sys.argv[1])
"""


def python_stage(name, code, *arguments, **options):
    return Stage(name, [sys.executable, "-c", code, *arguments], "log", **options)


def run_alone(stage, out):
    (outcome,) = run_together([stage], out, time.monotonic() + 300)
    return outcome, (out / stage.log).read_text()


def run_tests(source, folder, seconds=300, workers=1):
    (folder / "test_rehearsed.py").write_text(source)
    command = plan.pytest_on("cpu", seconds, f"--rootdir={folder}", str(folder))
    return run_alone(Stage("tests", command, "log", workers=workers), folder)


def run_check(monkeypatch, out, *options):
    monkeypatch.setattr(sys, "argv", ["bench.gpu", "--out", str(out), *options])
    return check.main(), (out / "report.md").read_text()


def test_a_rehearsal_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "KERNEL_TESTS", ["tests/cuda/test_sddmm_kernel.py"])
    (tmp_path / "sanitizers.log").write_text("from an earlier run")
    monkeypatch.setattr(plan, "SECONDS", dict.fromkeys(plan.SECONDS, 600))  # for a busy machine
    status, text = run_check(monkeypatch, tmp_path, "--rehearse", "--seconds=3600")
    assert status == 0, text
    assert "not GPU figures" in text
    stages = re.findall(r"\| ([\w ]+) \| passed \| \d+ \| \d+ passed \|", text)
    assert stages == ["kernel tests", "first table", "other tests", "benchmark"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "report.md",
        "results.jsonl",
        "tests.log",
        "timing.log",
    }
    records = report.read_records(tmp_path / "results.jsonl")
    measured = [(record["work"], record["graph"], record["width"]) for record in records]
    assert measured == [(case.kind.work, case.graph, case.width) for case in cases.benchmark(CPU)]
    times = [time for r in records for time in (r["seconds"], *r["rivals"].values())]
    assert all(time > 0 for time in times)


def test_tests_go_on_after_a_hang(tmp_path):
    outcome, log = run_tests(HANGING_TESTS, tmp_path, seconds=2)
    assert (outcome.status, outcome.summary) == ("failed", "1 failed, 1 passed")
    assert outcome.failures[0].reason == "took over 2 s"
    assert re.search(r"line \d+ in test_hangs\n", log)


def test_tests_go_on_after_a_sticky_error(tmp_path):
    (tmp_path / "test_unreadable.py").write_text("import no_such_module")
    outcome, log = run_tests(TROUBLED_TESTS, tmp_path)
    assert (outcome.status, outcome.summary) == ("failed", "4 failed, 1 skipped, 2 passed")
    sticky = "RuntimeError: an illegal memory access was encountered"
    assert {step.name.rpartition("::")[2]: step.reason for step in outcome.failures} == {
        "test_unreadable.py": "E   ModuleNotFoundError: No module named 'no_such_module'",
        "test_fails[cpu]": "assert (1 + 1) == 3",
        "test_poisons[0-cpu]": sticky,
        "test_poisons[1-cpu]": sticky,
    }
    # The first process was ended before pytest could sum up, and the log still explains it.
    assert re.search(r"assert 1 \+ 1 == 3.*some output.*poisoner 0", log, re.DOTALL)
    assert log.index("poisoner 1") < log.index("bystander") < log.index("poisoner 2")


def test_workers_share_out_the_tests(tmp_path):
    outcome, log = run_tests(MANY_TESTS, tmp_path, workers=2)
    assert (outcome.status, outcome.summary) == ("passed", "20 passed")
    workers, tests = zip(*re.findall(r"\[tests (\d)\] ran (\d+)", log), strict=True)
    assert set(workers) == {"0", "1"}
    assert sorted(map(int, tests)) == list(range(20))


def test_measuring_goes_on_after_failures_and_crashes(tmp_path):
    results = tmp_path / "results.jsonl"
    outcome, log = run_alone(python_stage("timing", TROUBLED_BENCHMARK, str(results)), tmp_path)
    raises, crashes, rivals, *with_bad_rival = records = report.read_records(results)
    assert raises["seconds"] == "ZeroDivisionError: division by zero"
    assert crashes["seconds"] == "crashed: Segmentation fault"
    assert rivals["rivals"]["wrong"] == "Disagreement: differs by 2.0e+00"
    assert rivals["rivals"]["large"] == "out of memory"
    bad = [record["rivals"]["bad"] for record in with_bad_rival]
    assert ["illegal memory access" in text for text in bad] == [True, True, False]
    assert bad[2].startswith("left out")
    assert all(r["seconds"] > 0 and r["rivals"]["good"] > 0 for r in (rivals, *with_bad_rival))
    assert (outcome.status, len(outcome.failures)) == ("failed", 5)
    assert re.search(r"ZeroDivisionError.*line \d+ in crash\n", log, re.DOTALL)
    text = report.render([outcome], records, rehearsal=True)
    assert "- `crashes on g at width 1`: crashed: Segmentation fault" in text
    assert "| crashes | nothing | 0 of 1 |" in text
    assert "| bad rival | good | 3 of 3 |" in text


def test_only_an_essential_failure_ends_the_check(tmp_path):
    absent = Stage("absent", [str(tmp_path / "no")], "log")
    groups = [
        Group([python_stage("first", "exit('no luck')"), absent]),
        Group([python_stage("second", "exit(1)", essential=True)]),
        Group([python_stage("third", "")]),
    ]
    outcomes = list(run_groups(groups, tmp_path, time.monotonic() + 300))
    assert [outcome.status for outcome in outcomes] == ["failed", "could not start", "failed"]
    assert outcomes[0].summary == "no luck"


@pytest.mark.parametrize("options", [[], ["--rehearse"], ["--sweep"]])
def test_seconds_limits_the_whole_run(tmp_path, monkeypatch, options):
    def endless(*arguments):
        return [
            Group(
                [stage._replace(command=["sleep", "1000"], essential=False) for stage in stages],
                share,
            )
            for stages, share in plan.plan(*arguments)
        ]

    monkeypatch.setattr(check, "plan", endless)
    status, text = run_check(monkeypatch, tmp_path, "--seconds=1.5", *options)
    assert status == 1
    assert re.search(r"\| (benchmark|sweep) \| ran out of time \|", text)
    assert len(list(tmp_path.iterdir())) <= 6


def test_a_slow_stage_leaves_time_for_the_next(tmp_path):
    groups = [
        Group([Stage("slow", ["sleep", "1000"], "log")], 0.001),
        Group([python_stage("next", "")]),
    ]
    outcomes = run_groups(groups, tmp_path, time.monotonic() + 200)
    assert [outcome.status for outcome in outcomes] == ["ran out of time", "passed"]


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_seconds_must_make_sense(tmp_path, monkeypatch, capsys, seconds):
    with pytest.raises(SystemExit):
        run_check(monkeypatch, tmp_path, f"--seconds={seconds}")
    assert "--seconds" in capsys.readouterr().err.splitlines()[-1]


def test_a_terminated_check_still_reports(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--out", tmp_path, "--rehearse"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "kernel tests: started\n"
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert "had not finished" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("sweep", [False, True])
def test_the_plan_names_files_that_exist_and_writes_few(tmp_path, sweep):
    groups = plan.plan(tmp_path, sweep, rehearse=False)
    stages = [stage for group in groups for stage in group.stages]
    files = {word.split("=")[-1] for s in stages for word in s.command if word.endswith(".py")}
    assert files > {"setup.py", "tests/cuda/test_step_kernel.py"}
    assert all((ROOT / name).exists() for name in files)
    assert {stage.log for stage in stages} <= set(plan.LOGS)
    assert len({plan.REPORT, plan.RESULTS, *plan.LOGS}) <= 6


def test_the_first_table_has_every_target_and_large_graphs_come_last():
    first, everything = cases.first_table(GPU), cases.benchmark(GPU)
    assert {case.kind.work for case in first} == {work for work, _ in report.TARGETS}
    assert list(map(cases.name_of, everything[: len(first)])) == list(map(cases.name_of, first))
    for planned in (everything, cases.sweep(GPU)):
        is_large = [case.graph in problems.large_graphs(GPU) for case in planned]
        assert is_large == sorted(is_large) and is_large[-1]
        assert {case.width for case in planned} >= {7, 41, 47}


def test_graphs_drawn_with_torch_follow_the_same_model():
    ours, numpys = problems.power_law_on(CPU, 5000, 10), graphs.power_law(5000, 10)
    pairs = set(map(tuple, ours.edge_index.T.tolist()))
    assert len(pairs) == ours.edge_index.shape[1] == pytest.approx(numpys.edge_index.shape[1], 0.01)
    assert all(a != b and (b, a) in pairs for a, b in pairs)
    hubs = [int(edges.edge_index[0].bincount().max()) for edges in (ours, numpys)]
    assert hubs[0] == pytest.approx(hubs[1], 0.1)


@pytest.mark.parametrize("work", ["GCNConv", "GCNConv, new edges"])
def test_only_new_edges_are_prepared_in_every_step(work):
    case = next(case for case in cases.benchmark(CPU) if case.kind.work == work)
    step = case.kind.contest(problems.prepare(case.source(), CPU), 4).ours
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = {event.name for event in profile.events()}
    assert ("gcnkern::csr_prepare" in names) == ("new" in work)


@pytest.mark.parametrize(
    "case",
    {case.kind.work: case for case in cases.benchmark(CPU)}.values(),
    ids=lambda case: case.kind.work,
)
def test_only_work_that_is_timed_with_its_python_waits_for_the_gpu(case, request, monkeypatch):
    accelerated = *attention.ATTENTION, *attention.WITH_EDGE_FEATURES, "unedited model"
    if is_accelerated := case.kind.work in accelerated:
        request.getfixturevalue("any_size")
        monkeypatch.setattr("gcnkern._scope.mode.FEWEST_NUMBERS", 1)
        monkeypatch.setattr("gcnkern._scope.calls.FEWEST_PRODUCTS", 1)
        # torch_costs wraps methods of Tensor, which would turn the function mode off.
        monkeypatch.setattr("gcnkern._scope.originals.are_in_place", lambda: True)
    with emulated_kernels() as device, gpu_answers():
        contest = case.kind.contest(problems.prepare(graphs.grid(3), CPU), 4)
        contest.ours()
        contest.ours()  # a cached layer compares the edge list with its own graph once
        device.reset()
        with torch_costs() as costs:
            contest.ours()
    takes_an_edge_list = case.kind.work.startswith(tuple(training.LAYERS))
    assert device.launches > 0
    waits = device.waits + len(costs.waits)
    assert is_accelerated or waits == takes_an_edge_list  # the model's own code waits too
    assert contest.with_host or not waits


def test_the_sweep_tries_every_threshold_within_its_range(tmp_path, monkeypatch):
    fields = re.findall(r'given\.read\(\s*"(\w+)"', (KERNELS / "tuning.h").read_text())
    assert set(SWEPT) == set(fields)
    prepare, prepared_under = gcnkern.Graph.from_edge_index, set()

    def spy(*arguments):
        prepared_under.add(os.environ.get("GCNKERN_CUDA_TUNING"))
        return prepare(*arguments)

    monkeypatch.setattr(gcnkern.Graph, "from_edge_index", spy)
    monkeypatch.setattr("bench.gpu.watchdog.faulthandler.enable", lambda file: None)
    results = tmp_path / "results.jsonl"
    measure.Referee(CPU, Watchdog(CPU, 300), sweeping=True).run(cases.sweep(CPU), results)
    text = report.render([], report.read_records(results), rehearsal=True)
    assert "| 0 of" not in text
    assert all(f"| {name}=" in text for name in fields)
    assert all(f"| filter K={k}{odd} |" in text for k in (3, 10) for odd in ("", ", odd widths"))
    assert f"block_warps={SWEPT['block_warps'][0]}" in prepared_under


def test_the_kernels_accept_every_swept_value(emulator, tune):
    for name, values in SWEPT.items():
        for value in values:
            tune(**{name: value})
            check_fused_spmm(emulator, random_matrix([3, 40]), 1, 4)


def test_the_report_compares_with_each_cases_best_rival():
    case = {"work": "spmm", "graph": "g", "seconds": 1.0}
    records = [
        case | {"width": 1, "rivals": {"cuSPARSE A": 2.0, "cuSPARSE B": 9.0}},
        case | {"width": 2, "rivals": {"cuSPARSE A": "status 10", "cuSPARSE B": 8.0}},
        case | {"width": 3, "rivals": {"cuSPARSE A": "out of memory"}},
    ]
    row = "| spmm | cuSPARSE | 2 of 3 | 4.00× | 2.00× (g, 1) | 8.00× (g, 2) | 1.3×"
    assert row in report.render([], records, rehearsal=False)


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no cuSPARSE")
@pytest.mark.parametrize(("algorithm", "getter"), [("CSR_ALG2", "CsrGet"), ("COO_ALG4", "CooGet")])
def test_cusparse_reads_back_its_descriptors(algorithm, getter):
    def read(getter, descriptor):
        fields = [ctypes.c_int64() for _ in range(10)]
        cusparse.call(getter, descriptor, *map(ctypes.byref, fields))
        return [field.value for field in fields]

    matrix = problems.prepare(graphs.grid(3), CPU).matrix
    for dtype, code in cusparse.TYPES.items():
        x = torch.empty(9, 5, dtype=dtype)
        assert read("DnMatGet", cusparse.describe_dense(x))[:6] == [9, 5, 5, x.data_ptr(), code, 2]
    fields = read(getter, cusparse.describe_sparse(matrix, algorithm))
    assert fields[:3] == [9, 9, 40]
    assert fields[4:7] == [matrix.col_indices().data_ptr(), matrix.values().data_ptr(), 2]


def test_a_matrix_keeps_its_32_bit_indices_in_a_half_type():
    matrix = problems.prepare(graphs.grid(3), CPU).matrix.to(torch.float16)
    assert matrix.crow_indices().dtype == matrix.col_indices().dtype == torch.int32


def _header(name):
    headers = sorted(Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{name}"))
    if not headers:
        pytest.skip(f"this torch came without {name}")
    return headers[0].read_text()


def test_cusparses_header_has_our_constants():
    values = dict(re.findall(r"CUSPARSE_(\w+) += (\d+)", _header("cusparse.h")))
    ours = {f"SPMM_{name}": value for name, value in cusparse.ALGORITHMS.items()}
    ours.update(
        OPERATION_NON_TRANSPOSE=cusparse.NON_TRANSPOSE,
        INDEX_BASE_ZERO=cusparse.BASE_ZERO,
        INDEX_32I=cusparse.INDEX_32I,
        ORDER_ROW=cusparse.ORDER_ROW,
        STATUS_NOT_SUPPORTED=cusparse.NOT_SUPPORTED,
    )
    assert {name: int(values[name]) for name in ours} == ours
    types = dict(re.findall(r"CUDA_R_(\w+) += +(\d+)", _header("library_types.h")))
    assert [int(types[name]) for name in ("32F", "16F", "16BF")] == list(cusparse.TYPES.values())
