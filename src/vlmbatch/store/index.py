"""Which stored inputs a run has claimed, and the order that the output has now."""

from array import array
from collections.abc import Container, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vlmbatch.store.journal import PAGE, Journal, StoredInput

_MOST_CANDIDATES = 64
MOST_BY_CONTENT = 8


class RowKey(NamedTuple):
    """What an input is known by: the same fields as follow `key` in a StoredInput."""

    id: str
    source: str | None
    scope: str
    stamp: str
    prompt: str


class Index:
    """Each stored input is claimed by one input at most, so equal inputs keep a row each."""

    def __init__(self, journal: Journal, is_empty: bool) -> None:
        self._journal, self._first_new = journal, journal.notes.next_key
        self.old_order = np.zeros(0, np.uint32) if is_empty else journal.order()
        self.unclaimed = len(self.old_order)
        self._first = int(self.old_order.min(initial=self._first_new))
        self._is_unclaimed = bytearray(self._first_new - self._first)  # by key, from the first on
        np.frombuffer(self._is_unclaimed, np.uint8)[self.old_order - self._first] = 1
        journal.define("is_unclaimed", self.is_unclaimed)
        self.keys = array("I")  # of this run's inputs; 0 for a new one that is not saved yet
        self._following = self._unclaimed_from(0)
        self._next = next(self._following, None)

    def is_unclaimed(self, key: int) -> bool:
        return self._first <= key < self._first_new and bool(self._is_unclaimed[key - self._first])

    def claim_next(self, fields: tuple[object, ...], but: Container[int] = ()) -> StoredInput | None:
        """Claims the input after the last one claimed, if it has these fields from `id` on, as most have."""
        if (found := self._next) is None or found[1 : 1 + len(fields)] != fields or found.key in but:
            return None
        self._is_unclaimed[found.key - self._first] = 0
        self.unclaimed -= 1
        self._next = next(self._following, None)
        return found

    def claim(self, stored: StoredInput) -> StoredInput:
        self.release(stored.key)
        self._following = self._unclaimed_from(int(self._places[stored.key - self._first]) + 1)
        self._next = next(self._following, None)
        return stored

    def release(self, key: int) -> None:
        """Takes an input out of the unclaimed ones."""
        self._is_unclaimed[key - self._first] = 0
        self.unclaimed -= 1

    def with_source(self, key: RowKey, cells: str) -> StoredInput | None:
        """Finds the likeliest unclaimed input with this id, source and prompt."""
        # Inline data has no source to know it by, so outside its own input only its stamp can.
        condition = "id = ?1 AND source IS ?2 AND prompt = ?5 AND (?2 NOT NULL OR scope = ?3 OR stamp = ?4)"
        order = "ORDER BY scope != ?3, stamp != ?4, cells != ?6, key LIMIT 1"
        query = f"{condition} AND is_unclaimed(key) {order}"
        return next(iter(self._journal.find("id", query, [*key, cells])), None) if self.unclaimed else None

    def with_id(self, id: str) -> list[StoredInput]:
        """Lists unclaimed inputs with this id. Of an id that very many have, it gives only some."""
        if not self.unclaimed:
            return []
        found = self._journal.find("id", f"id = ? LIMIT {_MOST_CANDIDATES}", [id])
        if len(found) == _MOST_CANDIDATES and self._next is not None and self._next.id == id:
            found.insert(0, self._next)
        return [one for one in found if self.is_unclaimed(one.key)]

    def with_content(self, start: str, prompt: str) -> list[StoredInput]:
        """Lists earlier runs' inputs without errors, claimed or not, whose content begins with `start`."""
        condition = "content BETWEEN ?1 AND ?1 || '~' AND prompt = ?2 AND +key < ?3 AND errors = ''"
        return self._journal.find(
            "content", f"{condition} LIMIT {MOST_BY_CONTENT}", [start, prompt, self._first_new]
        )

    def absent(self) -> np.ndarray:
        return self.old_order[np.frombuffer(self._is_unclaimed, bool)[self.old_order - self._first]]

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.zeros(len(self._is_unclaimed), np.uint32)
        places[self.old_order - self._first] = np.arange(len(self.old_order))
        return places

    def _unclaimed_from(self, place: int) -> Iterator[StoredInput]:
        size, is_unclaimed, first = 1, self._is_unclaimed, self._first
        while self.unclaimed and (keys := self.old_order[place : place + size].tolist()):
            wanted = [key for key in keys if is_unclaimed[key - first]]
            yield from self._journal.inputs(wanted) if wanted else ()
            place, size = (
                place + size,
                min(4 * size, PAGE),
            )  # it starts small, as shuffled inputs use only one
