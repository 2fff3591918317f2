"""Arrow tables and DataFrames as records, with the types of their columns."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from vlmbatch.api.items import holds_pixels
from vlmbatch.errors import RowError
from vlmbatch.inputs.arrow_rows import records_of
from vlmbatch.inputs.columns import unique_names
from vlmbatch.rows import Record

_IMAGES = pa.struct([("bytes", pa.binary())])  # the type by which a Parquet manifest's images are known
_ROWS_AT_ONCE = 64  # their cells may be whole images


@dataclass(frozen=True, slots=True)
class Frame:
    types: dict[str, pa.DataType | None]  # None for a column of Python objects
    records: Iterator[Record | RowError]

    def checked(self, check: Callable[[Record], None]) -> Iterator[Record | RowError]:
        """The records, once `check` has seen a value of each column."""
        first = list(islice(self.records, 1))
        check(first[0] if first and isinstance(first[0], dict) else dict.fromkeys(self.types))
        return chain(first, self.records)


def is_pandas(value: Any, kind: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, kind))


def frame_of(value: Any) -> Frame | None:
    """None if it is no table."""
    if is_pandas(value, "DataFrame"):
        return _from_pandas(value)
    # A single column offers an Arrow stream too.
    if not hasattr(value, "__arrow_c_stream__") or not any(hasattr(value, n) for n in ("schema", "columns")):
        return None
    if type(value).__module__.startswith("polars."):
        value = value.to_arrow()  # its stream has string views, which few readers know
    reader = pa.RecordBatchReader.from_stream(value)
    names = unique_names(reader.schema.names)
    records = (record for batch in reader for part in _parts(batch) for record in records_of(part, names, {}))
    return Frame(dict(zip(names, reader.schema.types, strict=True)), records)


def _parts(data: Any) -> Iterator[Any]:
    return (data.slice(start, _ROWS_AT_ONCE) for start in range(0, len(data), _ROWS_AT_ONCE))


def _from_pandas(frame: Any) -> Frame:
    columns = list(frame.items())
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns += [(name, frame.index.get_level_values(name).to_series()) for name in named]
    names = unique_names(str(name) for name, _ in columns)
    read = [_column(series) for _, series in columns]
    records = (dict(zip(names, cells, strict=True)) for cells in zip(*(v for _, v in read), strict=True))
    return Frame({name: kind for name, (kind, _) in zip(names, read, strict=True)}, records)


def _column(series: Any) -> tuple[pa.DataType | None, Iterator[Any]]:
    if series.dtype != object:
        with suppress(pa.ArrowException, TypeError):  # such as complex numbers
            array = pa.array(series.copy(), from_pandas=True)
            return array.type, (cell for part in _parts(array) for cell in part.to_pylist())
    pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
    cells = [None if is_empty else cell for cell, is_empty in pairs]
    first = next((cell for cell in cells if cell is not None), None)
    is_image = holds_pixels(first) or (isinstance(first, dict) and "bytes" in first)
    return _IMAGES if is_image else None, iter(cells)
