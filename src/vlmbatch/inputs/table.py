"""What all manifests share: a record of named cells becomes a row."""

import json
import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from vlmbatch.errors import RowError
from vlmbatch.inputs.columns import Layout, check_columns, is_blank, items_of
from vlmbatch.inputs.locate import digest, is_inline, kind_in, locate, name_in
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, is_data_url, shown, valid_text
from vlmbatch.inputs.source import Notes, Source
from vlmbatch.inputs.values import JsonText, as_text
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, Record, Row

Entry = tuple[str, Record | RowError]  # a place such as "line 12", and what is there


class ManifestRow(Row):
    __slots__ = ()

    def cell(self, name: str) -> Any:
        """As the manifest held it, so a late `prompt` on a pipe and a list among strings still count."""
        value = super().cell(name)
        if value is None and self.extra is not None:
            return Row(self.id, cells=json.loads(self.extra)).cell(name)
        return value.value if isinstance(value, JsonText) else value


class ManifestSource(Source):
    def __init__(self, manifest: Manifest, options: InputOptions, notes: Notes) -> None:
        self.manifest = manifest
        self.options = options
        self.notes = notes
        self.streamed = self.has_video = manifest.streamed
        self.total = 0

    def count(self) -> int:
        return self.total

    def covers(self, real_path: str) -> bool:
        return self.manifest.path is not None and os.path.realpath(self.manifest.path) == real_path

    def fail(self, row: Row, error: RowError) -> None:
        row.error = RowError(error.kind, valid_text(f"{row.origin}: {error.message}."))
        row.source = self.manifest.path and shown(self.manifest.path)
        row.stamp = digest(error.message)


class Table(ManifestSource):
    def __init__(self, manifest: Manifest, options: InputOptions, notes: Notes) -> None:
        super().__init__(manifest, options, notes)
        self.layout_of = lru_cache(maxsize=256)(lambda names: Layout(names, options))
        self._root = manifest.root.rstrip("/") + "/"

    @abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    def rows(self) -> Iterator[Row]:
        for number, (place, record) in enumerate(self.entries(), 1):
            if isinstance(record, RowError):
                yield self.error_row(place, record)
            else:
                yield self.row(place, record, self.layout_of(tuple(record)), number)

    def check(self, sample: Record, layout: Layout) -> None:
        if note := check_columns(self.manifest.name, sample, self.options, layout):
            self.notes.add(note)

    def look_for_video(self, record: Record, layout: Layout) -> None:
        if self.has_video:
            return
        wanted = self.options.media
        if layout.only is not None and isinstance(value := record[layout.only.name], str):
            if KINDS.get(value[-3:]) != "image" or wanted != "image" or ":" in value:
                self.has_video = kind_in(value, layout.only.kind, wanted) == "video"
            return
        self.has_video = any(
            kind_in(name_in(item), column.kind, wanted) == "video"
            for column, value in layout.filled(record)
            for item in items_of(column, value)
        )

    def row(self, place: str, record: Record, layout: Layout, number: int) -> Row:
        """`record` itself becomes the row's cells."""
        manifest = self.manifest
        given = None if layout.id is None else record[layout.id]
        row = ManifestRow("", None, (), record, f"{manifest.name}, {place}", manifest.scope)
        written = None
        try:
            written = self._find_media(row, layout)
        except RowError as error:
            self.fail(row, error)
        if given is not None and not is_blank(given):
            row.id = valid_text(str(as_text(given)))
        else:
            row.id = place if row.error else written or str(number)
        self.carry(row, layout)
        return row

    def carry(self, row: Row, layout: Layout) -> None:
        """Leave in the row's cells only what goes to the output."""
        drop_uncarried(row.cells, layout)

    def error_row(self, place: str, error: RowError) -> Row:
        row = ManifestRow(place, origin=f"{self.manifest.name}, {place}", scope=self.manifest.scope)
        self.fail(row, error)
        return row

    def _find_media(self, row: Row, layout: Layout) -> str | None:
        """Fill in the media, source and stamp. Returns the cell as written, unless that is inline data."""
        wanted, only = self.options.media, layout.only
        if only is not None and isinstance(value := row.cells[only.name], str) and value.strip():
            media, row.stamp = locate(value, kind_in(value, only.kind, wanted), self._root)
            row.media = (media,)
            items = [value]
        else:
            cells = layout.filled(row.cells)
            pairs = [(item, column.kind) for column, cell in cells for item in items_of(column, cell)]
            if not pairs:
                _require_text(row.cells, layout)
                return None
            found = [locate(item, kind_in(name_in(item), kind, wanted), self._root) for item, kind in pairs]
            row.media = tuple(media for media, _ in found)
            stamps = [stamp for _, stamp in found]
            row.stamp = "|".join(stamps) if all(stamps) else ""
            value, items = cells[0][1], [item for item, _ in pairs]
        return self._name(row, row.media[0], value, items)

    def _name(self, row: Row, first: Media, value: Any, items: list[Any]) -> str | None:
        if first.location is None or is_data_url(first.location):
            row.source = self.manifest.path and shown(self.manifest.path)
            return None
        row.source = shown(first.location)
        if len(items) > 1 and is_inline(items):
            return None
        if isinstance(value, list):
            return valid_text(json.dumps([name_in(item) for item in value], ensure_ascii=False))
        name = name_in(value)
        # Spaces around a cell are padding, unless the file's name has them too.
        return shown(name if first.location.endswith(name) else name.strip())


def _require_text(record: Record, layout: Layout) -> None:
    if all(is_blank(record[name]) for name in layout.text):
        cause = f"column {layout.media[0].name} is empty" if layout.media else "there is no media column"
        raise RowError("manifest", f"{cause}, and the row has no prompt, question or text")


def drop_uncarried(record: Record, layout: Layout) -> None:
    for column in layout.media:
        value = record[column.name]
        if is_inline(value) or (column.several and is_inline(items_of(column, value))):
            del record[column.name]
    if layout.id is not None:
        record.pop(layout.id, None)
