"""Which stored row belongs to which input: a temporary database that each run builds from the journal."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vlmbatch.store.journal import RowHeader

_PAGE = 2_000
_STORE = f"INSERT OR REPLACE INTO stored VALUES ({', '.join('?' * (len(RowHeader._fields) + 2))})"
_TABLES = f"""
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    PRAGMA cache_size = -4000;
    CREATE TABLE stored (slot INTEGER PRIMARY KEY, {", ".join(RowHeader._fields[1:])}, at, length);
    CREATE TABLE placed (position INTEGER PRIMARY KEY, slot INTEGER UNIQUE);
"""
_ABSENT = "slot NOT IN (SELECT slot FROM placed)"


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

    def __init__(self, lines: Iterable[list] = ()) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)
        self._db.executemany(_STORE, lines)
        self._unclaimed, last = self._db.execute("SELECT count(*), max(slot) FROM stored").fetchone()
        self._old_slots = self._next_slot = 0 if last is None else last + 1
        self._in_step: Iterator[tuple] | None = self._in_slot_order()
        self._moved = False
        self._waiting_places: list[tuple[int, int]] = []
        self._waiting_rows: list[tuple] = []

    def _in_slot_order(self) -> Iterator[tuple]:
        query = "SELECT * FROM stored WHERE slot > ? AND slot < ? ORDER BY slot LIMIT ?"
        last = -1
        while page := self._db.execute(query, (last, self._old_slots, _PAGE)).fetchall():
            yield from page
            last = page[-1][0]

    def claim(self, key: RowKey) -> StoredRow | None:
        """The stored row with this input's id, source and prompt, whether or not its file has changed."""
        if not self._unclaimed:
            return None
        # Most reruns bring the same inputs in the same order, which needs no search.
        if self._in_step is not None:
            found = next(self._in_step)
            if found[1:6] == key:
                self._unclaimed -= 1
                return _stored(found)
            self._start_searching()
        if (slot := self._search(key)) is None:
            return None
        self._db.execute("DELETE FROM unclaimed WHERE slot = ?", (slot,))
        self._unclaimed -= 1
        return _stored(self._db.execute("SELECT * FROM stored WHERE slot = ?", (slot,)).fetchone())

    def _start_searching(self) -> None:
        self._flush()
        self._in_step = None
        self._db.executescript(f"""
            CREATE TABLE unclaimed (slot INTEGER PRIMARY KEY, id, source, scope, stamp, prompt);
            INSERT INTO unclaimed SELECT slot, id, source, scope, stamp, prompt FROM stored WHERE {_ABSENT};
            CREATE INDEX by_source ON unclaimed (id, prompt, source, scope, stamp);
            CREATE INDEX by_stamp ON unclaimed (id, prompt, stamp);
            CREATE INDEX by_scope ON unclaimed (id, scope);
        """)

    def _search(self, key: RowKey) -> int | None:
        same = "id = ?1 AND prompt = ?5 AND source IS ?2"
        if (slot := self._first(f"{same} AND scope = ?3 AND stamp = ?4", key)) is not None:
            return slot
        if self._first("id = ?1", key) is None:
            return None
        # Inline data has no source to know it by, so only its content can.
        inline = " AND stamp = ?4" if key.source is None else ""
        for condition in (f"{same} AND scope = ?3", same + inline):
            if (slot := self._first(condition, key)) is not None:
                return slot
        if key.stamp:
            query = "SELECT slot, source FROM unclaimed WHERE id = ? AND prompt = ? AND stamp = ? LIMIT 8"
            for slot, source in self._db.execute(query, (key.id, key.prompt, key.stamp)).fetchall():
                if _has_moved(source, key.source):
                    return slot
        return None

    def _first(self, condition: str, key: RowKey) -> int | None:
        query = f"SELECT slot FROM unclaimed WHERE {condition} AND ?5 NOT NULL LIMIT 1"
        found = self._db.execute(query, key).fetchone()
        return found[0] if found else None

    def same_id(self, key: RowKey) -> int | None:
        """Finds an unclaimed row with this id from the same input. A pipe may be a new input each time."""
        if not self._unclaimed:
            return None
        if self._in_step is not None:
            self._start_searching()
        return self._first("id = ?1 AND scope = ?3 AND (?3 != '-' OR source IS ?2)", key)

    def new_slot(self, position: int) -> int:
        """The position itself where that is free, which saves rewriting the journal."""
        slot = max(position, self._next_slot)
        self._next_slot = slot + 1
        return slot

    def place(self, position: int, slot: int) -> None:
        """Put a slot in the output, at its input's position."""
        self._moved |= slot != position
        self._waiting_places.append((position, slot))
        if len(self._waiting_places) >= _PAGE:
            self._flush()

    def store(self, head: RowHeader, at: int, length: int) -> None:
        self._waiting_rows.append((*head, at, length))
        if len(self._waiting_rows) >= _PAGE:
            self._flush()

    def _flush(self) -> None:
        # Both are safe to repeat, as an interruption may make us.
        self._db.executemany("INSERT OR REPLACE INTO placed VALUES (?, ?)", self._waiting_places)
        self._db.executemany(_STORE, self._waiting_rows)
        self._waiting_places, self._waiting_rows = [], []

    def drop_replaced(self) -> bool:
        """Once every input has had its claim, drops the rows that newer ones replace. True if any might."""
        self._flush()
        query = (
            "SELECT slot, id, source, scope, stamp, prompt FROM stored JOIN placed USING (slot)"
            " WHERE slot > ? AND may_replace ORDER BY slot LIMIT ?"
        )
        last = -1
        while page := self._db.execute(query, (last, _PAGE)).fetchall():
            for last, *key in page:
                if (slot := self.same_id(RowKey(*key))) is not None:
                    self._db.execute("DELETE FROM unclaimed WHERE slot = ?", (slot,))
                    self._db.execute("DELETE FROM stored WHERE slot = ?", (slot,))
                self._db.execute("UPDATE stored SET may_replace = 0 WHERE slot = ?", (last,))
        return last >= 0

    def in_place(self, inputs: int) -> bool:
        """Whether each present row's slot is its position, and the absent rows come after all `inputs`."""
        self._flush()
        query = f"SELECT 1 FROM stored WHERE slot < ? AND {_ABSENT} LIMIT 1"
        return not self._moved and self._db.execute(query, (inputs,)).fetchone() is None

    def absent(self) -> int:
        self._flush()
        return self._db.execute(f"SELECT count(*) FROM stored WHERE {_ABSENT}").fetchone()[0]

    def prune(self) -> int:
        self._flush()
        return self._db.execute(f"DELETE FROM stored WHERE {_ABSENT}").rowcount

    def total(self) -> int:
        self._flush()
        return self._db.execute("SELECT count(*) FROM stored").fetchone()[0]

    def columns(self) -> list[str]:
        """The schemas that the rows have, those of present rows first."""
        self._flush()
        query = f"SELECT columns FROM stored GROUP BY columns ORDER BY min({_ABSENT}), min(slot)"
        return [name for (name,) in self._db.execute(query)]

    def errors(self) -> list[tuple[str, int]]:
        return self._db.execute("SELECT errors, count(*) FROM stored GROUP BY errors").fetchall()

    def in_order(self, inputs: int = 0) -> Iterator[tuple[int, StoredRow]]:
        """Each row with its position in the output: this run's `inputs`, then the rest as they were."""
        self._flush()
        present = "SELECT position, stored.* FROM placed CROSS JOIN stored USING (slot) ORDER BY position"
        for found in self._db.execute(present):
            yield found[0], _stored(found[1:])
        absent = self._db.execute(f"SELECT * FROM stored WHERE {_ABSENT} ORDER BY slot")
        yield from enumerate(map(_stored, absent), inputs)

    def shrink_cache(self) -> None:
        """Saves memory where hundreds are open at once."""
        self._db.executescript("PRAGMA cache_size = -200; PRAGMA shrink_memory;")

    def close(self) -> None:
        self._db.close()


def _stored(found: tuple) -> StoredRow:
    return StoredRow(RowHeader._make(found[:-2]), found[-2], found[-1])


def _has_moved(old: str | None, new: str | None) -> bool:
    """Given the same id, size and time: is it the same file in another folder, rather than a twin?"""
    if not (old and new and os.path.isabs(old)):
        return False
    return os.path.basename(old) == os.path.basename(new) and not os.path.lexists(old)
