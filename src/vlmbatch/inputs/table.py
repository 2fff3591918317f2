"""What all manifests share: a record of named cells becomes a row."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from vlmbatch.errors import RowError
from vlmbatch.inputs.columns import ColumnRoles, check_columns, is_blank, items_of
from vlmbatch.inputs.files import Source
from vlmbatch.inputs.locate import digest, is_inline, kind_in, locate, name_in
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, is_data_url, shown, valid_text
from vlmbatch.inputs.values import JsonText, as_text
from vlmbatch.rows import Media, Record, Row

PlacedRecord = tuple[str, Record | RowError]  # a place such as "line 12", and what is there


class ManifestRow(Row):
    __slots__ = ()

    def cell(self, name: str) -> Any:
        """Return the value as the manifest held it, even from `extra` or a column of mixed types."""
        value = super().cell(name)
        if value is None and self.extra is not None:
            return Row(self.id, cells=json.loads(self.extra)).cell(name)
        return value.value if isinstance(value, JsonText) else value


class ManifestSource(Source):
    """The rows of a manifest. A reader gives its `records`."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.manifest = manifest
        self.streamed = self.has_video = manifest.pipe is not None
        self.total = 0
        self.rows_before = 0  # in the earlier files of the same dataset
        self.roles: ColumnRoles | None = None  # set where all records have the same columns
        self.dropped: list[str] = []  # columns that are not carried, whatever they hold
        self._roles_of_names = lru_cache(maxsize=256)(lambda names: ColumnRoles(names, manifest.options))
        self._root = manifest.root.rstrip("/") + "/"

    def records(self) -> Iterator[PlacedRecord]:
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        self.manifest.last_read = self.streamed
        for number, (place, record) in enumerate(self.records(), self.rows_before + 1):
            if isinstance(record, RowError):
                yield self.error_row(place, record)
            else:
                yield self.row(place, record, self.roles or self.roles_of(record), number)

    def count(self) -> int:
        return self.total

    def covers(self, real_path: str) -> bool:
        return self.manifest.path is not None and os.path.realpath(self.manifest.path) == real_path

    def roles_of(self, record: Record) -> ColumnRoles:
        return self._roles_of_names(tuple(record))

    def scan(self) -> Iterator[Record]:
        """Yield the sound records, while counting all and looking for a video."""
        for _, record in self.records():
            self.total += 1
            if not isinstance(record, RowError):
                self.has_video = self.has_video or self.is_video(record, self.roles or self.roles_of(record))
                yield record

    def check(self, sample: Record, roles: ColumnRoles) -> None:
        if note := check_columns(self.manifest.name, sample, self.manifest.options, roles):
            self.manifest.note(note)

    def is_video(self, record: Record, roles: ColumnRoles) -> bool:
        wanted = self.manifest.options.media
        if roles.only is not None and isinstance(value := record[roles.only.name], str):
            is_photo = KINDS.get(value[-3:]) == "image" and wanted == "image" and ":" not in value
            return not is_photo and kind_in(value, roles.only.kind, wanted) == "video"
        return any(
            kind_in(name_in(item), column.kind, wanted) == "video"
            for column, value in roles.filled(record)
            for item in items_of(column, value)
        )

    def row(self, place: str, record: Record, roles: ColumnRoles, number: int) -> Row:
        """Make a row whose cells are `record` itself."""
        manifest = self.manifest
        given = None if roles.id is None else record[roles.id]
        row = ManifestRow("", None, (), record, f"{manifest.name}, {place}", manifest.scope)
        written = None
        try:
            written = self._find_media(row, roles)
        except RowError as error:
            self.fail(row, error)
        if given is not None and not is_blank(given):
            row.id = valid_text(str(as_text(given)))
        else:
            row.id = place if row.error else written or str(number)
        self.carry(row, roles)
        return row

    def carry(self, row: Row, roles: ColumnRoles) -> None:
        """Leave in the row's cells only what goes to the output."""
        drop_uncarried(row.cells, roles)
        for name in self.dropped:
            row.cells.pop(name, None)

    def fail(self, row: Row, error: RowError) -> None:
        row.error = RowError(error.kind, valid_text(f"{row.origin}: {error.message}."))
        row.source = self.manifest.path and shown(self.manifest.path)
        row.stamp = digest(error.message)

    def error_row(self, place: str, error: RowError) -> Row:
        row = ManifestRow(place, origin=f"{self.manifest.name}, {place}", scope=self.manifest.scope)
        self.fail(row, error)
        return row

    def _find_media(self, row: Row, roles: ColumnRoles) -> str | None:
        """Fill in the media, source and stamp. Return the cell as written, unless that is inline data."""
        wanted, only = self.manifest.options.media, roles.only
        if only is not None and isinstance(value := row.cells[only.name], str) and value.strip():
            media, row.stamp = locate(value, kind_in(value, only.kind, wanted), self._root)
            row.media = (media,)
            items = [value]
        else:
            cells = roles.filled(row.cells)
            pairs = [(item, column.kind) for column, cell in cells for item in items_of(column, cell)]
            if not pairs:
                _require_text(row.cells, roles)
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


def _require_text(record: Record, roles: ColumnRoles) -> None:
    if all(is_blank(record[name]) for name in roles.text):
        cause = f"column {roles.media[0].name} is empty" if roles.media else "there is no media column"
        raise RowError("manifest", f"{cause}, and the row has no prompt, question or text")


def drop_uncarried(record: Record, roles: ColumnRoles) -> None:
    for column in roles.media:
        value = record[column.name]
        if is_inline(value) or (column.several and is_inline(items_of(column, value))):
            del record[column.name]
    if roles.id is not None:
        record.pop(roles.id, None)
