"""A row as the cells of a sheet, and digests of them that outlast a trip through a spreadsheet."""

import functools
import hashlib
import re
import unicodedata
from typing import Any

from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.results.kinds import Slot
from vlmbatch.results.steps import JobColumns, StepColumns
from vlmbatch.rows import Record

Cells = dict[Slot, Any]  # here a slot has the column's published name
PREFIX = "result_"  # of our column in a sheet, where the user has one of its name
CUT_MARK = "… [cut: too long for a cell]"
FLAG: Slot = ("corrected", None)
FAILURE: Slot = ("error_kind", None)
_TELLING = ("score", "finish_reason", "output_tokens", "error_kind")
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\u2060]")  # what a spreadsheet may drop or add


def step_cells(step: StepColumns, record: Record) -> Cells:
    """Gives the cells of a step's own record, by their published names."""
    return {(step.column(own), key): value for (own, key), value in step.kind.cells(record).items()}


def result_cells(step: StepColumns, row: Record) -> Cells:
    """Gives a step's result in a published row, both whole and in its cells."""
    record = {own: row.get(step.column(own)) for own in step.kind.settable}
    return {(step.column(own), None): value for own, value in record.items()} | step_cells(step, record)


def evidence_columns(step: StepColumns) -> list[str]:
    """Names the columns that nobody edits, and that tell one of the model's results from another."""
    return [step.column(own) for own in _TELLING]


def row_cells(steps: JobColumns, row: Record) -> Cells:
    """Gives all that a file may show of a published row."""
    cells = {FLAG: row.get("corrected") is True or None, FAILURE: row.get("error_kind")}
    for step in steps.steps:
        cells |= result_cells(step, row)
        cells |= {(name, None): roughly(row.get(name)) for name in evidence_columns(step)}
    return cells


def roughly(evidence: Any) -> Any:
    """A spreadsheet saves only the digits that it shows."""
    return round(evidence, 3) if isinstance(evidence, float) else evidence


def digests(cells: Cells) -> dict[str, str]:
    return {name_of(slot): found for slot, value in cells.items() if (found := digest(value))}


@functools.lru_cache(maxsize=4096)
def name_of(slot: Slot) -> str:
    """Gives a short name, as a question may be long."""
    return _hashed(ascii(slot))[:6]


def digest(value: Any) -> str:
    """Gives "" for an empty cell."""
    text = "" if value is None else plain(value)
    return text and _hashed(text)


def plain(value: Any) -> str:
    if isinstance(value, str):
        return _UNSEEN.sub("", without_secrets(value)).strip()
    if isinstance(value, list):
        return ascii(list(map(plain, value)))
    if isinstance(value, dict):
        return ascii(sorted((key, plain(item)) for key, item in value.items() if item is not None))
    return f"{value + 0:.12g}" if isinstance(value, float) else str(value)


def typed_id(id: str) -> str:
    """People type a name with other spaces, or other forms of its accents, than a file has."""
    return unicodedata.normalize("NFKC", without_secrets(id)).strip()


@functools.lru_cache(maxsize=256)
def _hashed(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="replace"), digest_size=5).hexdigest()
