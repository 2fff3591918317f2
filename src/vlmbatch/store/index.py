"""Where each stored row is, and its place in the output: a temporary database, built from the journal."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vlmbatch.store.journal import RowHeader

_PAGE = 256  # rows at a time; more would outlive the young generation of the collector
_SCANS_BEFORE_INDEXING = 6  # to scan for a few new files is quicker than to index
_MOST_CANDIDATES = 64
MOST_BY_CONTENT = 8
_FIELDS = (*RowHeader._fields, "at", "length")
_STORE = f"INSERT OR REPLACE INTO stored VALUES ({', '.join('?' * len(_FIELDS))})"
_TABLES = (
    *("PRAGMA journal_mode = OFF", "PRAGMA temp_store = FILE", "PRAGMA cache_size = -4000"),
    f"CREATE TABLE stored (slot INTEGER PRIMARY KEY, {', '.join(_FIELDS[1:])})",
    f"CREATE TABLE superseded ({', '.join(_FIELDS)})",
    "CREATE INDEX superseded_content ON superseded (content)",
    # Each entry stands for consecutive slots at consecutive positions.
    "CREATE TABLE placed (position INTEGER PRIMARY KEY, first, last)",
)
_FREE, _UNCLAIMED, _PLACED = range(3)


class RowKey(NamedTuple):
    """What an input is known by: the same fields as follow `slot` in a RowHeader."""

    id: str
    source: str | None
    scope: str
    stamp: str
    prompt: str


class StoredRow(NamedTuple):
    head: RowHeader
    at: int
    length: int


class Index:
    """Each stored row is claimed by one input at most, so equal inputs keep a row each."""

    def __init__(self, lines: Iterable[list[Any]] = ()) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._slots = slots = bytearray()  # the state of each
        self._db.create_function("is_unclaimed", 1, lambda slot: slots[slot] == _UNCLAIMED)
        for statement in _TABLES:
            self._db.execute(statement)
        self._has_parts = False
        self._db.executemany(_STORE, self._noting_slots(lines))
        self.unclaimed = self.old_rows = slots.count(_UNCLAIMED)
        # Whether each old slot is one row of the output, and is that row's number.
        self.has_row_numbers = 0 < self.old_rows == len(slots) and not self._has_parts
        self.is_amended = False  # whether it differs from the journal
        self._following = self._unclaimed_from(0)
        self._next = next(self._following, None)
        self._scans = 0
        self._is_moved = False
        self._waiting_places: list[list[int]] = []
        self._waiting_rows: list[tuple[Any, ...]] = []

    def claim_next(self, key: RowKey) -> StoredRow | None:
        """Claims the row after the last one claimed, if it has this key, as on most reruns it has."""
        if (found := self._next) is None or found[1:6] != key:
            return None
        self._slots[found[0]] = _PLACED
        self.unclaimed -= 1
        self._next = next(self._following, None)
        return _stored(found)

    def skip_next(self, position: int, fields: tuple[str | None, ...]) -> bool:
        """Claims and places the next row if its header has these fields from `id` to `errors`."""
        if (found := self._next) is None or found[1:9] != fields:
            return False
        self._slots[found[0]] = _PLACED
        self.unclaimed -= 1
        self._next = next(self._following, None)
        self.place(position, found[0])
        return True

    def claim(self, stored: StoredRow) -> StoredRow:
        self._slots[stored.head.slot] = _PLACED
        self.unclaimed -= 1
        self._following = self._unclaimed_from(stored.head.slot + 1)
        self._next = next(self._following, None)
        return stored

    def with_source(self, key: RowKey) -> StoredRow | None:
        """Finds the likeliest unclaimed row with this id, source and prompt."""
        # Inline data has no source to know it by, so outside its own input only its stamp can.
        condition = "id = ?1 AND source IS ?2 AND prompt = ?5 AND (?2 NOT NULL OR scope = ?3 OR stamp = ?4)"
        order = "ORDER BY scope != ?3, stamp != ?4, slot LIMIT 1"
        query = f"SELECT * FROM stored WHERE {condition} AND is_unclaimed(slot) {order}"
        return next(iter(self._search(query, key)), None) if self.unclaimed else None

    def with_id(self, id: str) -> list[StoredRow]:
        """Lists unclaimed rows with this id. Of an id that very many rows have, it gives only some."""
        if not self.unclaimed:
            return []
        found = self._search(f"SELECT * FROM stored WHERE id = ? LIMIT {_MOST_CANDIDATES}", [id])
        if len(found) == _MOST_CANDIDATES and self._next is not None and self._next[1] == id:
            found.insert(0, _stored(self._next))
        return [one for one in found if self._slots[one.head.slot] == _UNCLAIMED]

    def with_content(self, start: str, prompt: str, before: int) -> list[StoredRow]:
        """Lists good results from before an offset of the journal, whose content begins with `start`."""
        condition = "content BETWEEN ?1 AND ?1 || '~' AND prompt = ?2 AND at < ?3 AND trim(errors, ',') = ''"
        query = f"SELECT * FROM stored WHERE {condition} UNION ALL SELECT * FROM superseded WHERE {condition}"
        return (
            self._search(f"{query} LIMIT {MOST_BY_CONTENT}", [start, prompt, before]) if self.old_rows else []
        )

    def supersede(self, stored: StoredRow) -> None:
        """Lets `with_content` still find a row whose slot is about to get another result."""
        head, at, length = stored
        self._db.execute(_STORE.replace("stored", "superseded"), (*head, at, length))

    def new_slot(self, position: int) -> int:
        """Takes the position itself where that is free, which saves rewriting the journal."""
        slots = self._slots
        slot = position if position >= len(slots) or slots[position] == _FREE else len(slots)
        self._mark(slot, _PLACED)
        return slot

    def place(self, position: int, slot: int) -> None:
        """Puts a slot that was claimed or is new in the output, at its input's position."""
        self._is_moved |= slot != position
        waiting = self._waiting_places
        if waiting and (last := waiting[-1])[2] == slot - 1 and last[0] - last[1] == position - slot:
            last[2] = slot
            return
        waiting.append([position, slot, slot])
        if len(waiting) >= _PAGE:
            self._flush()

    def place_all(self) -> int:
        """Leaves every row where it is. Returns how many positions there are."""
        self._slots[:] = self._slots.replace(bytes([_UNCLAIMED]), bytes([_PLACED]))
        self.unclaimed, self._next = 0, None
        self._waiting_places.append([0, 0, len(self._slots)])
        return len(self._slots)

    def store(self, head: RowHeader, at: int, length: int) -> None:
        self._waiting_rows.append((*head, at, length))
        if len(self._waiting_rows) >= _PAGE:
            self._flush()

    def amend(self, stored: StoredRow, **fields: Any) -> None:
        """Changes a row's header. Like `drop`, it takes effect when the journal is compacted."""
        self.store(stored.head._replace(**fields), stored.at, stored.length)
        self.is_amended = True

    def drop(self, stored: StoredRow) -> None:
        """Removes an unclaimed row."""
        self._flush()
        self._db.execute("DELETE FROM stored WHERE slot = ?", [stored.head.slot])
        self._slots[stored.head.slot] = _FREE
        self.unclaimed -= 1
        self.is_amended = True

    def absent(self) -> Iterator[StoredRow]:
        """Gives the unclaimed rows, which may be dropped or amended meanwhile."""
        first = self._slots.find(_UNCLAIMED)
        return self._paged("is_unclaimed(slot)", first, self._slots.rfind(_UNCLAIMED))

    def replacing(self) -> Iterator[StoredRow]:
        """Gives the present rows that may replace an absent one."""
        return self._paged("may_replace AND NOT is_unclaimed(slot)", 0, len(self._slots))

    def is_in_place(self, inputs: int) -> bool:
        """Tells whether each present row's slot is its position, and the absent rows follow all `inputs`."""
        return not self._is_moved and self._slots.find(_UNCLAIMED, 0, inputs) < 0

    def total(self) -> int:
        self._flush()
        return self._db.execute("SELECT count(*) FROM stored").fetchone()[0]

    def columns(self) -> list[str]:
        """Names the schemas that the rows have, those of present rows first."""
        self._flush()
        query = "SELECT columns FROM stored GROUP BY columns ORDER BY min(is_unclaimed(slot)), min(slot)"
        return [name for (name,) in self._db.execute(query)]

    def errors(self) -> list[tuple[str, int]]:
        """Counts the rows for each value of `RowHeader.errors` but the empty one."""
        self._flush()
        return self._db.execute(
            "SELECT errors, count(*) FROM stored WHERE errors != '' GROUP BY 1"
        ).fetchall()

    def in_order(self, inputs: int = 0) -> Iterator[tuple[int, StoredRow]]:
        """Gives each row with its position in the output: this run's `inputs`, then the rest as they were."""
        return ((found[0], _stored(found[1:])) for found in self.fields_in_order(_FIELDS, inputs))

    def fields_in_order(self, names: Iterable[str], inputs: int = 0) -> Iterator[tuple[Any, ...]]:
        """Does as `in_order` for only some fields, which is several times as fast."""
        self._flush()
        fields = ", ".join(names)
        yield from self._db.execute(
            f"SELECT position + slot - first, {fields} FROM placed CROSS JOIN stored"
            " ON slot BETWEEN first AND last ORDER BY position, slot"
        )
        if self.unclaimed:
            absent = self._db.execute(f"SELECT {fields} FROM stored WHERE is_unclaimed(slot) ORDER BY slot")
            yield from ((position, *found) for position, found in enumerate(absent, inputs))

    def slots_in_order(self, before: int) -> Iterator[tuple[int, int | None]]:
        """Gives the output as the first and last of consecutive slots whose lines are `before` an offset.

        A slot with a later line comes alone, with None.
        """
        first = last = -1
        for _, slot, at in self.fields_in_order(("slot", "at")):
            if at < before and first >= 0 and slot == last + 1:
                last = slot
                continue
            if first >= 0:
                yield first, last
            first = last = slot if at < before else -1
            if at >= before:
                yield slot, None
        if first >= 0:
            yield first, last

    def fields_of_slots(self, names: Iterable[str], first: int, last: int) -> Iterable[tuple[Any, ...]]:
        query = f"SELECT slot, {', '.join(names)} FROM stored WHERE slot BETWEEN ? AND ? ORDER BY slot"
        return self._db.execute(query, (first, last))

    def shrink_cache(self) -> None:
        """Saves memory where hundreds are open at once."""
        self._db.executescript("PRAGMA cache_size = -200; PRAGMA shrink_memory;")

    def close(self) -> None:
        self._db.close()

    def _noting_slots(self, lines: Iterable[list[Any]]) -> Iterator[list[Any]]:
        slots = self._slots
        for line in lines:
            if line[8] and "," in line[8]:
                self._has_parts = True
            if line[0] == len(slots):
                slots.append(_UNCLAIMED)
            else:
                self._mark(line[0], _UNCLAIMED)
            yield line

    def _mark(self, slot: int, state: int) -> None:
        self._slots.extend(bytes(max(0, slot + 1 - len(self._slots))))
        self._slots[slot] = state

    def _unclaimed_from(self, slot: int) -> Iterator[tuple[Any, ...]]:
        slots, size = self._slots, 1
        while (slot := slots.find(_UNCLAIMED, slot)) >= 0:
            query = "SELECT * FROM stored WHERE slot >= ? ORDER BY slot LIMIT ?"
            for found in self._db.execute(query, (slot, size)).fetchall():
                slot = found[0] + 1
                if slots[found[0]] == _UNCLAIMED:
                    yield found
            size = min(4 * size, _PAGE)  # it starts small, as shuffled inputs use only the first

    def _paged(self, condition: str, first: int, last: int) -> Iterator[StoredRow]:
        self._flush()
        query = f"SELECT * FROM stored WHERE slot BETWEEN ? AND ? AND {condition} ORDER BY slot LIMIT {_PAGE}"
        while page := self._db.execute(query, (first, last)).fetchall():
            yield from map(_stored, page)
            first = page[-1][0] + 1

    def _search(self, query: str, values: Iterable[Any]) -> list[StoredRow]:
        self._scans += 1
        if self._scans == _SCANS_BEFORE_INDEXING:
            self._db.execute("CREATE INDEX by_id ON stored (id, source, prompt)")
            self._db.execute("CREATE INDEX by_content ON stored (content, prompt)")
        return [_stored(found) for found in self._db.execute(query, tuple(values))]

    def _flush(self) -> None:
        # Both are safe to repeat, as an interruption may make us.
        self._db.executemany("INSERT OR REPLACE INTO placed VALUES (?, ?, ?)", self._waiting_places)
        self._db.executemany(_STORE, self._waiting_rows)
        self._waiting_places, self._waiting_rows = [], []


def _stored(found: tuple[Any, ...]) -> StoredRow:
    return StoredRow(RowHeader._make(found[:-2]), found[-2], found[-1])
