"""A JSON schema that answers must follow: read, checked, and explained to the model."""

import json
import os
import re
from typing import Any

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.text import read_text
from vlmbatch.models.grammar import schema_fault
from vlmbatch.tasks.lists import parse_json
from vlmbatch.tasks.value_types import ValueType, value_type_of

_TELLING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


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

    def with_choices(self, choices: dict[str | None, str]) -> dict[str, Any]:
        """Gives the enforced schema with one choice left for each field. None stands for the whole value."""
        fixed = [
            {"const": one} if name is None else {"properties": {name: {"const": one}}}
            for name, one in choices.items()
        ]
        return {"allOf": [*self.enforced["allOf"], *fixed]}

    def instruction(self) -> str:
        return f"Answer in JSON: {_outline(self.value_type)}"

    def parse(self, text: str) -> Any:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RowError("parse", "The answer is not complete JSON; `raw` has its text.") from error
        return self.value_type.typed(value)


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


def _outline(value_type: ValueType) -> str:
    """Far shorter than the schema, and in the form of the answer.

    An enum's choices are left to the grammar: shown them, small models copy one whatever the image.
    """
    if value_type.fields:
        fields = (
            f"{json.dumps(name, ensure_ascii=False)}: {_outline(one)}"
            for name, one in value_type.fields.items()
        )
        text = f"{{{', '.join(fields)}}}"
    elif value_type.item:
        text = f"[{_outline(value_type.item)}]"
    else:
        text = "any value" if value_type.kind in ("any", "mixed") else value_type.kind
    return f"{text} ({value_type.description})" if value_type.description else text
