"""Reads columns of text, a block of lines at a time.

NumPy parses each block in one call. A block that it cannot take whole is read row by row, which
settles a rare spelling or finds the line at fault.
"""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple, TextIO

import numpy as np

from gcnkern._files.cells import Parser

Head = list[list[str]]  # the cells of the rows that decide the layout
# A row that starts with a spreadsheet's #N/A, #REF! or #### is damaged data, and no comment.
_COMMENT = r'[\s"]*(%|sep=.[\s,;"]*$|#(?![A-Z#¡¿][A-Z#/0!?]*"?[,;\t][\s"]*[\d#]))'
is_row = re.compile(rf'(?![\s,;"]*$|{_COMMENT})').match


def line_error(number: int, line: str, problem: str) -> ValueError:
    return ValueError(f"line {number} ({line.rstrip()[:60]!r}): {problem}")


class Table(NamedTuple):
    file: TextIO
    delimiter: str | None = None  # None stands for any run of spaces and tabs
    rewrite: Callable[[str], str] = str  # applied to whole lines before they are split
    start: int = 1  # the number of the first line

    def lines(self) -> Iterator[tuple[int, str]]:
        self.file.seek(0)
        return islice(enumerate(self.file, 1), self.start - 1, None)

    def blocks(self) -> Iterator[str]:
        """Many whole lines at a time."""
        _, text = next(self.lines(), (0, ""))
        while text := text + self.file.read(2**17) + self.file.readline():
            is_open = '"' in text and text.count('"') % 2  # a quoted cell may go on
            yield text + self.file.read() if is_open else text
            text = ""

    def comments(self) -> list[str]:
        """Those above the first row."""
        above = takewhile(lambda pair: not is_row(pair[1]), self.lines())
        return [line for _, line in above if line.strip()]

    def first_lines(self) -> list[str]:
        return list(islice((line for _, line in self.lines() if is_row(line)), 100))

    def head(self) -> Head:
        return [cells for _, _, cells in islice(self.rows(self.lines()), 100)]

    def below_first_row(self) -> "Table":
        lines = self.lines()
        next(self.rows(lines))
        return self._replace(start=next(lines, (2**62, ""))[0])

    def error(self, row: Any, problem: str) -> ValueError:
        number, line, _ = next(islice(self.rows(self.lines()), row, None))
        return line_error(number, line, problem)

    def rows(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, list[str]]]:
        """Each row's line number, first line, and cells without the empty ones at its end."""
        later = (line for _, line in lines)  # for a quoted line break
        for number, line in (pair for pair in lines if is_row(pair[1])):
            delimiter, text = self.delimiter or " ", self.rewrite(line).rstrip() + "\n"
            if delimiter == " " or (delimiter == "\t" and "\t" not in line):
                delimiter, text = " ", text.replace("\t", " ")
            options: Any = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
            try:
                cells = list(map(str.strip, next(csv.reader(chain([text], later), **options))))
            except csv.Error as error:
                raise line_error(number, line, f"check its cells' quotes ({error})") from None
            while cells and not cells[-1]:
                cells.pop()
            yield number, line, cells

    def read(self, parsers: dict[int, Parser], width: int, advice: str = "") -> list[np.ndarray]:
        """The columns at these positions. No row may be wider than `width`."""
        blocks = [[np.empty(0, parser.dtype) for parser in parsers.values()]]
        start = self.start
        for text in self.blocks():
            lines = self.rewrite(text).removesuffix("\n").split("\n")
            try:
                blocks.append(self._load(text, lines, parsers, width))
            except (ValueError, Warning):
                blocks += self._parse(enumerate(io.StringIO(text), start), parsers, width, advice)
            start += len(lines)
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]

    def _load(self, text: str, lines: list[str], parsers: dict[int, Parser], width: int) -> Any:
        if "#" in text or "%" in text or not (is_row(lines[0]) and is_row(lines[-1])):
            lines = list(filter(is_row, lines))
        converters: Any = {at: way.converter for at, way in parsers.items() if way.converter}
        options: Any = {"delimiter": self.delimiter, "comments": None, "quotechar": '"', "ndmin": 1}
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # older NumPy only warns when it cuts 1.5 to an integer
            count = max(np.loadtxt(lines[:1], object, **options).size, width)
            dtype = [("", parsers[at].dtype if at in parsers else "U1") for at in range(count)]
            table = np.loadtxt(lines, dtype, converters=converters, **options)
        is_split_alike = len(table) == len(lines) and lines[-1].count('"') % 2 == 0
        if '"' in text and (not is_split_alike or f'{self.delimiter} "' in text):
            raise ValueError("NumPy overlooks a quote that is left open, or follows a space")
        has_surplus = any((table[f"f{at}"] != "").any() for at in range(width, count))
        floats = (at for at, parser in parsers.items() if parser.dtype == "f8")
        if has_surplus or not all(parsers[at].is_sound(table[f"f{at}"]).all() for at in floats):
            raise ValueError("a row is too wide, or a number needs a closer look")
        return [table[f"f{at}"].copy() for at in parsers]

    def _parse(self, lines: Any, parsers: dict[int, Parser], width: int, advice: str) -> list[Any]:
        least = 1 + max(at for at, parser in parsers.items() if parser.dtype != "bool")
        if not self.delimiter and len(parsers) < least:
            least = width  # an empty cell leaves no trace between spaces, and shifts the others
        rows = []
        for number, line, cells in self.rows(lines):
            if not least <= (found := len(cells)) <= width:
                problem = f"expected {least if found < least else width} cells, found {found}"
                raise line_error(number, line, problem + advice)
            cells += [""] * (width - found)
            try:
                rows.append([parser.parse(cells[at]) for at, parser in parsers.items()])
            except ValueError as error:
                raise line_error(number, line, str(error)) from None
        columns = zip(*rows, strict=True)
        arrays = [np.array(cells, "O" if isinstance(cells[0], str) else None) for cells in columns]
        return [arrays] if rows else []
