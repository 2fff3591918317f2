"""Which inputs are finished, and which need the model."""

import hashlib
import json
import os
from collections.abc import Callable
from typing import Literal, NamedTuple

import pyarrow as pa

from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.store import journal
from vlmbatch.store.index import Key, Stored
from vlmbatch.store.journal import Body, Head
from vlmbatch.store.receipt import Fingerprint, Receipt
from vlmbatch.store.store import Store

PASSING_ERRORS = frozenset({"not_found", "fetch", "out_of_memory"})
_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode

Verdict = Literal["to do", "finished", "still missing"]


class Entry(NamedTuple):
    """One input, looked up."""

    verdict: Verdict
    position: int
    row: Row
    key: Key
    stored: Stored | None
    successor: int


class Resume:
    """Thread-safe. `schema` has the carried columns; `used_cells` gives those that a row's prompt uses."""

    def __init__(
        self,
        store: Store,
        schema: pa.Schema,
        extra: bool,
        used_cells: Callable[[Row], Record],
        retry_errors: bool = False,
        prune: bool = False,
    ) -> None:
        self._store = store
        self._schema, self._extra = schema, extra
        self._columns = _digest(f"{journal.spell_schema(schema)} {extra}")
        self._encode = encoder(schema)
        self._used_cells = used_cells
        self._retry_errors, self._prune = retry_errors, prune
        self._fingerprint = Fingerprint(schema, used_cells)
        self._rows = self._missing = 0
        self._leaves_work = False

    def look_up(self, position: int, row: Row) -> Entry:
        used = row.error is None and self._used_cells(row)
        key = Key(row.id, row.source, row.scope, row.stamp, _digest(_sorted_json(used)) if used else "")
        index = self._store.ledger.index
        with self._store.lock, self._store.writing():
            self._fingerprint.add(row)
            self._rows += 1
            stored = index.claim(key)
            if stored is None:
                return Entry("to do", position, row, key, None, int(index.namesake(key) is not None))
            head = stored.head
            index.place(position, head.slot)
            entry = Entry(self._verdict(head, row), position, row, key, stored, head.successor)
            if entry.verdict != "to do":
                self._missing += entry.verdict == "still missing"
                self._follow(entry, stored)
            return entry

    def _verdict(self, head: Head, row: Row) -> Verdict:
        errors = set(head.errors.split(",")) - {""} if head.errors else ()
        if head.stamp != row.stamp:
            # A file that is out of reach, as on an unmounted disk, keeps the result that it had.
            out_of_reach = not row.stamp and row.error is None and not errors and not self._prune
            return "finished" if out_of_reach else "to do"
        if not errors:
            return "finished"
        if self._retry_errors:
            return "to do"
        if head.errors == "not_found" and _is_missing(row):
            return "still missing"
        return "finished" if PASSING_ERRORS.isdisjoint(errors) else "to do"

    def _follow(self, entry: Entry, stored: Stored) -> None:
        """A finished row takes its input's present source and cells."""
        head, row = stored.head, entry.row
        cells = self._encode(row.cells)
        now = (row.source, row.scope, _cells_digest(cells, row), self._columns)
        if (head.source, head.scope, head.cells, head.columns) != now:
            key = entry.key._replace(stamp=head.stamp)
            self._put(head.slot, entry._replace(key=key), self._store.ledger.body(stored).records)

    def records(self, entry: Entry) -> list[Record]:
        """Those of a finished row."""
        assert entry.stored is not None
        return self._store.ledger.body(entry.stored).records

    def add(self, entry: Entry, records: list[Record]) -> None:
        """`records` are in their JSON form."""
        index = self._store.ledger.index
        with self._store.lock, self._store.writing():
            if entry.stored is None:
                index.place(entry.position, slot := index.new_slot(entry.position))
            else:
                slot = entry.stored.head.slot
            self._put(slot, entry, records)
            kinds = [record["error_kind"] for record in records]
            if kinds == ["not_found"] and _is_missing(entry.row):
                self._missing += 1
            elif not PASSING_ERRORS.isdisjoint(kinds):
                self._leaves_work = True

    def receipt(self, recipe: str, whole: bool, absent: int) -> Receipt | None:
        """Once every input is done. None if the same run again would have work."""
        receipt = Receipt(self._fingerprint.value(whole), recipe, self._rows, self._missing, absent)
        return None if self._leaves_work else receipt

    def _put(self, slot: int, entry: Entry, records: list[Record]) -> None:
        cells = self._encode(entry.row.cells)
        errors = ",".join(record["error_kind"] or "" for record in records)
        head = Head(slot, *entry.key, _cells_digest(cells, entry.row), self._columns, errors, entry.successor)
        self._store.declare_columns(self._columns, self._schema, self._extra)
        self._store.put(head, Body(records, cells, entry.row.extra))


def _is_missing(row: Row) -> bool:
    """Looking for a file again needs no model."""
    paths = [media.location for media in row.media if media.location and os.path.isabs(media.location)]
    return not row.stamp and not all(map(os.path.exists, paths))


def _cells_digest(cells: Record, row: Row) -> str:
    return _digest(journal.dumps(cells) + (row.extra or ""))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()
