"""Column types that hold every value, and the text form of values that share no type."""

import base64
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from vlmbatch.errors import RowError
from vlmbatch.inputs import limits
from vlmbatch.inputs.names import valid_text
from vlmbatch.rows import Record

# The CSV export puts a ' before a text that a spreadsheet would run.
FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff\u200b]*[=+\-@＝＋－＠]")
FORMULA_GUARD = re.compile(rf"\A'(?={FORMULA.pattern})")
_EXACT_IN_FLOAT = 2**53
_MOST_FIELDS = 500  # an object with more keys than this is a look-up table, not a record
_MOST_LEVELS = 16  # Arrow and Parquet readers refuse deep types
_NOTHING = type(None)


class JsonText(str):
    """A value in a column of mixed types. It is a string to Arrow; `value` is what the manifest held."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        return json.loads(self)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain_text)


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | list | dict):
        with suppress(TypeError, ValueError, RecursionError):  # a key that JSON lacks, or a cycle
            return JsonText(json_text(value))
    return _plain_text(value)


def _plain_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def without_surrogates(value: Any, finite: bool = False) -> Any:
    """Copy a value with all its text made valid. With `finite`, NaN and infinity become None."""
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item, finite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(without_surrogates(item, finite) for item in value)
    return None if finite and isinstance(value, float) and not math.isfinite(value) else value


class SeenValues:
    """A summary of the JSON values of one column, or of one field or list inside it."""

    __slots__ = ("fields", "high", "item", "kinds", "low")

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.low = self.high = 0
        self.item: SeenValues | None = None
        self.fields: dict[str, SeenValues] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        self.kinds.add(kind)
        if kind is int:
            if not self.low <= value <= self.high:
                self.low, self.high = min(self.low, value), max(self.high, value)
        elif kind is list:
            item = self.item = self.item or SeenValues()
            for part in value:
                item.add(part)
        elif kind is dict:
            fields = self.fields
            for key, part in value.items():
                if key not in fields:
                    if len(fields) > _MOST_FIELDS:
                        return
                    fields[key] = SeenValues()
                fields[key].add(part)

    @property
    def exact_in_float(self) -> bool:
        return self.low >= -_EXACT_IN_FLOAT and self.high <= _EXACT_IN_FLOAT

    def arrow_type(self, nothing: pa.DataType, levels: int = _MOST_LEVELS) -> pa.DataType | None:
        """Return the type that holds them all, with `nothing` for nulls alone, or None if only text can."""
        kinds = self.kinds - {_NOTHING}
        if not kinds:
            return nothing
        if kinds == {int}:
            if self.low >= -(2**63) and self.high < 2**63:
                return pa.int64()
            return pa.uint64() if self.low >= 0 and self.high < 2**64 else None
        if kinds <= {int, float}:
            return pa.float64() if self.exact_in_float else None
        if kinds == {list} and self.item and levels:
            item = self.item.arrow_type(nothing, levels - 1)
            return None if item is None else pa.list_(item)
        if kinds == {dict} and 0 < len(self.fields) <= _MOST_FIELDS and levels:
            fields = {key: seen.arrow_type(nothing, levels - 1) for key, seen in self.fields.items()}
            return None if any(field is None for field in fields.values()) else pa.struct(fields)
        return pa.string() if kinds == {str} else pa.bool_() if kinds == {bool} else None


class JsonColumns:
    """The types of JSON records: `add` them all, `settle` the types, then `convert` each record."""

    def __init__(self, limit: float | None = None) -> None:
        self._limit = limit or limits.JSON_COLUMNS
        self._seen: dict[str, SeenValues] = {}
        self._types: dict[str, pa.DataType] = {}
        self._mixed: list[str] = []
        self.is_full = False  # some columns were past the limit

    def add(self, cells: Record) -> None:
        seen = self._seen
        for name, value in cells.items():
            if name not in seen:
                if len(seen) >= self._limit:
                    self.is_full = True
                    continue
                seen[name] = SeenValues()
            seen[name].add(value)

    def settle(self, nothing: pa.DataType) -> dict[str, pa.DataType]:
        found = {name: seen.arrow_type(nothing) for name, seen in self._seen.items()}
        self._mixed = [name for name, kind in found.items() if kind is None]
        self._types = {name: pa.string() if kind is None else kind for name, kind in found.items()}
        return self._types

    def wide_integers(self) -> frozenset[str]:
        return frozenset(name for name, seen in self._seen.items() if not seen.exact_in_float)

    def convert(self, cells: Record) -> None:
        for name in self._mixed:
            if name in cells:
                cells[name] = as_text(cells[name])

    def misfits(self, cells: Record) -> list[str]:
        types = self._types
        return [name for name, value in cells.items() if name not in types or not _fits(value, types[name])]

    def drop_excess(self, cells: Record) -> RowError | None:
        """Remove the cells of the columns past the limit, and return the row's error if it had any."""
        if not self.is_full or cells.keys() <= self._types.keys():
            return None
        for name in cells.keys() - self._types.keys():
            del cells[name]
        return RowError("too_large", f"the manifest is past the limit of {self._limit} columns")


def _fits(value: Any, arrow_type: pa.DataType) -> bool:
    """Tell whether a JSON value goes unchanged into a type that `SeenValues` chose."""
    if value is None:
        return True
    if isinstance(value, str):
        return pa.types.is_string(arrow_type)
    if isinstance(value, bool):
        return pa.types.is_boolean(arrow_type)
    if isinstance(value, list):
        return pa.types.is_list(arrow_type) and all(_fits(item, arrow_type.value_type) for item in value)
    if isinstance(value, dict):
        return pa.types.is_struct(arrow_type) and all(
            arrow_type.get_field_index(key) >= 0 and _fits(item, arrow_type.field(key).type)
            for key, item in value.items()
        )
    if pa.types.is_floating(arrow_type):
        return isinstance(value, float) or abs(value) <= _EXACT_IN_FLOAT
    low = -(2**63) if pa.types.is_int64(arrow_type) else 0
    return isinstance(value, int) and pa.types.is_integer(arrow_type) and low <= value < low + 2**64


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return not pa.types.is_map(kind) and isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def merge_fields(*groups: Iterable[pa.Field]) -> list[pa.Field]:
    """Return the fields of all groups, in order of first appearance, each wide enough for all its values."""
    merged: dict[str, pa.Field] = {}
    for group in groups:
        for field in group:
            known = merged.setdefault(field.name, field)
            merged[field.name] = known.with_type(_widen(known.type, field.type)).with_nullable(True)
    return list(merged.values())


def _widen(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """Return the type for the values of both, which is text where nothing else holds them."""
    types = pa.types
    if a == b or types.is_null(b) or (is_text(a) and is_text(b)):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) or types.is_dictionary(b):
        return _widen(*(kind.value_type if types.is_dictionary(kind) else kind for kind in (a, b)))
    if is_list(a) and is_list(b):
        return pa.list_(_widen(a.value_type, b.value_type))
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(merge_fields(a, b))
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in (a, b)):
        if types.is_floating(a) or types.is_floating(b):
            return pa.float64()
        return pa.decimal128(20) if pa.uint64() in (a, b) else pa.int64()
    if any(test(a) and test(b) for test in (types.is_timestamp, types.is_decimal, types.is_duration)):
        with suppress(pa.ArrowException):  # such as two time zones
            pair = [pa.schema({"": a}), pa.schema({"": b})]
            return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    return pa.string()


def holds(wide: pa.DataType, kind: pa.DataType, exact_in_float: bool = False) -> bool:
    """Tell whether Python values of one type go unchanged into the type that it was widened to."""
    if kind in (wide, pa.null()):
        return True
    if pa.types.is_dictionary(kind):
        return holds(wide, kind.value_type, exact_in_float)
    if is_text(wide):
        return is_text(kind)
    if is_list(wide):
        return holds(wide.value_type, kind.value_type)
    if pa.types.is_struct(wide):
        return all(holds(wide.field(field.name).type, field.type) for field in kind)
    return exact_in_float or not (pa.types.is_floating(wide) and pa.types.is_integer(kind))


def column_names(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    """Yield the name of each column, and of each field nested in one, such as `data.title`."""
    for field in fields:
        yield prefix + field.name
        if pa.types.is_struct(field.type):
            yield from column_names(field.type, f"{prefix}{field.name}.")
