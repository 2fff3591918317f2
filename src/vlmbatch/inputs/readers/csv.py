"""CSV manifests and lists of paths, and how to tell them apart."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import dropwhile, islice

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import (
    ColumnRoles,
    check_width,
    is_known,
    is_text_column,
    names_media,
    unique_names,
)
from vlmbatch.inputs.delimited import DELIMITERS, MOST_TITLE_LINES, CsvLine, CsvRows, sniff
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, extension, is_url, looks_like_media
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.text import FENCE
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, find_column


class CsvTable:
    """The records under a header. Every cell stays text."""

    def __init__(self, manifest: Manifest, header: CsvLine) -> None:
        self._manifest = manifest
        self._header = header
        self.written, _ = self._open()
        check_width(manifest.name, self.written)
        self.names = unique_names(self.written)

    def records(self) -> Iterator[PlacedRecord]:
        names, written, width = self.names, self.written, len(self.names)
        noun = self._manifest.place
        for number, cells in self._open()[1]:
            if isinstance(cells, RowError):
                yield f"{noun} {number}", cells
            elif (cells == written and width > 1) or "".join(cells).strip() in ("", FENCE):
                continue  # the header of a file that was joined on, or a blank row
            elif len(cells) == width:
                yield f"{noun} {number}", dict(zip(names, cells))  # noqa: B905
            elif "".join(cells[width:]).strip():
                cause = f"it has {len(cells)} cells and the header has {width}"
                advice = f"put quotes around a cell that contains {self._header.delimiter!r}"
                yield f"{noun} {number}", RowError("manifest", f"{cause}; {advice}")
            else:
                yield f"{noun} {number}", dict.fromkeys(names) | dict(zip(names, cells, strict=False))

    def _open(self) -> tuple[list[str], Iterator[tuple[int, list[str] | RowError]]]:
        """Return the names in the header, and the rows under it."""
        number, text, delimiter = self._header
        later = [cell for cell in text.split(delimiter)[1:] if cell]
        padded = f'{delimiter} "' in text or (self._header.width > 1 and all(c[0] == " " for c in later))
        table = CsvRows(dropwhile(lambda line: line[0] < number, self._manifest.lines()), delimiter, padded)
        rows = iter(table)
        _, names = next(rows, (0, RowError("manifest", "it changed while it was read")))
        if isinstance(names, RowError):
            raise VlmbatchError(f"Cannot read the header of {self._manifest.name}, line {number}: {names}.")
        table.width = len(names)
        return [name.strip() for name in names], rows


class CsvSource(ManifestSource):
    def __init__(self, manifest: Manifest, header: CsvLine) -> None:
        super().__init__(manifest)
        table = self._table = CsvTable(manifest, header)
        roles = self.roles = ColumnRoles(table.names, manifest.options)
        if next(first_lines(manifest)).number < header.number:
            manifest.note(
                f"{manifest.name}: the header is on {manifest.place} {header.number}; "
                "the text above it is skipped."
            )
        names = dict(zip(table.names, table.written, strict=True))
        if renamed := [name for name, written in names.items() if written and written != name]:
            manifest.note(f"{manifest.name} repeats a column name; reading it as {', '.join(renamed)}.")
        first: Record = {}
        if not self.streamed:
            # A column with no name and no value is only a spreadsheet's margin.
            self.dropped = [name for name, written in names.items() if not written]
            for record, _ in self.scan():
                first = first or record
                if self.dropped:
                    self.dropped = [name for name in self.dropped if not record[name]]
        self.check(dict.fromkeys(names) | first, roles)
        uncarried = {roles.id, *self.dropped}
        self.columns = {name: pa.string() for name in names if name not in uncarried}

    def records(self) -> Iterator[PlacedRecord]:
        return self._table.records()


def find_header(manifest: Manifest) -> CsvLine | None:
    """Return None for a list of paths. A pipe is read no further than its first row."""
    return _header_above_media(manifest) or _header_by_names(manifest)


def first_lines(manifest: Manifest, is_name: Callable[[str], bool] | None = None) -> Iterator[CsvLine]:
    """Yield the lines that may be the header."""
    delimiters = "\t" + DELIMITERS if manifest.extension == "tsv" else DELIMITERS
    lines = sniff(manifest.lines(), is_name or (lambda cell: is_known(cell, manifest.options)), delimiters)
    return islice(lines, MOST_TITLE_LINES + 1)


def _header_above_media(manifest: Manifest) -> CsvLine | None:
    """Find the line whose media column has media under it, unlike a title such as `File,export.csv`."""
    candidates: list[tuple[CsvLine, list[int]]] = []
    text_width = 0  # of a header such as `id,text`, whose rows may hold any word, a column's name included
    for line in first_lines(manifest):
        for header, places in candidates:
            row = line._replace(delimiter=header.delimiter).cells
            fits = not "".join(row[len(header.cells) :]).strip()
            if fits and any(looks_like_media(row[place]) for place in places if place < len(row)):
                return header
        places = [place for place, cell in enumerate(line.cells) if names_media(cell, manifest.options)]
        is_wide = line.width > 1 and (line.width > text_width or _has_id(line))
        if places and is_wide and not any(map(looks_like_media, line.cells)):
            candidates.append((line, places))
        elif manifest.pipe is not None:
            break
        elif (
            not text_width and manifest.options.image_column is None and any(map(is_text_column, line.cells))
        ):
            text_width = line.width + (not line.cells[0].strip())  # pandas gives its index no name
    return None


def _is_text_only(line: CsvLine) -> bool:
    return "".join(line.cells).strip().lower() in ("prompt", "question", "text")


def _has_id(line: CsvLine) -> bool:
    return find_column(line.cells, "id") is not None


def _header_by_names(manifest: Manifest) -> CsvLine | None:
    is_table = manifest.is_table
    above: list[CsvLine] = []
    lone: CsvLine | None = None  # one known name alone may yet be a title, such as "Photos"
    for line in first_lines(manifest):
        if any(map(looks_like_media, [line.text, *line.cells, *re.split('[,;|\t"]', line.text)])):
            return lone or _header_of_row(line, above, manifest)
        if lone and _is_text_only(lone) and not (line.width > 1 and _has_id(line)):
            return lone
        if any(is_known(cell, manifest.options) for cell in line.cells):
            if line.width > 1:
                return line
            lone = line
        elif lone and manifest.pipe is not None:
            return lone
        elif not above and not is_table and os.path.lexists(os.path.join(manifest.root, line.text)):
            return None
        above.append(line)
    return lone or _widest(above, is_table)


def _header_of_row(row: CsvLine, above: list[CsvLine], manifest: Manifest) -> CsvLine | None:
    """Choose among lines with no known name. The header then only serves to list the columns in a message."""
    is_table = manifest.is_table
    for line in reversed(above):
        if (line.delimiter, len(line.cells)) == (row.delimiter, len(row.cells)) and (
            row.width > 1 or is_table
        ):
            return line
    whole = row.text.strip().strip('"')
    is_one_name = whole[:5].lower() == "data:" or (
        not is_table and (extension(whole) in KINDS or is_url(whole))
    )
    if is_one_name or row.width == 1 or os.path.lexists(os.path.join(manifest.root, whole)):
        return None
    if above:
        return _widest(above, is_table)
    raise VlmbatchError(
        f"{manifest.name} has several columns but no header; add a first line that names them, "
        "such as image,label."
    )


def _widest(lines: list[CsvLine], is_table: bool) -> CsvLine | None:
    widest = max(lines, key=lambda line: line.width, default=None)
    return widest if widest and (widest.width > 1 or is_table) else None


class PathListSource(ManifestSource):
    """One path or URL on each line. With `nul`, they are NUL-separated, and taken to the letter."""

    def __init__(self, manifest: Manifest, nul: bool) -> None:
        super().__init__(manifest)
        self._nul = nul
        self.roles = ColumnRoles(["path"], InputOptions())
        self.dropped = ["path"]
        if self.streamed:
            self.streamed = self.has_video = any(self.records())
        else:
            for _ in self.scan():
                pass

    def records(self) -> Iterator[PlacedRecord]:
        for number, text in self.manifest.lines(as_names=True, nul=self._nul):
            place = f"item {number}" if self._nul else f"{self.manifest.place} {number}"
            if isinstance(text, RowError):
                yield place, text
            elif (path := text.removesuffix("\0") if self._nul else self._cleaned(text)).strip():
                yield place, {"path": path}

    def _cleaned(self, text: str) -> str:
        path = text.rstrip("\r\n")
        if path.isascii() and path[:1] not in '#"`' and path[-1:] not in ",;":
            return path
        # `find` prints the bytes of each name, which need not share an encoding.
        as_bytes = (
            path.encode("cp1252", "surrogateescape") if self.manifest.decoder.encoding == "cp1252" else b""
        )
        for name in filter(None, (as_bytes.decode("utf-8", "surrogateescape"), path)):
            if os.path.lexists(os.path.join(self.manifest.root, name)):
                return name
        if path.startswith("# ") or (path.startswith(("#", FENCE)) and not looks_like_media(path)):
            return ""
        path = path.rstrip(",;")
        return path[1:-1] if path.startswith('"') and path.endswith('"') else path
