"""A correction lives in its record: the new values, `corrected`, and the model's values in `original`."""

import json

import pyarrow as pa

from vlmbatch.inputs.values import json_text
from vlmbatch.rows import Record

FIELDS = [pa.field("corrected", pa.bool_()), pa.field("original", pa.string())]
RESULT_COLUMNS = ("caption", "label", "labels", "answers", "data", "boxes")
TIME = "corrected:at"  # when it was last corrected, which is not published
_STATUS = ("error", "error_kind")


def result_columns(settings: Record | None) -> list[str]:
    """Names the columns that hold a task's answers, as opposed to facts about them."""
    return list((settings or {}).get("steps", RESULT_COLUMNS))


def corrected(record: Record, values: Record, settings: Record | None) -> Record:
    """Sets `values`. A failed row is no longer failed once each of its steps has a result."""
    values = corrections_in(record) | values
    record = as_the_model_gave(record)
    steps = (settings or {}).get("steps", ())
    cleared = [f"{step}_{name}" for step in steps if step in values for name in _STATUS]
    if all(step in values or _has_result(record, step) for step in steps):
        cleared += _STATUS
    values |= {name: None for name in cleared if record.get(name) is not None}
    original = json_text({name: record.get(name) for name in values})
    return record | values | {"corrected": True, "original": original}


def corrections_in(record: Record) -> Record:
    """Returns the values that were set, without the errors that they cleared."""
    values = {name: record.get(name) for name in _original(record)}
    return {name: value for name, value in values.items() if value is not None or not name.endswith(_STATUS)}


def as_the_model_gave(record: Record) -> Record:
    if not record.get("corrected"):
        return record
    return record | _original(record) | {"corrected": False, "original": None}


def carried_over(earlier: list[Record], records: list[Record], settings: Record | None) -> list[Record]:
    """Gives new records of an input the corrections of its earlier ones, segment by segment."""
    edited = {_part(record): record for record in earlier if record.get("corrected") or TIME in record}
    if edited and len(earlier) == len(records) == 1:  # a video that failed has no `start`
        edited = {_part(records[0]): earlier[0]}
    carried = []
    for record in records:
        # A shard's record may have been corrected more recently than the merged one.
        if (old := edited.pop(_part(record), None)) and old.get(TIME, 0) >= record.get(TIME, 0):
            values = corrections_in(old)
            record = corrected(record, values, settings) if values else as_the_model_gave(record)
            record = record | {TIME: old.get(TIME, 0)}
        carried.append(record)
    return [*carried, *(record for record in edited.values() if record.get("corrected"))]


def _has_result(record: Record, step: str) -> bool:
    return record.get(f"{step}_error_kind", True) is None or record.get(step) is not None


def _original(record: Record) -> Record:
    return json.loads(record["original"]) if record.get("corrected") else {}


def _part(record: Record) -> tuple[float | None, int | None]:
    return record.get("start"), record.get("page")
