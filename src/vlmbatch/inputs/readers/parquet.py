"""Parquet manifests, and the records of any Arrow data."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.inputs.columns import ColumnRoles, check_width, lift_nested, unique_names
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import shown, stamp_of, valid_text
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.values import is_binary, is_list
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, Row, find_column

_UNREADABLE = (pa.ArrowException, OSError, ValueError, OverflowError)
_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 1024


class ParquetSource(ManifestSource):
    """One file, whose cells keep their types. `part` is its name in a folder of Parquet files."""

    def __init__(self, manifest: Manifest, path: str, part: str = "") -> None:
        super().__init__(manifest)
        self._path = path
        self._part = part
        self._stamp = stamp_of(path)
        self._damage: RowError | None = None
        try:
            with self._open() as file:
                self._inspect(file)
        except _UNREADABLE as error:
            if not part:
                raise VlmbatchError(f"Cannot read {manifest.name} as Parquet: {describe(error)}.") from error
            self._damage = RowError("manifest", f"cannot read it as Parquet ({describe(error)})")
            self.total = 1

    def records(self) -> Iterator[PlacedRecord]:
        if self._damage:
            yield "all rows", self._damage
            return
        try:
            with self._open() as file:
                self._check_unchanged()
                records = (one for group in range(file.num_row_groups) for one in self._group(file, group))
                for number, record in enumerate(records, 1):
                    yield f"row {number}", record
        except _UNREADABLE as error:
            self._check_unchanged()
            raise VlmbatchError(f"Cannot read {self.manifest.name} any more: {describe(error)}.") from error

    def error_row(self, place: str, error: RowError) -> Row:
        row = super().error_row(place, error)
        row.id = f"{shown(self._part)}, {place}" if self._part else place
        return row

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        # Without these settings, a whole row group is held in memory.
        with open(self._path, "rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)

    def _inspect(self, file: pq.ParquetFile) -> None:
        schema = file.schema_arrow
        check_width(self.manifest.name, schema.names)
        self._names = unique_names(schema.names)
        types = dict(zip(self._names, schema.types, strict=True))
        self._classes = {name: classes for name, classes in _class_names(schema).items() if name in types}
        for name in self._classes:
            types[name] = pa.list_(pa.string()) if is_list(types[name]) else pa.string()
        self._nested = nested_types(types, self.manifest.options)
        types |= self._nested
        self._partition = {key: value for key, value in _partition(self._part) if key not in types}
        types |= dict.fromkeys(self._partition, pa.string())
        roles, self.dropped = roles_of_types(types, self.manifest.options)
        self.roles = roles
        uncarried = {*roles.uncarried, *self.dropped}
        self.columns = {name: kind for name, kind in types.items() if name not in uncarried}
        self.wide_integers = frozenset(n for n, kind in types.items() if kind in (pa.int64(), pa.uint64()))
        self.total = sum(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        sample: Record = dict.fromkeys(types)
        if not roles.media and self.total and isinstance(first := next(self._group(file, 0), None), dict):
            sample |= first
        self.check(sample, roles)
        self.has_video = self._has_video(file, roles)

    def _has_video(self, file: pq.ParquetFile, roles: ColumnRoles) -> bool:
        """Look at the names of the media, and at none of their bytes."""
        if roles.is_result:
            return self.is_video({}, roles)
        stored = dict(zip(self._names, file.schema_arrow.names, strict=True))
        media = [column.name for column in roles.media]
        inline = [column for column in roles.media if column.name in self.dropped]
        if any((column.kind or self.manifest.options.media) == "video" for column in inline):
            return True
        if any(name in self._nested and name not in self.dropped for name in media):
            return any(
                isinstance(record, dict) and self.is_video(record, roles) for _, record in self.records()
            )
        inline = [column for column in inline if column.name in stored]
        leaves = [file.schema.column(place).path for place in range(len(file.schema))]
        wanted = [stored[name] for name in media if name in stored and name not in self.dropped]
        wanted += (
            p for c in inline for p in leaves if p.startswith(stored[c.name] + ".") and p.endswith(".path")
        )
        blank = dict.fromkeys(media)
        for group in range(file.num_row_groups if wanted else 0):
            with suppress(*_UNREADABLE):  # damage is reported row by row, later
                for batch in file.iter_batches(_BATCH_ROWS, [group], wanted, use_threads=False):
                    names = [name.strip() for name in batch.schema.names]
                    for record in records_of(batch, names, blank):
                        if not isinstance(record, RowError) and self.is_video(record, roles):
                            return True
        return False

    def _group(self, file: pq.ParquetFile, group: int) -> Iterator[Record | RowError]:
        """Yield a record or an error for each row of a row group, even if it is damaged."""
        facts = file.metadata.row_group(group)
        left = facts.num_rows
        size = max(1, min(_BATCH_ROWS, _BATCH_BYTES * left // max(1, facts.total_byte_size)))
        cause = "the data ends early"
        try:
            for batch in file.iter_batches(
                min(size, 32) if self.dropped else size, [group], use_threads=False
            ):
                self._check_unchanged()
                for record in records_of(batch, self._names, self._partition):
                    left -= 1
                    yield record if isinstance(record, RowError) else self._completed(record)
        except _UNREADABLE as error:
            cause = describe(error)
        if left:
            self._check_unchanged()
        for _ in range(left):
            yield RowError("manifest", f"row group {group + 1} is damaged ({cause})")

    def _completed(self, record: Record) -> Record:
        for name, classes in self._classes.items():
            record[name] = _class_name(record[name], classes)
        if self._nested:
            return dict.fromkeys(self._nested) | lift_nested(record, self.manifest.options)
        return record

    def _check_unchanged(self) -> None:
        if stamp_of(self._path) != self._stamp:
            raise self.manifest.changed()


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes of each Hugging Face `ClassLabel` column, which stores only numbers."""
    found = {}
    with suppress(KeyError, TypeError, AttributeError, ValueError, RecursionError):  # it is only metadata
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            kind = schema.field(name).type if name in schema.names else pa.null()
            is_numbers = pa.types.is_integer(kind.value_type if is_list(kind) else kind)
            if is_numbers and feature.get("_type") == "ClassLabel" and feature.get("names"):
                found[name] = [valid_text(str(one)) for one in feature["names"]]
    return found


def _class_name(number: Any, classes: list[str]) -> Any:
    if isinstance(number, list):
        return [_class_name(one, classes) for one in number]
    if number is None or number < 0:  # a test split has -1 for a label that is withheld
        return None
    return classes[number] if number < len(classes) else str(number)


def nested_types(types: dict[str, pa.DataType], options: InputOptions) -> dict[str, pa.DataType]:
    """Return the types of the nested fields that options name, such as `data.image`."""
    found = {}
    for path in filter(None, (options.image_column, options.id_column)):
        fields, kind = types, None
        for part in path.split(".") if "." in path and find_column(types, path) is None else ():
            if kind is not None and is_list(kind) and part.isdecimal():
                kind = kind.value_type
            elif (kind := fields.get(find_column(fields, part) or "")) is None:
                break
            fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
        if kind is not None:
            found[path] = kind
    return found


def _partition(name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the columns that Hive, Spark and Arrow store as folder names: `label=cat/part-0.parquet`."""
    for folder in os.path.dirname(name).split("/"):
        key, equals, value = shown(folder).partition("=")
        if key and equals:
            yield key, None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)


def records_of(batch: pa.RecordBatch, names: Sequence[str], constants: Record) -> Iterator[Record | RowError]:
    try:
        columns = [column.to_pylist() for column in batch.columns]
    except _UNREADABLE as error:
        if batch.num_rows == 1:
            yield RowError("manifest", f"a cell cannot be read ({describe(error)})")
        else:
            for place in range(batch.num_rows):
                yield from records_of(batch.slice(place, 1), names, constants)
        return
    for cells in zip(*columns, strict=True):
        record = dict(zip(names, cells))  # noqa: B905
        yield constants | record if constants else record


def roles_of_types(types: dict[str, pa.DataType], options: InputOptions) -> tuple[ColumnRoles, list[str]]:
    """Return the roles of typed columns, and the columns of inline media, which are not carried."""
    not_media = [name for name, kind in types.items() if pa.types.is_primitive(kind) and kind != pa.null()]
    roles = ColumnRoles(list(types), options, not_media)
    typed = [name for name, kind in types.items() if _holds_bytes(kind, bare=False)]
    if not roles.media and options.image_column is None and len(typed) == 1:
        roles = ColumnRoles(list(types), replace(options, image_column=typed[0]))
    media = [*(column.name for column in roles.media), *roles.unused]
    return roles, [name for name, kind in types.items() if _holds_bytes(kind, bare=name in media)]


def _holds_bytes(kind: pa.DataType, bare: bool) -> bool:
    """Look for Hugging Face's `{bytes, path}` or, with `bare`, plain bytes, also inside a list."""
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and _holds_bytes(kind.field("bytes").type, True)
    if hasattr(kind, "value_type"):
        return _holds_bytes(kind.value_type, bare)
    return bare and is_binary(kind)
