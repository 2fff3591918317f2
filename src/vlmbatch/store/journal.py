"""The SQLite database beside an output: its inputs, their results by part and step, and notes.

It uses a rollback journal and not WAL, which needs shared memory that NFS lacks, and leaves rows in a second
file. docs/outputs.md has the tables.
"""

import base64
import errno
import fcntl
import json
import os
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from vlmbatch.errors import VlmbatchError, describe, option_name
from vlmbatch.results.steps import PLACE
from vlmbatch.results.values import encoder, is_vector
from vlmbatch.rows import Part, Record, StepResult
from vlmbatch.store.settings import Settings, StepSettings

FORMAT = 3
SUFFIX = ".journal"
PAGE = 512  # inputs that are read at a time
UNFINISHED = -1  # the version of an input of which only some parts are saved
PLACE_MARK = "@"  # in `prompt`, before the page or segment of an input that is a row of another result
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # some cluster file systems are mounted so
_SCANNED_ROWS = 500  # so few need no index
_ROWS_AT_ONCE = 32
_BUSY_SECONDS = 900  # the other process may be publishing a large output
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
ResultRow = tuple[int, str, str, str, bool, str | None]  # of the table `results`, after `input`


class StoredInput(NamedTuple):
    """A row of the table `inputs`. An input whose media changes gets a new one."""

    key: int
    id: str
    source: str | None
    scope: str
    stamp: str
    prompt: str  # tells apart inputs with the same id and media; see `Plan.prompt`
    cells: str  # JSON of its cells and its `extra`, if it has any
    columns: int  # which of `Notes.columns` they have
    version: int | None  # the `Notes.version` under which it needed no more steps
    errors: str  # the kinds of its parts' errors, joined by commas
    content: str  # the sizes and hashes of its media, where they are known
    may_replace: bool = False  # it is not yet known whether it replaces an older row with its id
    is_retired: bool = False  # it is replaced, and kept only in case its file turns up under another name


_BRIEF = "json_remove(old.record, '$.embedding', '$.scores', '$.logprobs', '$.raw')"
_as_input = partial(tuple.__new__, StoredInput)  # as `_make`, at a third of its time
_TABLES = (
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value)",
    f"CREATE TABLE inputs (key INTEGER PRIMARY KEY, {', '.join(StoredInput._fields[1:])})",
    "CREATE TABLE results (input INTEGER, part INTEGER, step TEXT, look, digest, is_skipped, record,"
    " PRIMARY KEY (input, part, step)) WITHOUT ROWID",
    "CREATE TABLE corrections (number INTEGER PRIMARY KEY, key UNIQUE, is_replaced, body)",
    # The folders that inputs have been moved from, by which it knows an old `source`.
    "CREATE TABLE folders (path TEXT PRIMARY KEY) WITHOUT ROWID",
    "CREATE TRIGGER keep_folder BEFORE INSERT ON inputs BEGIN INSERT OR IGNORE INTO folders"
    " SELECT rtrim(source, replace(source, '/', '')) FROM inputs"
    " WHERE key = new.key AND source != new.source; END",
    # What the model had given before, by which `correct` knows the stale rows of a copy of the output.
    "CREATE TABLE past (id TEXT, part INTEGER, step TEXT, look, record,"
    " PRIMARY KEY (id, part, step, look, record)) WITHOUT ROWID",
    "CREATE TRIGGER keep_past BEFORE DELETE ON results BEGIN"
    f" INSERT OR IGNORE INTO past SELECT id, old.part, old.step, old.look, {_BRIEF} FROM inputs"
    " WHERE key = old.input AND json_extract(old.record, '$.error') IS NULL AND old.record IS NOT NULL; END",
)
_INDEXES = {
    "id": "inputs (id, source, prompt)",
    "content": "inputs (content, prompt)",
    "look": "results (look)",
}


@dataclass(slots=True)
class Notes:
    """All that a journal says besides its rows. Only the holder of the output's lock changes it."""

    settings: Settings | None = None
    version: int = 0  # grows whenever finished rows may need other steps
    fields: dict[str, str] = field(default_factory=dict)  # the schema of each step's columns, and `PLACE`'s
    columns: list[list[Any]] = field(default_factory=list)  # schemas of cells, and whether each has `extra`
    next_key: int = 1
    commit: str = ""  # names the last commit of rows
    moves: dict[str, dict[str, int]] = field(default_factory=dict)  # rows found under another input
    present: int = 0  # how many rows, from the first, the last run had among its inputs
    inputs: Record | None = None  # the count and digest of the last run's inputs, if it reached their end
    is_whole: bool = False  # and it left none out
    last_run: Record | None = None  # what it found, if it left nothing to try again
    outputs: list[Record] = field(default_factory=list)  # signatures of the files that we may replace
    is_stale: bool = True  # rows have changed since the last of `outputs` was written
    last_correction: int = 0  # the newest one that it has

    def own_fields(self) -> dict[str, list[pa.Field]]:
        return {name: list(read_schema(text)) for name, text in self.fields.items()}


class NotADatabase(Exception):
    """The file may be a journal of an older format."""


class Journal:
    """One connection. Threads must take turns with it. Without `path`, it is a temporary database."""

    def __init__(self, output: Path, path: Path | None) -> None:
        self.output, self._failed = output, "read"
        with self._explained():
            options = "" if path is None or _has_locks(path.parent) else "?nolock=1"
            name = f"{path.as_uri()}{options}" if path else ""
            self._db = sqlite3.connect(
                name, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
        try:
            ((self.format,),) = self.query("PRAGMA user_version")
            check_format(self.format, path_for(output))
            self.query("PRAGMA synchronous = EXTRA")
            self.query("PRAGMA fullfsync = ON")  # on macOS, fsync stops at the drive's own cache
            self.query("PRAGMA recursive_triggers = ON")  # so that a replaced row counts as deleted
            self.read_notes()
        except BaseException:
            self.close()
            raise

    def create(self) -> None:
        self.query("PRAGMA auto_vacuum = FULL")
        with self.transaction():
            for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT}"):
                self.query(statement)
        self.format = FORMAT

    def close(self) -> None:
        self._db.close()

    def query(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """Reads all at once, as a statement that stays open would keep other processes from writing."""
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    def define(self, name: str, function: Callable[[Any], Any]) -> None:
        self._db.create_function(name, 1, function)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block's changes are on the disk when it ends, or none. An inner one joins the outer."""
        if self._db.in_transaction:
            yield
            return
        try:
            self._failed = "write"
            self.query("BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")
        finally:
            if self._db.in_transaction:
                self.query("ROLLBACK")
            self._failed = "read"

    def read_notes(self) -> None:
        with self._explained():
            values = json.loads((self.format and self._get("notes")) or "{}")
        if settings := values.get("settings"):
            steps = {name: StepSettings(**step) for name, step in settings["steps"].items()}
            values["settings"] = Settings(settings["shared"], steps)
        self.notes = Notes(**values)

    def write_notes(self) -> None:
        settings = self.notes.settings and replace(self.notes.settings, defaults={})
        self._set("notes", dumps(asdict(replace(self.notes, settings=settings))))

    def order(self) -> np.ndarray:
        """Gives the keys of the output's inputs. Those saved since it was last published come last."""
        found = self.query("SELECT group_concat(key) FROM inputs WHERE NOT is_retired")[0][0]
        keys, order = np.fromstring(found or "", np.uint32, sep=","), self.written_order()
        return np.concatenate([order[np.isin(order, keys)], keys[~np.isin(keys, order)]])

    def written_order(self) -> np.ndarray:
        """Gives the keys as they were last published. Some of them may be gone."""
        return self._array("order")

    def positions(self) -> np.ndarray:
        """Gives the keys of a shard's present inputs, each with its position among those of all shards."""
        return self._array("positions").reshape(-1, 2)

    def write_order(self, keys: np.ndarray, positions: np.ndarray) -> None:
        for name, array in (("order", keys), ("positions", positions)):
            self._set(name, array.astype("<u4").tobytes())

    def inputs(self, keys: Iterable[int]) -> list[StoredInput]:
        """Gives those that exist, in the order asked for."""
        query = "SELECT inputs.* FROM json_each(?) AS asked CROSS JOIN inputs ON inputs.key = asked.value"
        return list(map(_as_input, self.query(query, [dumps(list(keys))])))

    def find(self, index: str, condition: str, values: Sequence[Any]) -> list[StoredInput]:
        """An index is made when it is first needed, so that a first run does not pay for it."""
        if self.notes.next_key > _SCANNED_ROWS:
            self.query(f"CREATE INDEX IF NOT EXISTS by_{index} ON {_INDEXES[index]}")
        return list(map(_as_input, self.query(f"SELECT * FROM inputs WHERE {condition}", values)))

    def parts(
        self, keys: Iterable[int], as_arrays: bool = False, numbers: Iterable[int] | None = None
    ) -> dict[int, list[Part]]:
        """Values are in their JSON form. `as_arrays` makes vectors numpy's. `numbers` picks some parts."""
        query = "SELECT results.* FROM json_each(?) AS asked CROSS JOIN results ON input = asked.value"
        query += "" if numbers is None else f" AND part IN ({', '.join(map(str, numbers))})"
        rows, found = self.query(query, [dumps(list(keys))]), dict[int, list[Part]]()
        with self._explained():  # one call parses them more quickly than many
            records = json.loads(f"[{','.join([row[6] or 'null' for row in rows])}]")
        for (key, number, step, look, digest, is_skipped, _), record in zip(rows, records, strict=True):
            if not (parts := found.setdefault(key, [])) or parts[-1].number != number:
                parts.append(Part(number, {}, {}, look, {}))
            if step == PLACE:
                parts[-1].place = record
                continue
            if record and isinstance(record.get("embedding"), str):
                vector = np.frombuffer(base64.b64decode(record["embedding"]), "<f4")
                record["embedding"] = vector if as_arrays else vector.tolist()
            parts[-1].results[step] = StepResult(record, digest, bool(is_skipped))
        return found

    def put(
        self, inputs: Iterable[StoredInput], cleared: Iterable[int], results: Iterable[Sequence[Any]]
    ) -> None:
        """Writes inputs and results. The `cleared` inputs first lose those that they had."""
        with self._explained():
            self._replace("inputs", iter(inputs))
            self._db.executemany("DELETE FROM results WHERE input = ?", zip(cleared))
            self._replace("results", iter(results))

    def drop(self, condition: str, values: Sequence[Any] = ()) -> None:
        """Deletes inputs, with their results. Their corrections stay."""
        self.query(f"DELETE FROM results WHERE input IN (SELECT key FROM inputs WHERE {condition})", values)
        self.query(f"DELETE FROM inputs WHERE {condition}", values)

    def past(self, ids: Iterable[str]) -> list[tuple[str, int, str, str, str]]:
        """Gives the id, part, step, look and record of each result that has been replaced."""
        asked = "id IN (SELECT value FROM json_each(?1))"
        retired = (
            "SELECT id, part, step, look, record FROM inputs JOIN results ON input = key WHERE is_retired"
        )
        query = f"SELECT * FROM past WHERE {asked} UNION {retired} AND record IS NOT NULL AND {asked}"
        return self.query(query, [dumps(list(ids))])

    def has_moved_from(self, source: str) -> bool:
        return bool(self.query("SELECT 1 FROM folders WHERE path = ?", [source.rpartition("/")[0] + "/"]))

    def forget(self, step: str) -> None:
        """Empties a step's results. They stay, as an input needs one to keep its row in the output."""
        emptied = "SELECT input, part, step, look, digest, is_skipped, NULL FROM results WHERE step = ?"
        self.query(f"INSERT OR REPLACE INTO results {emptied}", [step])

    def has_rows(self) -> bool:
        return bool(self.query("SELECT 1 FROM inputs LIMIT 1"))

    def last_correction(self) -> int:
        return self.query("SELECT max(number) FROM corrections")[0][0] or 0

    def has_new_corrections(self) -> bool:
        """Tells whether it has corrections that the file lacks."""
        return self.last_correction() != self.notes.last_correction

    def _replace(self, table: str, rows: Iterator[Sequence[Any]]) -> None:
        """Each statement takes many rows, as one that fires triggers is slow to start."""
        while group := list(islice(rows, _ROWS_AT_ONCE)):
            values = ", ".join([f"({', '.join('?' * len(group[0]))})"] * len(group))
            self._db.execute(f"INSERT OR REPLACE INTO {table} VALUES {values}", [*chain.from_iterable(group)])

    def _array(self, name: str) -> np.ndarray:
        return np.frombuffer(self._get(name) or b"", "<u4")

    def _get(self, name: str) -> Any:
        return next(
            (value for (value,) in self.query("SELECT value FROM notes WHERE name = ?", [name])), None
        )

    def _set(self, name: str, value: str | bytes) -> None:
        if self._get(name) != value:  # so that a run with nothing to do writes nothing
            self.query("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, value])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError) as error:
            name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
            if isinstance(error, sqlite3.ProgrammingError):
                raise
            if name == "SQLITE_NOTADB":
                raise NotADatabase from error
            if name.startswith("SQLITE_CORRUPT"):
                raise DamagedJournal(self.output) from error
            cause = (
                "the disk is full, or a limit or a fault stops it" if name == "SQLITE_IOERR_WRITE" else None
            )
            doing = (
                "write"
                if "READONLY" in name or name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE")
                else self._failed
            )
            raise VlmbatchError(
                f"Cannot {doing} {self.output}{SUFFIX}: {cause or describe(error)}."
            ) from error


class DamagedJournal(VlmbatchError):
    def __init__(self, output: Path) -> None:
        super().__init__(
            f"{path_for(output)} is damaged, or is not a vlmbatch journal. {option_name('overwrite')} starts "
            f"afresh, and keeps it and {output.name} under other names."
        )


def path_for(output: Path) -> Path:
    real = Path(os.path.realpath(output))
    return real.with_name(real.name + SUFFIX)


def is_behind(output: Path) -> bool:
    """Tells whether an output's journal has corrections that its file lacks. An old one has none."""
    with suppress(NotADatabase):
        if path_for(output).exists():
            with closing(Journal(output, path_for(output))) as journal:
                return bool(journal.format and journal.notes.settings and journal.has_new_corrections())
    return False


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise VlmbatchError(f"{path} was written by a newer vlmbatch; upgrade to read it.")


def schema_text(fields: Iterable[pa.Field]) -> str:
    return base64.b64encode(pa.schema(fields).remove_metadata().serialize()).decode()


def read_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def cells_text(cells: Record, extra: str | None) -> str:
    return dumps((cells, extra)) if cells or extra else ""


def record_encoder(fields: Iterable[pa.Field]) -> Callable[[Record], Record]:
    """Turns a step's record into its JSON form, but for its vector, which `result_rows` packs."""
    return encoder(field for field in fields if not is_vector(field.type))


def result_rows(part: Part, encoders: dict[str, Callable[[Record], Record]]) -> Iterator[ResultRow]:
    """`encoders` are for the steps whose records may not be in their JSON form yet."""
    if part.place or not part.results:  # or it would have no row in the output
        yield part.number, PLACE, part.look, "", False, dumps(encoders.get(PLACE, dict)(part.place))
    for step, (record, digest, is_skipped) in part.results.items():
        if record is not None:
            record = encoders.get(step, dict)(record)
            if record.get("error_kind", True) is None:
                del record["error"], record["error_kind"]
        yield part.number, step, part.look, digest, is_skipped, None if record is None else _packed(record)


def _packed(record: Record) -> str:
    """Base64 needs no escapes, so the encoder is spared the search for them."""
    if (vector := record.get("embedding")) is None or isinstance(vector, str):
        return dumps(record)
    text = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return dumps({"embedding": ""} | record | {"embedding": ""}).replace('""', f'"{text}"', 1)


def _has_locks(folder: Path) -> bool:
    """Asks of the folder, as to close any descriptor of the database would release this process's locks."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno not in NO_LOCKS
    return True
