"""What a finished run saw, so that a rerun on the very same inputs need not look each of them up."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import pyarrow as pa

from vlmbatch import files
from vlmbatch.inputs import Dataset
from vlmbatch.inputs.names import stamp_of
from vlmbatch.options import InputOptions, RunOptions
from vlmbatch.rows import Record, Row
from vlmbatch.store import journal
from vlmbatch.store.settings import Wanted


class RowSelection(Protocol):
    """The rows that a run takes from its inputs."""

    @property
    def is_whole(self) -> bool: ...
    def most(self, count: int | None) -> int | None: ...
    def limited(self, rows: Iterable[Row]) -> Iterable[Row]: ...
    def place(self, row: Row) -> int | None: ...
    def described(self) -> Record: ...


@dataclass(slots=True)
class Tally:
    """How an output stands after a run, in inputs."""

    rows: int = 0
    missing: int = 0  # of `rows`, those whose file was not there
    absent: int = 0  # rows of the output that no input had
    failed: int = 0  # of `rows`, those that failed for a lasting cause
    errors: Counter[str] = field(default_factory=Counter)  # all of the output's failed rows, by kind
    pruned: int = 0

    def as_note(self, fingerprint: str, manifests: str) -> list[Any]:
        note = [fingerprint, manifests, self.rows, self.missing, self.absent]
        return [*note, self.failed, dict(self.errors)] if self.errors else note


class _LastRun(NamedTuple):
    fingerprint: str
    manifests: str  # see `manifests_digest`
    tally: Tally
    inputs: Record  # their count, and a digest of their ids for a shard

    def matches_files(self, output: Path, manifests: str) -> bool:
        """Whether the manifests and the files that they name are unchanged, without reading the manifests.

        It is False where it cannot tell: for a missing file, or a row of several.
        """
        if not manifests or manifests != self.manifests:
            return False
        path, count = journal.path_for(output), self.inputs["count"]
        with open(path, "rb") as file:
            for slot, _, source, _, stamp, *_ in journal.scan(file, path, journal.JournalNotes()):
                is_digest = stamp and ":" not in stamp  # of a URL or of data in the manifest
                if slot < count and source and not is_digest and (not stamp or stamp_of(source) != stamp):
                    return False
        return True

    def matches_rows(self, dataset: Dataset, selection: RowSelection, fingerprint: "Fingerprint") -> bool:
        if selection.most(dataset.count()) != self.inputs["count"]:
            return False
        for row in selection.limited(dataset):
            if selection.place(row) is not None:
                fingerprint.add(row)
        return (
            fingerprint.value(selection.is_whole) == self.fingerprint and selection.described() == self.inputs
        )


class Fingerprint:
    """A digest of all that resume reads from the inputs."""

    def __init__(self, schema: pa.Schema, used_cells: Callable[[Row], Record]) -> None:
        self._hash = hashlib.sha256(journal.schema_text(schema).encode())
        self._used_cells = used_cells

    def add(self, row: Row) -> Record | Literal[False]:
        """Returns the cells that the row's result depends on."""
        used = row.error is None and self._used_cells(row)
        self._hash.update(
            repr((row.id, row.source, row.scope, row.stamp, used, row.cells, row.extra)).encode()
        )
        return used

    def value(self, whole: bool) -> str:
        """`whole` is false if some inputs were left out."""
        return hashlib.sha256(self._hash.digest() + bytes([whole])).hexdigest()


def manifests_digest(run: RunOptions, reading: InputOptions, task: object) -> str:
    """A digest of the manifest files and of how they are read. Empty where an input is no plain file."""
    inputs = run.inputs
    options = reading, run.limit, run.sample, run.seed, getattr(task, "columns_win", False)
    if not inputs or "-" in inputs or not all(map(os.path.isfile, inputs)):
        return ""
    known = [(name, os.path.realpath(name), stamp_of(name), os.stat(name).st_ctime_ns) for name in inputs]
    return hashlib.sha256(repr((known, os.getcwd(), options)).encode()).hexdigest()


def find_unchanged(
    output: Path,
    wanted: Wanted,
    used_cells: Callable[[Row], Record],
    dataset: Dataset,
    selection: RowSelection,
    manifests: str,
) -> Tally | None:
    """Returns the last run's tally if it finished from these very inputs, so that none need be looked up."""
    if (last := _read_last_run(output, wanted)) is None:
        return None
    fingerprint = Fingerprint(dataset.schema, used_cells)
    is_same = last.matches_files(output, manifests) or last.matches_rows(dataset, selection, fingerprint)
    return last.tally if is_same else None


def _read_last_run(output: Path, wanted: Wanted) -> _LastRun | None:
    """Returns None unless the output is just as the last run left it."""
    path = journal.path_for(output)
    if not output.is_file() or journal.is_running(path):
        return None
    notes = journal.read_notes(path)
    if not (notes.closed and notes.last_run and notes.inputs and notes.settings) or notes.damaged:
        return None
    recorded, settings = notes.settings, wanted(notes.settings)
    if recorded.differences(settings) or recorded.new_steps(settings) or recorded.with_stamps() != recorded:
        return None
    if files.find_signature(output, notes.outputs[-1:]) is None:
        return None
    if notes.format == 1 and _has_failed_rows(path):  # which that format did not count
        return None
    fingerprint, manifests, *counts = notes.last_run
    tally = Tally(*counts[:4])
    tally.errors.update(*counts[4:])
    return _LastRun(fingerprint, manifests, tally, notes.inputs)


def _has_failed_rows(path: Path) -> bool:
    with open(path, "rb") as file:
        return any(b'"error_kind":"' in line for line in file)
