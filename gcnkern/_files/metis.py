"""METIS files: the counts of nodes and edges, then one line of neighbours for each node."""

import re
from array import array
from typing import TextIO

import numpy as np

from gcnkern._files.entries import Entries, stated_ids
from gcnkern._files.table import Table, line_error

# The flags are for node sizes, node weights and edge weights. The last number counts node weights.
_HEADER = re.compile(r"(\d+) (\d+)(?: ([01]{1,3})(?: (\d+))?)?").fullmatch


def read_metis(file: TextIO) -> Entries | None:
    """None for an edge list under METIS's file name."""
    head = Table(file).head()
    if not head or not (header := _HEADER(" ".join(head[0]))):
        return None
    try:
        return _read_lists(Table(file).below_first_row(), header)
    except ValueError as error:
        # Only a ring has rows all alike, and it has as many edges as nodes.
        is_ring = int(header[1]) == int(header[2]) > 2
        if len(set(map(len, head))) == 1 and not is_ring:
            return None
        raise ValueError(f"read as a METIS file, for its name: {error}") from None


def _read_lists(body: Table, header: re.Match[str]) -> Entries:
    nodes, edges = int(header[1]), int(header[2])
    has_size, has_node_weights, has_weights = map(int, (header[3] or "").zfill(3))
    skipped, step = has_size + has_node_weights * int(header[4] or 1), 1 + has_weights
    values, degrees = array("d"), array("q")
    for number, line in (pair for pair in body.lines() if not re.match(r"\s*[%#]", pair[1])):
        try:
            row = list(map(float, line.split()[skipped:]))
        except ValueError:
            raise line_error(number, line, "expected numbers, separated by spaces") from None
        if row and (len(row) % step or len(degrees) >= nodes):
            raise line_error(number, line, f"this does not fit the header {header[0][:40]!r}")
        values.extend(row)
        degrees.append(len(row) // step)
    table = np.asarray(values).reshape(-1, step)
    if len(table) != 2 * edges:
        raise ValueError(f"{edges} edges need {2 * edges} neighbours, but {len(table)} are listed")
    ids = stated_ids((nodes, nodes), len(table), first=1)
    receivers, neighbours = np.repeat(np.arange(len(degrees)), degrees), table[:, 0]
    is_node = (neighbours == neighbours.round()) & (neighbours >= 1) & (neighbours <= nodes)
    for bad in np.flatnonzero(~(is_node & np.isfinite(table[:, -1]))):
        raise ValueError(f"node {receivers[bad] + 1} lists {table[bad]}, among nodes 1 to {nodes}")
    weights = table[:, 1] if has_weights else None
    entries = Entries(receivers, neighbours.astype(np.int64) - 1, weights, (nodes, nodes), ids)
    matrix = entries.to_scipy()
    for one, other in zip(*(matrix != matrix.T).nonzero(), strict=True):
        raise ValueError(f"nodes {one + 1} and {other + 1} do not list each other alike")
    return entries
