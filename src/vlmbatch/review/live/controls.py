"""What the page needs to know of a step to give it controls that suit its values."""

import pyarrow as pa

from vlmbatch.inputs.values import is_list, is_text
from vlmbatch.results.crops import CropsKind
from vlmbatch.review.page.tags import item_form
from vlmbatch.review.results import ResultStep
from vlmbatch.rows import Record
from vlmbatch.tasks.ask.value_types import ValueType, value_type_of


def controls(step: ResultStep, schema: pa.Schema) -> Record:
    about: Record = {"isEditable": any(own in step.columns for own in step.kind.settable)}
    if step.kind.form == "answers" and not step.settings.get("row_prompts"):
        about["questions"] = [one for one in step.settings.get("questions") or () if "{" not in one]
    if item_form(step) == "data" and about["isEditable"]:
        recorded = step.settings.get("schema")
        value_type = value_type_of(recorded) if recorded else None
        kind = schema.field(step.column).type
        is_each = isinstance(step.kind, CropsKind) and is_list(kind)
        about["type"] = value_control(kind.value_type if is_each else kind, value_type, recorded)
    return about


def value_control(kind: pa.DataType, value_type: ValueType | None, schema: object) -> Record:
    """`type` is boolean, integer, number, text, date, choice, list (of text), object or json."""
    schema = schema if isinstance(schema, dict) else {}
    if pa.types.is_struct(kind):
        types, schemas = value_type.fields if value_type else {}, schema.get("properties", {})
        fields = [
            (one.name, value_control(one.type, types.get(one.name), schemas.get(one.name))) for one in kind
        ]
        return {"type": "object", "fields": fields}
    if is_list(kind):
        item = value_control(kind.value_type, value_type and value_type.item, schema.get("items"))
        return item | {"type": "list"} if item["type"] in ("text", "date", "choice") else {"type": "json"}
    if value_type and value_type.choices and is_text(kind):
        return {"type": "choice", "choices": value_type.choices}
    if is_text(kind):
        return {"type": "date" if schema.get("format") == "date" else "text"}
    if pa.types.is_boolean(kind):
        return {"type": "boolean"}
    return {"type": "integer" if pa.types.is_integer(kind) else "number"}
