"""What all manifests share: a record of named cells becomes a row, with the media that it names."""

import base64
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from vlmbatch.errors import RowError
from vlmbatch.files import file_id
from vlmbatch.inputs.columns import ColumnRoles, check_columns, is_blank, is_inline, items_of, name_in
from vlmbatch.inputs.files import Source
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import (
    KINDS,
    absolute,
    extension,
    is_data_url,
    is_url,
    kind_of,
    local_path,
    shown,
    stamp_of,
    url_path,
    valid_text,
)
from vlmbatch.inputs.values import JsonText, as_text
from vlmbatch.rows import Media, MediaKind, Record, Row

if TYPE_CHECKING:
    from vlmbatch.inputs.result_rows import ResultReader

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
        self._result_reader = lru_cache(maxsize=16)(self._open_results)

    def records(self) -> Iterator[PlacedRecord]:
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        self.manifest.last_read = self.streamed
        for number, (place, record) in enumerate(self.records(), self.rows_before + 1):
            if isinstance(record, RowError):
                self.mark_unread(place)
                yield self.error_row(place, record)
            else:
                yield self.row(place, record, self.roles or self.roles_of(record), number)
        if self.manifest.has_grown:
            self.mark_unread("its new rows")

    def mark_unread(self, place: str) -> None:
        """Record that some ids are unknown, so that no result is pruned for being absent."""
        if not self.unlisted:
            self.unlisted.add(f"{self.manifest.name}, {place}")

    def count(self) -> int:
        return self.total

    def covers(self, real_path: str) -> bool:
        return self.manifest.path is not None and file_id(self.manifest.path) == file_id(real_path)

    def roles_of(self, record: Record) -> ColumnRoles:
        return self._roles_of_names(tuple(record))

    def scan(self) -> Iterator[tuple[Record, ColumnRoles]]:
        """Yield the sound records with their roles, while counting all and looking for a video."""
        for _, record in self.records():
            self.total += 1
            if not isinstance(record, RowError):
                roles = self.roles or self.roles_of(record)
                self.has_video = self.has_video or self.is_video(record, roles)
                yield record, roles

    def check(self, sample: Record, roles: ColumnRoles) -> None:
        self.places = roles.places
        if note := check_columns(self.manifest.name, sample, self.manifest.options, roles):
            self.manifest.note(note)

    def is_video(self, record: Record, roles: ColumnRoles) -> bool:
        wanted = self.manifest.options.media
        if roles.is_result:
            return "end" in roles.places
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
        results = self._result_reader(tuple(record)) if roles.is_result else None
        kind = results.row_type if results else ManifestRow
        row, written = kind("", None, (), record, f"{manifest.name}, {place}", manifest.scope), None
        try:
            written = (results.find_media if results else self._find_media)(row, roles)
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

    def _open_results(self, names: tuple[str, ...]) -> "ResultReader":
        from vlmbatch.inputs.result_rows import ResultReader

        return ResultReader(self.manifest, list(names))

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
                require_text(row.cells, roles)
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


def require_text(record: Record, roles: ColumnRoles) -> None:
    if all(is_blank(record[name]) for name in roles.text):
        cause = f"column {roles.media[0].name} is empty" if roles.media else "there is no media column"
        raise RowError("manifest", f"{cause}, and the row has no prompt, question or text")


def drop_uncarried(record: Record, roles: ColumnRoles) -> None:
    for column in roles.media:
        value = record[column.name]
        if is_inline(value) or (column.several and is_inline(items_of(column, value))):
            del record[column.name]
    for name in roles.uncarried:
        record.pop(name, None)


def digest(data: bytes | str) -> str:
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


def kind_in(name: str, column: MediaKind | None, wanted: str) -> MediaKind:
    """A `video` or `audio` column says what it holds. Elsewhere the name does."""
    if column is not None and column != "image":
        return column
    default: MediaKind = "video" if column is None and wanted == "video" else "image"
    name = name.strip()
    if ":" not in name or not is_url(name):
        return kind_of(extension(name), wanted, default)
    if not is_data_url(name):
        return kind_of(extension(url_path(name)), wanted, default)
    media_type = name[5:14].lower()
    if media_type.startswith("video/") or (media_type == "image/gif" and wanted == "video"):
        return "video"
    return "audio" if media_type.startswith("audio/") else "image"


def locate(item: Any, kind: MediaKind, root: str) -> tuple[Media, str]:
    """Return the media of one path, URL or piece of inline data, and its stamp. `root` ends with a slash."""
    if not isinstance(item, str):
        if is_inline(item) and not isinstance(item, list):
            data = _inline_bytes(item)
            return Media(kind, data=data), digest(data)
        if not name_in(item):
            raise RowError("manifest", f"the media cell holds {item!r:.60}, not a path, a URL or an image")
        item = name_in(item)
    if ":" in item and is_url(url := item.strip()):
        item = local_path(url)
        if item is None:
            return Media(kind, url), digest(url)
    path = _joined(root, item)
    if stamp := stamp_of(path):
        return Media(kind, path), stamp
    for other in _other_spellings(root, item):
        if other != path and (stamp := stamp_of(other)):
            return Media(kind, other), stamp
    return Media(kind, _joined(root, item.strip())), ""


def _inline_bytes(item: bytes | dict[str, Any]) -> bytes:
    data = item["bytes"] if isinstance(item, dict) else item
    if isinstance(data, bytes):
        return data
    try:
        return base64.b64decode(data, validate=True)
    except (TypeError, ValueError) as error:
        raise RowError("manifest", "the media cell's bytes are not base64") from error


def _joined(root: str, name: str) -> str:
    path = name if name.startswith("/") else root + name
    return absolute(path) if "/." in path or "//" in path else path


def _other_spellings(root: str, name: str) -> Iterator[str]:
    """Yield what a missing path may have meant. The exact spelling always wins."""
    name = name.strip().replace("\\", "/")
    path = _joined(root, os.path.expanduser(name) if name.startswith("~/") else name)
    yield path
    if not path.isascii():
        found = ""
        for part in path.split("/")[1:]:
            forms = (f"{found}/{form}" for form in _forms(part))
            found = next(filter(os.path.lexists, forms), "")
            if not found:
                return
        yield found


def _forms(part: str) -> Iterator[str]:
    for form in (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)):
        yield form
        yield os.fsdecode(form.encode("utf-8", "surrogatepass"))  # differs where the locale is not UTF-8
    with suppress(UnicodeError):  # the manifest may have held the name's own bytes
        yield os.fsdecode(part.encode("cp1252"))
