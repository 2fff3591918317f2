"""An output as a run sees it: which inputs are finished, and where the others' records go."""

import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS, option_name
from vlmbatch.inputs import Dataset
from vlmbatch.options import ModelOptions, OutputOptions
from vlmbatch.results import formats
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.store import journal
from vlmbatch.store.index import RowKey, StoredRow
from vlmbatch.store.journal import RowBody, RowHeader
from vlmbatch.store.settings import Settings, Wanted
from vlmbatch.store.store import Store
from vlmbatch.store.unchanged import Fingerprint, LastRun, RowSelection, manifests_digest, read_last_run

_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode

Verdict = Literal["to do", "finished", "still missing"]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


class _CarriedColumns:
    """The columns of an input's cells. The journal names them by a digest."""

    def __init__(self, schema: pa.Schema, has_extra: bool) -> None:
        self.schema, self.has_extra, self.encode = schema, has_extra, encoder(schema)
        self.name = _digest(f"{journal.schema_text(schema)} {has_extra}")


class Lookup(NamedTuple):
    """One input, and what the output holds of it."""

    position: int
    row: Row
    verdict: Verdict = "to do"
    key: RowKey = RowKey("", None, "", "", "")
    columns: _CarriedColumns = _CarriedColumns(pa.schema([]), False)
    stored: StoredRow | None = None
    may_replace: int = 0


class Output:
    """The output of one run. `used_cells` gives the cells that a row's result depends on."""

    def __init__(
        self,
        options: OutputOptions,
        wanted: Wanted,
        dataset: Dataset | None,
        used_cells: Callable[[Row], Record],
        is_finished: Callable[[Row, list[Record]], bool] | None,
    ) -> None:
        assert options.output is not None
        schema = pa.schema([]) if dataset is None else dataset.schema
        self._columns = _CarriedColumns(schema, dataset is not None and dataset.streamed)
        self._options, self._is_finished = options, is_finished
        self._fingerprint = Fingerprint(schema, used_cells)
        self._rows = self._missing = 0
        self._leaves_work = False
        self._store = Store(options.output, wanted, options.overwrite)

    @staticmethod
    def check(options: OutputOptions, wanted: Wanted) -> None:
        """Raises what opening it would, and leaves nothing behind."""
        assert options.output is not None
        formats.check_name(options.output)
        if options.output.exists() or journal.path_for(options.output).exists():
            Store(options.output, wanted, options.overwrite).close()

    @staticmethod
    def unchanged(
        path: Path,
        wanted: Wanted,
        dataset: Dataset,
        used_cells: Callable[[Row], Record],
        selection: RowSelection,
        manifests: str,
    ) -> LastRun | None:
        """Returns the last run if it finished from these very inputs, so that no row need be looked up."""
        if (last := read_last_run(path, wanted)) is None or last.matches_files(path, manifests):
            return last
        return (
            last if last.matches_rows(dataset, selection, Fingerprint(dataset.schema, used_cells)) else None
        )

    manifests_digest = staticmethod(manifests_digest)

    @property
    def fields(self) -> list[pa.Field]:
        """The task's columns, as earlier runs recorded them."""
        return self._store.contents.notes.fields

    def pin(self, model: ModelOptions) -> ModelOptions:
        return model.pinned(self._store.recorded.values) if self._store.recorded else model

    def declare(self, ran: Settings, fields: list[pa.Field]) -> None:
        self._store.declare(self._store.wanted.resolved(ran), fields)

    def look_up(self, position: int, row: Row, schema: pa.Schema | None = None) -> Lookup:
        """`schema` is that of the row's cells, where it is not the dataset's."""
        if schema is not None and schema != self._columns.schema:
            self._columns = _CarriedColumns(schema, self._columns.has_extra)
        used = self._fingerprint.add(row)
        key = RowKey(row.id, row.source, row.scope, row.stamp, _digest(_sorted_json(used)) if used else "")
        index, columns = self._store.contents.index, self._columns
        self._rows += 1
        try:
            with self._store.lock:
                if (stored := index.claim(key)) is None:
                    may_replace = int(index.same_id(key) is not None)
                    return Lookup(position, row, "to do", key, columns, None, may_replace)
                head = stored.head
                index.place(position, head.slot)
                verdict = self._verdict(head, row)
                if head.stamp == row.stamp and (verdict == "to do" or self._is_finished):
                    records, row.redo_errors = (
                        self._store.contents.body(stored).records,
                        self._options.retry_errors,
                    )
                    if verdict == "to do" or (verdict == "finished" and not self._is_finished(row, records)):
                        verdict, row.earlier = "to do", records
                found = Lookup(position, row, verdict, key, columns, stored, head.may_replace)
                if found.verdict != "to do":
                    self._missing += found.verdict == "still missing"
                    self._follow(found, stored)
                return found
        except (OSError, sqlite3.Error) as error:
            raise self._store.cannot_write(error) from error

    def records(self, found: Lookup) -> list[Record]:
        """The records of a finished row."""
        assert found.stored is not None
        return self._store.contents.body(found.stored).records

    def add(self, found: Lookup, records: list[Record]) -> None:
        """Saves a row's records, which are in their JSON form."""
        index = self._store.contents.index
        try:
            with self._store.lock:
                if found.stored is None:
                    index.place(found.position, slot := index.new_slot(found.position))
                else:
                    slot = found.stored.head.slot
                self._put(slot, found, records)
        except (OSError, sqlite3.Error) as error:
            raise self._store.cannot_write(error) from error
        kinds = [record["error_kind"] for record in records]
        if kinds == ["not_found"] and _is_missing(found.row):
            self._missing += 1
        elif not TRANSIENT_ERRORS.isdisjoint(kinds) or (
            self._is_finished and not self._is_finished(found.row, records)
        ):
            self._leaves_work = True

    def complete(self, inputs: Record, is_whole: bool, manifests: str) -> tuple[int, int]:
        """Publishes the file after all `inputs`. Returns the counts of pruned and of kept absent rows."""
        prune = self._options.prune
        if prune and not inputs["count"]:
            # An empty list is more often a failed `find` than a wish to lose every result.
            advice = f"{option_name('overwrite')} empties the output"
            logging.getLogger("vlmbatch").warning(f"There are no inputs, so nothing is pruned; {advice}.")
            prune = False
        pruned, absent = self._store.drop(replaced=is_whole, absent=prune)
        last_run = [self._fingerprint.value(is_whole), manifests, self._rows, self._missing, absent]
        self._store.finish(inputs["count"], inputs, [] if self._leaves_work else last_run)
        return pruned, absent

    def suspend(self, seen: int) -> None:
        """Publishes the file for a run that stops after `seen` inputs."""
        self._store.finish(seen, None, [])

    def close(self) -> None:
        self._store.close()

    def _verdict(self, head: RowHeader, row: Row) -> Verdict:
        errors = set(head.errors.split(",")) - {""} if head.errors else ()
        if head.stamp != row.stamp:
            # A file that is out of reach, as on an unmounted disk, keeps the result that it had.
            out_of_reach = not row.stamp and row.error is None and not errors and not self._options.prune
            return "finished" if out_of_reach else "to do"
        if not errors:
            return "finished"
        if self._options.retry_errors:
            return "to do"
        if head.errors == "not_found" and _is_missing(row):
            return "still missing"
        return "finished" if TRANSIENT_ERRORS.isdisjoint(errors) else "to do"

    def _follow(self, found: Lookup, stored: StoredRow) -> None:
        """Gives a finished row its input's present source and cells."""
        head, row, columns = stored.head, found.row, found.columns
        now = (row.source, row.scope, _cells_digest(columns.encode(row.cells), row), columns.name)
        if (head.source, head.scope, head.cells, head.columns) != now:
            key = found.key._replace(stamp=head.stamp)
            self._put(head.slot, found._replace(key=key), self._store.contents.body(stored).records)

    def _put(self, slot: int, found: Lookup, records: list[Record]) -> None:
        row, columns = found.row, found.columns
        cells = columns.encode(row.cells)
        errors = ",".join([record["error_kind"] or "" for record in records])
        head = RowHeader(slot, *found.key, _cells_digest(cells, row), columns.name, errors, found.may_replace)
        self._store.declare_columns(columns.name, columns.schema, columns.has_extra)
        self._store.put(head, RowBody(records, cells, row.extra))


def _is_missing(row: Row) -> bool:
    """Looking for a file again needs no model."""
    paths = [media.location for media in row.media if media.location and os.path.isabs(media.location)]
    return not row.stamp and not all(map(os.path.exists, paths))


def _cells_digest(cells: Record, row: Row) -> str:
    return _digest(journal.dumps(cells) + (row.extra or ""))
