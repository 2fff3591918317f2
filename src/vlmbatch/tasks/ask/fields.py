"""Splits a schema into the fields that can be asked for one by one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

from vlmbatch.models.grammar import is_valid, schema_fault
from vlmbatch.tasks.ask.value_types import ValueType, free_length, target

# An object with any other keyword may tie its fields to each other.
_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_REMARKS = {"title", "description", "default", "examples", "$defs", "definitions", "$id", "$comment"}
_ROOT = "#/$defs/root"
_OVERRUN = 24  # characters past `maxLength`, which show where the last word ends


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]  # its keys; none for a value that is asked for whole
    value_type: ValueType
    schema: dict[str, Any]  # of its value
    is_required: bool = True
    request: str = ""  # asks for all of it at once, of a model that can only write

    @cached_property
    def name(self) -> str:
        """Its keys as words."""
        return _words(" ".join(self.path))

    @cached_property
    def own_name(self) -> str:
        """Its last key as words."""
        return _words("".join(self.path[-1:]))

    @cached_property
    def topic(self) -> str:
        """All that the schema says it is about, with the names of any fields within it."""
        return f"{self.name} {self.value_type.description} {_inner_names(self.value_type)}".strip()

    @cached_property
    def _schema_text(self) -> str:
        return json.dumps(self.schema)

    def accepts(self, value: Any) -> bool:
        return is_valid(value, self._schema_text)

    @cached_property
    def exact_answer(self) -> dict[str, Any]:
        """The schema of the answer in which the model writes the value: an object of this one field."""
        return self._answer(self.schema)

    @cached_property
    def overrunning_answer(self) -> dict[str, Any]:
        """The same, but texts may be somewhat too long."""
        return self._answer(_rewritten(self.schema, _with_overrun))

    def _answer(self, schema: dict[str, Any]) -> dict[str, Any]:
        if not self.path:
            return schema
        value = {key: part for key, part in schema.items() if key != "$defs"}
        keys = {"properties": {self.path[-1]: value}, "required": [self.path[-1]]}
        return {"$defs": schema["$defs"], "type": "object", "additionalProperties": False} | keys


def fields_of(root: dict[str, Any], value_type: ValueType, enforced: dict[str, Any]) -> list[Field]:
    """`enforced` is the schema of the whole value, which is the only field where there is no splitting it."""
    moved = _rewritten({key: part for key, part in root.items() if key != "$id"}, _with_moved_reference)

    def split(
        node: Any, pointer: str, path: tuple[str, ...], kind: ValueType, needed: bool
    ) -> Iterator[Field]:
        plain, place = node, pointer
        while isinstance(plain, dict) and plain.keys() - _REMARKS == {"$ref"} and kind.is_record:
            plain, place = target(root, plain["$ref"]), _ROOT + plain["$ref"][1:]
        if not (kind.is_record and _is_plain_object(plain)):
            schema = {"$defs": {"root": moved}, "allOf": [{"$ref": pointer}, kind.closed()]}
            yield Field(path, kind, schema, needed)
            return
        for name, own in plain["properties"].items():
            step = quote(name.replace("~", "~0").replace("/", "~1"))
            is_required = name in plain.get("required", ())
            yield from split(own, f"{place}/properties/{step}", (*path, name), kind.fields[name], is_required)

    fields = list(split(root, _ROOT, (), value_type, True))
    is_split = fields[0].path and not any(schema_fault(json.dumps(one.schema)) for one in fields)
    return fields if is_split else [Field((), value_type, enforced)]


def _words(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_+", " ", key).strip().lower()


def _inner_names(kind: ValueType) -> str:
    names = [f"{_words(name)} {_inner_names(one)}".strip() for name, one in kind.fields.items()]
    return _inner_names(kind.item) if kind.item else " ".join(names)


def _is_plain_object(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(key in _OF_A_PLAIN_OBJECT | _REMARKS or key.startswith("x-") for key in node)
        and node.get("type", "object") == "object"
        and set(node.get("required", ())) <= node.get("properties", {}).keys()
    )


def _rewritten(schema: dict[str, Any], change: Any) -> dict[str, Any]:
    return dict(json.loads(json.dumps(schema), object_hook=change))


def _with_moved_reference(node: dict[str, Any]) -> dict[str, Any]:
    reference = node.get("$ref")
    is_local = isinstance(reference, str) and reference.startswith("#")
    return node | {"$ref": _ROOT + str(reference)[1:]} if is_local else node


def _with_overrun(node: dict[str, Any]) -> dict[str, Any]:
    return node | {"maxLength": length + _OVERRUN} if (length := free_length(node)) else node
