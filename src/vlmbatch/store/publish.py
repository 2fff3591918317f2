"""Writes the result file from the journal, or mostly from its last version where only a few rows are new."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from vlmbatch.results import formats
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.contents import ROW_FIELDS, JournalContents

_MOST_RANGES = 1_000


def write_results(
    contents: JournalContents, file: BinaryIO, parquet: bool, previous: Path | None
) -> pa.Schema:
    """`previous` is a file with a row for each slot, as the journal had them when it was opened."""
    schema = contents.result_schema().schema
    parts: Iterable[list[Record] | range]
    if previous and _has_columns(contents, previous, schema, parquet):
        parts = _changes(contents, as_arrays=parquet)
    else:
        parts, previous = contents.chunks(contents.index.fields_in_order(ROW_FIELDS), as_arrays=parquet), None
    if parquet:
        about = {"format": journal.FORMAT, "settings": contents.notes.recorded}
        formats.write_parquet(file, _with_batches(parts, previous), schema, about)
    else:
        _write_jsonl(file, parts, previous)
    return schema


def _has_columns(contents: JournalContents, path: Path, schema: pa.Schema, parquet: bool) -> bool:
    if contents.notes.outputs[-1].get("schema") != journal.schema_text(schema):
        return False
    return not parquet or formats.read_footer(path)[0] == schema  # Parquet changes some types


def _changes(contents: JournalContents, as_arrays: bool) -> Iterator[list[Record] | range]:
    """Gives the output as new rows and as ranges of the previous file's rows, which never go backwards."""
    ranges = list(islice(contents.index.slots_in_order(contents.opened_at), _MOST_RANGES + 1))
    if len(ranges) > _MOST_RANGES:  # as after a shuffle
        yield from contents.chunks(contents.index.fields_in_order(ROW_FIELDS), as_arrays)
        return
    copied = 0
    for first, last in ranges:
        if first >= copied and last is not None:
            yield range(first, copied := last + 1)
        else:
            rows = contents.index.fields_of_slots(ROW_FIELDS, first, first if last is None else last)
            yield from contents.chunks(rows, as_arrays)


def _write_jsonl(file: BinaryIO, parts: Iterable[list[Record] | range], previous: Path | None) -> None:
    lines, read = _lines(previous), 0
    for part in parts:
        if isinstance(part, range):
            file.writelines(islice(lines, part.start - read, part.stop - read))
            read = part.stop
        else:
            file.writelines(map(json_line, part))


def _lines(path: Path | None) -> Iterator[bytes]:
    assert path is not None
    with open(path, "rb") as file:
        yield from file


def _with_batches(
    parts: Iterable[list[Record] | range], previous: Path | None
) -> Iterator[list[Record] | pa.RecordBatch]:
    batches = formats.read_batches(previous) if previous else iter(())
    batch, start, end = None, 0, 0
    for part in parts:
        if not isinstance(part, range):
            yield part
            continue
        while part:
            while batch is None or end <= part.start:
                batch = next(batches)
                start, end = end, end + len(batch)
            taken = batch.slice(part.start - start, len(part))
            part = part[len(taken) :]
            yield taken
