"""`vlmbatch correct`: puts people's values in the place of the model's. It applies every line, or none."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmbatch import files
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs.names import redacted, without_secrets
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.results.kinds import KINDS
from vlmbatch.results.schema import COLUMNS, ResultSchema
from vlmbatch.results.steps import CORRECTION_FIELDS, JobColumns, StepColumns
from vlmbatch.results.values import json_line
from vlmbatch.rows import Part, Record
from vlmbatch.store import journal
from vlmbatch.store.contents import Contents
from vlmbatch.store.corrections import Change
from vlmbatch.store.editing import save_corrections
from vlmbatch.store.edits import PICKING_COLUMNS, EditedLine, EditReader
from vlmbatch.store.migrate import result_of
from vlmbatch.store.reader import open_results


class CorrectionCounts(NamedTuple):
    corrected: int  # rows that differ from before
    lines: int


@dataclass(slots=True)
class _RowToCorrect:
    """A row of the output that a line may mean."""

    id: str
    source: str | None
    part: Part
    record: Record
    before: dict[str, Record]  # its corrections

    @property
    def changed_steps(self) -> list[str]:
        now = self.part.corrections
        return [step for step in self.before | now if self.before.get(step) != now.get(step)]


class _Corrector:
    """It is shown every row of the output, and then changes those that the lines name."""

    def __init__(
        self, results: Path, reader: EditReader, steps: JobColumns, lines: Path, encoding: str | None
    ):
        if not reader.columns:
            raise VlmbatchError(f"{results} has no caption, label, answers or boxes to correct.")
        self._results, self._reader, self._steps = results, reader, steps
        self._lines = list(reader.read(lines, encoding, results))
        self._ids = {_as_typed(id) for id, _ in self._lines}
        self._targets: defaultdict[str, list[_RowToCorrect]] = defaultdict(list)
        self._twins: defaultdict[tuple, list[_RowToCorrect]] = defaultdict(list)
        self._names_every_id = True

    def wants(self, id: str) -> bool:
        is_named = _as_typed(id) in self._ids
        self._names_every_id &= is_named
        return is_named

    def add(self, id: str, source: str | None, part: Part) -> _RowToCorrect:
        target = _RowToCorrect(id, source, part, self._steps.record(part), dict(part.corrections))
        self._targets[_as_typed(id)].append(target)
        self._twins[id, source, part.place.get("page"), part.place.get("start")].append(target)
        return target

    def apply(self) -> CorrectionCounts:
        for id, line in self._lines:
            is_whole_table = line.is_table and self._names_every_id
            self._apply(id, line, is_sheet=is_whole_table or self._reader.is_exported(line))
        changed = sum(bool(one.changed_steps) for targets in self._targets.values() for one in targets)
        return CorrectionCounts(changed, len(self._lines))

    def _apply(self, id: str, line: EditedLine, is_sheet: bool) -> None:
        targets = self._picked(id, line)
        records = [self._corrected(line, one, is_sheet) for one in targets]
        if is_sheet and any(
            record == one.part.corrections for record, one in zip(records, targets, strict=True)
        ):
            return
        if len(targets) > 1:
            raise VlmbatchError(
                f"{line.place}: {len(targets)} rows have the id {redacted(id)!r}; "
                "add its source, start or page to pick one."
            )
        targets[0].part.corrections = records[0]
        targets[0].record = self._steps.record(targets[0].part)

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

    def _corrected(self, line: EditedLine, target: _RowToCorrect, is_sheet: bool) -> dict[str, Record]:
        reader, record, now = self._reader, target.record, target.part.corrections
        values, flag = reader.values(line, record, is_sheet), reader.flag(line)
        if not values and flag and not record.get("corrected"):  # marked as right
            values = {name: record[name] for name in reader.columns if record.get(name) is not None}
        if values:
            own = {step.name: step.own(values) for step in self._steps.steps}
            return now | {step: now.get(step, {}) | value for step, value in own.items() if value}
        if flag is False and not is_sheet:
            return {}
        if not (flag or reader.names_a_column(line, record)):
            raise VlmbatchError(f"{line.place} has nothing to set; give {' or '.join(reader.columns)}.")
        return now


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
    counts = [CorrectionCounts(0, 0)]

    def find(opened: journal.Journal) -> list[Change]:
        contents = Contents(opened)
        fields = contents.columns.fields(opened.notes.own_fields())
        reader = EditReader(fields, contents.schema().carried, contents.settings.published)
        corrector = _Corrector(results, reader, contents.columns, lines, encoding)
        wanted = (entry for entry in contents if corrector.wants(entry[0].id))
        rows = [
            (stored, corrector.add(stored.id, stored.source, part))
            for stored, parts in wanted
            for part in parts
        ]
        counts.append(corrector.apply())
        return [
            Change(stored, one.part, step, one.part.corrections.get(step))
            for stored, one in rows
            for step in one.changed_steps
        ]

    save_corrections(results, find, is_edited)
    return counts[-1]


def _correct_file(path: Path, lines: Path, encoding: str | None) -> CorrectionCounts:
    """Corrects a result that has no journal, such as saved stdout."""
    results = open_results(path)
    names = results.schema.names
    end = names.index("error_kind") + 1 if "error_kind" in names else len(names)  # the manifest's follow
    ours = [field for field in results.schema if field.name in names[:end] or field.name in COLUMNS]
    carried = [field for field in results.schema if field not in ours]
    reader = EditReader(ours, [field.name for field in carried], results.settings)
    if recorded := results.settings:
        own = recorded.get("steps", {"": recorded}).items()
        steps = JobColumns(StepColumns(name, KINDS[result_of(values, bool(name))]) for name, values in own)
    else:
        steps = JobColumns([StepColumns("", KINDS[reader.columns[-1] if reader.columns else "caption"])])
    corrector = _Corrector(path, reader, steps, lines, encoding)
    targets = {
        number: corrector.add(
            row["id"], row.get("source"), steps.part({field.name: row[field.name] for field in ours})
        )
        for number, row in enumerate(results.rows())
        if corrector.wants(row["id"])
    }
    counts = corrector.apply()
    columns = ResultSchema(merge_fields(ours, CORRECTION_FIELDS), carried)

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
