"""JSONL and Parquet files, from rows in their JSON form."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from vlmbatch.errors import UsageError
from vlmbatch.results.schema import to_table
from vlmbatch.results.values import decoder, is_list, json_line
from vlmbatch.rows import Record

METADATA_KEY = b"vlmbatch"
_CHUNK_ROWS = 2_000  # held as Python objects
_CHUNK_BYTES = 2 << 20
_GROUP_BYTES = 8 << 20  # held as Arrow arrays


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def check_name(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"The output {path} is a folder; name a .jsonl or .parquet file.")
    if path.suffix.lower() not in (".jsonl", ".parquet"):
        hint = "; `vlmbatch export --to csv` converts either" if path.suffix.lower() == ".csv" else ""
        raise UsageError(f"The output {path} must end in .jsonl or .parquet{hint}.")
    if path.exists() and not path.is_file():
        raise UsageError(f"The output {path} is not an ordinary file; leave out -o to write to stdout.")


def write_jsonl(file: BinaryIO, rows: Iterable[tuple[Record, int]]) -> None:
    file.writelines(json_line(row) for row, _ in rows)


def write_parquet(
    file: BinaryIO, rows: Iterable[tuple[Record, int]], schema: pa.Schema, about: Record
) -> None:
    """Each row comes with its rough size in bytes, which bounds how many are held at once."""
    import pyarrow.parquet as pq

    fields = [field.with_type(_storable(field.type)) for field in schema]
    schema = pa.schema(fields, {METADATA_KEY: json.dumps(about)})
    decode = decoder(schema)
    group: list[pa.Table] = []
    group_bytes = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for chunk in _chunks(rows):
            group.append(to_table([decode(row) for row in chunk], schema))
            group_bytes += group[-1].nbytes
            if group_bytes >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, group_bytes = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _chunks(rows: Iterable[tuple[Record, int]]) -> Iterator[list[Record]]:
    chunk, held = [], 0
    for row, size in rows:
        chunk.append(row)
        held += size
        if len(chunk) >= _CHUNK_ROWS or held >= _CHUNK_BYTES:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _storable(kind: pa.DataType) -> pa.DataType:
    """Parquet has no struct without fields, so `{}` is stored as JSON text."""
    if pa.types.is_struct(kind):
        fields = [field.with_type(_storable(field.type)) for field in kind]
        return pa.struct(fields) if fields else pa.string()
    if is_list(kind) and (item := _storable(kind.value_type)) != kind.value_type:
        return pa.list_(item)
    return kind
