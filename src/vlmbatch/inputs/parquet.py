"""Parquet manifests: one file, or a folder of parts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.inputs.arrow_rows import UNREADABLE, holds_bytes, layout_of_types, records_of
from vlmbatch.inputs.columns import Layout, unique_names
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import shown
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.table import Entry, Table
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, Row

_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Part:
    path: str
    name: str = ""  # within its folder; empty for a manifest of one file
    rows_before: int = 0


class ParquetTable(Table):
    """One file. Its cells keep their types."""

    def __init__(self, manifest: Manifest, options: InputOptions, notes: Notes, part: Part) -> None:
        super().__init__(manifest, options, notes)
        self._part = part
        self._types: dict[str, pa.DataType] = {}
        self._damage: RowError | None = None
        try:
            with self._open() as file:
                self._inspect(file)
        except UNREADABLE as error:
            if not part.name:
                raise VlmbatchError(f"Cannot read {manifest.name} as Parquet: {describe(error)}.") from error
            self._damage = RowError("manifest", f"cannot read it as Parquet ({describe(error)})")
            self.total = 1

    def columns(self) -> dict[str, pa.DataType]:
        return self._types

    def rows(self) -> Iterator[Row]:
        if self._damage:
            yield self._unread("all rows", self._damage)
            return
        for number, (place, record) in enumerate(self.entries(), self._part.rows_before + 1):
            if isinstance(record, RowError):
                yield self._unread(place, record)
            else:
                yield self.row(place, record, self._layout, number)

    def entries(self) -> Iterator[Entry]:
        number = 0
        try:
            with self._open() as file:
                for group in range(file.num_row_groups):
                    for record in self._group(file, group):
                        number += 1
                        yield f"row {number}", record
        except UNREADABLE as error:
            raise VlmbatchError(f"Cannot read {self.manifest.name} any more: {describe(error)}.") from error

    def carry(self, row: Row, layout: Layout) -> None:
        super().carry(row, layout)
        for name in self._inline:
            row.cells.pop(name, None)

    def _unread(self, place: str, error: RowError) -> Row:
        row = self.error_row(place, error)
        row.id = f"{shown(self._part.name)}, {place}" if self._part.name else place
        return row

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        # Without these settings, a whole row group is held in memory.
        with open(self._part.path, "rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)

    def _inspect(self, file: pq.ParquetFile) -> None:
        schema = file.schema_arrow
        self._names = unique_names(schema.names)
        types = dict(zip(self._names, schema.types, strict=True))
        self._partition = {key: value for key, value in _partition(self._part.name) if key not in types}
        types |= dict.fromkeys(self._partition, pa.string())
        layout = self._layout = layout_of_types(types, self.options)
        media = [column.name for column in layout.media]
        self._inline = [
            n for n, kind in types.items() if holds_bytes(kind, bare=n in (*media, *layout.rivals))
        ]
        self._types = {name: kind for name, kind in types.items() if name not in (layout.id, *self._inline)}
        self.wide_integers = frozenset(n for n, kind in types.items() if kind in (pa.int64(), pa.uint64()))
        self.total = sum(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        sample: Record = dict.fromkeys(types)
        if not media and self.total and isinstance(first := next(self._group(file, 0), None), dict):
            sample |= first
        self.check(sample, layout)
        self._look_for_video(file, dict(zip(self._names, schema.names, strict=True)), media)

    def _look_for_video(self, file: pq.ParquetFile, stored: dict[str, str], media: list[str]) -> None:
        """Reads the names of the media, and none of their bytes."""
        inline = [column for column in self._layout.media if column.name in self._inline]
        self.has_video = any(
            c.kind == "video" or (c.kind, self.options.media) == (None, "video") for c in inline
        )
        leaves = [file.schema.column(place).path for place in range(len(file.schema))]
        wanted = [stored[name] for name in media if name in stored and name not in self._inline]
        wanted += (
            p for c in inline for p in leaves if p.startswith(stored[c.name] + ".") and p.endswith(".path")
        )
        blank = dict.fromkeys(media)
        for group in range(file.num_row_groups if wanted else 0):
            with suppress(*UNREADABLE):  # damage is reported row by row, later
                for batch in file.iter_batches(_BATCH_ROWS, [group], wanted, use_threads=False):
                    names = [name.strip() for name in batch.schema.names]
                    for record in records_of(batch, names, blank):
                        if self.has_video:
                            return
                        if not isinstance(record, RowError):
                            self.look_for_video(record, self._layout)

    def _group(self, file: pq.ParquetFile, group: int) -> Iterator[Record | RowError]:
        """One entry for each row of a row group, even if it is damaged."""
        facts = file.metadata.row_group(group)
        left = facts.num_rows
        size = max(1, min(_BATCH_ROWS, _BATCH_BYTES * left // max(1, facts.total_byte_size)))
        cause = "the data ends early"
        try:
            for batch in file.iter_batches(
                min(size, 32) if self._inline else size, [group], use_threads=False
            ):
                for record in records_of(batch, self._names, self._partition):
                    left -= 1
                    yield record
        except UNREADABLE as error:
            cause = describe(error)
        for _ in range(left):
            yield RowError("manifest", f"row group {group + 1} is damaged ({cause})")


def _partition(name: str) -> Iterator[tuple[str, Any]]:
    """The columns that Hive, Spark and Arrow store as folder names: `label=cat/part-0.parquet`."""
    for folder in os.path.dirname(name).split("/"):
        key, equals, value = shown(folder).partition("=")
        if key and equals:
            yield key, None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
