"""The rows of an output that a person's lines may mean, and what is known of their past."""

import filecmp
import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from vlmbatch.correct.cells import digest, digests, row_cells, typed_id
from vlmbatch.correct.lines import EditedLine
from vlmbatch.correct.shown import Picker, RowView, Seen, SheetOrigin
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import is_url
from vlmbatch.inputs.redaction import redacted
from vlmbatch.media.looks import look_alike, look_now
from vlmbatch.results.steps import JobColumns, StepColumns
from vlmbatch.rows import Part, Record, StepResult
from vlmbatch.store import corrections, identity
from vlmbatch.store.journal import PLACE_MARK, Journal, StoredInput

_PICTURE = re.compile(r"(\S*) (?:(\S*@[^@:\s]*:\w+))?")


@dataclass(eq=False)
class TargetRow:
    """One row. Its part has the corrections that the lines have given it so far."""

    id: str
    source: str | None
    part: Part
    steps: JobColumns
    stored: StoredInput | None = None
    is_present: bool = True
    before: dict[str, Record] = field(init=False)

    def __post_init__(self) -> None:
        self.before = dict(self.part.corrections)

    @property
    def changed_steps(self) -> list[str]:
        now = self.part.corrections
        return [step for step in self.before | now if self.before.get(step) != now.get(step)]

    @property
    def changes(self) -> list[corrections.Change]:
        assert self.stored is not None
        now = self.part.corrections
        return [
            corrections.Change(self.stored, self.part, step, now.get(step)) for step in self.changed_steps
        ]

    @property
    def record(self) -> Record:
        return self.steps.record(self.part)

    @cached_property
    def model(self) -> Record:
        return self.steps.record(replace(self.part, corrections={}))

    def view(self, record: Record, picture: str = "") -> RowView:
        place = self.part.place.get("page"), self.part.place.get("start")
        return RowView(digest(self.source), *place, picture, digests(row_cells(self.steps, record)))

    def has_picture(self, picture: str) -> bool | None:
        """Gives None where that is not known. A starred photo has other content, and the same look."""
        content, look = found.groups("") if (found := _PICTURE.fullmatch(picture)) else ("", "")
        if self.stored is None or (content and content == self.stored.content):
            return self.stored and True
        is_alike = look_alike(look, self.part.look)
        if is_alike is None and look and (path := identity.unchanged_path(self.source, self.stored.stamp)):
            is_alike = look_alike(look, look_now(path, self.part.place.get("page"), look))
        return False if is_alike is None and content and self.stored.content else is_alike


def tell_twins_apart(lines: list[EditedLine], journal: Journal) -> None:
    """Where a manifest asks one photo many things, a line means the row that alone has one of its cells."""
    whole = f"NOT is_retired AND NOT instr(prompt, '{PLACE_MARK}')"  # pages are told apart by their numbers
    keys = f"SELECT group_concat(key) FROM inputs WHERE {whole} GROUP BY id, source HAVING count(*) > 1"
    twins = {int(key) for (group,) in journal.query(keys) for key in group.split(",")}
    count, having = Counter[tuple[str, str]](), defaultdict(list)
    for stored in journal.inputs(key for key in journal.order().tolist() if key in twins):
        row = typed_id(stored.id), digest(stored.source)
        for name, cell in json.loads(stored.cells or "[{}]")[0].items():
            having[row, name.removeprefix("input_"), digest(cell)].append(count[row])
        count[row] += 1
    for line in lines if having else ():
        row, cells = (typed_id(line.id), digest(line.source)), line.carried.items()
        found = (having[row, name.removeprefix("input_"), digest(cell)] for name, cell in cells)
        if len(meant := {numbers[0] for numbers in found if len(numbers) == 1}) == 1:
            line.twin = meant.pop()


class Targets:
    """It is shown every row, and keeps those that have the id or the picture of a line."""

    def __init__(
        self,
        name: str,
        lines: list[EditedLine],
        edited: list[EditedLine],
        origin: SheetOrigin,
        journal: Journal | None,
    ) -> None:
        self._name, self._journal = name, journal
        self._named, self._ids = ({typed_id(line.id) for line in some} for some in (lines, edited))
        self._has_zeros = any(id.startswith("0") and id.strip("0") for id in self._named)
        pictures = (seen.views[0].picture if (seen := origin.seen(one)) else one.picture for one in edited)
        self._tokens = {token for picture in pictures for token in picture.split()}
        self._groups: dict[TargetRow, Seen] = {}
        self._by_id = defaultdict[str, list[TargetRow]](list)
        self._by_token = defaultdict[str, list[TargetRow]](list)
        self._pickers: dict[str, Picker[TargetRow]] = {}
        self._padded: dict[str, str] = {}  # ids with leading zeros, by what a spreadsheet makes of them
        self.are_all_named = True
        self.all: list[TargetRow] = []

    def add(self, target: TargetRow) -> None:
        id, tokens = typed_id(target.id), {target.part.look, target.stored.content if target.stored else ""}
        if id.isdecimal() and (number := id.lstrip("0") or "0") != id:
            self._padded[number] = id
        self.are_all_named &= id in self._named
        if id in self._ids or tokens & self._tokens:
            self.all.append(target)
            self._by_id[id].append(target)
            for token in tokens & self._tokens if target.is_present else ():
                self._by_token[token].append(target)

    def pick(self, line: EditedLine, noted: Seen | None) -> list[TargetRow]:
        """A picture is followed to another file only where its id is no longer among the inputs."""
        id, shown = typed_id(line.id), repr(redacted(line.id))
        found = self._picked(id, self._by_id.get(id, []), line)
        if not any(one.is_present for one in found):
            picture = noted.views[0].picture if noted else line.picture
            source = noted.views[0].source if noted else digest(line.source)
            alike = (self._picked(f" {one}", self._by_token[one], line) for one in picture.split())
            renamed = {one for rows in alike for one in rows if digest(one.source) != source}
            found = list(renamed) if len(renamed) == 1 else found
        if not found and id in self._by_id:
            raise VlmbatchError(f"no row with the id {shown} has that page or start")
        if not found:
            hint = f"; a spreadsheet drops the zeros of {self._padded[id]}" if id in self._padded else ""
            raise VlmbatchError(f"{self._name} has no row with the id {shown}{hint}")
        return found if found[0].id == found[-1].id else [one for one in found if one.id == line.id] or found

    def lost_zeros(self, line: EditedLine) -> str | None:
        """Gives another id that a spreadsheet would have turned into the line's."""
        return None if self._has_zeros else self._padded.get(line.id)

    def has_source(self, target: TargetRow, source: str) -> bool:
        """Its folder may have been moved or copied, and its URL signed again."""
        own = target.source or source
        if is_url(source) or is_url(own):
            return digest(source.partition("?")[0]) == digest(own.partition("?")[0])
        if source != own and os.path.isfile(source) and os.path.isfile(own):
            return filecmp.cmp(source, own, shallow=False)
        if os.path.isabs(source) and self._journal and self._journal.has_moved_from(source):
            source = os.path.basename(source)
        return f"/{own}".endswith(f"/{source}")

    def any_of(self, found: list[TargetRow]) -> Seen:
        """Gives the views of rows that a sheet's columns do not tell apart."""
        if found[0] not in self._groups:
            views = [one.view(record) for one in found for record in (one.record, one.model)]
            self._groups[found[0]] = Seen(views)
        return self._groups[found[0]]

    def is_readdressed(self, line: EditedLine) -> bool:
        """Tells whether a person has given a correction that is set aside the id of another row."""
        return bool(line.set_aside) and self._ids_by_key.get(line.set_aside) not in (None, typed_id(line.id))

    def past(self, target: TargetRow, step: StepColumns) -> list[RowView]:
        """Gives the results that the model had given the row's id before."""
        found = self._past.get((target.id, target.part.number, step.name), ())
        blank = step.flat(dict.fromkeys(step.own_names))
        records = ((step.flat(step.kind.completed(json.loads(text))), look) for look, text in found)
        views = [target.view(target.model | blank | record, f" {look}") for record, look in records]
        if step.otherwise:  # it may have been skipped then
            results = target.part.results | {step.name: StepResult(None, "", is_skipped=True)}
            views.append(target.view(target.steps.record(Part(0, target.part.place, results))))
        return views

    def history(self, target: TargetRow, step: StepColumns) -> list[corrections.Correction]:
        """Gives the corrections that the row's id has had, the newest first."""
        return self._history.get((target.id, target.part.number, step.name), [])

    def _picked(self, key: str, targets: list[TargetRow], line: EditedLine) -> list[TargetRow]:
        if key not in self._pickers:
            self._pickers[key] = Picker((one.view({}), one) for one in targets)
        return self._pickers[key].pick(line)

    @cached_property
    def _past(self) -> dict[tuple[str, int, str], list[tuple[str, str]]]:
        found, ids = defaultdict(list), {one.id for one in self.all}
        for id, part, step, look, record in self._journal.past(ids) if self._journal else ():
            found[id, part, step].append((look, record))
        return found

    @cached_property
    def _ids_by_key(self) -> dict[str | None, str]:
        return {one.key: typed_id(one.id) for history in self._history.values() for one in history}

    @cached_property
    def _history(self) -> dict[tuple[str, int, str], list[corrections.Correction]]:
        found = defaultdict(list)
        for are_replaced in (False, True):
            for one in corrections.read(self._journal, are_replaced) if self._journal else ():
                found[one.id, one.part, one.step].append(one)
        return found
