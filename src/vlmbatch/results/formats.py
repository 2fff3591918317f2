"""JSONL and Parquet files, from rows in their JSON form."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.inputs.values import is_list
from vlmbatch.results.schema import to_table
from vlmbatch.results.values import decoder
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


def read_footer(path: Path) -> tuple[pa.Schema, Record]:
    """Returns a Parquet file's columns, and what `write_parquet` was told about it."""
    with _open_parquet(path) as parquet:
        schema = parquet.schema_arrow
        return schema.remove_metadata(), json.loads((schema.metadata or {}).get(METADATA_KEY, "{}"))


def read_parquet(path: Path, columns: Sequence[str] | None) -> Iterator[Record]:
    with _open_parquet(path) as parquet:
        for batch in parquet.iter_batches(512, columns=columns, use_threads=False):
            yield from batch.to_pylist()


@contextmanager
def _open_parquet(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    import pyarrow.parquet as pq

    try:
        with open(path, "rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise VlmbatchError(f"Cannot read {path}: {describe(error)}.") from error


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
