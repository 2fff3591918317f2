"""A JSON schema that answers must follow: read and checked."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from vlmbatch.errors import UsageError
from vlmbatch.inputs.text import read_text
from vlmbatch.models.grammar import schema_fault
from vlmbatch.tasks.ask.fields import Field, fields_of
from vlmbatch.tasks.ask.value_types import ValueType, value_type_of
from vlmbatch.tasks.lists import parse_json

_TELLING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# What neither the outline nor a list of choices says.
_RULES = re.compile(
    r'"(?:format|pattern\w*|const|oneOf|prefixItems|multipleOf|\w*(?:[mM]in|[mM]ax)(?:imum|Length|Items))": '
    r'|"enum": \[[^"]|"additionalProperties": \{'
)


def read_schema(path: str | os.PathLike[str]) -> dict[str, Any]:
    return Schema(parse_json(read_text(path), os.fspath(path)), f"The schema {path}").given


class Schema:
    def __init__(self, schema: Any, name: str = "The schema") -> None:
        for wrapping in ("json_schema", "schema"):  # as hosted models' APIs take it
            if isinstance(schema, dict) and isinstance(schema.get(wrapping), dict):
                schema = schema[wrapping]
        if not isinstance(schema, dict):
            raise UsageError(
                f'{name} must be a JSON object, such as {{"type": "object", "properties": ...}}.'
            )
        if not _TELLING & schema.keys():
            raise UsageError(f'{name} has no "type" or "properties": give a JSON Schema, not an example.')
        try:
            self.given: dict[str, Any] = json.loads(json.dumps(schema, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{name} holds something that is not JSON.") from error
        usable = _usable({key: part for key, part in self.given.items() if key != "$schema"}, name)
        self.value_type = value_type_of(usable)
        # Answers that follow both fit the column, and are still valid. Keeping the schema whole, under an
        # id of its own, keeps its references pointing where they did.
        self.enforced = _usable(
            {"allOf": [{"$id": "urn:vlmbatch:schema"} | usable, self.value_type.closed()]}, name
        )
        self.fields: list[Field] = fields_of(usable, self.value_type, self.enforced)
        self.whole = Field(
            (), self.value_type, usable, request=_request(usable, self.value_type, self.fields)
        )


def _request(schema: dict[str, Any], value_type: ValueType, fields: list[Field]) -> str:
    """Shown a whole schema, small models copy from it. So it is put in words, as far as it can be."""
    lines = (
        [f"It must fit this schema: {text}"]
        if _RULES.search(text := json.dumps(schema, ensure_ascii=False))
        else []
    )
    for name, choices in _choices(value_type, "the answer"):
        lines.append("\n- ".join([f"For {name}, choose from:", *sorted(choices)]))
    for one in fields:
        if one.path and (one.accepts(None) or not one.is_required):
            how = "write null for" if one.accepts(None) else "leave out"
            lines.append(f'If there is none, {how} "{".".join(one.path)}".')
    return "\n".join([*lines, f"Answer in JSON: {value_type.outline()}"])


def _choices(value_type: ValueType, name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    yield from [(name, value_type.choices)] if value_type.choices else ()
    yield from _choices(value_type.item, name) if value_type.item else ()
    for key, field in value_type.fields.items():
        yield from _choices(field, json.dumps(key, ensure_ascii=False))


def _usable(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """The schema without the formats that llguidance does not know, which are only remarks."""
    text = json.dumps(schema)
    while fault := schema_fault(text):
        unknown = re.escape(f'"format": {json.dumps(fault.removeprefix("Unknown format: "))}')
        text, count = re.subn(unknown, '"$comment": ""', text)
        if not count:
            raise UsageError(f"{name} cannot be used: {_explained(fault)}.")
    return dict(json.loads(text))


def _explained(fault: str) -> str:
    if keys := re.match(r"Unimplemented keys: \[(.*?)\]", fault):
        return f"{keys[1]} cannot be enforced, so leave it out"
    if fault.startswith("oneOf"):
        return 'the choices of a "oneOf" overlap, so write "anyOf"'
    if remote := re.match(r"Resource ('.*?')", fault):
        return f'{remote[1]} is outside it, so copy that into "$defs"'
    return fault[0].lower() + fault[1:].rstrip(".")
