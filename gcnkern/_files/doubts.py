"""Tables that parse as edges but may mean something else. Each message says how to settle it."""

import re

import numpy as np

from gcnkern._files.cells import is_integer, is_number
from gcnkern._files.entries import Entries
from gcnkern._files.header import ASK, role
from gcnkern._files.table import Head, Table, is_row, line_error

RAGGED = (
    "; a title or a line of counts above the edges must start with #, and an adjacency list must"
    " go through networkx's read_adjlist, or be named .graph if it is METIS's"
)
DENSE = "; a dense matrix or a 2 x E table must be saved as a .npz"


def of_weights(head: Head, used: list[int], names: list[str]) -> str | None:
    """What else the columns may hold, where no name says that one holds the weights."""
    rows = [row for row in head if len(row) > max(used)]
    if not rows or len(used) < 3 or "weight" in map(role, names):
        return None
    first, middle, last, final = ([row[at] for row in rows] for at in (*used, -1))
    senders, receivers, weights, times = map(_floats, (first, middle, last, final))
    if not names and (len(rows[0]) > 3 + _are_times(times) or not re.search(r"\d", "".join(last))):
        return f"found {len(rows[0])} cells, not two ids and a weight"
    if _are_times(weights) or (names and not role(names[used[2]]) and _counts_rows(weights)):
        return f"the column of {last[0][:40]!r} may hold weights, Unix times or row numbers"
    if (weights != weights.round()).any() or "sender" in map(role, names):
        return None
    if 0 in weights and (1 < len(rows) < 4 or (weights.any() and all(np.sort(weights) == weights))):
        return "a column with zeros may hold ids, or times that count from 0"
    are_ids = 0 in weights or (len(rows) > 9 and np.isin(receivers, weights).mean() > 0.5)
    if are_ids and _counts_rows(senders):
        return "the first column may hold row numbers"
    are_words = not names and np.isnan(receivers).all() and set(middle).isdisjoint(first)
    if are_words and (np.isfinite(senders).any() or len(set(middle)) < len(set(last))):
        return f"{middle[0][:40]!r} may be a relation, to be left out by columns=(0, 2)"
    return None


def may_be_header(head: Head, edges: Entries) -> bool:
    """Whether the first row may name or number the columns, or count the nodes and edges."""
    first, *below = head
    count, ends = len(edges.senders) - 1, (edges.senders, edges.receivers)
    if not any(map(is_number, first)):
        recurs = np.isin(np.stack(ends)[:, 1:], [side[0] for side in ends]).any()
        return not recurs and all(set(first).isdisjoint(row) for row in below)
    if first == ["0", "1", "2"]:
        return count > 1 and all("." in row[-1] for row in below)
    if len(first) > 3 or not all(map(is_integer, first)) or edges.ids.dtype == object:
        return False
    # 'nodes edges' or 'rows columns entries'; in a longer list also reversed, or halved.
    one, other, *third = map(int, first)
    nodes = {other: one} | ({one: other, 2 * other: one} if count > 2 else {})
    nodes |= dict.fromkeys(third if one == other or count > 2 else [], max(one, other))
    if count == 0 or count not in nodes:
        return False
    ids = edges.ids[np.stack(ends)[:, 1:]]
    spare = nodes[count] - int(ids.max()) - int(ids.min() <= 0)  # ids count from 0 or from 1
    return spare >= 0 if count > 1 else spare in (0, 1)


def check_names(body: Table, names: list[str], edges: Entries, width: int, is_told: bool) -> None:
    """Where any word may name a node, a stray header fails no parse, and a # hides its row."""
    ends = np.stack([edges.senders, edges.receivers])
    labels = edges.ids if edges.ids.dtype == object else ()
    words = {node: name for node, name in enumerate(labels) if not is_number(str(name))}
    titles = [node for node, name in words.items() if name in names or (not is_told and role(name))]
    is_stray = np.isin(ends, titles).all(0) & (edges.weights is None)
    has_word = np.isin(ends, list(words)).any(0)
    if not is_told and len(words) <= 2 and has_word.mean() <= 0.5:
        is_stray = has_word
    for row in np.flatnonzero(is_stray):
        cure = "rename its nodes or the columns" if is_told else ASK
        raise body.error(row, f"delete this line if it is a header or a remark, or else {cure}")
    is_tight = re.compile(r'[\s"]*[#%]\S' if words else r'[\s"]*[#%][^\W\d].*[\s,;"]\d').match
    body = body if words else body.below_first_row()
    lines = body.lines() if any("#" in text or "%" in text for text in body.blocks()) else ()
    for number, line in (pair for pair in lines if is_tight(pair[1])):
        cells = re.sub(r'"[^"]*"| # .*', "x", line).strip(",; \n").split(body.delimiter)
        could_weigh = edges.weights is None or any(is_number(cell.strip()) for cell in cells)
        if not is_row(line) and 1 < len(cells) <= width and could_weigh:
            raise line_error(number, line, "no name starts with # or %; if a comment, add a space")


def _floats(cells: list[str]) -> np.ndarray:
    return np.array([cell.replace(",", ".") if is_number(cell) else "nan" for cell in cells], float)


def _counts_rows(values: np.ndarray) -> bool:
    return len(values) > 1 and values[0] in (0, 1) and all(values[1:] == values[:-1] + 1)


def _are_times(values: np.ndarray) -> bool:
    """Whether all are seconds, or all milliseconds, from 1970 to between 1979 and 2096."""
    return any(3e8 * unit <= values.min() and values.max() <= 4e9 * unit for unit in (1, 1000))
