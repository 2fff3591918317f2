"""`vlmbatch correct`: puts people's values in the place of the model's. It applies every line, or none."""

import os
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmbatch import files
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs.names import redacted, without_secrets
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.results.schema import COLUMNS, ResultSchema
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import corrections, journal
from vlmbatch.store.edits import PICKING_COLUMNS, EditedLine, EditReader
from vlmbatch.store.reader import open_results
from vlmbatch.store.settings import Settings
from vlmbatch.store.store import Store


class CorrectionCounts(NamedTuple):
    corrected: int  # rows that differ from before
    lines: int


@dataclass(slots=True)
class _RowToCorrect:
    """A row of the output that a line may mean."""

    id: str
    source: str | None
    record: Record
    is_changed: bool = False


class _Corrector:
    """It is shown every row of the output, and then changes those that the lines name."""

    def __init__(
        self, results: Path, reader: EditReader, settings: Record | None, lines: Path, encoding: str | None
    ):
        if not reader.columns:
            raise VlmbatchError(f"{results} has no caption, label, answers or boxes to correct.")
        self._results, self._reader, self._settings = results, reader, settings
        self._lines = list(reader.read(lines, encoding, results))
        self._ids = {_as_typed(id) for id, _ in self._lines}
        self._targets: defaultdict[str, list[_RowToCorrect]] = defaultdict(list)
        self._twins: defaultdict[tuple, list[_RowToCorrect]] = defaultdict(list)
        self._names_every_id = True

    def wants(self, id: str) -> bool:
        is_named = _as_typed(id) in self._ids
        self._names_every_id &= is_named
        return is_named

    def add(self, id: str, source: str | None, record: Record) -> _RowToCorrect:
        self._targets[_as_typed(id)].append(target := _RowToCorrect(id, source, record))
        self._twins[id, source, record.get("page"), record.get("start")].append(target)
        return target

    def apply(self) -> CorrectionCounts:
        for id, line in self._lines:
            is_whole_table = line.is_table and self._names_every_id
            self._apply(id, line, is_sheet=is_whole_table or self._reader.is_exported(line))
        changed = sum(one.is_changed for targets in self._targets.values() for one in targets)
        return CorrectionCounts(changed, len(self._lines))

    def _apply(self, id: str, line: EditedLine, is_sheet: bool) -> None:
        targets = self._picked(id, line)
        records = [self._corrected(line, one.record, is_sheet) for one in targets]
        if is_sheet and any(record == one.record for record, one in zip(records, targets, strict=True)):
            return
        if len(targets) > 1:
            raise VlmbatchError(
                f"{line.place}: {len(targets)} rows have the id {redacted(id)!r}; "
                "add its source, start or page to pick one."
            )
        if records[0] != targets[0].record:
            targets[0].record, targets[0].is_changed = records[0] | {corrections.TIME: time.time()}, True

    def _picked(self, id: str, line: EditedLine) -> list[_RowToCorrect]:
        if line.twin is not None:
            twins = self._twins[id, line.cells["source"], line.cells["page"], line.cells["start"]]
            if line.twin < len(twins):
                return [twins[line.twin]]
        if not (targets := self._targets.get(_as_typed(id))):
            raise VlmbatchError(f"{line.place}: {self._results} has no row with the id {redacted(id)!r}.")
        targets = [one for one in targets if one.id == id] or targets
        for name in PICKING_COLUMNS:
            fitting = [one for one in targets if self._reader.picks(line, one.source, one.record, name)]
            if not fitting and name != "source":  # which changes when a folder moves
                raise VlmbatchError(f"{line.place}: no row with the id {redacted(id)!r} has that {name}.")
            targets = fitting or targets
        return targets

    def _corrected(self, line: EditedLine, record: Record, is_sheet: bool) -> Record:
        reader = self._reader
        values, flag = reader.values(line, record, is_sheet), reader.flag(line)
        if not values and flag and not record.get("corrected"):  # marked as right
            values = {name: record[name] for name in reader.columns if record.get(name) is not None}
        if values:
            if {"label", "labels"} <= {*reader.columns} and "steps" not in (self._settings or {}):
                values = _with_both_label_columns(values, record)
            return corrections.corrected(record, values, self._settings)
        if flag is False and not is_sheet:
            return corrections.as_the_model_gave(record)
        if not (flag or reader.names_a_column(line, record)):
            raise VlmbatchError(f"{line.place} has nothing to set; give {' or '.join(reader.columns)}.")
        return record


def _with_both_label_columns(values: Record, record: Record) -> Record:
    """Keeps `label` one of `labels`, where a line sets only one of the two."""
    best, labels = record.get("label"), record.get("labels") or []
    if "labels" in values and "label" not in values:
        given = values["labels"] or [None]
        return values if best in given else values | {"label": given[0]}
    if "label" in values and "labels" not in values and (label := values["label"]) not in labels:
        return values | {"labels": [] if label is None else [label, *(one for one in labels if one != best)]}
    return values


def _as_typed(id: str) -> str:
    """People type a name with other spaces, or other forms of its accents, than a file has."""
    return unicodedata.normalize("NFKC", without_secrets(id)).strip()


def correct_results(results: Path, lines: Path, encoding: str | None = None) -> CorrectionCounts:
    """`lines` may be `results` itself, if that was edited by hand."""
    if not lines.exists():
        raise VlmbatchError(f"{lines} does not exist.")
    is_edited = files.file_id(results) == files.file_id(lines)
    if journal.path_for(results).exists():
        return _correct_journal(results, lines, encoding, is_edited)
    if is_edited:
        raise UsageError(f"{results} has no journal beside it, by which to tell what was edited.")
    return _correct_file(results, lines, encoding)


def _correct_journal(results: Path, lines: Path, encoding: str | None, is_edited: bool) -> CorrectionCounts:
    unused = Settings({}, {})
    with closing(Store(results, lambda recorded: recorded or unused, is_edited=is_edited)) as store:
        contents, notes = store.contents, store.contents.notes
        if store.recorded is None:
            raise VlmbatchError(f"{results} has no rows to correct.")
        reader = EditReader(notes.fields, contents.result_schema().carried, notes.recorded)
        corrector = _Corrector(results, reader, notes.recorded, lines, encoding)
        inputs, positions = notes.inputs if notes.closed else None, contents.index.place_all()
        rows = [
            (
                stored,
                [corrector.add(head.id, head.source, one) for one in contents.packed_body(stored).records],
            )
            for _, stored in contents.index.in_order()
            if corrector.wants((head := stored.head).id)
        ]
        counts = corrector.apply()
        store.declare(store.recorded, corrections.FIELDS if counts.corrected else [])
        with store.lock, store.writing():
            for stored, targets in rows:
                if any(one.is_changed for one in targets):
                    records = [one.record for one in targets]
                    body = contents.packed_body(stored)._replace(records=records)
                    store.put(stored.head._replace(errors=journal.errors_of(records)), body)
        store.finish(positions, inputs, [] if counts.corrected else notes.last_run)
        return counts


def _correct_file(path: Path, lines: Path, encoding: str | None) -> CorrectionCounts:
    """Corrects a result that has no journal, such as saved stdout."""
    results = open_results(path)
    names = results.schema.names
    end = names.index("error_kind") + 1 if "error_kind" in names else len(names)  # the manifest's follow
    ours = [field for field in results.schema if field.name in names[:end] or field.name in COLUMNS]
    carried = [field for field in results.schema if field not in ours]
    reader = EditReader(ours, [field.name for field in carried], results.settings)
    corrector = _Corrector(path, reader, results.settings, lines, encoding)
    targets = {
        number: corrector.add(row["id"], row.get("source"), {field.name: row[field.name] for field in ours})
        for number, row in enumerate(results.rows())
        if corrector.wants(row["id"])
    }
    counts = corrector.apply()
    columns = ResultSchema(merge_fields(ours, corrections.FIELDS), carried)

    def corrected(rows: Iterable[Record]) -> Iterator[Record]:
        for number, row in enumerate(rows):
            record = (
                targets[number].record if number in targets else {one.name: row[one.name] for one in ours}
            )
            yield from columns.flatten(row["id"], row.get("source"), [record], row, row.get("extra"))

    if counts.corrected:
        with files.replacing(Path(os.path.realpath(path))) as draft:
            rows = corrected(results.rows())
            if formats.is_parquet(path):
                about = {"format": journal.FORMAT, "settings": results.settings}
                formats.write_parquet(draft, formats.in_chunks(rows, lambda _: 4096), columns.schema, about)
            else:
                draft.writelines(map(json_line, rows))
    return counts
