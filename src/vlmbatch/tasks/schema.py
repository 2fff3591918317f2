"""A JSON schema that answers must follow: read, checked, and explained to the model."""

import json
import os
import re
from typing import Any

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.text import read_text
from vlmbatch.models.grammar import schema_fault
from vlmbatch.tasks.shapes import Shape, shape_of

_TELLING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_REMARK = re.compile(
    r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/|^[ \t]*(?:```|#)[^\n]*', re.DOTALL | re.MULTILINE
)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
_MOST_CHOICES = 30  # that are spelled out for the model


def read_schema(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Comments, commas before a bracket and a Markdown fence are passed over."""
    text = read_text(path)
    for noise in (_REMARK, _LAST_COMMA):  # blanked, so that an error's line and column still hold
        text = noise.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UsageError(f"{place}: the schema is not valid JSON ({error.msg.lower()}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"The schema {path} is too large or too deeply nested.") from error
    return Schema(schema, f"The schema {path}").given


class Schema:
    def __init__(self, schema: Any, name: str = "The schema") -> None:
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
        _check(self.given, name)
        self.shape = shape_of(self.given)
        # Answers that follow both this and the schema fit the column, and are still valid.
        self.enforced = self.given | {"allOf": [*self.given.get("allOf", ()), self.shape.closed()]}
        _check(self.enforced, name)

    def instruction(self) -> str:
        return f"Answer in JSON: {_outline(self.shape)}"

    def parse(self, text: str) -> Any:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RowError("parse", "The answer is not complete JSON; `raw` has its text.") from error
        return self.shape.typed(value)


def _check(schema: dict[str, Any], name: str) -> None:
    fault = schema_fault(json.dumps(schema))
    if not fault:
        return
    if keys := re.match(r"Unimplemented keys: \[(.*?)\]", fault):
        fault = f"{keys[1]} cannot be enforced, so leave it out"
    elif fault.startswith("oneOf"):
        fault = 'the choices of a "oneOf" overlap, so write "anyOf"'
    elif remote := re.match(r"Resource ('.*?')", fault):
        fault = f'{remote[1]} is outside it, so copy that into "$defs"'
    raise UsageError(f"{name} cannot be used: {fault[0].lower()}{fault[1:].rstrip('.')}.")


def _outline(shape: Shape) -> str:
    """Far shorter than the schema, and in the form of the answer."""
    if shape.fields:
        fields = (f"{_json(name)}: {_outline(one)}" for name, one in shape.fields.items())
        text = f"{{{', '.join(fields)}}}"
    elif 0 < len(shape.choices) <= _MOST_CHOICES:
        text = " or ".join(map(_json, shape.choices))
    elif shape.item:
        text = f"[{_outline(shape.item)}]"
    else:
        text = "any value" if shape.kind in ("any", "mixed") else shape.kind
    return f"{text} ({shape.description})" if shape.description else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
