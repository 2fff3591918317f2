"""Which line of a table is its header, and which delimiter that line has."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from vlmbatch.inputs.names import looks_like_media
from vlmbatch.inputs.text import Line

DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 30
_EXCEL_HINT = re.compile(r'"?sep=([^" ])"?[,;\t ]*', re.IGNORECASE)
_LONGEST_HEADER = 100_000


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

    def has(self, test: Callable[[str], bool]) -> bool:
        return any(map(test, self.cells))


class HeaderFinder(NamedTuple):
    """Finds the header of one kind of table by the names of its columns."""

    is_name: Callable[[str], bool]  # a header has at least one such cell
    is_key: Callable[[str], bool]  # a name such as `id`, which a title would hardly have beside another
    is_media: Callable[[str], bool] | None = None  # the name of a column of paths or URLs, in a manifest

    def top_lines(self, lines: Iterable[Line], delimiters: str = DELIMITERS) -> Iterator[CsvLine]:
        """Give the first lines with text the delimiter that shows a name, or else the most cells.

        `csv.Sniffer` needs many rows, which a pipe may not have yet, and a title misleads it.
        """
        filled = ((at, text) for at, text in lines if isinstance(text, str) and text.strip(" \t\r\n,;"))
        for number, text in islice(filled, _MOST_TITLE_LINES + 2):  # with Excel's hint, and the header
            text = text.rstrip("\r\n")[:_LONGEST_HEADER]
            if hint := _EXCEL_HINT.fullmatch(text):
                delimiters = hint[1]
            else:
                choices = (CsvLine(number, text, delimiter) for delimiter in delimiters)
                yield max(choices, key=lambda line: (line.has(self.is_name), len(line.cells)))

    def find(self, lines: Sequence[CsvLine]) -> CsvLine | None:
        """Take the first line with a name, or a later one that shows those above it to be titles."""
        named = [line for line in lines if line.has(self.is_name)]
        named = [line for line in named if not (self.is_media and line.has(looks_like_media))]
        while named and not all(self._is_title(one, named[-1], lines) for one in named[:-1]):
            named.pop()
        return named[-1] if named else None

    def first_media(self, header: CsvLine, lines: Sequence[CsvLine]) -> float:
        """Return the number of the first line with media in a media column of this header, or infinity."""
        names = header.cells
        places = {place for place, name in enumerate(names) if self.is_media and self.is_media(name)}
        for line in (line for line in lines if places and line.number > header.number):
            cells = line._replace(delimiter=header.delimiter).cells
            fits = not "".join(cells[len(names) :]).strip()
            if fits and any(looks_like_media(cell) for place, cell in enumerate(cells) if place in places):
                return line.number
        return math.inf

    def _is_title(self, first: CsvLine, later: CsvLine, lines: Sequence[CsvLine]) -> bool:
        between = [line for line in lines if first.number < line.number < later.number]
        has_key, names_media = later.has(self.is_key), self.is_media and first.has(self.is_media)
        if first.width == 1 and names_media and not any(line.has(looks_like_media) for line in between):
            return True  # such as "Photos"
        under_first, under_later = self.first_media(first, lines), self.first_media(later, lines)
        if under_first != under_later:
            width = first.width + (not first.cells[0].strip())  # pandas gives its index no name
            # The rows of a column of text may hold any word, a column's name included.
            stands_out = later.width > 1 and (names_media or has_key or later.width > width)
            return under_later < under_first and stands_out
        has_only_keys = all(map(self.is_key, filter(self.is_name, first.cells)))
        is_weak = has_only_keys or (first.width == 1 and not between)
        return is_weak and has_key and self._rank(later) > self._rank(first)

    def _rank(self, line: CsvLine) -> tuple[int, int]:
        return len({cell for cell in line.cells if self.is_name(cell) or self.is_key(cell)}), line.width
