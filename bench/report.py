"""Turns pytest-benchmark's JSON into Markdown tables of ratios, one for each set of peers."""

import statistics
from typing import Any

Result = dict[str, Any]


def cases_of(run: dict[str, Any]) -> dict[str, list[Result]]:
    """The cases by kind of work, in the order in which they ran."""
    groups: dict[str, list[Result]] = {}
    for benchmark in run["benchmarks"]:
        case = benchmark["extra_info"]
        suffix = "" if case["device"] == "cpu" else f" ({case['device']})"
        if "work" in case:  # or else it failed
            for work, seconds in (
                case.get("variants", {}) | {case["work"]: case["seconds"]}
            ).items():
                groups.setdefault(work + suffix, []).append(case | {"seconds": seconds})
    return groups


def ratios(case: Result) -> dict[str, float]:
    """Each peer's time over ours, and the smallest of these."""
    found = {name: seconds / case["seconds"] for name, seconds in case["peers"].items()}
    return {**found, "fastest peer": min(found.values())} if found else {}


def render(run: dict[str, Any]) -> str:
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for work, cases in cases_of(run).items():
        peers = list(dict.fromkeys(name for case in cases for name in case["peers"]))
        peers += ["fastest peer"] * (len(peers) > 1)
        heading = ["Work", "Graph", "Width", "Ours, ms", *peers, "Notes"]
        rows = tables.setdefault(tuple(peers), [heading])
        for real, label in ((True, "real"), (False, "generated")):
            chosen = [case for case in cases if case.get("real", False) == real]
            for case in chosen:
                start = [
                    work,
                    case.get("graph", ""),
                    str(case.get("width", "")),
                    _milliseconds(case),
                ]
                rows.append([*start, *_cells([case], peers), _notes(case)])
            if len(chosen) > 1 and chosen[0]["peers"]:
                rows.append(_means(work, label, chosen, peers))
        if cases[0]["peers"] and len({case.get("real", False) for case in cases}) > 1:
            rows.append(_means(work, "all", cases, peers))
    caption = "Each ratio is the peer's time over ours: below 1, the peer is faster."
    return "\n".join(
        [run["machine_info"]["summary"], f"{caption}\n", *map(_table, tables.values())]
    )


def _means(work: str, label: str, cases: list[Result], peers: list[str]) -> list[str]:
    notes = ", ".join(_share_of_limit(cases))
    return [work, f"geometric mean, {label}", "", "", *_cells(cases, peers), notes]


def _milliseconds(case: Result) -> str:
    value = 1000 * case["seconds"]
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _cells(cases: list[Result], peers: list[str]) -> list[str]:
    found = [ratios(case) for case in cases]
    return [
        f"{statistics.geometric_mean(one[name] for one in found):.2f}"
        if all(name in one for one in found)
        else ""
        for name in peers
    ]


def _share_of_limit(cases: list[Result]) -> list[str]:
    shares = [case["limit"] / case["seconds"] for case in cases if "limit" in case]
    return [f"{statistics.geometric_mean(shares):.0%} of the limit"] if shares else []


def _notes(case: Result) -> str:
    notes = ["lost"] if ratios(case).get("fastest peer", 1) < 1 else []
    notes += _share_of_limit([case])
    if case.get("stalled"):
        notes.append("most rounds stalled")
    if "bandwidth" in case:
        notes.append(f"{case['bandwidth']:.0%} of copy bandwidth")
    if "peak_bytes" in case:
        notes.append(f"peak {case['peak_bytes'] / 1e6:.0f} MB")
    if "peer_peak_bytes" in case:
        peer = next(iter(case["peers"]))
        notes.append(f"{case['peak_bytes'] / case['peer_peak_bytes']:.0%} of {peer}'s")
    return ", ".join(notes)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
