"""JSONL and Parquet files, from rows in their JSON form."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.inputs.values import is_text
from vlmbatch.results.values import decoded_array, is_vector, map_type
from vlmbatch.rows import Record

Item = TypeVar("Item")

METADATA_KEY = b"vlmbatch"
_CHUNK_ROWS = 2_000  # held as Python objects
_CHUNK_BYTES = 2 << 20
_GROUP_BYTES = 8 << 20  # held as Arrow arrays


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def refuse_url(path: Path) -> None:
    """As a path, `s3://bucket/name` would be a local folder named `s3:`."""
    if len(path.parts) > 1 and re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]+:", scheme := path.parts[0]):
        raise UsageError(f"The output must be a local file, not a URL; copy it to {scheme}// afterwards.")


def check_name(path: Path) -> None:
    refuse_url(path)
    if path.is_dir():
        raise UsageError(f"The output {path} is a folder; name a .jsonl or .parquet file.")
    if path.suffix.lower() not in (".jsonl", ".parquet"):
        hint = "; `vlmbatch export --to csv` converts either" if path.suffix.lower() == ".csv" else ""
        raise UsageError(f"The output {path} must end in .jsonl or .parquet{hint}.")
    if path.exists() and not path.is_file():
        raise UsageError(f"The output {path} is not an ordinary file; leave out -o to write to stdout.")


def check_columns(schema: pa.Schema, parquet: bool) -> None:
    """Refuses a carried column of a type that the output cannot hold, before any work is done."""
    for field in schema if parquet else ():
        if not _fits_parquet(field.type):
            raise UsageError(
                f"The column {field.name!r} has the type {field.type}, which cannot be written to Parquet; "
                "leave it out, or write a .jsonl file."
            )


def _fits_parquet(kind: pa.DataType) -> bool:
    if is_text(kind) or pa.types.is_integer(kind) or pa.types.is_float64(kind):
        return True
    try:
        write_parquet(io.BytesIO(), [[{}]], pa.schema({"column": kind}), {})
    except pa.ArrowException:
        return False
    return True


def write_parquet(
    file: BinaryIO, chunks: Iterable[list[Record] | pa.RecordBatch], schema: pa.Schema, about: Record
) -> None:
    import pyarrow.parquet as pq

    fields = [field.with_type(map_type(field.type, _storable)) for field in schema]
    schema = pa.schema(fields, {METADATA_KEY: json.dumps(about)})
    group: list[pa.Table] = []
    group_bytes = 0
    # A dictionary and statistics of a vector's numbers take long to make, and are of no use.
    others = [field.name for field in fields if not is_vector(field.type)]
    useful = dict.fromkeys(["use_dictionary", "write_statistics"], len(others) == len(fields) or others)
    with pq.ParquetWriter(file, schema, compression="zstd", **useful) as writer:
        for rows in chunks:
            columns = rows.columns if isinstance(rows, pa.RecordBatch) else _decoded_columns(rows, schema)
            group.append(pa.Table.from_arrays(columns, schema=schema))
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
    for batch in read_batches(path, columns):
        yield from batch.to_pylist()


def read_batches(
    path: Path, columns: Sequence[str] | None = None, size: int = 512
) -> Iterator[pa.RecordBatch]:
    with _open_parquet(path) as parquet:
        yield from parquet.iter_batches(size, columns=columns, use_threads=False)


def _decoded_columns(rows: list[Record], schema: pa.Schema) -> list[pa.Array]:
    named = zip(schema.names, schema.types, strict=True)
    return [decoded_array([row.get(name) for row in rows], kind) for name, kind in named]


@contextmanager
def _open_parquet(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    import pyarrow.parquet as pq

    try:
        with open(path, "rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise VlmbatchError(f"Cannot read {path}: {describe(error)}.") from error


def in_chunks(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Groups rows so that only a few megabytes of them are Python objects at once."""
    chunk, held = [], 0
    for item in items:
        chunk.append(item)
        held += size_of(item)
        if len(chunk) >= _CHUNK_ROWS or held >= _CHUNK_BYTES:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _storable(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind) and not kind.num_fields:
        return pa.string()  # Parquet has no struct without fields, so `{}` is stored as JSON text
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)  # other inputs may add categories
    return kind
