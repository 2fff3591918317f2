"""Whatever a caller gives as `inputs`, as one stream of items and the row of each."""

import os
import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from vlmbatch.api.arrow import table_of
from vlmbatch.api.items import RowMaker, holds_pixels, is_media
from vlmbatch.api.records import Result
from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs import limits
from vlmbatch.inputs.buckets import is_bucket_listing
from vlmbatch.inputs.columns import unique_names
from vlmbatch.inputs.dataset import Dataset, open_inputs
from vlmbatch.inputs.files import is_pattern
from vlmbatch.inputs.names import KINDS, extension, is_url
from vlmbatch.inputs.readers.parquet import nested_types, records_of, roles_of_types
from vlmbatch.inputs.values import column_names
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, Row, column_key
from vlmbatch.store.editing import publish_inputs

# The types of a table's columns, with None for Python objects, and its records.
_TypedRecords = tuple[dict[str, pa.DataType | None], Iterator[Record | RowError]]

_IMAGES = pa.struct([("bytes", pa.binary())])  # the type by which a Parquet manifest's images are known
_ROWS_AT_ONCE = 64  # their cells may be whole images
_ENDED = object()


class PerInput:
    """One value for each input, which becomes a cell of its row."""

    def __init__(self, keyword: str, values: Iterable[Any], column: str, rivals: Sequence[str] = ()) -> None:
        if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
            raise UsageError(
                f"{keyword} must have one value for each input, not be a {type(values).__name__}."
            )
        self.column, self._keyword, self._replaced = column, keyword, {column, *rivals}
        self.size = len(values) if isinstance(values, Sized) else None
        self._values = iter(values)

    def replaces(self, name: str) -> bool:
        return column_key(name) in self._replaced

    def check(self, inputs: int | None) -> None:
        if None not in (inputs, self.size) and inputs != self.size:
            raise UsageError(f"There are {inputs} inputs, but {self._keyword} has {self.size} values.")

    def give(self, row: Row, index: int) -> None:
        value = next(self._values, _ENDED)
        if value is _ENDED:
            raise UsageError(f"There are more inputs than the {index} values of {self._keyword}.")
        value = value.as_py() if isinstance(value, pa.Scalar) else value
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            value = list(value)
        elif isinstance(value, float) and value != value:  # a DataFrame's empty cell
            value = None
        row.cells = {name: cell for name, cell in row.cells.items() if not self.replaces(name)}
        row.cells[self.column] = value


class Inputs:
    """With `fingerprint`, an in-memory image gets a stamp from its pixels, so that resume knows it."""

    def __init__(
        self,
        given: Any,
        options: InputOptions,
        per_input: PerInput | None = None,
        fingerprint: bool = False,
        no_remote: bool = False,
    ) -> None:
        self.notes: list[str] = []
        self.carried: dict[str, pa.DataType | None] = {}
        self.names: list[str] | None = None  # of the columns, where they are known before the rows
        self.items: Iterable[Any] | AsyncIterable[Any] = given
        self.index = given.index if is_pandas(given, "DataFrame") or is_pandas(given, "Series") else None
        self.size = len(given) if isinstance(given, Sized) and getattr(given, "shape", None) != () else None
        self.dataset: Dataset | None = None
        self._options, self._per_input, self._stack = options, per_input, ExitStack()
        self._maker = RowMaker(options, self.notes, fingerprint)
        self._no_remote = no_remote
        self._seen: dict[str, None] = {}
        given = [given] if isinstance(given, Result) else given
        if isinstance(given, list | tuple) and given and all(isinstance(one, Result) for one in given):
            given = table_of(given)
        self.place = _place_in(given)
        self._has_rows = True  # and not items to make rows of
        if self.place is not None:
            self.size = None
        elif is_media(given) or isinstance(given, Mapping):
            row = self._maker.row_of(given, 1)
            self.items, self.size, self.names = [row], 1, list(row.cells)
        else:
            self._has_rows = False
            self._take_many(given)
        if per_input:
            per_input.check(self.size)

    def open(self) -> None:
        """Open a named folder or manifest. This may block, as a manifest is scanned for its columns."""
        if self.place is not None:
            publish_inputs([self.place])
            dataset = open_inputs([self.place], self._options, no_remote=self._no_remote)
            self.items = self.dataset = self._stack.enter_context(dataset)
            self.notes += self.dataset.notes
            self.carried = {field.name: field.type for field in self.dataset.schema}
            self.names = self.dataset.names
        if per_input := self._per_input:
            per_input.check(self.count())
            self.carried = {name: kind for name, kind in self.carried.items() if not per_input.replaces(name)}
            self.names = None if self.names is None else [*self.names, per_input.column]

    def count(self) -> int | None:
        return self.size if self.dataset is None else self.dataset.count()

    def row_of(self, item: Any, index: int) -> Row:
        item = table_of([item]).to_pylist()[0] if isinstance(item, Result) else item
        row = item if self._has_rows else self._maker.row_of(item, index + 1)
        if self.dataset is None:
            row.columns = self._columns_with(row)
        if self._per_input:
            self._per_input.give(row, index)
        return row

    def end(self, count: int) -> None:
        if self._per_input:
            self._per_input.check(count)

    def close(self) -> None:
        self.items = ()
        self._stack.close()

    def _columns_with(self, row: Row) -> list[str]:
        """Return the columns that are known so far. An iterator's show themselves row by row."""
        if self.names is not None:
            return self.names
        if len(self._seen) < limits.JSON_COLUMNS:
            self._seen.update(dict.fromkeys([*row.cells, *row.place]))
        return list(self._seen)

    def _take_many(self, given: Any) -> None:
        if (table := _read_table(given)) is not None:
            self._take_table(*table)
        elif isinstance(given, list | tuple):
            keys = {key: None for item in given if isinstance(item, Mapping) for key in item}
            self.names = unique_names(map(str, keys)) if given else None
        elif not isinstance(given, Iterable | AsyncIterable) and not hasattr(given, "__getitem__"):
            kind = type(given).__name__
            raise UsageError(f"inputs must be a path, an image, a dict, a table or an iterable, not {kind}.")

    def _take_table(self, types: dict[str, pa.DataType | None], records: Iterator[Record | RowError]) -> None:
        known = {name: pa.null() if kind is None else kind for name, kind in types.items()}
        nested = nested_types(known, self._options)
        known, types = known | nested, types | nested
        roles, inline = roles_of_types(known, self._options)
        self._maker.roles, self._maker.dropped = roles, inline
        first = list(islice(records, 1))
        sample = first[0] if first and isinstance(first[0], dict) else {}
        self._maker.check(dict.fromkeys(types) | sample, roles)
        self.items, self.names = chain(first, records), list(column_names(pa.schema(known)))
        self.carried = {name: kind for name, kind in types.items() if name not in (*roles.uncarried, *inline)}


def _place_in(given: Any) -> str | None:
    """Return the folder, glob or manifest that is named. One image's name is an item, even if missing."""
    if not isinstance(given, str | os.PathLike):
        return None
    if is_url(name := os.fsdecode(given)):
        return name if is_bucket_listing(name) else None
    if (
        extension(name) in KINDS
        and not os.path.isdir(name)
        and (os.path.exists(name) or not is_pattern(name))
    ):
        return None
    return "./-" if name == "-" else name


def is_pandas(value: Any, kind: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, kind))


def is_table(value: Any) -> bool:
    """A single column offers an Arrow stream too."""
    return hasattr(value, "__arrow_c_stream__") and any(hasattr(value, n) for n in ("schema", "columns"))


def _read_table(value: Any) -> _TypedRecords | None:
    """Return None for anything but a DataFrame or an Arrow table."""
    if is_pandas(value, "DataFrame"):
        return _from_pandas(value)
    if not is_table(value):
        return None
    if type(value).__module__.startswith("polars."):
        value = value.to_arrow()  # its stream has string views, which few readers know
    reader = pa.RecordBatchReader.from_stream(value)
    names = unique_names(reader.schema.names)
    records = (record for batch in reader for part in _parts(batch) for record in records_of(part, names, {}))
    return dict(zip(names, reader.schema.types, strict=True)), records


def _parts(data: Any) -> Iterator[Any]:
    return (data.slice(start, _ROWS_AT_ONCE) for start in range(0, len(data), _ROWS_AT_ONCE))


def _from_pandas(frame: Any) -> _TypedRecords:
    columns = list(frame.items())
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns += [(name, frame.index.get_level_values(name).to_series()) for name in named]
    names = unique_names(str(name) for name, _ in columns)
    read = [_column(series) for _, series in columns]
    records = (dict(zip(names, cells, strict=True)) for cells in zip(*(v for _, v in read), strict=True))
    return {name: kind for name, (kind, _) in zip(names, read, strict=True)}, records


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
