"""Where a run's rows go: to stdout, or to an output that can be resumed."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TextIO

import pyarrow as pa

from vlmbatch.inputs import Dataset
from vlmbatch.job.progress import counted
from vlmbatch.job.selection import Selection
from vlmbatch.job.spec import Job
from vlmbatch.options import ModelOptions
from vlmbatch.results.schema import Layout
from vlmbatch.results.stream import write_row
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.store.index import Key
from vlmbatch.store.receipt import Fingerprint, Receipt, files_are_unchanged, read_receipt, recipe_of
from vlmbatch.store.resume import Entry, Resume
from vlmbatch.store.settings import Settings
from vlmbatch.store.store import Store

log = logging.getLogger("vlmbatch")
Aside = Callable[[], AbstractContextManager[Any]]


class Sink:
    """Keeps nothing, so every row is to do."""

    def model(self, asked: ModelOptions) -> ModelOptions:
        return asked

    def look_up(self, position: int, row: Row) -> Entry:
        return Entry("to do", position, row, Key(row.id, row.source, row.scope, row.stamp, ""), None, 0)

    def records(self, entry: Entry) -> list[Record]:
        return []

    def declare(self, model: ModelOptions, fields: list[pa.Field]) -> None:
        pass

    def add(self, entry: Entry, records: list[Record], aside: Aside) -> None:
        pass

    def finish(self, selection: Selection, complete: bool) -> list[str]:
        """Returns phrases for the summary."""
        return []


class Stdout(Sink):
    def __init__(self, stream: TextIO, dataset: Dataset) -> None:
        self._stream, self._dataset = stream, dataset
        self._encode = encoder(dataset.schema)

    def declare(self, model: ModelOptions, fields: list[pa.Field]) -> None:
        self._layout = Layout(fields, self._dataset.schema, self._dataset.streamed)

    def add(self, entry: Entry, records: list[Record], aside: Aside) -> None:
        row = entry.row
        with aside():
            for flat in self._layout.flatten(row.id, row.source, records, self._encode(row.cells), row.extra):
                write_row(self._stream, flat)


def wanted_settings(job: Job) -> Settings:
    shard = str(job.shard) if job.shard else None
    settings = Settings.of(job.task.name, job.task.settings(), job.model, job.media, shard)
    return settings.remarked({"truth_column": job.truth_column})


class Saved(Sink):
    def __init__(self, store: Store, dataset: Dataset, job: Job) -> None:
        self._store, self._job = store, job
        self._recipe = _recipe(job)  # before the rows are read, as a manifest may change meanwhile
        self._resume = Resume(
            store, dataset.schema, dataset.streamed, job.task.used_cells, job.retry_errors, job.prune
        )

    def model(self, asked: ModelOptions) -> ModelOptions:
        return self._store.recorded.pin(asked) if self._store.recorded else asked

    def look_up(self, position: int, row: Row) -> Entry:
        return self._resume.look_up(position, row)

    def records(self, entry: Entry) -> list[Record]:
        return self._resume.records(entry)

    def declare(self, model: ModelOptions, fields: list[pa.Field]) -> None:
        self._store.declare(wanted_settings(self._job).resolved(model), fields)

    def add(self, entry: Entry, records: list[Record], aside: Aside) -> None:
        self._resume.add(entry, records)

    def finish(self, selection: Selection, complete: bool) -> list[str]:
        store, prune = self._store, self._job.prune and complete
        if prune and not selection.seen:
            # An empty list is more often a failed `find` than a wish to lose every result.
            log.warning("There are no inputs, so nothing is pruned; --overwrite empties the output.")
            prune = False
        pruned = store.drop(succeeded=complete and selection.whole, absent=prune)
        absent = store.absent() if complete else 0
        if complete:
            receipt = self._resume.receipt(self._recipe, selection.whole, absent)
            store.finish(selection.seen, selection.described(), receipt or ())
        else:
            store.finish(selection.seen, None)
        return [*([f"{pruned:,} pruned"] if pruned else []), *_kept(absent)]


class Unchanged(Sink):
    """An output that the last run finished from these very inputs."""

    def __init__(self, receipt: Receipt) -> None:
        self.finished, self.missing = receipt.rows - receipt.missing, receipt.missing
        self._absent = receipt.absent

    @classmethod
    def find(cls, output: Path, dataset: Dataset, job: Job) -> Self | None:
        if dataset.streamed or job.overwrite or job.retry_errors or job.prune or job.truth_column:
            return None
        if (found := read_receipt(output, wanted_settings(job))) is None:
            return None
        receipt, inputs = found
        # The same manifests give the same rows, so these need not even be read.
        is_same_recipe = receipt.recipe and receipt.recipe == _recipe(job)
        if is_same_recipe and files_are_unchanged(output, inputs["count"]):
            return cls(receipt)
        selection = Selection(dataset, job)
        if selection.most(dataset.count()) != inputs["count"]:
            return None
        fingerprint = Fingerprint(dataset.schema, job.task.used_cells)
        for _, row in selection:
            fingerprint.add(row)
        is_same = (fingerprint.value(selection.whole), selection.described()) == (receipt.fingerprint, inputs)
        return cls(receipt) if is_same else None

    def finish(self, selection: Selection, complete: bool) -> list[str]:
        return _kept(self._absent)


def _recipe(job: Job) -> str:
    return recipe_of(job.inputs, (job.reading, job.limit, job.sample, job.seed, job.columns_win))


def _kept(absent: int) -> list[str]:
    return [f"{counted(absent, 'absent row')} kept (--prune drops them)"] if absent else []
