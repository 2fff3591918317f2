"""An output as a run sees it: which inputs are finished, and where the others' records go."""

import hashlib
import json
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS, option_name
from vlmbatch.inputs import Dataset
from vlmbatch.inputs.names import redacted
from vlmbatch.inputs.values import json_text
from vlmbatch.options import ModelOptions, OutputOptions
from vlmbatch.results import formats
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.store import corrections, identity, journal, matching
from vlmbatch.store.index import RowKey, StoredRow
from vlmbatch.store.journal import RowBody, RowHeader
from vlmbatch.store.settings import Settings, Wanted
from vlmbatch.store.store import Store
from vlmbatch.store.unchanged import Fingerprint, Tally

log = logging.getLogger("vlmbatch")

_UNREAD = frozenset({"not_found", "fetch", "not_allowed", "manifest"})
_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode

Verdict = Literal["to do", "to retry", "finished", "failed", "still missing"]


class StoredTask(Protocol):
    """What the store asks of a task."""

    @property
    def checks_records(self) -> bool: ...
    @property
    def depends_on_id(self) -> bool: ...
    def used_cells(self, row: Row) -> Record: ...
    def is_finished(self, row: Row, records: list[Record]) -> bool: ...


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


_NO_CELLS = _digest("{}")


class _CarriedColumns:
    """The columns of an input's cells. The journal names them by a digest."""

    def __init__(self, schema: pa.Schema, has_extra: bool) -> None:
        self.schema, self.has_extra, self.encode = schema, has_extra, encoder(schema)
        self.name = _digest(f"{journal.schema_text(schema)} {has_extra}")

    def digest(self, row: Row) -> str:
        if not (row.cells or row.extra):
            return _NO_CELLS
        return _digest(journal.dumps(self.encode(row.cells)) + (row.extra or ""))


@dataclass(slots=True)
class Lookup:
    """One input, and what the output holds of it."""

    position: int
    row: Row
    verdict: Verdict = "to do"
    prompt: str = ""
    columns: _CarriedColumns | None = None
    slot: int = 0
    stored: StoredRow | None = None
    is_same: bool = False  # whether `stored` was made from the media that the input has now
    may_replace: int = 0

    @property
    def needs_work(self) -> bool:
        return self.verdict in ("to do", "to retry")


class Output:
    """The output of one run. `task` is asked for after `wanted`, which may amend it. Any thread may save."""

    def __init__(
        self,
        options: OutputOptions,
        wanted: Wanted,
        task: Callable[[], StoredTask],
        dataset: Dataset | None,
        gives_finished: bool,
    ) -> None:
        assert options.output is not None
        self._options, self._is_parquet = options, formats.is_parquet(options.output)
        schema = pa.schema([]) if dataset is None else dataset.schema
        self._columns = self._carried(schema, dataset is not None and dataset.streamed)
        self._store = Store(options.output, wanted, options.overwrite)
        self._index, self._task = self._store.contents.index, task()
        self._checks_records, self._depends_on_id = self._task.checks_records, self._task.depends_on_id
        self._may_skip = not (gives_finished or self._checks_records)
        self._fingerprint = Fingerprint(schema, self._task.used_cells)
        self._scopes: set[str] = set()
        self._encode = journal.record_encoder([])
        self._tally, self._leaves_work = Tally(), False

    @staticmethod
    def check(options: OutputOptions, wanted: Wanted) -> None:
        """Raises what opening it would, and leaves nothing behind."""
        assert options.output is not None
        formats.check_name(options.output)
        if options.output.exists() or journal.path_for(options.output).exists():
            Store(options.output, wanted, options.overwrite).close()

    @property
    def fields(self) -> list[pa.Field]:
        """The task's columns, as earlier runs recorded them."""
        return self._store.contents.notes.fields

    def pin(self, model: ModelOptions) -> ModelOptions:
        return model.pinned(self._store.recorded.values) if self._store.recorded else model

    def declare(self, ran: Settings, fields: list[pa.Field]) -> list[pa.Field]:
        """Takes the settings and columns of the loaded model. Returns those, with any of corrections."""
        self._store.declare(self._store.wanted.resolved(ran), fields, is_loaded=True)
        self._encode = journal.record_encoder(fields)
        return [*fields, *(corrections.FIELDS if self._store.contents.has_corrections else ())]

    def look_up(self, position: int, row: Row, schema: pa.Schema | None = None) -> Lookup | None:
        """`schema` is that of the row's cells, where it is not the dataset's.

        It may return None for a finished row, unless the output was opened to give those.
        """
        if schema is not None and schema != self._columns.schema:
            self._columns = self._carried(schema, self._columns.has_extra)
        used, columns = self._fingerprint.add(row), self._columns
        prompt = _digest(_sorted_json(used)) if used else ""
        self._scopes.add(row.scope)
        self._tally.rows += 1
        try:
            with self._store.lock:
                if self._may_skip and self._index.unclaimed:
                    same = (
                        row.id,
                        row.source,
                        row.scope,
                        row.stamp,
                        prompt,
                        columns.digest(row),
                        columns.name,
                        "",
                    )
                    if self._index.skip_next(position, same):
                        return None
                self._find(found := Lookup(position, row, "to do", prompt, columns))
        except (OSError, sqlite3.Error) as error:
            raise self._store.cannot_write(error) from error
        if found.verdict != "finished":
            self._tally.missing += found.verdict == "still missing"
            self._tally.failed += found.verdict == "failed"
        return found

    def records(self, found: Lookup) -> list[Record]:
        """Returns the records of a row that needs no work."""
        assert found.stored is not None
        return self._store.contents.body(found.stored).records

    def content_that_ran(self, found: Lookup, records: list[Record]) -> str | None:
        """Reads the files of a row that has just run. Returns None if they changed since they were listed."""
        row, stored = found.row, found.stored
        kinds = {record["error_kind"] for record in records}
        if row.error is None and not _UNREAD.isdisjoint(kinds):
            return ""
        known = stored.head.content if stored and found.is_same else ""
        content = known or identity.content_of(row.media, row.stamp)
        now = identity.current_stamp(row)
        if now in (row.stamp, "") or row.error:  # a file may well be removed once it has been read
            return content
        row.stamp, row.earlier, found.is_same = now, None, False
        self._leaves_work = True  # the fingerprint has the stamp that was listed
        return None

    def save(self, found: Lookup, records: list[Record], content: str) -> list[Record]:
        """Returns the records with any corrections that the row had."""
        row = found.row
        try:
            with self._store.lock:
                if found.stored and self._store.contents.has_corrections:
                    records = self._with_corrections(found, found.stored, records)
                self._put(found, [self._encode(record) for record in records], row.stamp, content)
                kinds = [record["error_kind"] for record in records]
                if kinds == ["not_found"] and _is_missing(row):
                    self._tally.missing += 1
                elif not TRANSIENT_ERRORS.isdisjoint(kinds):
                    self._leaves_work = True
                else:
                    self._tally.failed += any(kinds)
        except (OSError, sqlite3.Error) as error:
            raise self._store.cannot_write(error) from error
        if self._checks_records and not self._task.is_finished(row, records):
            self._leaves_work = True
        return records

    def complete(self, inputs: Record, is_whole: bool, gaps: str | None, manifests: str) -> Tally:
        """Publishes the file after all `inputs`. `gaps` is a warning that forbids pruning."""
        if not inputs["count"]:
            # An empty list is more often a failed `find` than a wish to lose every result.
            gaps = (
                f"There are no inputs, so nothing is pruned; {option_name('overwrite')} empties the output."
            )
        store, index, tally = self._store, self._index, self._tally
        with store.lock, store.writing():
            for stored in matching.drop_replaced(store, self._scopes) if is_whole else ():
                self._warn_of_lost_corrections(stored)
            if self._options.prune and gaps:
                log.warning(gaps)
            elif self._options.prune:
                tally.pruned = index.unclaimed
                for stored in index.absent():
                    index.drop(stored)
            tally.absent, tally.errors = index.unclaimed, self._standing_errors()
        last_run = tally.as_note(self._fingerprint.value(is_whole), manifests)
        store.finish(inputs["count"], inputs, [] if self._leaves_work else last_run)
        return tally

    def suspend(self, seen: int) -> Tally:
        """Publishes the file for a run that stops after `seen` inputs."""
        with self._store.lock, self._store.writing():
            self._tally.errors = self._standing_errors()
        self._store.finish(seen, None, [])
        return self._tally

    def close(self) -> None:
        self._store.close()

    def _carried(self, schema: pa.Schema, has_extra: bool) -> _CarriedColumns:
        formats.check_columns(schema, self._is_parquet)
        return _CarriedColumns(schema, has_extra)

    def _find(self, found: Lookup) -> None:
        row, index, match = found.row, self._index, None
        key = RowKey(row.id, row.source, row.scope, row.stamp, found.prompt)
        if (stored := index.claim_next(key)) is not None:
            found.is_same = True
        elif index.old_rows:
            match = matching.Match(self._store, key, row.media)
            stored, found.is_same, found.may_replace = match.stored, match.is_same, int(match.may_replace)
        found.slot = index.new_slot(found.position) if stored is None else stored.head.slot
        index.place(found.position, found.slot)
        if stored is not None:
            found.stored, found.may_replace = stored, stored.head.may_replace
            found.verdict = self._verdict(found, stored.head)
        if match and found.verdict == "to do":
            if stored is not None and stored.head.content:
                index.supersede(stored)
            if not self._depends_on_id and (stored := match.renamed()) is not None:
                found.stored, found.is_same, found.verdict = stored, True, "finished"
        if stored is None or found.verdict == "to do":
            return
        if found.verdict == "to retry" or (self._checks_records and found.is_same):
            self._offer_earlier(found)
        if not found.needs_work:
            self._follow(found, stored)

    def _verdict(self, found: Lookup, head: RowHeader) -> Verdict:
        row, errors = found.row, head.errors and head.errors.strip(",")
        if not found.is_same:
            return "finished" if not errors and self._is_out_of_reach(row) else "to do"
        if not errors:
            return "finished"
        if self._options.retry_errors:
            return "to retry"
        if errors == "not_found" and _is_missing(row):
            return "still missing"
        return "failed" if TRANSIENT_ERRORS.isdisjoint(errors.split(",")) else "to retry"

    def _is_out_of_reach(self, row: Row) -> bool:
        """A file that is not there, as on an unmounted disk, keeps its result until it is surely gone."""
        if row.stamp or row.error:
            return False
        return not self._options.prune or not all(map(_is_in_readable_folder, _local_paths(row)))

    def _offer_earlier(self, found: Lookup) -> None:
        """Gives a row that runs again its stored records, so that its task can keep what is good."""
        row, records = found.row, [corrections.as_the_model_gave(one) for one in self.records(found)]
        row.redo_errors = self._options.retry_errors
        if found.verdict in ("finished", "failed") and not self._task.is_finished(row, records):
            found.verdict = "to do"
        if found.needs_work:
            row.earlier = records

    def _follow(self, found: Lookup, stored: StoredRow) -> None:
        """Gives a stored result its input's present name, place, time and cells."""
        head, row, columns = stored.head, found.row, self._columns
        stamp = row.stamp if found.is_same else head.stamp
        now = (
            found.slot,
            row.id,
            row.source,
            row.scope,
            stamp,
            found.prompt,
            columns.digest(row),
            columns.name,
        )
        if head[:8] != now:
            self._put(found, self._store.contents.packed_body(stored).records, stamp, head.content)

    def _put(self, found: Lookup, records: list[Record], stamp: str, content: str) -> None:
        row, columns = found.row, found.columns
        assert columns is not None
        key = RowKey(row.id, row.source, row.scope, stamp, found.prompt)
        errors = journal.errors_of(records)
        head = RowHeader(
            found.slot, *key, columns.digest(row), columns.name, errors, found.may_replace, content
        )
        self._store.declare_columns(columns.name, columns.schema, columns.has_extra)
        self._store.put(head, RowBody(records, columns.encode(row.cells), row.extra))

    def _with_corrections(self, found: Lookup, stored: StoredRow, records: list[Record]) -> list[Record]:
        head = stored.head
        is_as_large = identity.sizes_in(head.stamp) == identity.sizes_in(found.row.stamp)
        # Where there is no hash to tell, a correction is kept rather than lost.
        if found.is_same or not head.stamp or (not head.content and is_as_large):
            return corrections.carried_over(self.records(found), records, self._store.contents.notes.recorded)
        self._warn_of_lost_corrections(stored)
        return records

    def _warn_of_lost_corrections(self, stored: StoredRow) -> None:
        contents = self._store.contents
        for record in contents.packed_body(stored).records if contents.has_corrections else ():
            if values := corrections.corrections_in(record):
                name = redacted(stored.head.id)
                log.warning(f"{name} has changed, so its correction no longer holds: {json_text(values)}")

    def _standing_errors(self) -> Counter[str]:
        kinds: Counter[str] = Counter()
        for errors, count in self._index.errors():
            if first := errors.strip(",").partition(",")[0]:
                kinds[first] += count
        return kinds


def _local_paths(row: Row) -> list[str]:
    return [media.location or "" for media in row.media if identity.is_local(media)]


def _is_in_readable_folder(path: str) -> bool:
    return os.access(os.path.dirname(path), os.R_OK | os.X_OK)


def _is_missing(row: Row) -> bool:
    """Looking for a file or a folder again needs no model."""
    return not row.stamp and (row.error is not None or not all(map(os.path.exists, _local_paths(row))))
