"""Finds an edge list's header, and the columns that hold the senders, receivers and weights."""

import re
from collections.abc import Sequence

from gcnkern._files.cells import is_integer, is_no_name, is_number
from gcnkern._files.table import Head, Table

Columns = Sequence[str | int]

ASK = "pass columns=(sender, receiver[, weight]) or --columns, with names or positions"
_ROLES = re.compile(
    r"(?:(?P<sender>source|src|from|sender|origin|start)"
    r"|(?P<receiver>target|tgt|dst|dest|destination|to|receiver|recipient|end)"
    r"|(?P<weight>weights?|edgeweight)"
    r"|(?P<amount>2|w|.*(cost|count|distance|length|rating|score|value))"
    r"|(?P<index>id|index|idx|edge|no|row|level0|unnamed0\d*|)"
    r"|(?P<remark>.*(timestamp|date|type|label|name|directed)|(unix)?(ts|time)|year|key"
    r"|notes?|comments?))(?:node|vertex)?(?:id)?"
)


def role(name: str) -> str | None:
    """FromNodeId, from_id and "From" are one name."""
    found = _ROLES.fullmatch(re.sub(r"[\W_]", "", name.lower()))
    return found.lastgroup if found else None


def split_off(table: Table, columns: Columns, relabel: bool) -> tuple[list[str], Table]:
    """The columns' names, if they have any, and the rows of edges."""
    first, *below = table.head()
    number, line, _ = next(table.rows(table.lines()))
    if not table.delimiter and line[0] == " " and below and len(below[0]) == len(first) + 1:
        first = ["", *first]  # the space that pandas writes above its index
    if _names_ends(first, columns) or _are_names(first, below, relabel, columns):
        return first, table.below_first_row()
    # SNAP names its columns in the last comment, and a spreadsheet may call its first one #.
    comment = "".join(table.comments()[-1:])
    names = re.findall(r'[^\s,;"#%]+', comment)
    if re.match(r'"?#"?[,;\t]', comment) and len(names) == len(first) - 1:
        names = ["", *names]
    is_header = len(names) == len(first) and _names_ends(names, columns)
    return (names, table._replace(start=number)) if is_header else ([], table)


def _names_ends(names: list[str], columns: Columns) -> bool:
    return {"sender", "receiver"} <= set(map(role, names)) or not set(names).isdisjoint(columns)


def _are_names(first: list[str], below: Head, relabel: bool, columns: Columns) -> bool:
    if numbers := list(filter(is_number, first)):  # pandas numbers the columns that have no names
        has_label = {"index", "weight"} & set(map(role, first)) and all(row[0] for row in below)
        differ = below and not any(is_integer(cell) for row in below for cell in row[:2])
        is_counted = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
        return is_counted and bool(has_label or (differ and first[0] == "0"))
    has_numbers = any(all(map(is_number, cells)) for cells in zip(*below, strict=False))
    may_be_edge = relabel and not has_numbers and (len(first) == 2 or columns)
    return not may_be_edge and not any(map(is_no_name, filter(None, first[1:])))


def find_columns(columns: Columns, names: list[str], head: Head) -> list[int]:
    """The positions of the sender, the receiver and any weight."""
    width = len(names or head[0])
    if not columns:
        return _named_columns(names, head) if names else [0, 1, 2][:width]
    if not isinstance(columns, tuple | list) or len(columns) not in (2, 3):
        raise ValueError(f"columns must be two or three names or positions, got {columns!r}")
    found = [names.index(name) if names.count(name) == 1 else name for name in columns]
    if len(set(found)) < len(found) or not set(found) <= set(range(width)):
        known = f"{names!r:.200}" if names else f"0 to {width - 1}, with no names"
        raise ValueError(f"columns={columns!r} must pick distinct columns among {known}")
    return list(map(int, found))


def _named_columns(names: list[str], head: Head) -> list[int]:
    roles = list(map(role, names))
    cells = [[row[at] for row in head if at < len(row)] for at in range(len(names))]
    others = [at for at, found in enumerate(roles) if found not in ("weight", "index", "remark")]
    if roles.count("sender") == roles.count("receiver") == 1:
        ends = [roles.index("sender"), roles.index("receiver")]
        others = [at for at in others if at not in ends and re.search(r"\d", "".join(cells[at]))]
    else:  # a column with no name is the row index that pandas and R write
        ends = [at for at, name in enumerate(names) if name and "Unnamed: 0" not in name][:2]
        others = [at for at in others if at not in ends]
        # Integers or words further right may be the receivers, behind a relation or an index.
        unknown = [cells[at] for at in others if roles[at] != "amount"]
        is_open = any(all(is_integer(cell) or not is_number(cell) for cell in at) for at in unknown)
        is_open |= len(ends) < 2 or any(roles[at] in ("weight", "remark") for at in ends)
        unfit = ("receiver", "index") if others else ("receiver",)
        if is_open or roles[ends[0]] in unfit or roles[ends[1]] == "sender":
            raise ValueError(f"cannot tell which columns hold the ids; {ASK}")
    weights = [at for at, found in enumerate(roles) if found == "weight"] or others
    if len(weights) > 1:
        raise ValueError(f"the weight could be any of {[names[at] for at in weights]!r:.99}; {ASK}")
    return ends + weights
