"""What each exported sheet showed, so that `correct` can tell a person's edits from cells that are stale.

A sheet has no mark of ours, so it is known by its cells and its path. The tables are in the journal, or
where that cannot be written, in a hidden file beside the output. A row is noted again only if it has changed.
"""

import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from vlmbatch.correct.cells import FLAG, Cells, digest, digests, name_of, row_cells, typed_id
from vlmbatch.correct.lines import EditedLine
from vlmbatch.errors import VlmbatchError
from vlmbatch.results.kinds import Slot
from vlmbatch.results.steps import PLACE
from vlmbatch.rows import Record
from vlmbatch.store.journal import SUFFIX, Journal, NotADatabase, dumps, path_for
from vlmbatch.store.reader import ResultFile

log = logging.getLogger("vlmbatch")
Item = TypeVar("Item")

_TABLES = (
    "sheets (number INTEGER PRIMARY KEY, path, time, columns)",
    "shown (id TEXT, sheet INTEGER, views, PRIMARY KEY (id, sheet)) WITHOUT ROWID",
    "typed (path TEXT, cell TEXT, digest, PRIMARY KEY (path, cell)) WITHOUT ROWID",
)
_PUT_IF_CHANGED = (
    "INSERT INTO shown SELECT ?1, ?2, ?3"
    " WHERE ?3 IS NOT (SELECT views FROM shown WHERE id = ?1 ORDER BY sheet DESC LIMIT 1)"
)


class RowView(NamedTuple):
    """One row as a person saw it."""

    source: str  # a digest
    page: float | None
    start: float | None
    picture: str  # the content of its media and its look, with a space between them
    cells: dict[str, str]  # see `digests`


class Seen:
    """The views that a line may have come from."""

    def __init__(self, views: list[RowView]) -> None:
        self.views, self._digests = views, dict[Slot, set[str]]()

    def digests(self, slot: Slot) -> set[str]:
        if slot not in self._digests:
            self._digests[slot] = {view.cells.get(name_of(slot), "") for view in self.views}
        return self._digests[slot]

    def shows(self, slot: Slot, value: Any) -> bool:
        return digest(value) in self.digests(slot)

    def agrees(self, cells: Cells) -> bool:
        return all(self.shows(slot, value) for slot, value in cells.items())


class Picker(Generic[Item]):
    """Finds among the rows of one id those with a line's source, page and start, if it has them."""

    def __init__(self, items: Iterable[tuple[RowView, Item]]) -> None:
        self._items = [((view.source, view.page, _rounded(view.start)), item) for view, item in items]
        self._indexes: dict[
            tuple[bool, ...], dict[Hashable, list[Item]]
        ] = {}  # by the columns that are given
        self._seen: dict[int, Seen] = {}

    def pick(self, line: EditedLine) -> list[Item]:
        place = line.page, _rounded(line.start)
        # The source changes when a folder moves.
        found = self._having(digest(line.source) or None, *place) or self._having(None, *place)
        return found[line.twin : line.twin + 1] or found if line.twin is not None else found

    def _having(self, *wanted: object) -> list[Item]:
        given = tuple(one is not None for one in wanted)
        if (index := self._indexes.get(given)) is None:
            index = self._indexes[given] = {}
            for key, item in self._items:
                index.setdefault(tuple(compress(key, given)), []).append(item)
        return index.get(tuple(compress(wanted, given)), [])

    def seen(self: "Picker[RowView]", line: EditedLine) -> Seen:
        """Many lines may pick the same long list, as in a sheet of segments without `start`."""
        if len(views := self.pick(line)) < 2:
            return Seen(views)
        return self._seen.get(id(views)) or self._seen.setdefault(id(views), Seen(views))


class Pictures:
    """Names the picture that each row of a result was made from, where its journal knows that."""

    def __init__(self, results: ResultFile) -> None:
        self._results = results

    def of(self, row: Record, page: int | None) -> str:
        return self._known.get(
            (typed_id(str(row["id"])), digest(row.get("source")), page, row.get("start")), ""
        )

    @cached_property
    def _known(self) -> dict[Hashable, str]:
        place = f"SELECT record FROM results WHERE input = key AND part = one.part AND step = '{PLACE}'"
        query = (
            f"SELECT id, source, content || ' ' || max(look), ({place}) FROM inputs"
            " JOIN results AS one ON input = key WHERE NOT is_retired GROUP BY key, part"
        )
        known: dict[Hashable, str] = {}
        for id, source, picture, text in self._results.journal.query(query) if self._results.journal else ():
            where = json.loads(text) if text else {}
            known[typed_id(id), digest(source), where.get("page"), where.get("start")] = picture
        return known


class SheetNotes:
    """Takes the rows of a sheet that is being exported."""

    def __init__(self, results: ResultFile) -> None:
        self._results, self._views = results, defaultdict[str, list[str]](list)
        self._pictures = Pictures(results)

    def add(self, row: Record, page: int | None) -> None:
        if any(step.kind.settable for step in self._results.steps.steps):
            cells, picture = digests(row_cells(self._results.steps, row)), self._pictures.of(row, page)
            view = RowView(digest(row.get("source")), page, row.get("start"), picture, cells)
            self._views[typed_id(str(row["id"]))].append(dumps(view))

    def save(self, path: Path | None, columns: Iterable[str]) -> None:
        """`path` is None for stdout, which Linux can name."""
        name = _name(path or Path("/dev/stdout"))

        def change(database: Journal) -> None:
            if database.query("DELETE FROM typed WHERE path = ? RETURNING 1", [name]):
                database.query("UPDATE sheets SET path = '' WHERE path = ?", [name])  # they have come back
            values = name, time.time(), dumps(sorted(set(columns)))
            ((number,),) = database.query(
                "INSERT INTO sheets VALUES (NULL, ?, ?, ?) RETURNING number", values
            )
            for id, views in self._views.items():
                database.query(_PUT_IF_CHANGED, [id, number, f"[{','.join(views)}]"])

        if self._views:
            _write(self._results.path, change)


@dataclass(eq=False)
class _Export:
    number: int
    path: str
    time: float
    columns: set[str]
    rows: dict[str, list[tuple[int, Picker[RowView]]]]  # each id's changes, with the numbers of their sheets
    distance: int = 0  # how many of the cells that are given differ from those that it showed

    def seen(self, line: EditedLine) -> Seen:
        changes = reversed(self.rows.get(typed_id(line.id), ()))
        return next((picker.seen(line) for number, picker in changes if number <= self.number), Seen([]))


@dataclass
class SheetOrigin:
    """The export that a table came from: the one that leaves the fewest cells to have been edited."""

    exports: list[_Export] = field(default_factory=list)  # several, if they fit equally well
    last: _Export | None = None  # the last one that was written to its path
    typed: dict[str, str] = field(default_factory=dict)  # what has been applied from that path since

    @classmethod
    def find(cls, output: Path, path: Path, lines: list[EditedLine], settable: set[str]) -> "SheetOrigin":
        name, found, exports = _name(path), cls(), []
        columns = {name for line in lines for name in line.columns}
        needed = columns & {*settable, "original"} | {
            slot[0] for line in lines for slot in line.evidence if slot != FLAG
        }
        for database, is_own in _reading(output):
            # Where another output in this folder wrote the sheet, its pictures may not be ours.
            sheets = database.query("SELECT * FROM sheets WHERE ? OR path = ?", [is_own, name])
            fitting = [
                (*one[:3], set(json.loads(one[3]))) for one in sheets if needed <= {*json.loads(one[3])}
            ]
            exports += _measured(database, fitting, lines) if fitting and lines and lines[0].is_table else []
            found.typed |= database.query(
                "SELECT cell, digest FROM typed WHERE path = ? AND ?", [name, is_own]
            )
        if not exports:
            return found
        last = found.last = max(
            (one for one in exports if one.path == name), key=lambda one: one.time, default=None
        )
        least = min(one.distance for one in exports)
        closest = [one for one in exports if one.distance == least]
        # One cell that is typed back to what an earlier sheet showed must not make it that sheet.
        if last and last.distance <= least + all(one.path != name for one in closest):
            closest = [last]
        untouched = (closest[0].seen(line).agrees(line.cells) for line in lines)
        is_sheet = last or lines[0].is_exported or any(one.columns == columns for one in closest)
        found.exports = closest if is_sheet or 2 * sum(untouched) > max(len(lines), 2) else []
        return found

    def seen(self, line: EditedLine) -> Seen | None:
        """Gives None for a line that no export is known to have had."""
        found = [one.seen(line) for one in self.exports]
        is_sure = self.exports == [self.last]
        found = [seen for seen in found if seen.views and (is_sure or seen.agrees(line.evidence))]
        if len(found) > 1 and any(seen.views != found[0].views for seen in found):
            return Seen([view for seen in found for view in seen.views])
        return found[0] if found else None

    def edited(self, lines: list[EditedLine]) -> Iterator[EditedLine]:
        """Leaves out the lines that are as they were exported, and takes such a flag from the others."""
        for line in lines:
            if (seen := self.seen(line)) and seen.shows(FLAG, line.flags.get("corrected") or None):
                line.flags.pop("corrected", None)
            is_untouched = seen and seen.agrees(line.cells) and not self.last_had(line)
            if not is_untouched or line.flags or line.cut or line.fault:
                yield line

    def last_had(self, line: EditedLine) -> dict[Slot, set[str]]:
        """Gives the digests of the cells that were otherwise when the path was last exported or applied."""
        seen = self.last.seen(line) if self.last else Seen([])
        is_known = seen.views and seen.agrees(line.evidence)
        had = {slot: seen.digests(slot) for slot in line.cells} if is_known else {}
        keys = ((slot, cell_key(line, slot)) for slot in (line.cells if self.typed else ()))
        had |= {slot: {self.typed[key]} for slot, key in keys if key in self.typed}
        return {slot: found for slot, found in had.items() if digest(line.cells[slot]) not in found}


def cell_key(line: EditedLine, slot: Slot) -> str:
    return digest([line.id, line.source, line.page, line.start, line.twin, name_of(slot)])


def note_typed(output: Path, path: Path, cells: dict[str, str]) -> None:
    """Whoever goes on editing a sheet that has been applied has seen these cells."""
    statement = "INSERT OR REPLACE INTO typed SELECT ?, key, value FROM json_each(?)"
    if cells:
        _write(output, lambda database: database.query(statement, [_name(path), dumps(cells)]))


def _measured(database: Journal, sheets: list[Any], lines: list[EditedLine]) -> list[_Export]:
    """Compares a line with each version of its row, and so not with each export."""
    rows: dict[str, list[tuple[int, Picker[RowView]]]] = defaultdict(list)
    query = "SELECT shown.* FROM json_each(?) AS asked CROSS JOIN shown ON shown.id = asked.value"
    for id, number, text in database.query(query, [dumps(list({typed_id(line.id) for line in lines}))]):
        rows[id].append((number, Picker((view, view) for view in map(RowView._make, json.loads(text)))))
    changes = defaultdict[int, int](int)
    for line in lines:
        flag = {FLAG: line.flags[FLAG[0]] or None} if FLAG[0] in line.flags else {}
        cells, before = line.cells | line.evidence | flag, 0
        for number, picker in [(0, None), *rows.get(typed_id(line.id), ())]:
            seen = picker.seen(line) if picker else Seen([])
            distance = sum(not seen.shows(slot, value) for slot, value in cells.items())
            changes[number], before = changes[number] + distance - before, distance
    return [
        _Export(number, path, at, columns, rows, sum(by for since, by in changes.items() if since <= number))
        for number, path, at, columns in sheets
    ]


def _files(output: Path) -> tuple[Path, Path]:
    journal = path_for(output)
    return journal, journal.with_name(f".{journal.stem}.sheets")


def _reading(output: Path) -> Iterator[tuple[Journal, bool]]:
    own = _files(output)
    for path in (*own[0].parent.glob(f"*{SUFFIX}"), *own[0].parent.glob(".*.sheets")):
        with suppress(NotADatabase, VlmbatchError), closing(Journal(output, path)) as database:
            if database.query("SELECT 1 FROM sqlite_master WHERE name = 'typed'"):
                yield database, path in own


def _write(output: Path, change: Callable[[Journal], object]) -> None:
    journal, hidden = _files(output)
    for path in (journal, hidden) if journal.exists() else (hidden,):
        try:
            with closing(Journal(output, path)) as database, database.transaction():
                for table in _TABLES:
                    database.query(f"CREATE TABLE IF NOT EXISTS {table}")
                change(database)
            return
        except (NotADatabase, VlmbatchError):
            continue
    log.info(f"Cannot write beside {output}, so `correct` will have to judge this sheet by its cells alone.")


def _name(path: Path) -> str:
    return digest(os.path.realpath(path))


def _rounded(start: float | None) -> float | None:
    return start and round(start, 3)
