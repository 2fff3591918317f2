"""The rows that wait for the next commit.

A commit waits for the disk, so there are only ten a second. Meanwhile each row is also a line in the output's
lock file, from which the next writer takes it if this process is killed.
"""

import json
import os
import uuid
from contextlib import suppress
from typing import BinaryIO

from vlmbatch.store.journal import Journal, ResultRow, StoredInput, dumps


class Uncommitted:
    def __init__(self, journal: Journal, file: BinaryIO) -> None:
        """Commits the rows that a killed run has left in `file`, if they follow the journal's last commit."""
        self._journal, self._file = journal, file
        self._forget()
        with suppress(ValueError, TypeError):  # a torn line
            for commit, inputs, results, is_all in map(json.loads, file):
                if commit == journal.notes.commit:
                    self._take(list(map(StoredInput._make, inputs)), results, is_all)
        if self:
            with journal.transaction():
                self.write()
                journal.write_notes()
        self.clear()

    def __bool__(self) -> bool:
        return bool(self._inputs)

    def add(self, inputs: list[StoredInput], results: list[ResultRow], is_all: bool) -> None:
        """`results` are those of the last of `inputs`. With `is_all`, it loses any others."""
        self._take(inputs, results, is_all)
        os.write(
            self._file.fileno(), f"{dumps((self._journal.notes.commit, inputs, results, is_all))}\n".encode()
        )

    def write(self) -> None:
        """Call it in a transaction that also writes the notes, and `clear` once that has ended."""
        notes = self._journal.notes
        results = ((key, *row) for key, rows in self._results.items() for row in rows)
        self._journal.put(self._inputs.values(), self._cleared, results)
        notes.commit, notes.next_key = (
            uuid.uuid4().hex[:8],
            max(notes.next_key, max(self._inputs, default=0) + 1),
        )
        notes.is_stale, notes.is_whole = True, False
        notes.inputs = notes.last_run = None

    def clear(self) -> None:
        self._forget()
        os.ftruncate(self._file.fileno(), 0)

    def _take(self, inputs: list[StoredInput], results: list[ResultRow], is_all: bool) -> None:
        for stored in inputs:
            self._inputs[key := stored.key] = stored
        if is_all:
            self._cleared.add(key)
            self._results.pop(key, None)
        self._results.setdefault(key, []).extend(results)

    def _forget(self) -> None:
        self._inputs: dict[int, StoredInput] = {}
        self._results: dict[int, list[ResultRow]] = {}
        self._cleared: set[int] = set()
