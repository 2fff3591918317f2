"""The reader of CSV text: the cells of each row, and the records under a header. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import check_width, unique_names
from vlmbatch.inputs.header import CsvLine
from vlmbatch.inputs.text import FENCE, Line
from vlmbatch.rows import Record

# The module's own limit, which is global, is too small for a data: URL.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))


class CsvTable:
    """Reads the header at once, and then gives the records under it with their places, such as `line 12`."""

    def __init__(
        self, name: str, lines: Iterable[Line], header: CsvLine, noun: str = "line", padded: bool = False
    ) -> None:
        number, text, self._delimiter = header
        later = [cell for cell in text.split(header.delimiter)[1:] if cell]
        padded |= f'{header.delimiter} "' in text or (header.width > 1 and all(c[0] == " " for c in later))
        self._rows = CsvRows(dropwhile(lambda line: line[0] < number, lines), header.delimiter, padded)
        self._noun = noun
        _, names = next(iter(self._rows), (0, RowError("manifest", "it changed while it was read")))
        if isinstance(names, RowError):
            raise VlmbatchError(f"Cannot read the header of {name}, line {number}: {names}.")
        self._rows.width = len(names)
        self.written = [name.strip() for name in names]
        check_width(name, self.written)
        self.names = unique_names(self.written)

    def __iter__(self) -> Iterator[tuple[str, Record | RowError]]:
        names, written, width, noun = self.names, self.written, len(self.names), self._noun
        for number, cells in self._rows:
            if isinstance(cells, RowError):
                yield f"{noun} {number}", cells
            elif (cells == written and width > 1) or "".join(cells).strip() in ("", FENCE):
                continue  # the header of a file that was joined on, or a blank row
            elif len(cells) == width:
                yield f"{noun} {number}", dict(zip(names, cells))  # noqa: B905
            elif "".join(cells[width:]).strip():
                cause = f"it has {len(cells)} cells and the header has {width}"
                advice = f"put quotes around a cell that contains {self._delimiter!r}"
                yield f"{noun} {number}", RowError("manifest", f"{cause}; {advice}")
            else:
                yield f"{noun} {number}", dict.fromkeys(names) | dict(zip(names, cells, strict=False))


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
            elif self.width == 1 and not text.lstrip(" ").startswith('"'):  # a comma is then part of the cell
                yield number, [text.rstrip("\r\n").rstrip(delimiter)]
            elif '"' in text:
                yield number, self._quoted(text)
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
