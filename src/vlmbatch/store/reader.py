"""Reads an output's rows and its status: JSONL and Parquet alike, and never whole."""

import json
import logging
import math
import os
import shlex
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.readers import first_bytes, is_parquet
from vlmbatch.inputs.values import JsonColumns, without_surrogates
from vlmbatch.media.looks import look_now
from vlmbatch.options import InputOptions
from vlmbatch.results import formats
from vlmbatch.results.doubt import Doubt
from vlmbatch.results.steps import JobColumns, StepColumns
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record
from vlmbatch.store import identity, journal
from vlmbatch.store.contents import Contents
from vlmbatch.store.journal import PAGE, Journal, Notes
from vlmbatch.store.lock import is_running
from vlmbatch.store.migrate import read_journal, result_of

log = logging.getLogger("vlmbatch")


class Origin(NamedTuple):
    id: str
    source: str | None
    scope: str  # the real path of its manifest or folder
    is_present: bool  # the last run had it among its inputs


class ResultFile:
    """The output of a run. `settings` is None for a file that has none, such as saved stdout."""

    def __init__(self, path: Path, settings: Record | None) -> None:
        self.path = path
        self.settings = settings
        self._lock = threading.Lock()

    @cached_property
    def steps(self) -> JobColumns:
        """They are told from the columns only where the file has no settings of a run."""
        recorded = self.settings or {}
        with suppress(KeyError):
            return JobColumns.of(
                {
                    name: own | {"result": own.get("result") or result_of(own, bool(name))}
                    for name, own in recorded.get("steps", {"": recorded}).items()
                }
            )
        return JobColumns.guessed(self.schema)

    @cached_property
    def doubt(self) -> Doubt:
        return Doubt(self.steps, self.schema.names)

    @property
    def has_corrections(self) -> bool:
        return {"corrected", "original"} <= set(self.schema.names)

    def columns_of(self, step: StepColumns) -> dict[str, str]:
        """Gives the names that a step's columns have in this file, by its task's names for them."""
        return step.published(self.schema.names)

    @cached_property
    def schema(self) -> pa.Schema:
        raise NotImplementedError

    def first_schema(self, count: int) -> pa.Schema:
        """Gives the schema, or where that would take reading all rows, the one of the first `count`."""
        return self.schema

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        """Yield each row's `columns`, or all, as JSON holds them: ISO 8601 times, bytes as base64."""
        raise NotImplementedError

    def changed_since_run(self, id: str, source: str, path: str) -> bool | None:
        """Tells whether the file now at `path` differs from the `source` that a row was made from.

        It returns None where the journal is missing or cannot tell. Any thread may call it.
        """
        with self._lock:
            query = "SELECT stamp, content, look FROM known WHERE id = ? AND source = ? LIMIT 1"
            found = self._known.query(query, [id, source]) if self._known else []
        return is_another_picture(path, *found[0]) if found else None

    def origins(self) -> Iterator[Origin]:
        """Gives the input that each row came from. Without the journal there is none."""
        if (opened := self.journal) is None:
            return
        order, present = opened.order(), opened.notes.present if opened.notes.inputs else math.inf
        for start in range(0, len(order), PAGE):
            for number, stored in enumerate(opened.inputs(order[start : start + PAGE].tolist()), start):
                yield Origin(stored.id, stored.source, stored.scope, number < present)

    @cached_property
    def journal(self) -> Journal | None:
        """None where there is none that can be read."""
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        try:
            return stack.enter_context(read_journal(self.path))
        except VlmbatchError:
            return None

    @cached_property
    def _known(self) -> Journal | None:
        """Copies what tells a changed file to a temporary table, as a reader adds no index."""
        if (opened := self.journal) is not None:
            # A look stands for the whole file only where that has one part.
            look = "SELECT iif(max(part) = 0, max(look), '') FROM results WHERE input = key"
            rows = f"SELECT id, source, stamp, content, ({look}) AS look FROM inputs WHERE NOT is_retired"
            opened.query(f"CREATE TEMP TABLE known AS {rows}")
            opened.query("CREATE INDEX temp.known_ids ON known (id, source)")
        return opened


def is_another_picture(path: str, stamp: str, content: str, look: str) -> bool | None:
    """Compares a file with a stored input. `look` is that of its only part. None is for not known."""
    return identity.has_changed(path, stamp, content) and not (look and look_now(path, None, look) == look)


def open_results(path: str | os.PathLike[str]) -> ResultFile:
    path = Path(path)
    if not path.is_file():
        cause = "is not an ordinary file" if path.exists() else "does not exist"
        raise VlmbatchError(f"{path} {cause}; name the .jsonl or .parquet file of a run.")
    is_columnar = is_parquet(first_bytes(Manifest.from_path(str(path), InputOptions(), [])))
    results = _ParquetResults(path) if is_columnar else _JsonlResults(path)
    # The review page saves an edit in the journal at once, and writes a large file again only later.
    is_behind = False
    with suppress(VlmbatchError):  # the file can be read beside a damaged journal
        is_behind = journal.is_behind(path)
    if is_behind and (opened := results.journal):
        if files.find_signature(path, opened.notes.outputs):
            return _JournalResults(results, Contents(opened))
        name = shlex.quote(str(path))
        log.warning(
            f"{path} was edited, and lacks some corrections; `vlmbatch correct {name} {name}` joins both."
        )
    return results


class _JournalResults(ResultFile):
    """The rows that the file will have when it is next written."""

    def __init__(self, file: ResultFile, contents: Contents) -> None:
        super().__init__(file.path, contents.settings.published)
        self._file, self._contents, self._columns = file, contents, contents.schema()
        self.journal, self.schema = file.journal, self._columns.schema  # which lasts as long as `file`

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        names, chunks = (
            self.schema.names if columns is None else columns,
            self._contents.chunks(self._columns),
        )
        while True:
            with self._lock:
                rows = next(chunks, None)
            if rows is None:
                return
            yield from ({name: row.get(name) for name in names} for row in rows)


class _ParquetResults(ResultFile):
    def __init__(self, path: Path) -> None:
        schema, about = formats.read_footer(path)
        journal.check_format(about.get("format", 0), path)
        if "id" not in schema.names:
            raise VlmbatchError(f"{path} has no column id, so it is not the output of a run.")
        super().__init__(path, about.get("settings"))
        self.schema = schema

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        return map(encoder(self.schema), formats.read_parquet(self.path, columns))


class _JsonlResults(ResultFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, None)
        self._notes = self.journal.notes if self.journal else Notes()
        self.settings = self._notes.settings.published if self._notes.settings else None
        self._warned = False
        next(self._records(), None)

    @cached_property
    def schema(self) -> pa.Schema:
        written = files.find_signature(self.path, self._notes.outputs)
        if written is not None and "schema" in written:
            return journal.read_schema(written["schema"])
        return self.first_schema(None)

    def first_schema(self, count: int | None) -> pa.Schema:
        columns = JsonColumns(limit=math.inf)
        for record in islice(self._records(), count):
            columns.add(record)
        return pa.schema(columns.settle(pa.string()))

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        names = self.schema.names if columns is None else columns
        return ({name: record.get(name) for name in names} for record in self._records())

    def _records(self) -> Iterator[Record]:
        for number, line in Manifest.from_path(str(self.path), InputOptions(), []).lines():
            place = f"{self.path}, line {number}"
            if not isinstance(line, str):
                raise VlmbatchError(f"{place}: {line}.")
            if not line.strip("\x1a \t\r\n"):
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                if number > 1 and not line.endswith(("\n", "\r")):
                    if not self._warned:
                        log.warning(f"{place} is cut off, and is left out.")
                    self._warned = True
                    return
                raise VlmbatchError(f"{place} is not JSON; results have one object on each line.") from error
            if not isinstance(record, dict) or "id" not in record:
                raise VlmbatchError(f"{place} has no id, so it is not the output of a run.")
            yield without_surrogates(record) if "\\ud" in line or "\\uD" in line else record


def read_status(output: Path) -> Record:
    """`state` is running, finished, interrupted or, for a file without its journal, unknown."""
    if output.name.endswith(journal.SUFFIX):
        output = output.with_suffix("")
    kinds: Counter[str] = Counter()
    corrected = set_aside = doubtful = 0
    if journal.path_for(output).exists():
        running = is_running(output)
        with read_journal(output) as opened:
            notes = opened.notes
            if notes.settings:
                _, kinds, corrected, set_aside = (contents := Contents(opened)).standing()
                kinds[""] = contents.count_rows() - kinds.total()
                doubtful = contents.count_doubtful()
        state = "running" if running else "finished" if notes.inputs and not notes.is_stale else "interrupted"
        settings = notes.settings and notes.settings.published
    else:
        results = open_results(output)
        state, settings = "unknown", results.settings
        read = {"id", "error_kind", *results.doubt.columns}
        for row in results.rows([name for name in results.schema.names if name in read]):
            doubtful += results.doubt.holds(row)
            kinds[str(row.get("error_kind") or "")] += 1
            corrected += row.get("corrected") is True
    succeeded = kinds.pop("", 0)
    counts = {"rows": succeeded + kinds.total(), "succeeded": succeeded, "failed": kinds.total()}
    return {
        "output": str(output),
        "state": state,
        **counts,
        "errors": dict(kinds.most_common()),
        "doubtful": doubtful,
        "corrected": corrected,
        "set_aside": set_aside,
        "settings": settings,
    }
