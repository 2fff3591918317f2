"""An output as a run sees it: which steps of an input are stale, and where their results go."""

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Protocol

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS
from vlmbatch.inputs import Dataset
from vlmbatch.inputs.names import stamp_of
from vlmbatch.options import OutputOptions
from vlmbatch.results import formats
from vlmbatch.results.steps import STATUS, JobColumns
from vlmbatch.results.values import encoder
from vlmbatch.rows import Outcome, Part, Record, Row
from vlmbatch.store import corrections, identity, journal, matching
from vlmbatch.store.contents import Contents
from vlmbatch.store.index import RowKey
from vlmbatch.store.journal import PAGE, UNFINISHED, StoredInput
from vlmbatch.store.store import Slot, Store

_UNREAD = frozenset({"not_found", "fetch", "not_allowed", "manifest"})

Verdict = Literal["to do", "to retry", "finished", "failed", "still missing"]


class StoredPlan(Protocol):
    """What the store asks of a run's plan."""

    @property
    def columns(self) -> JobColumns: ...
    @property
    def steps_by_id(self) -> Collection[str]: ...
    def prompt(self, row: Row) -> str: ...
    def due(self, row: Row, part: Part) -> Sequence[object]: ...


@dataclass(slots=True)
class Tally:
    """How an output stands after a run, in inputs."""

    rows: int = 0
    missing: int = 0  # of `rows`, those whose file was not there
    failed: int = 0  # of `rows`, those that failed for a lasting cause
    absent: int = 0  # rows of the output that no input had
    pruned: int = 0
    errors: dict[str, int] = field(default_factory=dict)  # all of the output's failed inputs, by kind
    corrected: int = 0  # corrections that hold
    set_aside: int = 0
    newly_set_aside: bool = False  # whether this run set one aside
    doubtful: int = 0  # rows of the output that are worth a look


@dataclass(slots=True)
class Lookup:
    """One input, and what the output holds of it. `row.earlier` has the results that still hold."""

    position: int
    row: Row
    verdict: Verdict = "to do"
    slot: Slot | None = None
    known_by: tuple[str, str, int] = ("", "", 0)  # a StoredInput's `prompt`, `cells` and `columns`
    stored: StoredInput | None = None

    @property
    def needs_work(self) -> bool:
        return self.verdict in ("to do", "to retry")


class Output:
    """The output of one run. Any thread may save."""

    def __init__(
        self,
        store: Store,
        plan: StoredPlan,
        options: OutputOptions,
        dataset: Dataset | None,
        gives_finished: bool,
        manifests: str,
    ) -> None:
        self._manifests = manifests  # taken now, as they may change while they are read
        self._store, self._plan, self._options, self._gives_finished = store, plan, options, gives_finished
        self._has_extra = dataset is not None and dataset.streamed
        self._take_schema(pa.schema([]) if dataset is None else dataset.schema)
        fitting = (one for one in corrections.read(store.journal) if not one.misfit(store.settings))
        self._candidates = corrections.Candidates(fitting)
        self._scopes: set[str] = set()
        self._tally, self._leaves_work = Tally(), False
        self._spared: set[int] = set()  # absent inputs that stand for one which was left out
        self._leaves_corrected = False
        self._unclaimed: matching.UnclaimedInputs | None = None  # when the first row was left out
        self._contents: dict[tuple[str | None, str], str] = {}  # of files whose parts are inputs, by stamp

    def unchanged(self) -> Tally | None:
        """Returns the last run's tally if its manifests, and the files that they name, are just as they were.

        It reads no manifest. It returns None where it cannot tell: for a missing file, or a row of several.
        """
        store, last, manifests = self._store, self._store.notes.last_run, self._manifests
        if not (manifests and last and store.is_current and store.has_same_steps):
            return None
        if last["seen"] != [manifests, store.corrections_at_start]:
            return None
        keys = store.index.old_order[: store.notes.present]
        query = (
            "SELECT source, stamp FROM json_each(?) AS asked CROSS JOIN inputs ON inputs.key = asked.value"
        )
        for start in range(0, len(keys), 8 * PAGE):
            for source, stamp in store.journal.query(query, [str(keys[start : start + 8 * PAGE].tolist())]):
                is_digest = stamp and ":" not in stamp  # of a URL or of data in the manifest
                if source and not is_digest and (not stamp or stamp_of(source) != stamp):
                    return None
        return Tally(**last["tally"])

    def look_up(self, position: int, row: Row, schema: pa.Schema | None = None) -> Lookup | None:
        """`schema` is that of the row's cells, where it is not the dataset's.

        It may return None for a finished row, unless the output was opened to give those.
        """
        found = self._claim(position, row, schema)
        self._tally.rows += 1
        if found is not None:
            self._tally.missing += found.verdict == "still missing"
            self._tally.failed += found.verdict == "failed"
        return found

    def leave_out(self, position: int, row: Row, schema: pa.Schema | None = None) -> None:
        """Keeps what is stored of an input that will not run, in its place and safe from pruning."""
        if self._unclaimed is None:
            with self._store.lock:
                self._unclaimed = matching.UnclaimedInputs(self._store, follows_renames=self._options.prune)
        if not self._unclaimed.may_have(row.id, row.stamp):
            self._leaves_corrected |= self._candidates.has_id(row.id)
        elif (found := self._claim(position, row, schema)) is not None and found.needs_work:
            self._leaves_corrected |= bool(row.corrections)
            with self._store.lock:
                self._spared.update(one.key for one in self._store.index.with_id(row.id) if not found.stored)

    def _claim(self, position: int, row: Row, schema: pa.Schema | None) -> Lookup | None:
        if schema is not None and schema != self._schema:
            self._take_schema(schema)
        store, index = self._store, self._store.index
        prompt = self._plan.prompt(row)
        if row.place and (place := row.own_place):
            prompt += journal.PLACE_MARK + ",".join(
                f"{name}={value}" for name, value in sorted(place.items())
            )
        cells = journal.cells_text(self._encode(row.cells), row.extra) if row.cells or row.extra else ""
        key = row.id, row.source, row.scope, row.stamp, prompt
        self._scopes.add(row.scope)
        with store.lock:
            fields = *key, cells, self._columns, store.notes.version, ""
            if not self._gives_finished and (same := index.claim_next(fields, but=self._candidates.inputs)):
                store.keep(position, same.key)
                return None
            found = Lookup(position, row, known_by=(prompt, cells, self._columns))
            self._find(found, matching.Match(store, RowKey(*key), cells, row.media))
        return found

    def read_content(self, found: Lookup, outcome: Outcome) -> bool:
        """Hashes the files of a row that has just run. Returns False if they changed meanwhile."""
        row, slot = found.row, found.slot
        kinds = {record["error_kind"] for record in outcome.records}
        if row.error is None and not _UNREAD.isdisjoint(kinds):
            return True
        read = self._contents if row.own_place else {}
        row.content = (
            row.content or read.get((row.source, row.stamp)) or identity.content_of(row.media, row.stamp)
        )
        read[row.source, row.stamp] = row.content
        now = identity.current_stamp(row)
        if now in (row.stamp, "") or row.error:  # a file may well be removed once it has been read
            return True
        assert slot is not None
        row.stamp, row.content, row.earlier = now, "", ()
        with self._store.lock:
            slot.key, slot.outdated = None, found.stored if slot.key else slot.outdated
            row.corrections = self._candidates.of(row, None)
        self._leaves_work = True
        return False

    def save_part(self, found: Lookup, part: Part) -> None:
        """Saves a page or a segment before the rest of its input."""
        self._put(found, [part], found.row.stamp, UNFINISHED, "")

    def save(self, found: Lookup, outcome: Outcome) -> None:
        row, kinds = found.row, [record["error_kind"] for record in outcome.records]
        errors = self._plan.columns.error_kinds(outcome.parts) if row.corrections or any(kinds) else ""
        self._put(found, outcome.parts, row.stamp, self._store.notes.version, errors)
        if kinds == ["not_found"] and _is_missing(row):
            self._tally.missing += 1
        elif not TRANSIENT_ERRORS.isdisjoint(kinds):
            self._leaves_work = True
        else:
            self._tally.failed += any(kinds)

    def complete(self, inputs: Record, is_whole: bool, may_prune: bool) -> Tally:
        """Publishes the file after all `inputs`."""
        store, tally, manifests = self._store, self._tally, self._manifests
        with store.finishing(inputs, is_whole and not self._leaves_corrected):
            if is_whole:
                matching.drop_replaced(store, self._scopes)
            if is_whole and not self._leaves_corrected:
                corrections.bind(store.journal, store.corrections_at_start)
            absent = [key for key in store.index.absent().tolist() if key not in self._spared]
            for key in absent if may_prune else ():
                store.drop(key)
            tally.pruned, tally.absent = (len(absent), 0) if may_prune else (0, len(absent))
        self._count_standing()
        is_settled = manifests and not (self._leaves_work or store.publisher.moved)
        last = {"seen": [manifests, store.corrections_at_start], "tally": asdict(replace(tally, pruned=0))}
        store.note_last_run(last if is_settled else None)
        return tally

    def suspend(self) -> Tally:
        """Publishes the file for a run that stops early."""
        self._store.suspend()
        return self._count_standing()

    def close(self) -> None:
        self._store.close()

    def _count_standing(self) -> Tally:
        if self._store.journal.notes.settings:
            contents = Contents(self._store.journal)
            errors, _, self._tally.corrected, self._tally.set_aside = contents.standing()
            self._tally.errors, self._tally.doubtful = dict(errors), contents.count_doubtful()
            self._tally.newly_set_aside = any(
                one.reason and one.value for one in self._store.publisher.moved.values()
            )
        return self._tally

    def _take_schema(self, schema: pa.Schema) -> None:
        formats.check_columns(schema, formats.is_parquet(self._store.path))
        self._schema, self._encode = schema, encoder(schema)
        with self._store.lock:
            self._columns = self._store.columns_number(journal.schema_text(schema), self._has_extra)

    def _find(self, found: Lookup, match: matching.Match) -> None:
        """Sets the verdict, and brings the stored input up to date if it needs no work."""
        row, stored = found.row, match.stored
        is_away = bool(
            stored and not match.is_same and self._is_out_of_reach(row) and self._has_result(stored)
        )
        match.is_same |= is_away
        found.slot, found.stored = match.slot(found.position), stored
        origin = stored if match.is_same else match.renamed()
        row.content = origin.content if origin else ""
        row.corrections = self._candidates.of(row, origin and origin.key)
        if origin is None:
            return
        row.earlier = self._store.journal.parts([origin.key]).get(origin.key, [])
        kept = self._store.settings.steps.keys() - self._store.redo
        kept -= {*(self._plan.steps_by_id if origin.id != row.id else ())}
        before = [dict(part.results) for part in row.earlier]
        for part in row.earlier:
            part.results = {name: result for name, result in part.results.items() if name in kept}
        due = [self._plan.due(row, part) for part in row.earlier]
        is_due = any(due) or origin.version == UNFINISHED
        found.verdict, version = self._verdict(row, is_due or not row.earlier), self._store.notes.version
        if is_away and found.needs_work:
            found.verdict, self._leaves_work = "still missing", True
        if found.needs_work:
            return self._forget_failures(row.earlier)
        if is_away and is_due:
            version = UNFINISHED
        stamp, errors = origin.stamp if is_away else row.stamp, self._plan.columns.error_kinds(row.earlier)
        is_kept = origin is stored and before == [part.results for part in row.earlier]
        now = row.id, row.source, row.scope, stamp, *found.known_by, version, errors
        if not is_kept or origin[1:10] != now:
            self._put(found, None if is_kept else row.earlier, stamp, version, errors)

    def _verdict(self, row: Row, is_due: bool) -> Verdict:
        kinds = {self._plan.columns.record(part)["error_kind"] for part in row.earlier} - {None}
        if kinds == {"not_found"} and _is_missing(row) and not self._options.retry_errors:
            return "still missing"
        if kinds and (self._options.retry_errors or not TRANSIENT_ERRORS.isdisjoint(kinds)):
            return "to retry"
        if is_due and not any("error" in part.place for part in row.earlier):
            return "to do"
        return "failed" if kinds else "finished"

    def _forget_failures(self, parts: Iterable[Part]) -> None:
        """Makes the steps due whose errors are to be tried again."""
        for part in parts:
            part.place = {name: value for name, value in part.place.items() if name not in STATUS}
            for name, result in list(part.results.items()):
                kind = name not in part.corrections and (result.record or {}).get("error_kind")
                if kind and (self._options.retry_errors or kind in TRANSIENT_ERRORS):
                    del part.results[name]

    def _has_result(self, stored: StoredInput) -> bool:
        parts = self._store.journal.parts([stored.key]).get(stored.key, [])
        records = (result.record for part in parts for result in part.results.values())
        return not stored.errors or any(record and not record.get("error") for record in records)

    def _is_out_of_reach(self, row: Row) -> bool:
        """A file that is not there, as on an unmounted disk, keeps its result until it is surely gone."""
        if row.stamp or (row.error and row.error.kind != "not_found"):
            return False
        return not self._options.prune or not all(map(_is_in_readable_folder, _local_paths(row)))

    def _put(
        self, found: Lookup, parts: Iterable[Part] | None, stamp: str, version: int | None, errors: str
    ) -> None:
        row, encoders = found.row, self._store.encoders if found.needs_work else {}
        assert found.slot is not None
        results = (
            None if parts is None else [one for part in parts for one in journal.result_rows(part, encoders)]
        )
        fields = row.id, row.source, row.scope, stamp, *found.known_by, version, errors, row.content
        with self._store.lock:
            is_all = version != UNFINISHED or not found.needs_work
            found.stored = self._store.put(found.slot, fields, results, is_all)


def manifests_digest(inputs: Sequence[str], options: object) -> str:
    """A digest of the manifest files and of how they are read. Empty where an input is no plain file."""
    if not inputs or "-" in inputs or not all(map(os.path.isfile, inputs)):
        return ""
    known = [(name, os.path.realpath(name), stamp_of(name), os.stat(name).st_ctime_ns) for name in inputs]
    return hashlib.sha256(repr((known, os.getcwd(), options)).encode()).hexdigest()


def _local_paths(row: Row) -> list[str]:
    return [media.location or "" for media in row.media if identity.is_local(media)]


def _is_in_readable_folder(path: str) -> bool:
    return os.access(os.path.dirname(path), os.R_OK | os.X_OK)


def _is_missing(row: Row) -> bool:
    """Looking for a file or a folder again needs no model."""
    return not row.stamp and (row.error is not None or not all(map(os.path.exists, _local_paths(row))))
