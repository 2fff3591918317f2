"""CSV text: which delimiter a line has, and the cells of each row."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vlmbatch.errors import RowError
from vlmbatch.inputs import limits
from vlmbatch.inputs.text import Line

DELIMITERS = ",\t;|"
MOST_TITLE_LINES = 30
_EXCEL_HINT = re.compile(r'"?sep=([^" ])"?[,;\t ]*', re.IGNORECASE)
_LONGEST_HEADER = 100_000

# The module's own limit, which is global, is too small for a data: URL.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))


class CsvLine(NamedTuple):
    """A line that may be a header."""

    number: int
    text: str
    delimiter: str

    @property
    def cells(self) -> list[str]:
        return next(csv.reader([self.text], delimiter=self.delimiter, skipinitialspace=True))

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def sniff(lines: Iterable[Line], is_name: Callable[[str], bool], delimiters: str) -> Iterator[CsvLine]:
    """Give each line with text the delimiter that shows a column name on it, or else the most cells.

    `csv.Sniffer` cannot do this: it needs many rows, which a pipe may not have yet, and a title misleads it.
    """
    for number, text in lines:
        if not isinstance(text, str) or not text.strip(" \t\r\n,;"):
            continue
        text = text.rstrip("\r\n")[:_LONGEST_HEADER]
        if hint := _EXCEL_HINT.fullmatch(text):
            delimiters = hint[1]
        else:
            choices = (CsvLine(number, text, delimiter) for delimiter in delimiters)
            yield max(choices, key=lambda line: (any(map(is_name, line.cells)), len(line.cells)))


class CsvRows:
    """The cells of each row. A line that `csv` refuses is one error, and the lines after it are still read.

    `padded` says that a space after the delimiter is not part of a cell.
    """

    def __init__(self, lines: Iterator[Line], delimiter: str, padded: bool = False) -> None:
        self._lines = lines
        self._delimiter = delimiter
        self._padded = padded
        self._dialect = csv.reader((), delimiter=delimiter, skipinitialspace=padded, strict=True).dialect
        self._space_after_quote = re.compile(f'(?<=") +(?={re.escape(delimiter)}|\\r?$)')
        self._returned: list[Line] = []  # last first
        self.width: int | None = None  # the header's, once known

    def __iter__(self) -> Iterator[tuple[int, list[str] | RowError]]:
        delimiter, padded = self._delimiter, self._padded
        while line := self._returned.pop() if self._returned else next(self._lines, None):
            number, text = line
            if not isinstance(text, str):
                yield number, text
            elif '"' in text:
                yield number, self._quoted(text)
            elif self.width == 1:  # with one column, a comma is part of the name
                yield number, [text.rstrip("\r\n").rstrip(delimiter)]
            else:
                cells = text.rstrip("\r\n").split(delimiter)
                yield number, [cell.lstrip(" ") for cell in cells] if padded else cells

    def _quoted(self, text: str) -> list[str] | RowError:
        borrowed: list[Line] = []
        try:
            cells = next(csv.reader(self._continued(text, borrowed), self._dialect))
            if not borrowed or self.width is None or not any(cells[self.width :]):
                return cells
        except csv.Error:
            pass
        self._returned += reversed(borrowed)
        cells = text.rstrip("\r\n").split(self._delimiter)
        if self._delimiter == "\t" and len(cells) == self.width and not self._space_after_quote.search(text):
            return cells  # many programs write tab-separated text with no quoting at all
        if borrowed or text.count('"') % 2:
            return RowError("manifest", "a quote is opened and not closed")
        try:
            return next(csv.reader([self._space_after_quote.sub("", text)], self._dialect))
        except csv.Error:
            return RowError("manifest", 'text follows a closing quote; write a quote inside a cell as ""')

    def _continued(self, text: str, borrowed: list[Line]) -> Iterator[str]:
        """Yield the line, and as many more as a quoted cell asks for."""
        yield text
        size = len(text)
        while size <= limits.LINE_BYTES and len(borrowed) < limits.CELL_LINES:
            line = self._returned.pop() if self._returned else next(self._lines, None)
            if line is None:
                return
            borrowed.append(line)
            if not isinstance(line[1], str):
                return
            size += len(line[1])
            yield line[1]
