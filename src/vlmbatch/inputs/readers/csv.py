"""CSV manifests and lists of paths, and how to tell them apart."""

import os
import re
from collections.abc import Iterator
from itertools import dropwhile, islice

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import ColumnRoles, is_known, names_media, unique_names
from vlmbatch.inputs.delimited import DELIMITERS, CsvLine, CsvRows, sniff
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, extension, is_url, looks_like_media
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.text import FENCE, split_lines
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record

_MOST_TITLE_LINES = 30


class CsvSource(ManifestSource):
    """A table whose cells all stay text."""

    def __init__(self, manifest: Manifest, header: CsvLine) -> None:
        super().__init__(manifest)
        self._header = header
        self._written, _ = self._open()
        self._names = unique_names(self._written)
        roles = self.roles = ColumnRoles(self._names, manifest.options)
        if next(_first_lines(manifest)).number < header.number:
            manifest.note(
                f"{manifest.name}: the header is on line {header.number}; the text above it is skipped."
            )
        names = dict(zip(self._names, self._written, strict=True))
        if renamed := [name for name, written in names.items() if written and written != name]:
            manifest.note(f"{manifest.name} repeats a column name; reading it as {', '.join(renamed)}.")
        first: Record = {}
        if not self.streamed:
            # A column with no name and no value is only a spreadsheet's margin.
            self.dropped = [name for name, written in names.items() if not written]
            for record in self.scan():
                first = first or record
                if self.dropped:
                    self.dropped = [name for name in self.dropped if not record[name]]
        self.check(dict.fromkeys(names) | first, roles)
        self.columns = {name: pa.string() for name in names if name not in (roles.id, *self.dropped)}

    def records(self) -> Iterator[PlacedRecord]:
        names, written, width = self._names, self._written, len(self._names)
        for number, cells in self._open()[1]:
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

    def _open(self) -> tuple[list[str], Iterator[tuple[int, list[str] | RowError]]]:
        """Return the names in the header, and the rows under it."""
        number, text, delimiter = self._header
        later = [cell for cell in text.split(delimiter)[1:] if cell]
        padded = f'{delimiter} "' in text or (self._header.width > 1 and all(c[0] == " " for c in later))
        table = CsvRows(dropwhile(lambda line: line[0] < number, self.manifest.lines()), delimiter, padded)
        rows = iter(table)
        _, names = next(rows, (0, RowError("manifest", "it changed while it was read")))
        if isinstance(names, RowError):
            raise VlmbatchError(f"Cannot read the header of {self.manifest.name}, line {number}: {names}.")
        table.width = len(names)
        return [name.strip() for name in names], rows


def find_header(manifest: Manifest) -> CsvLine | None:
    """Return None for a list of paths. A pipe is read no further than its first row."""
    return _header_above_media(manifest) or _header_by_names(manifest)


def _first_lines(manifest: Manifest) -> Iterator[CsvLine]:
    delimiters = "\t" + DELIMITERS if manifest.extension == "tsv" else DELIMITERS
    lines = sniff(manifest.lines(), lambda cell: is_known(cell, manifest.options), delimiters)
    return islice(lines, _MOST_TITLE_LINES + 1)


def _header_above_media(manifest: Manifest) -> CsvLine | None:
    """Find the line whose media column has media under it, unlike a title such as `File,export.csv`."""
    candidates: list[tuple[CsvLine, list[int]]] = []
    for line in _first_lines(manifest):
        for header, places in candidates:
            row = line._replace(delimiter=header.delimiter).cells
            fits = not "".join(row[len(header.cells) :]).strip()
            if fits and any(looks_like_media(row[place]) for place in places if place < len(row)):
                return header
        places = [place for place, cell in enumerate(line.cells) if names_media(cell, manifest.options)]
        if places and line.width > 1 and not any(map(looks_like_media, line.cells)):
            candidates.append((line, places))
        elif manifest.pipe is not None:
            break
    return None


def _header_by_names(manifest: Manifest) -> CsvLine | None:
    is_table = manifest.extension in ("csv", "tsv")
    above: list[CsvLine] = []
    lone: CsvLine | None = None  # one known name alone may yet be a title, such as "Photos"
    for line in _first_lines(manifest):
        if any(map(looks_like_media, [line.text, *line.cells, *re.split('[,;|\t"]', line.text)])):
            return lone or _header_of_row(line, above, manifest)
        is_text_only = lone is not None and "".join(lone.cells).strip().lower() in (
            "prompt",
            "question",
            "text",
        )
        if any(is_known(cell, manifest.options) for cell in line.cells):
            if line.width > 1:
                return line
            lone = lone if is_text_only else line
        elif lone is not None and (manifest.pipe is not None or is_text_only):
            return lone
        elif not above and not is_table and os.path.lexists(os.path.join(manifest.root, line.text)):
            return None
        above.append(line)
    return lone or _widest(above, is_table)


def _header_of_row(row: CsvLine, above: list[CsvLine], manifest: Manifest) -> CsvLine | None:
    """Choose among lines with no known name. The header then only serves to list the columns in a message."""
    is_table = manifest.extension in ("csv", "tsv")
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
        for number, text in split_lines(self.manifest.decoder.decode(self.manifest.chunks()), self._nul):
            place = f"item {number}" if self._nul else f"line {number}"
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
