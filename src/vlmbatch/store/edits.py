"""Reads a corrections file, or an exported sheet that was edited, as values for a task's columns."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import format_extension, without_secrets
from vlmbatch.inputs.readers import WORKBOOKS, read_records
from vlmbatch.inputs.values import as_text, is_list, is_text, json_text
from vlmbatch.results import formats
from vlmbatch.results.values import decoded_array, encoder
from vlmbatch.rows import Record, find_column
from vlmbatch.store.reader import open_results

_RESULT_COLUMNS = ("caption", "label", "labels", "answers", "data", "boxes")
PICKING_COLUMNS = ("source", "start", "page")
PREFIX = "result_"  # of our column in a sheet, where the user has one of its name
CUT_MARK = "… [cut: too long for a cell]"
_ESCAPED = re.compile(
    r"'(?=[\t\r\n]|[\s\0\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20])"
)  # see the CSV export
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\u2060]")  # what a spreadsheet may drop or add
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OPTIONAL_FIELDS = ("score", "time", "finish_reason")  # of a box or an answer
_MISSING: Any = object()


@dataclass(frozen=True, slots=True)
class EditedLine:
    place: str
    cells: Record
    is_table: bool  # its cells are text, and may be empty
    twin: int | None = None  # which it means of the rows that nothing in its cells tells apart


class EditReader:
    """Interprets lines for an output with the task's `fields` and the manifest's `carried` columns."""

    def __init__(self, fields: list[pa.Field], carried: list[str], settings: Record | None) -> None:
        self._types = {field.name: field.type for field in fields}
        self._carried, self._settings = set(carried), settings or {}
        self.columns = [name for name in self._settings.get("steps", _RESULT_COLUMNS) if name in self._types]

    def read(self, path: Path, encoding: str | None, results: Path) -> Iterator[tuple[str, EditedLine]]:
        """Gives each line with its id."""
        is_table = format_extension(str(path)) not in ("json", "jsonl", "ndjson", "parquet")
        lines: Iterator[tuple[str, Record]]
        if format_extension(str(path)) in WORKBOOKS and results.is_file():
            from vlmbatch.store.sheet_edits import paired_lines

            if (paired := paired_lines(path, open_results(results), self._carried, self.columns)) is not None:
                for place, cells, twin in paired:
                    yield cells["id"], EditedLine(place, _uncut(cells), is_table, twin)
                return
        if formats.is_parquet(path):
            lines = (
                (f"{path}, row {number}", row) for number, row in enumerate(open_results(path).rows(), 1)
            )
        else:
            lines = read_records(path, ("id", "result_id", *self.columns), encoding)
        for place, cells in lines:
            if format_extension(str(path)) in ("csv", "tsv"):
                cells = {_unescaped(name): _unescaped(cell) for name, cell in cells.items()}
            line = EditedLine(place, _uncut(cells), is_table)
            if (id := self.cell(line, "id")) is _MISSING or id in (None, ""):
                raise VlmbatchError(f"{place} has no id.")
            yield str(as_text(id)), line

    def cell(self, line: EditedLine, name: str) -> Any:
        """A sheet heads our column `result_label` where the user's own is `label`."""
        if PREFIX + name in line.cells and PREFIX + name not in self._carried:
            return line.cells[PREFIX + name]
        found = find_column(line.cells, name)
        return _MISSING if found is None or found in self._carried else line.cells[found]

    def is_exported(self, line: EditedLine) -> bool:
        """Tells a row as vlmbatch wrote it, by its other columns, from a line that was written to correct."""
        if not line.is_table:
            return "error_kind" in line.cells
        others = {*self._types, *self._carried, "error", "error_kind"}
        others -= {*self.columns, *PICKING_COLUMNS, "id", "corrected"}
        return any(
            name in others or f"input_{name}" in self._carried - {*self.columns} for name in line.cells
        )

    def names_a_column(self, line: EditedLine, record: Record) -> bool:
        """Tells whether the line has a column that can be corrected, whatever its value."""
        probe = EditedLine(line.place, dict.fromkeys(line.cells), is_table=False)
        asks = "answers" in self.columns and self.is_exported(line)  # rows may have their own questions
        return asks or bool(self.values(probe, record, is_sheet=False))

    def picks(self, line: EditedLine, source: str | None, record: Record, name: str) -> bool:
        """Tells whether the line's `source`, `start` or `page` fits a row. One that it lacks fits any."""
        cell = self.cell(line, name) if name == "source" or name in self._types else _MISSING
        if cell is _MISSING or cell in (None, ""):
            return True
        if name == "source":
            return cell in (source, without_secrets(source or ""))
        number = self._value(line, name, cell, pa.float64())
        return record.get(name) is not None and math.isclose(number, record[name], abs_tol=1e-3)

    def flag(self, line: EditedLine) -> bool | None:
        """Returns the line's own `corrected`."""
        return _TRUTHS.get(str(self.cell(line, "corrected")).strip().lower())

    def values(self, line: EditedLine, record: Record, is_sheet: bool) -> Record:
        """Returns the values that the line gives a record. Of a sheet, only those that were changed."""
        # A sheet that was exported before a correction must not undo it.
        model = record if self.flag(line) else record | json.loads(record.get("original") or "{}")
        values = {}
        for name in self.columns:
            cell = self.cell(line, name)
            if cell is _MISSING:
                value = self._from_parts(line, name, record, model, is_sheet)
            elif line.is_table and not is_sheet and not cell.strip():
                continue
            else:
                value = self._value(line, name, cell, self._types[name])
                if is_sheet and (_is_same(value, record.get(name)) or _is_same(value, model.get(name))):
                    continue
            if value is not _MISSING:
                values[name] = value
        return values

    def _from_parts(self, line: EditedLine, name: str, record: Record, model: Record, is_sheet: bool) -> Any:
        """A sheet spreads answers over a column for each question, and data over one for each field."""
        kind, step = self._types[name], self._settings.get("steps", {}).get(name)
        is_answers = is_list(kind) and "question" in getattr(kind.value_type, "names", ())
        if is_answers:
            now, before = (
                {one["question"]: one["answer"] for one in r.get(name) or ()} for r in (record, model)
            )
            types = dict.fromkeys(now or (step or self._settings).get("questions", ()), pa.string())
        else:
            now, before = record.get(name) or {}, model.get(name) or {}
            types = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
        changed = {}
        for part, part_type in types.items():
            header = part if is_answers and step is None else f"{name}.{part}"
            if header not in line.cells or not (is_sheet or str(line.cells[header]).strip()):
                continue
            value = self._value(line, header, line.cells[header], part_type)
            if not (is_sheet and any(_is_same(value, one.get(part)) for one in (now, before))):
                changed[part] = value
        if not changed:
            return _MISSING
        if not is_answers:
            return dict.fromkeys(types) | now | changed
        blank = [{"question": question, "answer": None, "finish_reason": None} for question in types]
        return [
            one | {"answer": changed[one["question"]] or ""} if one["question"] in changed else one
            for one in record.get(name) or blank
        ]

    def _value(self, line: EditedLine, name: str, cell: Any, kind: pa.DataType) -> Any:
        try:
            if isinstance(cell, str) and (line.is_table or not is_text(kind)):
                cell = _parsed(cell, kind)
            if is_text(kind) and isinstance(cell, list | dict) and name in ("caption", "label"):
                raise ValueError
            if is_list(kind) and not isinstance(cell, list | None):
                raise ValueError
            (value,) = decoded_array([cell], kind).to_pylist()
            if name in self.columns and is_list(kind) and not all(map(_is_whole, value or ())):
                raise ValueError
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, pa.ArrowException):
            shown = json_text(cell)
            raise VlmbatchError(
                f"{line.place}: {name} must be {_described(kind)}, not {shown:.60}."
            ) from None
        return encoder([pa.field(name, kind)])({name: value})[name]


def _uncut(cells: Record) -> Record:
    """A text that the export had to cut must not take the place of the whole one."""
    return {
        name: cell for name, cell in cells.items() if not (isinstance(cell, str) and cell.endswith(CUT_MARK))
    }


def _unescaped(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and _ESCAPED.match(cell) else cell


def _parsed(cell: str, kind: pa.DataType) -> Any:
    if not (text := cell.replace("\r\n", "\n").strip()):
        return None
    if is_text(kind):
        return text
    if pa.types.is_boolean(kind):
        return _TRUTHS[text.lower()]
    if is_list(kind) and is_text(kind.value_type) and not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    return json.loads(text)


def _is_whole(item: Any) -> bool:
    """Tells whether a label, a box or an answer has all that it needs."""
    if isinstance(item, dict) and ("x1" in item or "question" in item):
        return all(value is not None or name in (*_OPTIONAL_FIELDS, "answer") for name, value in item.items())
    return item is not None


def _is_same(a: Any, b: Any) -> bool:
    """Tells whether two values differ by no more than a trip through a spreadsheet explains."""
    if isinstance(a, str | None) and isinstance(b, str | None):
        return len({_UNSEEN.sub("", without_secrets(text or "")).strip() for text in (a, b)}) == 1
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_is_same(a.get(key), b.get(key)) for key in a | b)
    return bool(a == b)


def _described(kind: pa.DataType) -> str:
    if is_list(kind):
        return f"a list, each item {_described(kind.value_type)}"
    if pa.types.is_struct(kind):
        return f"an object with {', '.join(name for name in kind.names if name not in _OPTIONAL_FIELDS)}"
    return "text" if is_text(kind) else "true or false" if pa.types.is_boolean(kind) else "a number"
