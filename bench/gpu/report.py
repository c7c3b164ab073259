"""Turns the stages' outcomes and the measurements into Markdown."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.gpu.stages import Outcome

Record = dict[str, Any]

TARGETS = {
    ("spmm", "cuSPARSE"): "1.3×, no case under 0.9×",
    ("filter K=10", "cuSPARSE"): "1.7×",
    ("many signals K=10", "cuSPARSE"): "4×",
    ("GCNConv", "PyG"): "3×",
    ("ChebConv", "PyG"): "3×",
    ("GCNConv, new molecules", "PyG"): "1.5×",
    ("ChebConv, new molecules", "PyG"): "1.5×",
    ("GATConv", "PyG"): "4×",
    ("GATv2Conv", "PyG"): "4×",
    ("TransformerConv", "PyG"): "4×",
    ("GINEConv", "PyG"): "2×",
    ("continuous filter", "PyG"): "2×",
    ("unedited model", "plain"): "3×, none under 1.15×",
}
_LISTED_FAILURES = 10  # for each stage


def read_records(results: Path) -> list[Record]:
    lines = results.read_text().split("\n")
    return [json.loads(line) for line in lines[:-1]]  # a killed process may cut the last one short


def render(
    outcomes: list[Outcome], records: list[Record], rehearsal: bool, finished: bool = True
) -> str:
    title = "Rehearsal on the CPU: these are not GPU figures" if rehearsal else "GPU check"
    stages = [(o.stage.name, o.status, f"{o.seconds:.0f}", o.summary) for o in outcomes]
    parts = [f"# {title}", _table(("Stage", "Outcome", "Seconds", "Summary"), stages)]
    if not finished:
        parts.append("The check had not finished when this was written.")
    parts += [_failure_list(outcome) for outcome in outcomes if outcome.failures]
    if records:
        parts.append("## Speed")
        parts.append(f"Graphs: {', '.join(dict.fromkeys(r['graph'] for r in records))}.")
        parts.append(_sweep_table(records) if "settings" in records[0] else _target_table(records))
        parts.append("Ratios above 1 are speed-ups. results.jsonl holds every time, in seconds.")
    return "\n\n".join(parts) + "\n"


def _failure_list(outcome: Outcome) -> str:
    lines = [f"- `{step.name}`: {step.reason:.160}" for step in outcome.failures]
    if len(lines) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES:] = [f"- and {len(lines) - _LISTED_FAILURES} more"]
    return "\n".join([f"## Failures in {outcome.stage.name} (see {outcome.stage.log})", "", *lines])


def _target_table(records: list[Record]) -> str:
    rows = []
    for work, cases in _by_work(records).items():
        baselines = dict.fromkeys(name.split()[0] for case in cases for name in case["rivals"])
        for baseline in baselines or ["nothing"]:
            ratios = [(_ratio(_best(case, baseline), case["seconds"]), case) for case in cases]
            rows.append((work, baseline, *_summary(ratios), TARGETS.get((work, baseline), "")))
    return _table(("Work", "Against", "Cases timed", "Mean", "Worst", "Best", "Target"), rows)


def _sweep_table(records: list[Record]) -> str:
    rows = []
    for work, cases in _by_work(records).items():
        for setting in dict.fromkeys(name for case in cases for name in case["settings"]):
            ratios = [(_ratio(c["seconds"], c["settings"].get(setting)), c) for c in cases]
            rows.append((work, setting, *_summary(ratios)))
    return _table(("Work", "Setting", "Cases timed", "Mean", "Worst", "Best"), rows)


def _by_work(records: list[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record["work"]].append(record)
    return groups


def _best(record: Record, baseline: str) -> float | None:
    times = (time for name, time in record["rivals"].items() if name.split()[0] == baseline)
    return min((time for time in times if isinstance(time, float)), default=None)


def _ratio(before: Any, after: Any) -> float | None:
    return before / after if isinstance(before, float) and isinstance(after, float) else None


def _summary(cases: list[tuple[float | None, Record]]) -> tuple[str, str, str, str]:
    timed = sorted((ratio, _title(r)) for ratio, r in cases if ratio)
    count = f"{len(timed)} of {len(cases)}"
    if not timed:
        return count, "", "", ""
    worst, best = (f"{ratio:.2f}× ({case})" for ratio, case in (timed[0], timed[-1]))
    return count, f"{geometric_mean(ratio for ratio, _ in timed):.2f}×", worst, best


def _title(record: Record) -> str:
    return f"{record['graph']}, {record['width']}" if record["width"] else str(record["graph"])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
