"""Matrix Market files. `scipy.io.mmread` will not do: it reads 0,5 as 0 and 1.5D+03 as 1.5."""

import re
from typing import Any, TextIO

import numpy as np

from gcnkern._files import cells
from gcnkern._files.entries import Entries, stated_ids
from gcnkern._files.table import Table

BANNER = re.compile(r"^\s*%+MatrixMarket\b(.*)", re.IGNORECASE | re.MULTILINE)
_FORM = re.compile(
    r"matrix (coordinate|array) (real|double|(?:unsigned-)?integer|(?<!array )pattern(?! skew))"
    r" (general|symmetric|skew-symmetric|hermitian)"
)


def read_matrix_market(file: TextIO) -> Entries:
    table = Table(file)
    comments, head = table.comments(), table.head()
    banner = BANNER.search("".join(comments))
    if banner is None or not head:
        raise ValueError("the line %%MatrixMarket ... or the matrix's size is missing")
    if not (form := _FORM.fullmatch(" ".join(banner[1].lower().split()))):
        raise ValueError(f"{banner[0][:80]!r} is not of the form 'matrix coordinate real general'")
    size, commented = head[0], comments[-1].lstrip("% \t").split()
    expected = "rows columns entries" if form[1] == "coordinate" else "rows columns"
    try:
        if len(size) != len(expected.split()) or not all(map(str.isdecimal, size)):
            raise table.error(0, f"expected the matrix's size, as '{expected}'")
        return _read_body(table.below_first_row(), size, *form.groups())
    except ValueError:  # Network Repository puts the size in the last comment
        if len(commented) != 3 or not all(map(str.isdecimal, commented)) or commented == size:
            raise
    return _read_body(table, commented, *form.groups())


def _read_body(body: Table, size: list[str], form: str, field: str, symmetry: str) -> Entries:
    height, width = shape = int(size[0]), int(size[1])
    is_general, is_skew = symmetry == "general", symmetry == "skew-symmetric"
    if not is_general and height != width:
        raise ValueError(f"a {symmetry} matrix must be square, not {height} x {width}")
    weights = cells.weights([row[-1] for row in body.head() if row])
    values: Any
    if form == "array":  # values run down the columns, or down their lower parts
        (values,) = body.read({0: weights}, width=1)
        count = height * width if is_general else height * (height + 1 - 2 * is_skew) // 2
    else:
        index = cells.integers(size)
        parsers = [index, index] if field == "pattern" else [index, index, weights]
        rows, columns, *rest = body.read(dict(enumerate(parsers)), len(parsers))
        values, count = rest[0] if rest else None, int(size[2])
    if count != (found := len(rows if values is None else values)):
        raise ValueError(f"the matrix's size promises {count} entries, but {found} follow")
    ids = stated_ids(shape, count, first=1)
    if form == "array":
        places = np.nonzero(~np.tri(width, height, -width if is_general else is_skew - 1, bool))
        columns, rows, values = (part[values != 0] for part in (*np.add(places, 1), values))
    for row in np.flatnonzero((rows < 1) | (rows > height) | (columns < 1) | (columns > width)):
        raise body.error(row, f"rows count from 1 to {height}, and columns from 1 to {width}")
    entries = Entries(rows - 1, columns - 1, values, shape, ids)
    if is_general:
        return entries
    for row in np.flatnonzero(entries.has_reverse(rows != columns)):
        raise body.error(row, f"a {symmetry} file holds one triangle; write 'general' for both")
    for row in np.flatnonzero((rows == columns) & (values != 0)) if is_skew else ():
        raise body.error(row, "a skew-symmetric matrix has a zero diagonal")
    return entries.mirrored(rows != columns, -1 if is_skew else 1)
