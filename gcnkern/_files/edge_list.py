"""Edge lists as SNAP, KONECT, networkx, Gephi, pandas and spreadsheets write them."""

import re
from functools import partial
from typing import TextIO

import numpy as np

from gcnkern._files import cells, doubts, header
from gcnkern._files.entries import Entries, number_nodes
from gcnkern._files.table import Head, Table

_KONECT = re.compile(r'^[\s"]*%\s*(sym|asym|bip)\b[ \t,;"]*(positive|multi|dynamic)?', re.MULTILINE)
_SNAP_UNDIRECTED = re.compile(r'^[\s"]*#\s*Undirected graph\b', re.IGNORECASE | re.MULTILINE)
# networkx ends a line with a dictionary. This skips inner strings and dictionaries to its weight.
_ATTRIBUTES = re.compile(
    r"""^([^{\n]*)\{(?=(?:'.*)?\} *$)(?:[^{'"\n]|'[^'\n]*'|"[^"\n]*"|\{[^{}\n]*\})*?"""
    r"""(?:'weight': (?:np\.\w+\()?([^,)}\n]+).*|\} *$)""",
    re.MULTILINE,
)


def read_edge_list(file: TextIO, suffix: str, columns: header.Columns, relabel: bool) -> Entries:
    comments, lines = "".join(Table(file).comments()), Table(file).first_lines()
    if not lines:
        raise ValueError("the file holds no edges")
    konect, has_attributes = _KONECT.search(comments), _ATTRIBUTES.match(lines[0])
    delimiter = _delimiter(_unwrap_weights("".join(lines)) if has_attributes else "".join(lines))
    rewrite = _unwrap_weights if has_attributes else partial(_cut_remarks, delimiter)
    names, body = header.split_off(table := Table(file, delimiter, rewrite), columns, relabel)
    if not (head := body.head()):
        raise table.error(0, "the file holds no edges below these column names")
    width = len(names or head[0])
    try:
        is_adjacency = suffix == ".adjlist" or "\n# GMT " in comments
        if width < 2 or (width > 2 and is_adjacency) or (width > 3 and has_attributes):
            raise ValueError(f"expected two ids{doubts.RAGGED}")
        used = header.find_columns(columns, names, head)
        if has_attributes and not (columns or any("'weight'" in text for text in table.blocks())):
            used = used[:2]
        is_told = columns or (konect and not names) or has_attributes
        if not is_told and (doubt := doubts.of_weights(head, used, names)):
            raise ValueError(f"{doubt}; {header.ASK}")
    except ValueError as error:
        is_dense = (
            not columns and width >= max(len(head), 3) and all(map(cells.is_number, head[-1][1:]))
        )
        raise table.error(0, f"{error}{doubts.DENSE if is_dense else ''}") from None

    samples = [[row[at] for row in head if at < len(row)] for at in used]
    ends = samples[0] + samples[1]
    ids = cells.labels(ends, body.blocks()) if relabel else cells.integers(ends)
    parsers = dict(zip(used, [ids, ids, cells.weights(samples[-1], delimiter)], strict=False))
    parsers |= _directions(names or [""] * width, head, used)
    if konect and not names and width == 3:
        width = 4  # a time, which some rows lack
    advice = doubts.RAGGED if not delimiter and len(set(map(len, table.head()))) > 1 else ""
    senders, receivers, *rest = body.read(parsers, width, advice)
    weights = rest.pop(0) if len(used) > 2 else None
    if konect and konect[1] == "bip":  # each side has its own ids
        senders, sent = number_nodes(senders, relabel)
        receivers, received = number_nodes(receivers, relabel)
        return Entries(receivers, senders, weights, (len(received), len(sent)), (received, sent))
    (senders, receivers), nodes = number_nodes(np.stack([senders, receivers]), relabel)
    entries = Entries(receivers, senders, weights, (len(nodes), len(nodes)), nodes)

    if relabel:
        doubts.check_names(body, names, entries, width, is_told=bool(columns))
    if not (names or konect or has_attributes) and doubts.may_be_header(head, entries):
        cures = "start it with #, or else put a line such as 'source target' above it"
        raise body.error(0, f"if this names the columns or counts the nodes and edges, {cures}")
    if konect and konect[1] == "sym" and konect[2]:  # such files repeat edges
        return entries.mirrored(receivers != senders)
    if (konect and konect[1] == "sym") or _SNAP_UNDIRECTED.search(comments):
        rest = [np.ones(len(senders), bool)]
    return _both_ways(body, entries, np.any(rest, 0)) if np.any(rest) else entries


def _unwrap_weights(text: str) -> str:
    """Replaces each line's dictionary with its weight, or with 1."""
    plain = text.replace("{'weight': ", "").replace("}", "").replace("{\n", "1\n")
    if not any(mark in plain for mark in "'({"):  # as is usual, and much faster
        return plain
    return _ATTRIBUTES.sub(lambda line: line[1] + (line[2] or "1"), text)


def _cut_remarks(delimiter: str | None, text: str) -> str:
    """Where a cell may hold spaces, a # starts a remark only after a number."""
    before = rf"{delimiter} *[\d.eE+-]+(?:,\d+)? +|\t(?=# )" if delimiter else r"[ \t]"
    remark = rf'("[^"\n]*")|({before})#(?![0-9a-fA-F]{{6}}\b).*'  # and never a colour
    return re.sub(remark, r"\1\2", text) if "#" in text else text


def _delimiter(head: str) -> str | None:
    """Splitting at each tab keeps empty cells in their columns, unless tabs only align them."""
    if found := re.match(r' *"?[\d.eE+-]+"? *([,;])', head):
        return found[1]
    rows = re.sub(r'"[^"]*"| #.*', "x", head).splitlines()[:2]
    has_numbers = re.match(r"\s*[\d.eE+-]+\s+[\d.eE+-]+(?!\S)", rows[0])
    if has_numbers and (re.search(r"\d +\d|\t\t\d", rows[0]) or rows[-1].startswith("\t")):
        return None
    marks = "\t" if has_numbers or re.fullmatch(r"\S+ \S+ [\d+-]+,\d+", rows[0]) else "\t;,"
    return next((mark for mark in marks if all(mark in row for row in rows)), None)


def _directions(names: list[str], head: Head, used: list[int]) -> dict[int, cells.Parser]:
    """Columns such as Gephi's Type, read as whether each edge goes both ways."""
    found: dict[int, tuple[str, ...]] = {}
    for at, name in enumerate(map(str.lower, names)):
        says = {cell.lower() for row in head for cell in row[at : at + 1]}
        if name.endswith("directed"):
            found[at] = ("true", "yes", "1") if "undirected" in name else ("false", "no", "0")
        elif name == "type" or says & {"directed", "undirected"}:
            found[at] = ("undirected",)
    return {at: cells.one_of(words) for at, words in found.items() if at not in used}


def _both_ways(body: Table, entries: Entries, is_undirected: np.ndarray) -> Entries:
    """Such edges should be listed once, but some files list both directions."""
    ends = entries.receivers, entries.senders
    if entries.weights is None and ends[0].sum() == ends[1].sum() and is_undirected.all():
        keys = [np.sort(np.ravel_multi_index(pair, entries.shape)) for pair in (ends, ends[::-1])]
        if (keys[0] == keys[1]).all():  # a quick way to see that all are listed both ways
            return entries
    twice = entries.has_reverse(is_undirected)
    matrix = Entries(
        ends[0][twice], ends[1][twice], entries.values()[twice], entries.shape
    ).to_scipy()
    for one, other in zip(*(matrix != matrix.T).nonzero(), strict=True):
        row = np.argmax(twice & (ends[0] == one) & (ends[1] == other))
        problem = "this undirected edge is listed both ways, with unequal weights or counts"
        raise body.error(row, f"{problem}; list it once, or do not call it undirected")
    return entries.mirrored(is_undirected & ~twice)
