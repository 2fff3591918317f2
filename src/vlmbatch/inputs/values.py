"""Column types that hold every value, and the text form of values that share no type."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from vlmbatch.inputs.names import valid_text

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
        return JsonText(json_text(value))
    return _plain_text(value)


def _plain_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


class Escaped(dict[str, Any]):
    """A JSON object whose text may hold half a surrogate pair. Only these are searched for one."""

    __slots__ = ()


def valid_cells(cells: dict[str, Any]) -> dict[str, Any]:
    return without_surrogates(cells) if type(cells) is Escaped else cells


def without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, list):
        return [without_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {valid_text(key): without_surrogates(item) for key, item in value.items()}
    return value


class Shape:
    """All that has been seen at one place in the JSON rows of a manifest."""

    __slots__ = ("fields", "high", "item", "kinds", "low")

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.low = self.high = 0
        self.item: Shape | None = None
        self.fields: dict[str, Shape] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        self.kinds.add(kind)
        if kind is int:
            if not self.low <= value <= self.high:
                self.low, self.high = min(self.low, value), max(self.high, value)
        elif kind is list:
            item = self.item = self.item or Shape()
            for part in value:
                item.add(part)
        elif kind is dict:
            fields = self.fields
            for key, part in value.items():
                if key not in fields:
                    if len(fields) > _MOST_FIELDS:
                        return
                    fields[key] = Shape()
                fields[key].add(part)

    @property
    def exact_in_float(self) -> bool:
        return self.low >= -_EXACT_IN_FLOAT and self.high <= _EXACT_IN_FLOAT

    def arrow_type(self, nothing: pa.DataType, levels: int = _MOST_LEVELS) -> pa.DataType | None:
        """The type that holds it all, with `nothing` where all was null. None if only text can."""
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
            fields = {key: shape.arrow_type(nothing, levels - 1) for key, shape in self.fields.items()}
            return None if any(field is None for field in fields.values()) else pa.struct(fields)
        return pa.string() if kinds == {str} else pa.bool_() if kinds == {bool} else None


def fits(value: Any, arrow_type: pa.DataType) -> bool:
    """Whether a JSON value goes unchanged into a type that `Shape` chose."""
    if value is None:
        return True
    if isinstance(value, str):
        return pa.types.is_string(arrow_type)
    if isinstance(value, bool):
        return pa.types.is_boolean(arrow_type)
    if isinstance(value, list):
        return pa.types.is_list(arrow_type) and all(fits(item, arrow_type.value_type) for item in value)
    if isinstance(value, dict):
        return pa.types.is_struct(arrow_type) and all(
            arrow_type.get_field_index(key) >= 0 and fits(item, arrow_type.field(key).type)
            for key, item in value.items()
        )
    if pa.types.is_floating(arrow_type):
        return isinstance(value, float) or abs(value) <= _EXACT_IN_FLOAT
    low = -(2**63) if pa.types.is_int64(arrow_type) else 0
    return isinstance(value, int) and pa.types.is_integer(arrow_type) and low <= value < low + 2**64


def common_type(types: Sequence[pa.DataType], exact_in_float: bool) -> pa.DataType | None:
    """The type for a column that several inputs have. None if only text holds them all."""
    known = [kind for kind in types if not pa.types.is_null(kind)] or [pa.null()]
    if all(kind == known[0] for kind in known):
        return known[0]
    known = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in known]
    if all(pa.types.is_integer(kind) and not pa.types.is_uint64(kind) for kind in known):
        return pa.int64()
    if all(pa.types.is_floating(kind) or (pa.types.is_integer(kind) and exact_in_float) for kind in known):
        return pa.float64()
    # Promotion is safe among these; elsewhere it may round.
    widens = all(map(pa.types.is_decimal, known))
    schemas = [pa.schema([("column", kind)]) for kind in known]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive" if widens else "default").field(0).type
    except pa.ArrowException:
        return None
