"""An output's rows by their keys, read and corrected a few at a time: in its journal, or else in the file."""

import json
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from cachetools import LRUCache

from vlmbatch import files
from vlmbatch.correct.plain_file import PlainFile, turn_at
from vlmbatch.correct.targets import TargetRow
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import stamp_of
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results.steps import CORRECTION_FIELDS, our_columns
from vlmbatch.rows import Part, Record
from vlmbatch.store import corrections
from vlmbatch.store.contents import Contents
from vlmbatch.store.journal import StoredInput, dumps, path_for
from vlmbatch.store.migrate import read_journal
from vlmbatch.store.publish import Publisher
from vlmbatch.store.reader import ResultFile, is_another_picture, open_results
from vlmbatch.store.store import writing

PART_BITS = 24  # a row's `ref` is its input's key, followed by the number of its part
Corrections = dict[str, Record]  # of one row, by step
_PAGE = 1024  # inputs whose digests are read at a time
_SAMPLE = 5000  # rows that tell the columns of a file without a schema
_QUIET_SECONDS = 60
_DIGESTS = (
    "SELECT key, digest(CAST(id || coalesce(source, '') || cells || coalesce((SELECT"
    " group_concat(part || step || is_skipped || coalesce(record, '')) FROM results WHERE input = key), '')"
    " AS BLOB)) FROM inputs WHERE key > ? AND NOT is_retired ORDER BY key LIMIT ?"
)


class Found(NamedTuple):
    ref: int
    record: Record  # as it is published
    stored: StoredInput | None = None
    part: Part | None = None
    is_whole: bool = True  # its input has no other part


class RowSource(ResultFile):
    """Its schema always has the columns of corrections, so that the first one changes no other row."""

    @property
    def last_key(self) -> int | None:
        """None where that is known only once all rows have been read."""
        return None

    @property
    def signature(self) -> object:
        """While it stays the same, so does the row of an input whose digest does."""
        return self.settings, self.schema.to_string(show_schema_metadata=False, element_size_limit=2**20)

    def close(self) -> None:
        pass

    def is_replaced(self) -> bool:
        """Tells whether it must be opened again."""
        raise NotImplementedError

    def has_news(self) -> bool:
        """Tells whether another writer has changed rows since it was last asked."""
        return False

    def digests(self, after: int) -> Iterator[tuple[float, dict[int, str]]]:
        """Gives pages of the inputs that follow a key, each with the last key that it speaks of.

        A digest begins with the size of the input's results, and a colon.
        """
        raise NotImplementedError

    def read(self, keys: Collection[int], numbers: Collection[int] | None = None) -> list[Found]:
        """Gives the rows of those inputs that are still there: all, or at least the parts `numbers`."""
        raise NotImplementedError

    def positions(self, keys: np.ndarray) -> np.ndarray:
        """Gives numbers that sort inputs as the output does."""
        return keys

    def target(self, found: Found) -> TargetRow:
        raise NotImplementedError

    def histories(self, rows: Sequence[Found]) -> dict[int, list[Corrections]]:
        """Gives the corrections that each row has had in turn, by its ref."""
        raise NotImplementedError

    def last_corrected(self, count: int) -> list[int]:
        """Gives the refs of the rows with the newest corrections, the newest first."""
        raise NotImplementedError

    def editing(self) -> AbstractContextManager[object]:
        """Keeps other writers out. All that is saved within it is on the disk when it ends, or nothing."""
        raise NotImplementedError

    def save(self, targets: Sequence[TargetRow], rows: Sequence[Found]) -> list[Found]:
        """Returns the rows that have changed, as they were."""
        raise NotImplementedError

    @property
    def fields(self) -> list[pa.Field]:
        return [self.schema.field(name) for name in our_columns(self.schema.names)]


class JournalRows(RowSource):
    def __init__(self, path: Path) -> None:
        self._stack, self._file = ExitStack(), files.file_id(path_for(path))
        self.journal = self._journal = self._stack.enter_context(read_journal(path))
        if (settings := self._journal.notes.settings) is None:
            self.close()
            raise VlmbatchError(f"{path} has no rows yet.")
        super().__init__(path, settings.published)
        self.is_old = not self._journal.query("PRAGMA database_list")[0][2]  # so it is a temporary copy
        self._stamp, self._checked = stamp_of(str(path_for(path))), ""
        self._outline, self._columns = (
            self._read_outline(),
            Contents(self._journal, ()).schema(is_widest=True),
        )
        self.steps, self.schema = settings.columns, self._columns.schema
        self._version, self._has_news = self._data_version(), False
        self._pictures: LRUCache[tuple[str, str | None], Found] = LRUCache(4096)
        self._changed: LRUCache[tuple[str, ...], bool] = LRUCache(4096)
        self._journal.define("digest", lambda data: f"{len(data)}:{xxhash.xxh3_64_hexdigest(data)}")

    @property
    def last_key(self) -> int:
        return self._journal.notes.next_key - 1

    def close(self) -> None:
        self._stack.close()

    def is_replaced(self) -> bool:
        path = path_for(self.path)
        if files.file_id(path) != self._file or (self.is_old and stamp_of(str(path)) != self._stamp):
            return True
        if (version := self._data_version()) != self._version:
            self._version, self._has_news = version, True
            self._journal.read_notes()
        return self._read_outline() != self._outline

    def has_news(self) -> bool:
        has_news, self._has_news = self._has_news, False
        return has_news

    def digests(self, after: int) -> Iterator[tuple[float, dict[int, str]]]:
        while len(found := self._digests(after)) == _PAGE:
            yield (after := max(found)), found
        yield math.inf, found

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        for _, page in self.digests(0):
            keys = list(page)
            for start in range(0, len(keys), 32):
                yield from (one.record for one in self.read(keys[start : start + 32]))

    def read(self, keys: Collection[int], numbers: Collection[int] | None = None) -> list[Found]:
        contents = Contents(self._journal, keys)
        wanted = None if numbers is None else {0, 1, *numbers}  # the first two tell whether there are several
        entries = [one for one in contents.entries(list(keys), True, wanted) if not one[0].is_retired]
        records = iter(contents.rows(entries, self._columns))
        return [
            Found(stored.key << PART_BITS | part.number, next(records), stored, part, len(parts) == 1)
            for stored, parts in entries
            for part in parts
        ]

    def positions(self, keys: np.ndarray) -> np.ndarray:
        order = self._journal.written_order()
        places = np.arange(max(int(keys.max(initial=0)), int(order.max(initial=0))) + 1) + len(order)
        places[order] = np.arange(len(order))
        return places[keys]

    def target(self, found: Found) -> TargetRow:
        assert found.stored and found.part
        self._pictures[found.stored.id, found.stored.source] = found
        return TargetRow(found.stored.id, found.stored.source, found.part, self.steps, found.stored)

    def changed_since_run(self, id: str, source: str, path: str) -> bool:
        """It speaks of the row whose target was last made. What cannot be told counts as the same."""
        if (found := self._pictures.get((id, source))) is None or not (found.stored and found.part):
            return False
        stored = found.stored.stamp, found.stored.content, found.part.look if found.is_whole else ""
        if (key := (path, stamp_of(path), *stored)) not in self._changed:
            self._changed[key] = bool(is_another_picture(path, *stored))
        return self._changed[key]

    def histories(self, rows: Sequence[Found]) -> dict[int, list[Corrections]]:
        settings, made = self._journal.notes.settings, defaultdict(list)
        assert settings is not None
        for one in reversed(corrections.read(self._journal, None, {row.ref >> PART_BITS for row in rows})):
            made[one.input << PART_BITS | one.part].append(one)
        found = {}
        for row in rows:
            assert row.part is not None
            states = found[row.ref] = [Corrections()]
            fitting = (
                one
                for one in made[row.ref]
                if not (one.reason or one.misfit(settings))
                and one.answers(row.part, "otherwise" in settings.steps[one.step].values)
            )
            for _, together in groupby(fitting, lambda one: one.time):
                state = states[-1] | {one.step: one.value for one in together}
                states.append({step: value for step, value in state.items() if value is not None})
        return found

    def last_corrected(self, count: int) -> list[int]:
        return [one.input << PART_BITS | one.part for one in corrections.newest(self._journal, count)]

    def is_behind(self) -> bool:
        """Tells whether the file lacks corrections."""
        return self._journal.has_new_corrections()

    def check_file(self) -> None:
        """Raises if someone has edited the file itself, which would then never get our corrections."""
        if (stamp := stamp_of(str(self.path))) != self._checked:
            self._journal.read_notes()
            Publisher(self._journal).is_current()
            self._checked = stamp

    def prepare(self) -> None:
        """Does ahead what the first edit of a large output would have to wait for."""
        with self._journal.transaction():
            corrections.prepare(self._journal)

    @contextmanager
    def editing(self) -> Iterator[None]:
        with writing(self.path), self._journal.transaction():
            self.check_file()
            yield

    def save(self, targets: Sequence[TargetRow], rows: Sequence[Found]) -> list[Found]:
        corrections.add(self._journal, [change for one in targets for change in one.changes])
        return list(rows)

    def _digests(self, after: int) -> dict[int, str]:
        found = dict(self._journal.query(_DIGESTS, [after, _PAGE]))
        holding = corrections.holding(self._journal, found) if self._journal.last_correction() else {}
        for (key, _), own in sorted(holding.items()):
            if key in found:
                found[key] += "".join(one.key for one in own)
        return found

    def _data_version(self) -> int:
        return self._journal.query("PRAGMA data_version")[0][0]

    def _read_outline(self) -> object:
        notes = self._journal.notes
        return notes.settings and notes.settings.published, notes.fields, notes.columns


class FileRows(RowSource):
    """Its rows are copied to a table in `database`, as neither format can be read at a row's number."""

    def __init__(self, path: Path, database: sqlite3.Connection, before: RowSource | None) -> None:
        self._stamp, self._file, self._results = stamp_of(str(path)), files.file_id(path), open_results(path)
        # A file that grows in place may be a run's stdout, whose later rows would be lost by an edit.
        is_growing = isinstance(before, FileRows) and before._file == self._file and before._size < self._size
        self._quiet_from = time.monotonic() + _QUIET_SECONDS if is_growing else 0
        super().__init__(path, self._results.settings)
        first = self._results.first_schema(_SAMPLE)
        self._names, self._db = first.names, database
        ours = [first.field(name) for name in our_columns(first.names)]
        carried = [one for one in first if one not in ours]
        # A manifest's own column of such a name is renamed by the first edit.
        self._is_renamed = False
        self._is_clashing = not {"corrected", "original"}.isdisjoint(one.name for one in carried)
        self.schema = (
            first if self._is_clashing else pa.schema([*merge_fields(ours, CORRECTION_FIELDS), *carried])
        )
        self._ours, self._past = our_columns(self.schema.names), defaultdict[int, list[Corrections]](list)

    @property
    def signature(self) -> object:
        return super().signature, self._stamp

    @property
    def _size(self) -> int:
        return int(self._stamp.partition(":")[0] or 0)

    def is_replaced(self) -> bool:
        return self._is_renamed or stamp_of(str(self.path)) != self._stamp or path_for(self.path).exists()

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        return self._results.rows(self._names)

    def digests(self, after: int) -> Iterator[tuple[float, dict[int, str]]]:
        """The row of key 0 says that all others have been copied."""
        rows = None if self._records([0]) else self.rows()
        for start in count(1, _PAGE):
            if rows is not None:
                lines = enumerate(map(dumps, islice(rows, _PAGE)), start)
                self._db.executemany("INSERT OR IGNORE INTO lines VALUES (?, ?)", lines)
            sizes = "SELECT key, length(record) || ':' FROM lines WHERE key BETWEEN ? AND ?"
            if len(found := dict(self._db.execute(sizes, [start, start + _PAGE - 1]))) < _PAGE:
                break
            yield max(found), found
        self._db.execute("INSERT OR IGNORE INTO lines VALUES (0, '{}')")
        yield math.inf, found

    def read(self, keys: Collection[int], numbers: Collection[int] | None = None) -> list[Found]:
        blank = dict.fromkeys(self.schema.names)
        return [Found(key << PART_BITS, blank | record) for key, record in self._records(keys)]

    def target(self, found: Found) -> TargetRow:
        row, number = found.record, (found.ref >> PART_BITS) - 1
        part = self.steps.part({name: row[name] for name in self._ours}, number)
        return TargetRow(str(row["id"]), row.get("source"), part, self.steps)

    def changed_since_run(self, id: str, source: str, path: str) -> None:
        return None

    def histories(self, rows: Sequence[Found]) -> dict[int, list[Corrections]]:
        """The file has only the model's values and the last ones. The others last as long as the server."""
        return {row.ref: [{}, *self._past.get(self._name(row), ())] for row in rows}

    def last_corrected(self, count: int) -> list[int]:
        """The file does not say when they were made, so the last rows count as the newest."""
        query = "SELECT key FROM lines WHERE json_extract(record, '$.corrected') ORDER BY key DESC LIMIT ?"
        return [key << PART_BITS for (key,) in self._db.execute(query, [count])]

    @contextmanager
    def editing(self) -> Iterator[None]:
        if time.monotonic() < self._quiet_from:
            raise VlmbatchError(f"{self.path} is still growing. To edit during a run, give that run -o FILE.")
        with writing(self.path), turn_at(self.path):
            if self.is_replaced():
                raise VlmbatchError(f"{self.path} has just been written again; try once more.")
            yield

    def save(self, targets: Sequence[TargetRow], rows: Sequence[Found]) -> list[Found]:
        written = PlainFile(self._results).write(targets)
        before = self.read([number + 1 for number in written])
        lines = ((number + 1, dumps(row)) for number, row in written.items())
        self._db.executemany("INSERT OR REPLACE INTO lines VALUES (?, ?)", lines)
        for row in (*before, *self.read([number + 1 for number in written])):
            self._past[self._name(row)].append(self.target(row).before)
        self._stamp, self._file = stamp_of(str(self.path)), files.file_id(self.path)
        self._is_renamed = self._is_clashing
        return before

    def _name(self, row: Found) -> int:
        """A keeper changes places with another copy."""
        is_copy = "keep" in self._ours
        return (
            hash(dumps([row.record.get(name) for name in ("source", "page", "start")]))
            if is_copy
            else row.ref
        )

    def _records(self, keys: Collection[int]) -> list[tuple[int, Record]]:
        query = "SELECT lines.* FROM json_each(?) AS asked CROSS JOIN lines ON lines.key = asked.value"
        return [(key, json.loads(text)) for key, text in self._db.execute(query, [dumps(list(keys))])]
