"""A person's corrections, which are kept apart from the model's results and never deleted.

One belongs to a picture and a step. `settle` decides where each holds, whatever has happened to the rows.
"""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from vlmbatch.media.looks import look_alike, look_now
from vlmbatch.results.crops import share_a_box
from vlmbatch.results.kinds import KINDS
from vlmbatch.rows import Part, Record, Row
from vlmbatch.store import identity
from vlmbatch.store.journal import PLACE_MARK, Journal, StoredInput, dumps
from vlmbatch.store.settings import Settings

_WHERE = ("page", "start", "end")
_MOST_ROWS = 256  # that are looked at for one correction
_OWNERS = {name: f"json_extract(body, '$.{name}')" for name in ("input", "former")}
_ON_INPUTS = " UNION ".join(
    f"SELECT number FROM corrections WHERE {owner} IN (SELECT value FROM json_each(?1))"
    for owner in _OWNERS.values()
)


class Change(NamedTuple):
    stored: StoredInput
    part: Part
    step: str
    value: Record | None  # all the columns that a person has set for the step; None withdraws them


@dataclass(frozen=True, slots=True)
class Correction:
    key: str  # the same in a shard and in the merged output
    step: str
    value: Record | None  # the task's columns that were set; None withdraws the corrections before it
    time: float
    kind: str  # of the step's result
    question: str  # what the step asked
    digest: str | None  # of the cells that it used, where that is known
    was_skipped: bool
    where: Record  # the page or the segment
    # The input that it is on, or was last on:
    id: str
    source: str | None
    stamp: str
    content: str
    look: str
    input: int
    part: int
    former: int | None = None  # an absent row of the same picture, which shows it too
    twins: list[str] = field(default_factory=list)  # copies that the person could see, and did not correct
    reason: str | None = None  # why it is set aside

    def misfit(self, settings: Settings) -> str | None:
        """Says why it is no answer of the step as that is now."""
        if (step := settings.steps.get(self.step)) is None:
            return "the output no longer has its step"
        if _question(step.values) != (self.kind, self.question):
            return "its step now asks something else"
        if self.value is not None and not KINDS[self.kind].fits(self.value, step.values):
            return "its step can no longer give this value"
        return None

    def is_of(self, row: Row | StoredInput, look: str) -> bool:
        """Tells whether a row has the picture that the person saw. The surest evidence decides."""
        if self.content and self.content == row.content:
            return True
        if (is_alike := look_alike(self.look, look)) is not None:
            return is_alike
        if self.id != row.id or (self.content and row.content):
            return False
        # A file that was missing may have come, or still be missing in a folder that has moved.
        return self.stamp in ("", row.stamp) if self.source == row.source else not (self.stamp or row.stamp)

    def is_at(self, part: Part) -> bool:
        """A video that could not be opened has no times, so that either side may lack them."""
        where = _where(part)
        return where == self.where or (part.number == self.part == 0 and not (where and self.where))

    def answers(self, part: Part, has_otherwise: bool) -> bool:
        """Tells whether the step still puts the same question to the row."""
        if (result := part.results.get(self.step)) is None:
            return True
        is_left_out = result.is_skipped and not (self.was_skipped or has_otherwise)
        is_same = self.digest in (None, result.digest) or share_a_box(self.value, result.record)
        return is_same and not is_left_out

    def on(self, row: Row | StoredInput) -> "Correction":
        """Gives it for a row that is known to have its picture."""
        return replace(self, id=row.id, source=row.source, stamp=row.stamp, content=row.content)


def made_on(
    settings: Settings, stored: StoredInput, part: Part, step: str, value: Record | None, at: float
) -> Correction:
    result = part.results.get(step)
    digest = result.digest if result else None if step else stored.prompt.partition(PLACE_MARK)[0]
    key = hashlib.sha256(
        ascii((stored.id, part.number, step, value, at, at or stored.key)).encode()
    ).hexdigest()
    asked = *_question(settings.steps[step].values), digest, bool(result and result.is_skipped), _where(part)
    picture = stored.id, stored.source, stored.stamp, stored.content, part.look
    return Correction(key[:20], step, value, at, *asked, *picture, stored.key, part.number)


def prepare(journal: Journal) -> None:
    """Makes the indexes by which a few rows are corrected without reading the others."""
    for name, owner in _OWNERS.items():
        journal.query(f"CREATE INDEX IF NOT EXISTS by_{name} ON corrections ({owner})")
    journal.find("content", "FALSE", [])


def add(journal: Journal, changes: Collection[Change]) -> None:
    """Sets steps' columns for parts, in the place of their earlier corrections. Call it in a transaction."""
    assert journal.notes.settings is not None
    prepare(journal)
    earlier, steps = holding(journal, {one.stored.key for one in changes}), journal.notes.settings.steps
    is_present = _Presence(journal.written_order()[: journal.notes.present])
    times = defaultdict[tuple[int, int], float](time.time)  # a row's steps are corrected at one moment
    columns = journal.notes.settings.columns
    for stored, part, step, value in changes:
        for old in earlier.get((stored.key, part.number), ()):
            if old.step == step:
                mark_replaced(journal, old.key)
        copies = journal.find("content", f"content = ? LIMIT {_MOST_ROWS}", [stored.content or None])
        twins = [one.id for one in copies if one.id != stored.id and is_present(one.key)]
        twins = twins if is_present(stored.key) else []  # an absent row's copy is its file under a new name
        value = columns.with_boxes(part, step, value)
        made = made_on(journal.notes.settings, stored, part, step, value, times[stored.key, part.number])
        corrected = {*part.corrections, *(one.step for one in earlier.get((stored.key, part.number), ()))}
        if not corrected.isdisjoint(steps[step].values.get("needs", ())):
            # The person saw an earlier step's correction, which this step may not have followed yet.
            made = replace(made, digest=None, was_skipped=True)
        insert(journal, _with_look(replace(made, twins=twins)))


def bind(journal: Journal, last: int) -> None:
    """After a whole run, those up to `last` that had no digest take that of their step's result."""
    journal.query(
        "UPDATE corrections SET body = json_set(body, '$.digest', digest, '$.was_skipped', is_skipped)"
        " FROM results WHERE number <= ? AND json_extract(body, '$.digest') IS NULL"
        " AND NOT is_unclaimed(input) AND (input, part, step)"
        " = (json_extract(body, '$.input'), json_extract(body, '$.part'), json_extract(body, '$.step'))",
        [last],
    )


def insert(journal: Journal, correction: Correction) -> None:
    """One that the journal has already is left as it is."""
    values = correction.key, dumps(asdict(correction))
    journal.query("INSERT OR IGNORE INTO corrections VALUES (NULL, ?, FALSE, ?)", values)


def mark_replaced(journal: Journal, key: str) -> None:
    journal.query("UPDATE corrections SET is_replaced = TRUE WHERE key = ?", [key])


def read(
    journal: Journal, are_replaced: bool | None = False, keys: Iterable[int] | None = None
) -> list[Correction]:
    """Gives the newest first: those on the inputs `keys`, or all. None takes the replaced and the others."""
    condition = "is_replaced = coalesce(?2, is_replaced)" + (
        "" if keys is None else f" AND number IN ({_ON_INPUTS})"
    )
    values = dumps(list(keys or ())), are_replaced
    bodies = journal.query(f"SELECT body FROM corrections WHERE {condition} ORDER BY number DESC", values)
    return sorted((Correction(**json.loads(body)) for (body,) in bodies), key=lambda one: -one.time)


def newest(journal: Journal, count: int) -> list[Correction]:
    """Gives the last ones that hold, and withdraw nothing."""
    holds = "json_extract(body, '$.value') NOT NULL AND json_extract(body, '$.reason') IS NULL"
    query = f"SELECT body FROM corrections WHERE NOT is_replaced AND {holds} ORDER BY number DESC LIMIT ?"
    return [Correction(**json.loads(body)) for (body,) in journal.query(query, [count])]


def holding(journal: Journal, keys: Iterable[int] | None = None) -> dict[tuple[int, int], list[Correction]]:
    """Gives the corrections of each input's key and part's number, the oldest first."""
    found = defaultdict(list)
    for one in reversed(read(journal, keys=keys)):
        for key in {one.input, one.former or one.input} if one.reason is None else ():
            found[key, one.part].append(one)
    return dict(found)


def settle(journal: Journal) -> list[Correction]:
    """Puts each on the row that has its picture now, or sets it aside. Returns those that moved."""
    before = read(journal)
    after = _Settler(journal).settle(before) if before else {}
    for one in before:
        if (new := after[one.key]) != one:
            journal.query("UPDATE corrections SET body = ? WHERE key = ?", [dumps(asdict(new)), one.key])
    return [new for one in before if ((new := after[one.key]).input, new.reason) != (one.input, one.reason)]


class Candidates:
    """Finds the corrections that may hold for a row of a run, so that its later steps see them at once."""

    def __init__(self, corrections: Iterable[Correction]) -> None:
        self._by: dict[object, list[Correction]] = defaultdict(list)
        for one in corrections:
            keys = () if one.reason else (one.input, one.former)
            for key in {*keys, ("id", one.id), one.content} - {None, ""}:
                self._by[key].append(one)
        self.inputs = {key for key in self._by if isinstance(key, int)}
        self._sizes = {key.partition(":")[0] for key in self._by if isinstance(key, str)}

    def has_id(self, id: str) -> bool:
        return ("id", id) in self._by

    def of(self, row: Row, key: int | None) -> dict[object, list[Correction]]:
        """`key` is that of the stored input with the row's media. Gives them by `slot`, the oldest first."""
        if not self._by:
            return {}
        own = {one.key: one.on(row) for one in self._by.get(key or 0, ())}
        others = {one.key: one for one in self._by.get(("id", row.id), ()) if one.reason or not key}
        if not row.content and (others or identity.sizes_in(row.stamp) in self._sizes):
            row.content = identity.content_in_time(row.media, row.stamp)
        for one in self._by.get(row.content, ()):
            if row.id not in (one.id, *one.twins) and identity.has_left(one.id, one.source, one.stamp):
                others[one.key] = one
        found = defaultdict(list)
        for one in sorted((others | own).values(), key=lambda one: (one.key in own, one.time)):
            found[slot(one.part, one.where)].append(one)
        return found


def slot(number: int, place: Record) -> object:
    """Names a part. Any correction that `is_at` it has the same slot."""
    return number and (place.get("page"), place.get("start"))


class _Presence:
    """Tells whether the last run had a stored input among its own."""

    def __init__(self, present: np.ndarray) -> None:
        self._keys = np.sort(present, kind="stable")  # which is quick, as most are in order

    def __call__(self, key: int) -> bool:
        at = self._keys.searchsorted(np.uint32(key))
        return bool(at < len(self._keys) and self._keys[at] == key)


class _Settler:
    def __init__(self, journal: Journal) -> None:
        assert journal.notes.settings is not None
        self._journal, self._settings = journal, journal.notes.settings
        self._is_present = _Presence(journal.order()[: journal.notes.present])
        self._taken: set[tuple[int, int, str]] = set()
        self._parts: dict[int, list[Part]] = {}

    def settle(self, corrections: list[Correction]) -> dict[str, Correction]:
        """Those that can stay under their ids choose first, so that no other takes their place."""
        found = self._journal.inputs({one.input for one in corrections})
        owners = {stored.key: stored for stored in found if not stored.is_retired}
        placed = {one.key: self._placed(one, owners.get(one.input), may_move=False) for one in corrections}
        rest = [one for one in corrections if placed[one.key].reason]
        return placed | {one.key: self._placed(one, owners.get(one.input), may_move=True) for one in rest}

    def _placed(self, correction: Correction, owner: StoredInput | None, may_move: bool) -> Correction:
        reason = correction.misfit(self._settings)
        for stored in () if reason else self._rows(correction, owner):
            stays = stored.id == correction.id and self._is_present(stored.key)
            if not (stays or may_move) or (part := self._part(correction, stored)) is None:
                continue
            step = self._settings.steps[correction.step].values
            if stored is not owner and not self._has_picture(correction, stored, part):
                if stored.id == correction.id:
                    reason = reason or ("its picture has changed" if part.look else "its file cannot be read")
            elif not correction.answers(part, "otherwise" in step):
                reason = reason or "a cell or an earlier step that it depends on has changed"
            elif (place := (stored.key, part.number, correction.step)) in self._taken:
                reason = reason or "a newer correction holds in its place"
            else:
                self._taken.add(place)
                former = owner.key if owner and stored is not owner else correction.former
                if owner and stored is not owner and not self._shows(correction, owner):
                    former = None
                moved = replace(correction.on(stored), input=stored.key, part=part.number, former=former)
                return _with_look(replace(moved, look=part.look or correction.look, reason=None))
        return replace(correction, former=None, reason=reason or "the output no longer has its row")

    def _rows(self, correction: Correction, owner: StoredInput | None) -> Iterator[StoredInput]:
        """Gives the rows that may have its picture, the likeliest first."""
        if owner and self._is_present(owner.key):
            yield owner
        journal, limit = self._journal, f"AND NOT is_retired LIMIT {_MOST_ROWS}"
        by_id = f"id = ? AND NOT is_retired ORDER BY prompt IS NOT ? LIMIT {_MOST_ROWS}"
        rows = journal.find("id", by_id, [correction.id, correction.digest])
        # Another name may take it only once its own is known to be gone.
        if journal.notes.is_whole or identity.has_left(correction.id, correction.source, correction.stamp):
            by_look = "key IN (SELECT input FROM results WHERE look = ?)"
            rows += journal.find("content", f"content = ? {limit}", [correction.content or None])
            rows += journal.find("look", f"{by_look} {limit}", [correction.look or None])
        is_gone = not (owner and self._is_present(owner.key))
        others = {
            one
            for one in rows
            if one != owner and (one.id == correction.id or (is_gone and one.id not in correction.twins))
        }

        def unlikeness(stored: StoredInput) -> tuple[object, ...]:
            names = [os.path.basename(one.source or "") for one in (stored, correction)]
            same = [self._is_present(stored.key), stored is owner, stored.id == correction.id]
            same += stored.source == correction.source, stored.stamp == correction.stamp, names[0] == names[1]
            return *(not one for one in same), stored.prompt != correction.digest, stored.key

        yield from sorted([*others, *([owner] if owner and is_gone else [])], key=unlikeness)

    def _part(self, correction: Correction, stored: StoredInput) -> Part | None:
        if stored.key not in self._parts:
            if len(self._parts) >= _MOST_ROWS:
                self._parts.clear()
            self._parts[stored.key] = self._journal.parts([stored.key]).get(stored.key, [])
        parts = self._parts[stored.key]
        likeliest = parts[correction.part : correction.part + 1]
        return next((part for group in (likeliest, parts) for part in group if correction.is_at(part)), None)

    def _shows(self, correction: Correction, stored: StoredInput) -> bool:
        part = self._part(correction, stored)
        return part is not None and correction.answers(part, has_otherwise=True)

    @staticmethod
    def _has_picture(correction: Correction, stored: StoredInput, part: Part) -> bool:
        """Where another model decoded it at another size, it is decoded once more as it was then."""
        if correction.is_of(stored, part.look):
            return True
        if not correction.look or look_alike(correction.look, part.look) is False:
            return False
        path = identity.unchanged_path(stored.source, stored.stamp)
        return bool(path) and look_now(path, part.place.get("page"), correction.look) == correction.look


def _with_look(correction: Correction) -> Correction:
    """Rows that failed, and those of older formats, have no look."""
    if correction.look or "start" in correction.where:
        return correction
    path = identity.unchanged_path(correction.source, correction.stamp)
    return replace(correction, look=look_now(path, correction.where.get("page"))) if path else correction


def _question(values: Record) -> tuple[str, str]:
    question = json.dumps(KINDS[values["result"]].question(values), sort_keys=True)
    return values["result"], hashlib.sha256(question.encode()).hexdigest()[:16]


def _where(part: Part) -> Record:
    return {name: part.place[name] for name in _WHERE if part.place.get(name) is not None}
