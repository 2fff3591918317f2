"""The one Arrow type that holds every value of a JSON schema."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from vlmbatch.errors import RowError
from vlmbatch.tasks.sentences import shortened

_SCALARS = {"boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64(), "string": pa.string()}
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MOST_LEVELS = 16  # Parquet readers refuse deep types


@dataclass(frozen=True)
class ValueType:
    """The type of a JSON value, which may also be null. "any" says nothing, and "mixed" is several types."""

    kind: str  # a JSON type, "any" or "mixed"
    fields: dict[str, ValueType] = field(default_factory=dict)
    item: ValueType | None = None
    is_open: bool = False  # an object that is meant to have keys of the model's choosing
    description: str = ""
    choices: tuple[str, ...] = ()  # of a string that can only be one of these
    max_length: int | None = None  # of a string of free text
    bounds: str = ""  # of a number, in words

    @property
    def is_record(self) -> bool:
        return self.kind == "object" and bool(self.fields) and not self.is_open

    def arrow_type(self) -> pa.DataType:
        if self.is_record:
            return pa.struct([(name, one.arrow_type()) for name, one in self.fields.items()])
        if self.kind == "array":
            return pa.list_((self.item or _ANY).arrow_type())
        return _SCALARS.get(self.kind, pa.string())

    def typed(self, value: Any, place: str = "data") -> Any:
        """A valid value as `arrow_type` takes it. What has no one type becomes JSON text."""
        if value is None or self.kind in ("boolean", "string"):
            return value
        if self.is_record:
            return {name: one.typed(value.get(name), f"{place}.{name}") for name, one in self.fields.items()}
        if self.kind == "array":
            return [(self.item or _ANY).typed(one, f"{place}[{index}]") for index, one in enumerate(value)]
        try:
            if self.kind == "integer":
                return pa.scalar(int(value), pa.int64()).as_py()
            if self.kind != "number":
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
            if math.isfinite(value):
                return float(value)
        except (OverflowError, ValueError):
            pass
        raise RowError("parse", f"The number at {place} does not fit in 64 bits.")

    def shortened(self, value: Any) -> Any:
        """Gives a value whose texts are within their lengths."""
        if isinstance(value, dict):
            return {name: self.fields.get(name, _ANY).shortened(one) for name, one in value.items()}
        if isinstance(value, list):
            return list(map((self.item or _ANY).shortened, value))
        return shortened(value, self.max_length) if isinstance(value, str) and self.max_length else value

    def outline(self) -> str:
        """Tells the model of the type. This is far shorter than the schema, and in the form of the answer.

        An enum's choices are left out: shown them, small models copy one whatever the image.
        """
        if self.fields:
            fields = (
                f"{json.dumps(name, ensure_ascii=False)}: {one.outline()}"
                for name, one in self.fields.items()
            )
            text = f"{{{', '.join(fields)}}}"
        elif self.item:
            text = f"[{self.item.outline()}]"
        else:
            text = "any value" if self.kind in ("any", "mixed") else self.kind + self.bounds
        return f"{text} ({self.description})" if self.description else text

    def closed(self) -> dict[str, Any]:
        """A schema that forbids the keys and types that `arrow_type` has no place for."""
        schema: dict[str, Any] = {} if self.kind in ("any", "mixed") else {"type": [self.kind, "null"]}
        if self.is_record:
            fields = {name: one.closed() for name, one in self.fields.items()}
            return schema | {"properties": fields, "additionalProperties": False}
        return schema | {"items": self.item.closed()} if self.item else schema


_ANY, _MIXED, _NULL = ValueType("any"), ValueType("mixed"), ValueType("null")


def value_type_of(root: dict[str, Any]) -> ValueType:
    def read(schema: Any, above: tuple[int, ...]) -> ValueType:
        if not isinstance(schema, dict):
            return _ANY if schema else _NULL
        if id(schema) in above or len(above) > 2 * _MOST_LEVELS:  # it holds itself
            return _MIXED
        inner = functools.partial(read, above=(*above, id(schema)))
        parts = [_own_type(schema, inner), *map(inner, schema.get("allOf", ()))]
        if "$ref" in schema:
            parts.append(inner(target(root, schema["$ref"])))
        parts += [_either(*map(inner, schema[key])) for key in ("anyOf", "oneOf") if key in schema]
        return functools.reduce(_both, parts)

    return read(root, ())


def _own_type(schema: dict[str, Any], inner: Any) -> ValueType:
    choices = (schema["const"],) if "const" in schema else tuple(schema.get("enum", ()))
    kinds = schema.get("type") or _implied_type(schema) or "any"
    types = []
    bounds = (
        " from {minimum} to {maximum}".format_map(schema) if {"minimum", "maximum"} <= schema.keys() else ""
    )
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind == "object":
            fields = {name: inner(one) for name, one in schema.get("properties", {}).items()}
            fields |= {name: _ANY for name in schema.get("required", ()) if name not in fields}
            others = schema.get("additionalProperties")
            is_open = bool(schema.get("patternProperties") or (isinstance(others, dict) and others))
            types.append(ValueType(kind, fields, is_open=is_open))
        elif kind == "array":
            types.append(ValueType(kind, item=_either(*map(inner, _item_schemas(schema)))))
        else:
            types.append(
                ValueType(kind, max_length=free_length(schema) if kind == "string" else None, bounds=bounds)
            )
    if choices and kinds != "number":
        types = [
            ValueType(_KINDS.get(type(choice), "mixed"), choices=(choice,) if isinstance(choice, str) else ())
            for choice in choices
        ]
    return replace(_either(*types), description=str(schema.get("description") or ""))


def free_length(schema: dict[str, Any]) -> int | None:
    """Gives the `maxLength` of a string that may hold any text."""
    is_free = (
        isinstance(schema.get("maxLength"), int)
        and not {"pattern", "format", "enum", "const"} & schema.keys()
    )
    return schema["maxLength"] if is_free else None


def _implied_type(schema: dict[str, Any]) -> str | None:
    """People often leave out `type` beside `properties` or `items`."""
    return "object" if "properties" in schema else "array" if "items" in schema else None


def _item_schemas(schema: dict[str, Any]) -> list[Any]:
    first, rest = schema.get("prefixItems", []), schema.get("items", True)
    if isinstance(rest, list):  # as drafts before 2020 write a tuple
        first, rest = rest, schema.get("additionalItems", True)
    return [*first, rest] if schema.get("maxItems", math.inf) > len(first) else list(first)


def target(root: Any, reference: str) -> Any:
    """What a JSON pointer names. Any other kind of reference says nothing of the type."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return root


def _either(*types: ValueType) -> ValueType:
    """Gives the type of a value that has one of these."""
    present = [one for one in types if one.kind != "null"]
    kinds = {one.kind for one in present}
    if len(present) <= 1:
        return present[0] if present else _NULL
    if len(kinds) > 1:
        return ValueType("number") if kinds == {"integer", "number"} else _ANY if "any" in kinds else _MIXED
    names = dict.fromkeys(name for one in present for name in one.fields)
    choices = dict.fromkeys(choice for one in present for choice in one.choices)
    return ValueType(
        kinds.pop(),
        {name: _either(*(one.fields.get(name, _NULL) for one in present)) for name in names},
        present[0].item and _either(*(one.item or _ANY for one in present)),
        any(one.kind == "object" and not one.is_record for one in present),
        choices=tuple(choices) if all(one.choices for one in present) else (),
    )


def _both(one: ValueType, other: ValueType) -> ValueType:
    """Gives the type of a value that has both of these."""
    description = one.description or other.description
    if one.kind != other.kind:
        loosest_first = ("any", "mixed", "number")
        looser = next((kind for kind in loosest_first if kind in (one.kind, other.kind)), other.kind)
        return replace(other if one.kind == looser else one, description=description)
    names = one.fields | other.fields
    choices = (choice for choice in one.choices or other.choices if choice in (other.choices or one.choices))
    return ValueType(
        one.kind,
        {name: _both(one.fields.get(name, _ANY), other.fields.get(name, _ANY)) for name in names},
        one.item and other.item and _both(one.item, other.item),
        one.is_open or other.is_open,
        description,
        tuple(choices),
        min(filter(None, (one.max_length, other.max_length)), default=None),
        one.bounds or other.bounds,
    )
