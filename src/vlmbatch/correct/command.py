"""Applies a person's file to an output: every line, or none."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from vlmbatch import files
from vlmbatch.correct.cells import result_cells
from vlmbatch.correct.decide import Conflict, Decider
from vlmbatch.correct.lines import LineReader
from vlmbatch.correct.plain_file import PlainFile, turn_at
from vlmbatch.correct.shown import SheetOrigin, note_typed
from vlmbatch.correct.targets import TargetRow, Targets, tell_twins_apart
from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.results.kinds import Slot
from vlmbatch.results.steps import JobColumns
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Record
from vlmbatch.store import corrections, journal
from vlmbatch.store.contents import Contents
from vlmbatch.store.editing import save_corrections
from vlmbatch.store.reader import open_results
from vlmbatch.store.store import writing

log = logging.getLogger("vlmbatch")
_MOST_NAMED = 10  # of the lines that are refused


@dataclass
class Corrector:
    """`path` may be `results` itself, if that was edited by hand."""

    results: Path
    path: Path
    encoding: str | None = None
    force: bool = False
    # What `run` found:
    lines: int = 0
    corrected: int = 0  # rows that differ from before
    settled: list[str] = field(default_factory=list)  # the keys of corrections that are no longer set aside
    left: list[str] = field(default_factory=list)  # why others stay there
    needs_run: bool = False  # later steps may use one that was corrected
    _typed: dict[str, str] = field(default_factory=dict)

    def run(self) -> None:
        if not self.path.exists():
            raise VlmbatchError(f"{self.path} does not exist.")
        if journal.path_for(self.results).exists():
            save_corrections(self.results, self._correct_journal, self._is_output)
        elif self._is_output:
            raise UsageError(f"{self.results} has no journal beside it, by which to tell what was edited.")
        else:
            with writing(self.results), turn_at(self.results):
                self._correct_file()
        note_typed(self.results, self.path, self._typed)

    @property
    def _is_output(self) -> bool:
        return files.file_id(self.results) == files.file_id(self.path)

    def _correct_journal(self, opened: journal.Journal) -> bool:
        contents, notes = Contents(opened), opened.notes
        steps = contents.columns
        is_current = (
            self._is_output and not notes.is_stale and notes.last_correction == opened.last_correction()
        )

        def rows() -> Iterator[TargetRow]:
            for number, (stored, parts) in enumerate(contents):
                is_present = not notes.inputs or number < notes.present
                yield from (
                    TargetRow(stored.id, stored.source, one, steps, stored, is_present) for one in parts
                )

        fields = steps.fields(notes.own_fields())
        reader = LineReader(steps, fields, contents.schema().carried, _keys(steps, rows()))
        changed = self._decide(reader, rows(), opened, is_current)
        aside = {one.key for one in corrections.read(opened) if one.reason} if self.settled else set()
        self.settled = [key for key in self.settled if key in aside]  # the others hold again
        for key in self.settled:
            corrections.mark_replaced(opened, key)
        changes = [change for one in changed for change in one.changes]
        corrections.add(opened, changes)
        needed = {name for step in steps.steps for name in step.settings.get("needs", ())}
        self.needs_run = any(one.step in needed for one in changes)
        return bool(changes or self.settled)

    def _correct_file(self) -> None:
        """Corrects a result that has no journal, such as saved stdout."""
        file = PlainFile(open_results(self.results))
        reader = LineReader(file.steps, file.fields, file.carried, _keys(file.steps, file.targets()))
        if changed := self._decide(reader, file.targets(), None, False):
            file.write(changed)

    def _decide(
        self, reader: LineReader, rows: Iterable[TargetRow], opened: journal.Journal | None, is_current: bool
    ) -> list[TargetRow]:
        """Gives the rows whose corrections have changed."""
        if not reader.owners:
            raise VlmbatchError(f"{self.results} has no caption, label, answers or boxes to correct.")
        lines = list(reader.read(self.path, self.encoding, self.results))
        shared = opened.notes.settings.shared if opened and opened.notes.settings else {}
        if opened and not (shared.get("pages") or shared.get("segment")):
            tell_twins_apart(lines, opened)
        origin = SheetOrigin.find(self.results, self.path, lines, set(reader.owners))
        edited = list(origin.edited(lines))
        targets = Targets(str(self.results), lines, edited, origin, opened)
        for row in rows:
            targets.add(row)
        decider = Decider(reader, origin, targets, self.path.stat().st_mtime, is_current, self.force)
        decider.apply(edited)
        said = [(line, f"{line.place}: {error}.", error) for line, error in decider.refused]
        if faults := [(text, error) for line, text, error in said if not line.set_aside]:
            raise _refusal(faults)
        changed, stuck = (
            [one for one in targets.all if one.changed_steps],
            {line.set_aside for line, *_ in said},
        )
        self.settled = [line.set_aside for line in lines if line.set_aside and line.set_aside not in stuck]
        self.lines, self.corrected, self._typed = len(lines), len(changed), decider.typed
        self.left = [text for _, text, _ in said]
        return changed


def correct_row(
    target: TargetRow, fields: list[pa.Field], values: Record, seen: Record, picture: str
) -> None:
    """Takes one edit of the review page as a line about this row. It raises what refuses it.

    `seen` has the values that the page showed, by column. `corrected` in `values` marks them as right.
    """
    reader = LineReader(target.steps, fields, (), _keys(target.steps, [target]))
    line = reader.line("", values | {"id": target.id}, is_table=False)
    line.seen, line.picture = {name: [value] for name, value in seen.items()}, picture
    (targets := Targets("", [line], [line], SheetOrigin(), None)).add(target)
    (decider := Decider(reader, SheetOrigin(), targets, time.time(), False, False)).apply([line])
    for _, error in decider.refused:
        target.part.corrections = dict(target.before)
        raise error


def _keys(steps: JobColumns, rows: Iterable[TargetRow]) -> Iterator[Slot]:
    """Finds the questions, which may differ from row to row."""
    asking = [step for step in steps.steps if step.kind.form == "answers"]
    for step in asking:
        yield from ((step.column(step.kind.main), one) for one in step.settings.get("questions") or ())
    records = (row.record for row in (rows if asking else ()))
    yield from dict.fromkeys(slot for row in records for step in asking for slot in result_cells(step, row))


def _refusal(faults: list[tuple[str, VlmbatchError]]) -> VlmbatchError:
    """An error is one line, so several are logged before it."""
    has_conflict = any(isinstance(error, Conflict) for _, error in faults)
    if len(faults) == 1 and not has_conflict:
        return VlmbatchError(faults[0][0])
    for text, _ in faults[:_MOST_NAMED]:
        log.warning(text)
    refused = f"{counted(len(faults), 'line')} cannot be taken"
    if not has_conflict:
        return VlmbatchError(f"Nothing was applied, as {refused}.")
    return VlmbatchError(
        f"Nothing was applied, because of a conflict; {refused}. Delete such rows from the file, and edit "
        f"them in a new sheet or in `vlmbatch review`; or set them all the same with {option_name('force')}."
    )
