"""Reads a corrections file, a sheet or a copy of an output, as lines of typed cells."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlmbatch.correct.cells import (
    CUT_MARK,
    FAILURE,
    FLAG,
    PREFIX,
    Cells,
    evidence_columns,
    roughly,
    step_cells,
)
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import format_extension
from vlmbatch.inputs.readers import WORKBOOKS, read_records
from vlmbatch.inputs.values import FORMULA_GUARD, as_text, is_list, is_text, json_text
from vlmbatch.results import formats
from vlmbatch.results.kinds import Slot
from vlmbatch.results.schema import BOXES
from vlmbatch.results.steps import JobColumns
from vlmbatch.results.values import decoded_array, encoder
from vlmbatch.rows import Record, find_column
from vlmbatch.store.reader import open_results

_PLACES = ("id", "source", "page", "start")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OPTIONAL_FIELDS = ("score", "time", "finish_reason", "confidence", "answer")  # of a box or an answer


@dataclass(slots=True)
class EditedLine:
    place: str
    id: str
    source: str | None = None
    page: float | None = None
    start: float | None = None
    twin: int | None = None  # which it means of the rows that these four do not tell apart
    is_table: bool = False  # its cells are text, and may be empty
    is_exported: bool = False  # it has columns that nobody would write in order to correct
    columns: set[str] = field(default_factory=set)  # of the output, which it has
    cells: Cells = field(default_factory=dict)
    cut: Cells = field(default_factory=dict)  # the beginnings of those that the export had to cut
    evidence: Cells = field(default_factory=dict)
    carried: Record = field(default_factory=dict)  # the manifest's cells
    flags: dict[str, bool] = field(default_factory=dict)  # `corrected`, and each `STEP_corrected`
    original: str = ""
    picture: str = ""  # the one that a page showed; see `RowView`
    seen: dict[str, list[Any]] = field(default_factory=dict)  # each column's value there, and those it saved
    set_aside: str | None = None  # the key of the correction that it stands for
    fault: str | None = None  # why it cannot be applied


class LineReader:
    """For an output with these `steps`, and with our `fields` and the manifest's `carried` columns."""

    def __init__(
        self, steps: JobColumns, fields: list[pa.Field], carried: Iterable[str], keys: Iterable[Slot]
    ) -> None:
        """`keys` are the slots that the rows have. A question gets its column only by them."""
        self._types, self._carried = {one.name: one.type for one in fields}, set(carried)
        self.steps = [step for step in steps.steps if step.kind.settable]
        self.owners = {  # the step of each column that can be set, and its own name for it
            step.column(own): (step, own)
            for step in steps.steps
            for own in step.kind.settable
            if step.column(own) in self._types
        }
        # A file without a schema may have no box yet, by which to tell their type.
        self._types |= {name: BOXES for name, (_, own) in self.owners.items() if own == "boxes"}
        slots = [(name, None) for name in self.owners] + [slot for slot in keys if slot[0] in self.owners]
        for name in self.owners:
            slots += [(name, key) for key in getattr(self._types[name], "names", ())]
        self.headers = {self.header(slot): slot for slot in slots}
        self._evidence = {"error_kind", *(name for step in steps.steps for name in evidence_columns(step))}
        self._evidence &= {"error_kind", *self._types}
        self._flags = {"corrected", *(step.column("corrected") for step in steps.steps)}
        others = {*self._types, *self._carried, *(name.removeprefix("input_") for name in self._carried)}
        self._others = {*others, "error", "error_kind"} - {*self.owners, *_PLACES, *self._flags}

    def header(self, slot: Slot) -> str:
        step, own = self.owners[slot[0]]
        return step.header(own, slot[1]).strip()

    def record_of(self, slot: Slot, value: Any) -> Record:
        step, own = self.owners[slot[0]]
        return step.kind.with_cell(own, slot[1], value)

    def read(self, path: Path, encoding: str | None, results: Path) -> Iterator[EditedLine]:
        ending = format_extension(str(path))
        if ending in WORKBOOKS and results.is_file():
            from vlmbatch.correct.workbook import paired_lines

            paired = paired_lines(path, open_results(results), self._carried, [*self.headers, *self._flags])
            for place, cells, twin in paired or ():
                line = self.line(place, cells, is_table=True)
                line.twin, line.is_exported = twin, True
                yield line
            if paired is not None:
                return
        records: Iterable[tuple[str, Record]]
        if formats.is_parquet(path):
            records = ((f"{path}, row {at}", row) for at, row in enumerate(open_results(path).rows(), 1))
        else:
            records = read_records(path, ("id", "result_id", *self.headers), encoding)
        for place, cells in records:
            if ending in ("csv", "tsv"):
                cells = {_unescaped(name): _unescaped(cell) for name, cell in cells.items()}
            yield self.line(place, cells, is_table=ending not in ("json", "jsonl", "ndjson", "parquet"))

    def line(self, place: str, cells: Record, is_table: bool) -> EditedLine:
        ours = self._ours(cells)
        if ours.get("id") in (None, ""):
            raise VlmbatchError(f"{place} has no id.")
        line = EditedLine(place, str(as_text(ours["id"])), as_text(ours.get("source")) or None)
        line.is_table, line.carried = is_table, {name: cells[name] for name in self._carried & cells.keys()}
        line.is_exported = not self._others.isdisjoint(cells) if is_table else "error_kind" in cells
        line.columns = {self.headers[name][0] if name in self.headers else name for name in ours}
        line.original = str(ours.get("original") or "")
        for name in self._flags & ours.keys():
            if (flag := _TRUTHS.get(str(ours[name]).strip().lower())) is not None:
                line.flags[name] = flag
        for name in self._evidence & ours.keys():
            with suppress(VlmbatchError):
                kind = self._types.get(name, pa.string())
                if (value := _explained(name, ours[name], kind, _parsed)) is not None:
                    line.evidence[name, None] = roughly(value)
        if FAILURE[0] in ours and FLAG[0] not in ours:  # the output had no corrections then
            line.evidence[FLAG] = None
        if not line.is_exported:
            if isinstance(seen := cells.get("seen"), dict) and isinstance(values := seen.get("values"), dict):
                line.seen = {name: one for name, one in values.items() if one and isinstance(one, list)}
                line.picture = str(seen.get("picture") or "")
            line.set_aside = None if "correction" in self._types else as_text(cells.get("correction"))
        try:
            for name in {"page", "start"} & ours.keys() & self._types.keys():
                setattr(line, name, self._value((name, None), ours[name], is_table))
            for header in (name for name in ours if name in self.headers):
                slot, cell = self.headers[header], ours[header]
                if isinstance(cell, str) and cell.endswith(CUT_MARK):
                    line.cut[slot] = cell.removesuffix(CUT_MARK)
                else:
                    line.cells |= self._cells(slot, cell, is_table)
        except VlmbatchError as error:
            line.fault = str(error)
        return line

    def _ours(self, cells: Record) -> Record:
        """Finds our columns in any letter case. Ours is `result_label` where the user's own is `label`."""
        found = {}
        for name in (*_PLACES, *self.headers, *self._evidence, *self._flags, "original"):
            header = PREFIX + name
            if header not in cells or header in self._carried:
                header = find_column(cells, name) or ""
            is_another = header != name and header in self.headers  # two questions may differ only in case
            if header and header not in self._carried and not is_another:
                found[name] = cells[header]
        return found

    def _cells(self, slot: Slot, cell: Any, is_table: bool) -> Cells:
        """Takes a whole list of answers, or a whole object, apart."""
        (step, own), kind = self.owners[slot[0]], self._types[slot[0]]
        if slot[1] is not None:
            return {slot: self._value(slot, cell, is_table)}
        if pa.types.is_struct(kind) and isinstance(given := _explained(slot[0], cell, kind, _parsed), dict):
            for key in sorted(given.keys() - {*kind.names}):
                raise VlmbatchError(f"{slot[0]} has no field {key!r}; it has {', '.join(kind.names)}")
            return {(slot[0], key): self._value((slot[0], key), one, False) for key, one in given.items()}
        cells = step_cells(step, {own: self._value(slot, cell, is_table)})
        return {one: value for one, value in cells.items() if one[0] == slot[0]}

    def _value(self, slot: Slot, cell: Any, is_table: bool) -> Any:
        (name, key), kind = slot, self._types.get(slot[0], pa.string())
        if key is not None:
            name, kind = self.header(slot), kind.field(key).type if pa.types.is_struct(kind) else pa.string()
        if key is None and name in self.owners and self.owners[name][0].kind.form != "data" and is_text(kind):
            _explained(name, cell, kind, _scalar)
        cell = _explained(name, cell, kind, _parsed) if is_table or not is_text(kind) else cell
        if isinstance(cell, list) and name in self.owners and self.owners[name][0].crops:  # some may be null
            return [_explained(name, item, kind.value_type, _typed) for item in cell]
        return _explained(name, cell, kind, _typed)


def _explained(name: str, cell: Any, kind: pa.DataType, convert: Callable[[Any, pa.DataType], Any]) -> Any:
    try:
        return convert(cell, kind)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, pa.ArrowException):
        raise VlmbatchError(f"{name} must be {_described(kind)}, not {json_text(cell):.60}") from None


def _unescaped(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and FORMULA_GUARD.match(cell) else cell


def _scalar(cell: Any, kind: pa.DataType) -> None:
    if isinstance(cell, list | dict):
        raise ValueError


def _parsed(cell: Any, kind: pa.DataType) -> Any:
    if not isinstance(cell, str):
        return cell
    if not (text := cell.replace("\r\n", "\n").strip()) or is_text(kind):
        return text or None
    if pa.types.is_boolean(kind):
        return _TRUTHS[text.lower()]
    if is_list(kind) and is_text(kind.value_type) and not re.match(r'\[\s*["\]]', text):
        return [item.strip() for item in text.split(",") if item.strip()]
    return json.loads(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)


def _typed(cell: Any, kind: pa.DataType) -> Any:
    if cell is None or (isinstance(cell, str) and is_text(kind)):
        return cell
    (value,) = decoded_array([cell], kind).to_pylist()
    if not _is_whole(cell, value):
        raise ValueError
    return encoder([pa.field("", kind)])({"": value})[""]


def _is_whole(given: Any, value: Any) -> bool:
    """Arrow cuts 2.5 to 2, takes text for a list, and fills in what a box lacks. That is no match."""
    if isinstance(value, list):
        return isinstance(given, list) and None not in given and all(map(_is_whole, given, value))
    if isinstance(value, dict):
        needed = value.keys() - {*_OPTIONAL_FIELDS} if "x1" in value or "question" in value else ()
        is_full = isinstance(given, dict) and all(value[key] is not None for key in needed)
        return is_full and all(_is_whole(given.get(key), item) for key, item in value.items())
    if isinstance(value, int | float):
        return given == value and isinstance(given, bool) == isinstance(value, bool)
    return True


def _described(kind: pa.DataType) -> str:
    if is_list(kind):
        return f"a list, each item {_described(kind.value_type)}"
    if pa.types.is_struct(kind):
        return f"an object with {', '.join(name for name in kind.names if name not in _OPTIONAL_FIELDS[:-1])}"
    if pa.types.is_integer(kind):
        return "a whole number"
    return "text" if is_text(kind) else "true or false" if pa.types.is_boolean(kind) else "a number"
