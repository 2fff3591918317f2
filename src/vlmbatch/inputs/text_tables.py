"""CSV and lists of paths."""

import os
from collections.abc import Callable, Iterator
from itertools import dropwhile

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import Layout, unique_names
from vlmbatch.inputs.delimited import Splitter
from vlmbatch.inputs.header import Header
from vlmbatch.inputs.lines import FENCE, Line
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import looks_like_media
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.table import Entry, Table
from vlmbatch.inputs.text import decode_line
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, Row

OpenLines = Callable[[], Iterator[Line]]


class CsvTable(Table):
    """Every cell stays a string."""

    def __init__(
        self, manifest: Manifest, options: InputOptions, notes: Notes, lines: OpenLines, header: Header
    ) -> None:
        super().__init__(manifest, options, notes)
        self._lines = lines
        self._header = header
        self._unused: list[str] = []
        self._written, self._body = self._open()
        self._names = unique_names(self._written)
        self._layout = Layout(self._names, options)
        if header.titled:
            notes.add(f"{manifest.name}: the header is on line {header.line}; the text above it is skipped.")
        renamed = [new for old, new in zip(self._written, self._names, strict=True) if old and old != new]
        if renamed:
            notes.add(f"{manifest.name} repeats a column name; reading it as {', '.join(renamed)}.")
        self.check(dict.fromkeys(self._names) | ({} if self.streamed else self._scan()), self._layout)

    def columns(self) -> dict[str, pa.DataType]:
        return {name: pa.string() for name in self._names if name not in (self._layout.id, *self._unused)}

    def entries(self) -> Iterator[Entry]:
        names, written, width = self._names, self._written, len(self._names)
        for number, cells in self._body if self.streamed else self._open()[1]:
            if isinstance(cells, RowError):
                yield f"line {number}", cells
            elif cells == written or "".join(cells).strip() in ("", FENCE):
                continue  # a blank row, or the header of a file that was joined on
            elif len(cells) == width:
                yield f"line {number}", dict(zip(names, cells))  # noqa: B905
            elif "".join(cells[width:]).strip():
                cause = f"it has {len(cells)} cells and the header has {width}"
                advice = f"put quotes around a cell that contains {self._header.delimiter!r}"
                yield f"line {number}", RowError("manifest", f"{cause}; {advice}")
            else:
                yield f"line {number}", dict.fromkeys(names) | dict(zip(names, cells, strict=False))

    def carry(self, row: Row, layout: Layout) -> None:
        super().carry(row, layout)
        for name in self._unused:
            del row.cells[name]

    def _open(self) -> tuple[list[str], Iterator[tuple[int, list[str] | RowError]]]:
        header = self._header
        padded = header.width > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
        splitter = Splitter(
            dropwhile(lambda line: line[0] < header.line, self._lines()), header.delimiter, padded
        )
        rows = iter(splitter)
        _, names = next(rows, (0, RowError("manifest", "it changed while it was read")))
        if isinstance(names, RowError):
            raise VlmbatchError(
                f"Cannot read the header of {self.manifest.name}, line {header.line}: {names}."
            )
        splitter.width = len(names)
        return [name.strip() for name in names], rows

    def _scan(self) -> Record:
        """Count the rows, and find the nameless columns that are only a spreadsheet's margin."""
        unused = [name for name, written in zip(self._names, self._written, strict=True) if not written]
        first: Record = {}
        for _, record in self.entries():
            self.total += 1
            if not isinstance(record, RowError):
                first = first or record
                self.look_for_video(record, self._layout)
                if unused:
                    unused = [name for name in unused if not record[name]]
        self._unused = unused
        return first


class PathList(Table):
    """One path or URL a line. With `exact`, they are NUL-separated, and taken to the letter."""

    def __init__(
        self, manifest: Manifest, options: InputOptions, notes: Notes, lines: OpenLines, exact: bool
    ) -> None:
        super().__init__(manifest, InputOptions(media=options.media), notes)
        self._lines = lines
        self._exact = exact
        if not self.streamed:
            layout = self.layout_of(("path",))
            for _, record in self.entries():
                self.total += 1
                if not isinstance(record, RowError):
                    self.look_for_video(record, layout)

    def entries(self) -> Iterator[Entry]:
        for number, text in self._lines():
            place = f"item {number}" if self._exact else f"line {number}"
            if isinstance(text, RowError):
                yield place, text
            elif (path := text.removesuffix("\0") if self._exact else self._cleaned(text)).strip():
                yield place, {"path": path}

    def carry(self, row: Row, layout: Layout) -> None:
        row.cells.clear()

    def _cleaned(self, text: str) -> str:
        path = text.rstrip("\r\n")
        if path.isascii() and path[:1] not in '#"`' and path[-1:] not in ",;":
            return path
        if os.path.lexists(os.path.join(self.manifest.root, path)):
            return path
        if path.startswith("# ") or (path.startswith(("#", FENCE)) and not looks_like_media(path)):
            return ""
        path = decode_line(path.encode("utf-8", "surrogateescape")).rstrip(",;")
        return path[1:-1] if path.startswith('"') and path.endswith('"') else path
