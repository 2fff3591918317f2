"""Decides which cells a person changed, and sets them on the rows that the person saw.

A cell has three values: the one that is given, the one that was seen, and the one that the row has now.
It is an edit if the first two differ, and then a conflict if the last two do.
"""

from dataclasses import dataclass, field

from vlmbatch.correct.cells import (
    FAILURE,
    FLAG,
    Cells,
    digest,
    digests,
    evidence_columns,
    plain,
    result_cells,
    step_cells,
)
from vlmbatch.correct.lines import EditedLine, LineReader
from vlmbatch.correct.shown import Seen, SheetOrigin, cell_key
from vlmbatch.correct.targets import TargetRow, Targets
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.redaction import redacted, with_secrets
from vlmbatch.inputs.values import json_text
from vlmbatch.results.kinds import Slot
from vlmbatch.results.steps import StepColumns

_CLOCK_SECONDS = 0.01  # by which a file's time may lag


class Conflict(VlmbatchError):
    """An edit to a row that is no longer what the person saw."""


class _StepEdit:
    """What one line does to one step of a row."""

    def __init__(self, line: EditedLine, target: TargetRow, step: StepColumns) -> None:
        self.line, self.target, self.step = line, target, step
        self.now = result_cells(step, target.record)
        self.held = step_cells(step, target.part.corrections.get(step.name, {}))  # what a person has set
        self.given = self.own(line.cells)
        self.changed: Cells = {}  # those that are not as they were seen
        self.right: Cells = {}  # to be marked as right
        self.is_withdrawn = False

    @property
    def new(self) -> Cells:
        return {slot: value for slot, value in self.changed.items() if _differ(value, self.now.get(slot))}

    def own(self, cells: Cells) -> Cells:
        names = set(map(self.step.column, self.step.kind.settable))
        return {slot: value for slot, value in cells.items() if slot[0] in names}


@dataclass
class Decider:
    reader: LineReader
    origin: SheetOrigin
    targets: Targets
    written: float  # when the file was last changed
    is_current: bool  # the file is the output itself, with the rows that it has now
    force: bool
    refused: list[tuple[EditedLine, VlmbatchError]] = field(default_factory=list)
    typed: dict[str, str] = field(default_factory=dict)  # for `note_typed`
    _undoings: list[_StepEdit] = field(default_factory=list)

    def apply(self, lines: list[EditedLine]) -> None:
        for line in lines:
            try:
                self._apply(line)
            except VlmbatchError as error:
                self.refused.append((line, error))
        # A cell that is put back alone was typed. Otherwise an older copy may have been saved over the sheet.
        is_typed = len(self._undoings) == 1 and not any(one.changed_steps for one in self.targets.all)
        why = "it would undo a correction; if this is an older copy of the sheet, give it another name"
        for edit in self._undoings:
            if is_typed or self.force:
                self._make(edit)
            else:
                self.refused.append((edit.line, Conflict(why)))

    def _apply(self, line: EditedLine) -> None:
        if line.set_aside and line.flags.get("corrected") is False:
            return
        if line.fault or not (line.cells or line.cut or line.flags):
            names = " or ".join(self.reader.owners)
            raise VlmbatchError(line.fault or f"it has nothing to set; give {names}")
        noted = self.origin.seen(line)
        line.is_exported |= bool(noted) or (line.is_table and self.targets.are_all_named)
        if line.is_exported and not noted and (not line.flags.get("corrected") or line.original):
            line.flags.pop("corrected", None)  # it is as it was exported
        if line.is_table and not line.is_exported:
            line.cells = {slot: value for slot, value in line.cells.items() if value is not None}
        if len(found := self.targets.pick(line, noted)) > 1:
            if line.is_exported and not line.flags and self.targets.any_of(found).agrees(line.cells):
                return
            advice = "add its source, start or page to pick one"
            raise VlmbatchError(f"{len(found)} rows have the id {redacted(line.id)!r}; {advice}")
        edits = [_StepEdit(line, found[0], step) for step in self.reader.steps]
        views = [(noted, noted) if noted else self._views(edit) for edit in edits]
        for edit, (untouched, _) in zip(edits, views, strict=True):
            changed = (slot for slot, value in edit.given.items() if not untouched.shows(slot, value))
            edit.changed = {slot: self._checked(edit, slot) for slot in changed}
        if line.flags.get("corrected") is False and any(edit.new for edit in edits):
            del line.flags["corrected"]  # the values count
        for edit, (_, seen) in zip(edits, views, strict=True):
            self._read_flag(edit)
            self._check_cut(edit, seen)
            if (edit.new or edit.right or edit.is_withdrawn) and not self.force:
                self._check_picture(line, edit.target, seen)
                self._check_cells(edit, seen)
            self._make(edit)
            self._find_undoing(edit)

    def _views(self, edit: _StepEdit) -> tuple[Seen, Seen]:
        """Where no export was noted: the views whose cells are no edits, and those that edits rest on."""
        line, target, step, record = edit.line, edit.target, edit.step, edit.target.record
        if line.seen:
            shown = {  # a page may have saved other values before, which the row then took
                name: next((one for one in values if not _differ(one, record.get(name))), values[0])
                for name, values in line.seen.items()
            }
            seen = Seen([target.view(record | shown, line.picture)._replace(source=digest(line.source))])
            return seen, seen
        now = target.view(record)
        if self.is_current or not line.is_exported:
            return Seen([now] if self.is_current else []), Seen([now])
        model, past = target.view(target.model), self.targets.past(target, step)
        if not line.evidence:
            older, untouched = Seen(past), Seen([now, model])
            is_stale = any(older.shows(*cell) and not untouched.shows(*cell) for cell in edit.given.items())
            return untouched, Seen([] if is_stale else [now])
        evidence = {slot: value for slot, value in line.evidence.items() if slot != FLAG}
        fitting = [model] if Seen([model]).agrees(evidence) else []
        if any(f'"{name}":' in line.original for name, _ in edit.given):  # it was exported with a correction
            values = (step_cells(step, one.value or {}) for one in self.targets.history(target, step))
            earlier = [now._replace(cells=digests(cells)) for cells in values]
            return Seen([now, *earlier]), Seen([now] if fitting else [])
        own = {slot: value for slot, value in evidence.items() if slot[0] in evidence_columns(step)}
        fitting += [view for view in past if Seen([view]).agrees(own)]
        was_not_run = step.name and not own and step.column("error_kind") in line.columns
        blank = [now._replace(cells={})] if FAILURE in evidence or was_not_run else []
        return Seen([*(fitting or [model]), *blank]), Seen(fitting)

    def _checked(self, edit: _StepEdit, slot: Slot) -> object:
        """Gives the value as the step would spell it."""
        step, value = edit.step, edit.given[slot]
        if not _differ(value, edit.now.get(slot)):
            return value
        if edit.line.is_table and edit.line.is_exported:
            value = with_secrets(value, edit.now.get(slot))
        try:
            model = step.own(edit.target.model)
            piece = step.kind.checked(self.reader.record_of(slot, value), model, step.settings)
        except ValueError as error:
            raise VlmbatchError(f"{self.reader.header(slot)} {error}") from None
        return result_cells(step, step.flat(piece))[slot]

    @staticmethod
    def _read_flag(edit: _StepEdit) -> None:
        line, step, given = edit.line, edit.step, edit.given
        flag = line.flags.get(own := step.column("corrected"), line.flags.get("corrected"))
        edit.is_withdrawn = flag is False and bool(edit.held) and (line.is_exported or not given)
        is_repeated = not (line.is_exported or line.seen or edit.new or edit.held.keys() & given.keys())
        if line.set_aside or is_repeated or (flag and not line.is_exported):
            edit.right = given
        if flag and not edit.right and (given or not line.cells or own in line.flags):
            cells = given or step_cells(step, step.own(edit.target.record))
            edit.right = {slot: value for slot, value in cells.items() if value is not None}

    def _check_cut(self, edit: _StepEdit, seen: Seen) -> None:
        for slot, text in edit.own(edit.line.cut).items():
            whole = edit.now.get(slot)
            if (
                isinstance(whole, str)
                and seen.shows(slot, whole)
                and not plain(whole).startswith(plain(text))
            ):
                name = self.reader.header(slot)
                raise VlmbatchError(f"{name} was cut to fit its cell, so edit it in a CSV file")

    def _check_picture(self, line: EditedLine, target: TargetRow, seen: Seen) -> None:
        id, source = redacted(line.id), line.source
        verdicts = [(target.has_picture(one.picture), one.source) for one in seen.views]
        if any(is_same is False for is_same, _ in verdicts):
            raise Conflict(f"{id} is now another picture than the one that was looked at")
        if (True, digest(source)) in verdicts or self.targets.is_readdressed(line):
            return
        if source and not self.targets.has_source(target, source):
            raise Conflict(f"it is about {redacted(source)}, but {id} is {redacted(target.source or '')}")
        if line.is_table and not source and (padded := self.targets.lost_zeros(line)):
            raise Conflict(f"the id {id} may be {padded}, of which a spreadsheet drops the zeros")

    def _check_cells(self, edit: _StepEdit, seen: Seen) -> None:
        line, history = edit.line, self.targets.history(edit.target, edit.step)
        is_older = history and self.written + _CLOCK_SECONDS < max(one.time for one in history)
        replaced = [step_cells(edit.step, one.value or {}) for one in history[1:]] if is_older else []
        if edit.is_withdrawn and {} in replaced:
            raise Conflict(f"{redacted(line.id)} has been corrected again since this file was written")
        stale = {slot: value for slot, value in edit.right.items() if _differ(value, edit.now.get(slot))}
        for slot, value in (edit.held if edit.is_withdrawn else stale | edit.new).items():
            name, now = f"the {self.reader.header(slot)} of {redacted(line.id)}", edit.now.get(slot)
            was_replaced = any(slot in old and not _differ(old[slot], value) for old in replaced)
            if slot in edit.new and (slot in edit.held if line.set_aside else was_replaced):
                raise Conflict(f"{name} has a newer correction, {json_text(now):.60}")
            if seen.digests(slot) != {digest(now)} != {self.origin.typed.get(cell_key(line, slot))}:
                raise Conflict(f"{name} has changed since it was looked at, and is now {json_text(now):.60}")

    def _find_undoing(self, edit: _StepEdit) -> None:
        """Finds cells that are as an export had them, where this file has had the correction that holds."""
        last = self.origin.last_had(edit.line) if edit.held else {}
        slots = last.keys() & edit.held.keys() - edit.changed.keys()
        if back := {slot: edit.given[slot] for slot in slots if last[slot] == {digest(edit.now.get(slot))}}:
            self._undoings.append(undoing := _StepEdit(edit.line, edit.target, edit.step))
            undoing.changed = back

    def _make(self, edit: _StepEdit) -> None:
        target, step, new = edit.target, edit.step, edit.new
        corrections, before = target.part.corrections, dict(target.part.corrections)
        if edit.is_withdrawn:
            del corrections[step.name]
        for slot in new | edit.right:
            record = target.record
            piece = self.reader.record_of(slot, new.get(slot, result_cells(step, record).get(slot)))
            corrections[step.name] = step.kind.added(corrections.get(step.name, {}), piece, step.own(record))
        if corrections == before:
            return
        now, value = result_cells(step, target.record), corrections.get(step.name)
        is_lost = any(_differ(one, now.get(slot)) for slot, one in edit.changed.items())
        if is_lost or (value and step.settings and not step.kind.fits(value, step.settings)):
            target.part.corrections, name = before, step.column(step.kind.main)
            if step.crops and is_lost:
                raise VlmbatchError(
                    f'{name} needs one item for each box of {step.crops}, as in ["a, b", "c"]'
                )
            raise VlmbatchError(f"its values for {name} do not fit each other, or the step")
        if edit.line.is_exported:
            self.typed |= {cell_key(edit.line, slot): digest(one) for slot, one in new.items()}


def _differ(a: object, b: object) -> bool:
    return digest(a) != digest(b)
