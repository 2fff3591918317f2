"""A correction lives in its record: the new values, `corrected`, and the model's values in `original`."""

import json

import pyarrow as pa

from vlmbatch.inputs.values import json_text
from vlmbatch.rows import Record

FIELDS = [pa.field("corrected", pa.bool_()), pa.field("original", pa.string())]
RESULT_COLUMNS = ("caption", "label", "labels", "answers", "data", "boxes")
_NO_ERROR = {"error": None, "error_kind": None}


def result_columns(settings: Record | None) -> list[str]:
    """Names the columns that hold a task's answers, as opposed to facts about them."""
    return list((settings or {}).get("steps", RESULT_COLUMNS))


def corrected(record: Record, values: Record, settings: Record | None) -> Record:
    """Sets `values`. A failed row is no longer failed once each of its steps has a result."""
    values = corrections_in(record) | values
    record = as_the_model_gave(record)
    steps = (settings or {}).get("steps", ())
    if record.get("error_kind") and all(name in values or record.get(name) is not None for name in steps):
        values |= _NO_ERROR
    original = json_text({name: record.get(name) for name in values})
    return record | values | {"corrected": True, "original": original}


def corrections_in(record: Record) -> Record:
    return {name: record.get(name) for name in _original(record) if name not in _NO_ERROR}


def as_the_model_gave(record: Record) -> Record:
    if not record.get("corrected"):
        return record
    return record | _original(record) | {"corrected": False, "original": None}


def carried_over(earlier: list[Record], records: list[Record], settings: Record | None) -> list[Record]:
    """Gives new records of an input the corrections of its earlier ones, segment by segment."""
    fixed = {_part(record): record for record in earlier if record.get("corrected")}
    if not fixed:
        return records
    if len(earlier) == len(records) == 1:  # a video that failed has no `start`
        fixed = {_part(records[0]): earlier[0]}
    carried = [
        corrected(record, corrections_in(old), settings)
        if (old := fixed.pop(_part(record), None))
        else record
        for record in records
    ]
    return [*carried, *fixed.values()]


def _original(record: Record) -> Record:
    return json.loads(record["original"]) if record.get("corrected") else {}


def _part(record: Record) -> tuple[float | None, int | None]:
    return record.get("start"), record.get("page")
