"""CSV manifests and lists of paths, and how to tell them apart."""

import math
import os
import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import ColumnRoles, is_known, names_media
from vlmbatch.inputs.delimited import CsvTable
from vlmbatch.inputs.header import CsvLine, HeaderFinder
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import looks_like_media
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.text import FENCE
from vlmbatch.inputs.values import FORMULA_GUARD
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, column_key


class CsvSource(ManifestSource):
    def __init__(self, manifest: Manifest, header: CsvLine) -> None:
        super().__init__(manifest)
        self.header = header
        table = self._table()
        self.names = names = dict(zip(table.names, table.written, strict=True))  # and how each is written
        roles = self.roles = ColumnRoles(table.names, manifest.options)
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
        uncarried = {*roles.uncarried, *self.dropped}
        self.columns = {name: pa.string() for name in names if name not in uncarried}

    def records(self) -> Iterator[PlacedRecord]:
        is_result = self.roles is not None and self.roles.is_result
        for place, record in self._table():
            if is_result and not isinstance(record, RowError):
                record = {name: cell and FORMULA_GUARD.sub("", cell) for name, cell in record.items()}
            yield place, record

    def _table(self) -> CsvTable:
        return CsvTable(self.manifest.name, self.manifest.lines(), self.header, self.manifest.place)


def manifest_header(manifest: Manifest) -> CsvLine | None:
    """Return None for a list of paths. A pipe is read no further than its first row."""
    is_name, is_media = (partial(test, options=manifest.options) for test in (is_known, names_media))
    finder = HeaderFinder(is_name, lambda name: column_key(name) == "id", is_media)
    lines: list[CsvLine] = []
    row = None  # the first line that names a file or URL
    for line in finder.top_lines(manifest.lines(), manifest.delimiters):
        may_be_file = not (lines or manifest.is_table or line.has(is_name))
        parts = [line.text, *line.cells, *re.split('[,;|\t"]', line.text)]
        if any(map(looks_like_media, parts)) or (may_be_file and _exists(manifest, line.text)):
            row = row or line
        lines.append(line)
        # A name that stands alone, or that of a media column, may yet prove to be a title.
        settled = lines[:-1] if line.width == 1 else lines
        if manifest.pipe is not None and (row or (not line.has(is_media) and finder.find(settled))):
            break
    header = finder.find(lines)
    if header and row and row.number <= header.number:  # the row may be a title, or the header a file's name
        header = header if header.width > 1 and finder.first_media(header, lines) < math.inf else None
    if header and header is not lines[0]:
        where = f"{manifest.place} {header.number}"
        manifest.note(f"{manifest.name}: the header is on {where}; the text above it is skipped.")
    return header or _unknown_header(manifest, lines[: lines.index(row)] if row else lines, row)


def _unknown_header(manifest: Manifest, above: list[CsvLine], row: CsvLine | None) -> CsvLine | None:
    """Tell a table with no known name from a list of paths. Its header only serves to list its columns."""
    if row:
        alike = [one for one in above if (one.delimiter, len(one.cells)) == (row.delimiter, len(row.cells))]
        if alike and (row.width > 1 or manifest.is_table):
            return alike[-1]
        whole = row.text.strip().strip('"')
        is_one_name = whole[:5].lower() == "data:" or (not manifest.is_table and looks_like_media(whole))
        if is_one_name or row.width == 1 or _exists(manifest, whole):
            return None
        if not above:
            advice = "add a first line that names them, such as image,label"
            raise VlmbatchError(f"{manifest.name} has several columns but no header; {advice}.")
    widest = max(above, key=lambda line: line.width, default=None)
    return widest if widest and (widest.width > 1 or manifest.is_table) else None


def _exists(manifest: Manifest, name: str) -> bool:
    return os.path.lexists(os.path.join(manifest.root, name))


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
            if _exists(self.manifest, name):
                return name
        if path.startswith("# ") or (path.startswith(("#", FENCE)) and not looks_like_media(path)):
            return ""
        path = path.rstrip(",;")
        return path[1:-1] if path.startswith('"') and path.endswith('"') else path
