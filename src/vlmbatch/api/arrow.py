"""Results as an Arrow table, with the columns that the command line writes."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmbatch.api.records import CallColumns, Result, Written
from vlmbatch.errors import UsageError
from vlmbatch.inputs.values import SeenValues, as_text, merge_fields
from vlmbatch.results.formats import METADATA_KEY
from vlmbatch.results.schema import VIDEO_FIELDS, ResultSchema, to_table

if TYPE_CHECKING:
    import pandas

MODEL_KEY = "vlmbatch.encoder"  # in a table's metadata and a DataFrame's `attrs`, for `search`


class ResultList(list[Result]):
    """The rows of `search` or `duplicates`."""

    def __init__(self, table: pa.Table) -> None:
        self._columns = CallColumns(list(table.schema), {}, False)
        super().__init__(
            Result(index=index, **record, _written=Written(self._columns, record, {}, None))
            for index, record in enumerate(table.to_pylist())
        )

    def to_arrow(self) -> pa.Table:
        """Give a table with the columns that the command line writes."""
        if any(not one._written or one._written.columns is not self._columns for one in self):
            return table_of(self)
        return pa.Table.from_pylist(
            [one._written.record for one in self if one._written], pa.schema(self._columns.fields)
        )

    def to_pandas(self) -> "pandas.DataFrame":
        return frame_of(self.to_arrow())


def to_pandas(results: Iterable[Result]) -> "pandas.DataFrame":
    """`to_arrow` as a DataFrame."""
    return frame_of(to_arrow(results))


def frame_of(table: pa.Table) -> "pandas.DataFrame":
    frame = table.to_pandas()
    if settings := encoder_of(table):
        frame.attrs[MODEL_KEY] = settings
    return frame


def encoder_of(table: pa.Table) -> dict[str, Any] | None:
    """Gives the settings that made its vectors. A table that was read from a result file has them too."""
    metadata = table.schema.metadata or {}
    own = json.loads(metadata.get(MODEL_KEY.encode(), "null"))
    return own or json.loads(metadata.get(METADATA_KEY, "{}")).get("settings")


def to_arrow(results: Iterable[Result]) -> pa.Table:
    """A table of any results: a slice, a filtered list, or those of several calls."""
    return table_of(list(results))


def table_of(results: Sequence[Result], columns: CallColumns | None = None) -> pa.Table:
    """`columns` gives the columns even where there are no results."""
    written = [one._written for one in results if isinstance(one, Result) and one._written]
    if len(written) != len(results):
        raise UsageError("to_arrow takes only results that a model gave.")
    calls = [columns] if columns else list({id(one.columns): one.columns for one in written}.values())
    has_video = any(one.record.get("start") is not None for one in written)
    fields = merge_fields(*(one.fields for one in calls), VIDEO_FIELDS if has_video else ())
    cells = [dict(one.cells) for one in written]
    names = dict.fromkeys(name for group in (*(one.carried for one in calls), *cells) for name in group)
    carried = [_settle(name, cells, {one.carried.get(name) for one in calls}) for name in names]
    layout = ResultSchema(fields, carried, any(one.extra for one in calls))
    rows = [
        row
        for result, one, own in zip(results, written, cells, strict=True)
        for row in layout.flatten(result.id, result.source, [one.record], own, one.extra)
    ]
    table, encoder = to_table(rows, layout.schema), calls[0].encoder if calls else None
    is_known = encoder and all(one.encoder == encoder for one in calls)
    return table.replace_schema_metadata({MODEL_KEY: json.dumps(encoder, default=str)}) if is_known else table


def schema_of_cells(cells: dict[str, Any], declared: dict[str, pa.DataType | None]) -> pa.Schema:
    """The columns of one row, for an output. Cells that no type holds are turned into text."""
    return pa.schema([_settle(name, [cells], {declared.get(name)}) for name in cells])


def _settle(name: str, rows: list[dict[str, Any]], declared: set[pa.DataType | None]) -> pa.Field:
    """A carried column's field. Where no type holds all its values, they are turned into text."""
    kind = declared.pop() if len(declared) == 1 else None
    if kind is None:
        kind = _type_of([row.get(name) for row in rows])
    if kind is None:
        for row in rows:
            row[name] = as_text(row.get(name))
    return pa.field(name, pa.string() if kind is None else kind)


def _type_of(column: list[Any]) -> pa.DataType | None:
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError):
        seen = SeenValues()
        for value in column:
            seen.add(value)
        kind = seen.arrow_type(pa.null())  # as in a JSON manifest
        if kind is not None and (not pa.types.is_nested(kind) or len(pa.array(column, kind))):
            return kind
        if len(seen.kinds - {type(None)}) == 1:  # dates, decimals, arrays and the like
            return pa.array(column).type
    return None
