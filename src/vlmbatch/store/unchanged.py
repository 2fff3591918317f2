"""What a finished run saw, so that a rerun on the very same inputs need not look each of them up."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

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


class LastRun(NamedTuple):
    fingerprint: str
    manifests: str  # see `manifests_digest`
    rows: int
    missing: int  # inputs whose file was not there
    absent: int  # rows of the output that no input had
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
        return (fingerprint.value(selection.is_whole), selection.described()) == (
            self.fingerprint,
            self.inputs,
        )


class Fingerprint:
    """A digest of all that resume reads from the inputs."""

    def __init__(self, schema: pa.Schema, used_cells: Callable[[Row], Record]) -> None:
        self._hash = hashlib.sha256(journal.schema_text(schema).encode())
        self._used_cells = used_cells

    def add(self, row: Row) -> Record | bool:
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


def read_last_run(output: Path, wanted: Wanted) -> LastRun | None:
    """None unless the output is just as the last run left it."""
    path = journal.path_for(output)
    if not output.is_file() or journal.is_running(path):
        return None
    notes = journal.read_notes(path)
    if not (notes.closed and notes.last_run and notes.inputs and notes.settings) or notes.damaged:
        return None
    settings = wanted(notes.recorded)
    if notes.settings.differences(settings) or notes.settings.new_steps(settings):
        return None
    if files.find_signature(output, notes.outputs[-1:]) is None:
        return None
    return LastRun._make([*notes.last_run, notes.inputs])
