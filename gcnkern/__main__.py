"""Checks gcnkern's kernels against SciPy and times them on this machine."""

import argparse
import sys
from collections.abc import Sequence

from gcnkern._cli import report
from gcnkern._files.read import read_entries

_WRONG_RESULT, _BAD_INPUT = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gcnkern", description=__doc__)
    parser.add_argument(
        "graph",
        nargs="?",
        metavar="GRAPH",
        help="an edge list, Matrix Market or METIS file, or .npz, gzipped or not; without it, a"
        " graph is generated and two small networks are trained as well",
    )
    parser.add_argument(
        "--relabel", action="store_true", help="number an edge list's ids or names from 0"
    )
    parser.add_argument(
        "--columns",
        type=lambda text: [int(name) if name.isdecimal() else name for name in text.split(",")],
        metavar="SENDER,RECEIVER[,WEIGHT]",
        help="an edge list's columns, by name or by position from 0",
    )
    arguments = parser.parse_args(argv)

    path, columns, relabel = arguments.graph, arguments.columns, arguments.relabel
    if path is None and (columns or relabel):
        parser.error("--relabel and --columns need a GRAPH")
    try:
        entries = None if path is None else read_entries(path, columns, relabel)
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return _BAD_INPUT
    is_right = report.run(path or "Generated graph", entries)
    if not is_right:
        print("\ngcnkern gave a wrong result; please report the output above.", file=sys.stderr)
    return 0 if is_right else _WRONG_RESULT


if __name__ == "__main__":
    sys.exit(main())
