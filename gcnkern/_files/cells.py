"""How ids and weights may be spelled. What would have to be guessed is refused."""

import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

RELABEL = "pass relabel=True (--relabel) to number the nodes from 0"

is_number = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,4})?", re.ASCII).fullmatch
is_integer = re.compile(r"[+-]?\d{1,100}", re.ASCII).fullmatch
is_no_name = re.compile(r"(nan|NaN|N/A|n/a)?$|[#%\ufeff]|.* # ").match
# How programs write whole numbers. Other digits, as in 007 or 1.10, are a name.
_is_numeral = re.compile(r"-?(0|[1-9][0-9]{0,99})([.,]0+)?|-?\d([.,]\d+)?[eE]\+\d\d").fullmatch
_may_be_thousands = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}").fullmatch


class Parser(NamedTuple):
    """NumPy's way with a column is quick and narrow. Where it fails, `parse` decides each cell."""

    parse: Callable[[str], Any]
    dtype: str
    converter: Callable[[str], Any] | None = None
    is_sound: Callable[[np.ndarray], np.ndarray] = np.isfinite  # asked of floats


def weights(sample: list[str], delimiter: str | None = None) -> Parser:
    """1,234 or 1.234 is a fraction only if the sample shows its mark to be the decimal one."""
    sure = "".join(cell for cell in sample if is_number(cell) and not _may_be_thousands(cell))
    mark = "," if "," in sure else "." if "." in sure or delimiter != ";" else ""
    other = "." if mark == "," else "," if "." in "".join(sample) else None

    def parse(cell: str) -> float:
        if (cell := cell.strip())[-4:-3] != mark and _may_be_thousands(cell):
            raise ValueError(f"{cell!r} is ambiguous; write {cell[:-4]}{cell[-3:]} or {cell}0")
        if not is_number(cell) or not math.isfinite(weight := float(cell.replace(",", "."))):
            raise ValueError(f"the weight {cell[:40]!r} is not a plain, finite number")
        if other and other in cell:
            raise ValueError(f"write {cell[:40]!r} and the other weights with one decimal mark")
        return weight

    if mark == ",":
        return Parser(parse, "f8", lambda cell: float(cell.replace(".", "?").replace(",", ".")))
    return Parser(parse, "f8" if mark else "i8")


def one_of(words: tuple[str, ...]) -> Parser:
    parse = cache(lambda cell: cell.strip().lower() in words)
    return Parser(parse, "bool", parse)


def integers(sample: list[str]) -> Parser:
    parse = partial(_integer, sample)
    if all(map(is_integer, sample)):
        return Parser(parse, "i8")
    if any(map(is_integer, sample)):
        return Parser(parse, "i8", cache(parse))
    return Parser(parse, "f8", None, lambda ids: (ids == ids.round()) & (abs(ids) < 1e11))


def _has_thousands(sample: list[str], cell: str) -> bool:
    return bool(_may_be_thousands(cell)) and any(map(is_integer, sample))


def _integer(sample: list[str], cell: str) -> int:
    if is_integer(cell := cell.strip()):
        return int(cell)
    if _has_thousands(sample, cell):
        raise ValueError(f"write the id {cell!r} with no point or thousands separator")
    number = Decimal(cell.replace(",", ".") if is_number(cell) else "nan")
    if number != number.to_integral_value():
        raise ValueError(f"{cell[:40]!r} is not an integer id; if it is a name, {RELABEL}")
    # This spares the 1e+05 that R writes for round ids, but not a spreadsheet's 1.23457E+11.
    _, digits, exponent = number.as_tuple()
    is_cut = int(exponent) > 0 and (len(digits) > 2 or abs(number) >= 10**11)
    if is_cut or abs(number) >= 2**53:
        raise ValueError(f"the id {cell[:40]!r} may have been rounded; write all its digits")
    return int(number)


def labels(sample: list[str], blocks: Iterable[str]) -> Parser:
    """Ids that may be names. NumPy is not trusted with a text that has digits such as 007 or +7."""
    spellings: dict[int, str] = {}

    def parse(cell: str) -> str:
        if is_no_name(name := cell.strip()):
            raise ValueError(f"{name[:40]!r} marks a missing value or a comment, and is no name")
        is_numeral = _is_numeral(name) or _has_thousands(sample, name)
        if is_numeral and (other := spellings.setdefault(_integer(sample, name), name)) != name:
            raise ValueError(f"{name[:40]!r} may or may not be {other[:40]!r}; write them alike")
        return name

    are_padded = ("+" in text or re.search(r"0(?<![\d.]0)\d", text) for text in blocks)
    if all(map(is_integer, sample)) and not any(are_padded):
        return Parser(parse, "i8")
    return Parser(parse, "O", cache(parse))


def relabelled(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The node of each cell, and the id of each node. Integers beside names are names."""
    distinct = list(set(cells.flat))  # sorting each repeat of a name would be slow
    ids = np.array(list(map(str, distinct)), object)
    if all(map(_is_numeral, ids)):
        ids = np.array([_integer([], name) for name in ids], object)
        ids = ids.astype(np.int64) if abs(ids).max() < 2**63 else ids
    ids, nodes = np.unique(ids, return_inverse=True)
    node = dict(zip(distinct, nodes.tolist(), strict=True))
    return np.fromiter(map(node.get, cells.flat), int, cells.size).reshape(cells.shape), ids
