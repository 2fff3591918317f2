"""Every row's tags, words and confidences in SQLite, by which a million rows are filtered in a moment.

It holds nothing that the results lack. That of a large output is kept in the cache folder.
"""

import json
import logging
import os
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from vlmbatch.cache import drop_unused
from vlmbatch.files import cache_folder
from vlmbatch.review.live.sources import PART_BITS
from vlmbatch.review.page.tags import Tag
from vlmbatch.store.journal import dumps

log = logging.getLogger("vlmbatch")

_TABLES = {
    "notes": "signature",
    "inputs": "key INTEGER PRIMARY KEY, digest",
    "rows": "ref INTEGER PRIMARY KEY, address INTEGER UNIQUE, tags, bunch, confidence, confidences",
    # A filter need not read the words, and a search needs no join.
    "texts": "ref INTEGER PRIMARY KEY, tags, bunch, confidence, confidences, words",
    "tags": "number INTEGER PRIMARY KEY, name, count",
    "lines": "key INTEGER PRIMARY KEY, record",  # see `FileRows`
}
_SCALE, _NO_CONFIDENCE = 10**9, 2 * 10**9  # confidences are whole numbers, which are quicker to read
_MOST_TAGS = 2000  # of one facet that the page is told of
_ACCENTS = re.compile("[\u0300-\u036f]")
_FOLDED = str.maketrans({"ß": "ss"} | dict.fromkeys("“”„«»", '"') | dict.fromkeys("‘’", "'"))


class IndexedRow(NamedTuple):
    ref: int
    address: int
    tags: list[Tag]
    confidences: dict[str, float]
    text: str


@dataclass(frozen=True)
class Choice:
    """The rows that have all of `tags` and `words`."""

    tags: Sequence[Tag]
    words: Sequence[str]
    order: str  # `input`, `least` or `most`, or `least NAME` for a step or a field
    differ: str  # two steps; the rows where they differ come first


def folded(text: str) -> bytes:
    """Case, the shapes of quotes and most accents do not count. The script's `fold` does the same."""
    if not text.isascii():
        plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).lower()).translate(_FOLDED)
        text = unicodedata.normalize("NFC", plain)
    return text.lower().encode(errors="replace")


class RowIndex:
    def __init__(self, name: object | None) -> None:
        """Without a `name` to keep it under, or where another server has that, it is temporary."""
        self._path = None
        if name is not None:
            with suppress(OSError):
                drop_unused(folder := cache_folder("review"))
                self._path = folder / xxhash.xxh3_128_hexdigest(ascii(name).encode())
        try:
            self.database = _connect(self._path)
            self._read_tags()
        except (sqlite3.Error, OSError) as error:
            log.debug(f"The index is not kept: {error}")
            if getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY":
                self.discard()
            self._path, self.database = None, _connect(None)
            self._read_tags()

    def close(self) -> None:
        self.database.close()

    def discard(self) -> None:
        for ending in ("", "-wal") if self._path else ():
            with suppress(OSError):
                os.unlink(f"{self._path}{ending}")

    def start(self, signature: str) -> None:
        """Empties it, unless it was made under this signature."""
        if self.database.execute("SELECT signature FROM notes").fetchall() != [(signature,)]:
            for table, columns in _TABLES.items():
                self.database.execute(f"DROP TABLE {table}")  # another release's may have other columns
                self.database.execute(f"CREATE TABLE {table} ({columns})")
            self._read_tags()
            self.commit(signature)

    def commit(self, signature: str | None = None) -> None:
        if signature is not None:
            self.database.execute(
                "INSERT OR REPLACE INTO notes (rowid, signature) VALUES (1, ?)", [signature]
            )
        changed = ((number, dumps(self._tags[number]), self._counts[number]) for number in self._recounted)
        self.database.executemany("INSERT OR REPLACE INTO tags VALUES (?, ?, ?)", changed)
        self.database.commit()
        self._recounted.clear()

    @property
    def count(self) -> int:
        return self._counts[0]

    @property
    def last_key(self) -> int:
        return self.database.execute("SELECT max(key) FROM inputs").fetchone()[0] or 0

    def totals(self) -> list[tuple[Tag, int]]:
        """Gives the tags with their counts of rows. Of a facet that has very many, it gives the commonest."""
        taken, found = Counter[str](), []
        for number, count in self._counts.most_common():
            if number and count and taken[facet := self._tags[number][0]] < _MOST_TAGS:
                taken[facet] += 1
                found.append((number, count))
        return [(self._tags[number], count) for number, count in sorted(found)]

    def count_of(self, tag: Tag) -> int:
        return self._counts[self._numbers.get(tag, -1)]

    def digests(self, after: int, last: float) -> dict[int, str]:
        return dict(self.database.execute("SELECT * FROM inputs WHERE key > ? AND key <= ?", [after, last]))

    def note(self, digests: Iterable[tuple[int, str]]) -> None:
        self.database.executemany("INSERT OR REPLACE INTO inputs VALUES (?, ?)", digests)

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.remove(key << PART_BITS, ((key + 1) << PART_BITS) - 1)
            self.database.execute("DELETE FROM inputs WHERE key = ?", [key])

    def remove(self, first: int, last: int) -> None:
        """Takes the first and the last ref."""
        deleted = self.database.execute(
            "DELETE FROM rows WHERE ref BETWEEN ? AND ? RETURNING tags", [first, last]
        )
        numbers = [int(number) for (tags,) in deleted for number in tags.split()]
        self._counts.subtract(numbers)
        self._recounted.update(numbers)
        self.database.execute("DELETE FROM texts WHERE ref BETWEEN ? AND ?", [first, last])

    def add(self, rows: Sequence[IndexedRow]) -> list[IndexedRow]:
        """Returns those whose address another row has, which it leaves out."""
        taken, values, texts, refused = set(self.refs(row.address for row in rows)), [], [], []
        known, used = self._numbers, []
        for row in rows:
            if row.address in taken:
                refused.append(row)
                continue
            taken.add(row.address)
            used += (numbers := [0, *[known.get(tag) or self._number(tag) for tag in row.tags]])
            scaled = {known["order", name]: round(value * _SCALE) for name, value in row.confidences.items()}
            weakest = scaled.pop(known.get(("order", ""), 0), _NO_CONFIDENCE)
            bunch = next((known[tag] for tag in row.tags if tag[0] == "group"), 0)
            tags = f" {' '.join(map(str, numbers))} "
            shared = tags, bunch, weakest, dumps(scaled) if scaled else None
            values.append((row.ref, row.address, *shared))
            texts.append((row.ref, *shared, folded(row.text)))
        self.database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        self.database.executemany("INSERT INTO texts VALUES (?, ?, ?, ?, ?, ?)", texts)
        self._counts.update(used)
        self._recounted.update(used)
        return refused

    def refs(self, addresses: Iterable[int]) -> dict[int, int]:
        query = "SELECT address, ref FROM json_each(?) CROSS JOIN rows ON address = value"
        return dict(self.database.execute(query, [dumps(list(addresses))]))

    def addresses(self, refs: Iterable[int]) -> dict[int, int]:
        query = "SELECT ref, address FROM json_each(?) CROSS JOIN rows ON ref = value"
        return dict(self.database.execute(query, [dumps(list(refs))]))

    def select(
        self, choice: Choice, positions: Callable[[np.ndarray], np.ndarray], group_column: str | None
    ) -> np.ndarray:
        """Gives the refs in order. Groups stay together, and one of copies comes whole."""
        direction, _, name = choice.order.partition(" ")
        number = self._numbers.get(("order", name))
        own = f"""coalesce(json_extract(confidences, '$."{number}"'), {_NO_CONFIDENCE})"""
        columns = {"ref": "ref", "group": "bunch" if group_column else None}
        columns["confidence"] = None if direction == "input" else own if name else "confidence"
        columns["same"] = f"NOT {self._has(('differ', choice.differ))}" if choice.differ else None
        columns = {name: column for name, column in columns.items() if column}
        tests = [*map(self._has, choice.tags), *["instr(words, ?)"] * len(choice.words)]
        rows = f"{'texts' if choice.words else 'rows'} WHERE {' AND '.join(tests) or 'TRUE'}"
        if tests and group_column == "group":
            rows = f"rows WHERE bunch IN (SELECT bunch FROM {rows})"
        query = f"SELECT {', '.join(f'group_concat({one})' for one in columns.values())} FROM {rows}"
        texts = self.database.execute(query, list(map(folded, choice.words))).fetchone()
        found = {
            name: np.fromstring(text or "", np.int64, sep=",")
            for name, text in zip(columns, texts, strict=True)
        }
        refs = found["ref"]
        order = np.argsort(
            positions(refs >> PART_BITS) << PART_BITS | refs & (2**PART_BITS - 1), kind="stable"
        )
        if (values := found.get("confidence")) is not None:
            values = np.where(values == _NO_CONFIDENCE, values, -values) if direction == "most" else values
            order = order[_stable_order(values[order])]
        if "same" in found:
            order = order[_stable_order(found["same"][order])]
        if "group" in found:
            _, firsts, groups = np.unique(found["group"][order], return_index=True, return_inverse=True)
            order = order[_stable_order(firsts[groups])]
        return refs[order]

    def _has(self, tag: Tag) -> str:
        return f"instr(tags, ' {self._numbers.get(tag, -1)} ')"

    def _number(self, tag: Tag) -> int:
        self._tags.append(tag)
        return self._numbers.setdefault(tag, len(self._tags) - 1)

    def _read_tags(self) -> None:
        """The tag of number 0 is every row's."""
        stored = self.database.execute("SELECT * FROM tags ORDER BY number").fetchall()
        self._tags: list[Tag] = [tuple(json.loads(name)) for _, name, _ in stored] or [()]
        self._numbers = {tag: number for number, tag in enumerate(self._tags)}
        self._counts, self._recounted = Counter({number: count for number, _, count in stored}), set[int]()


def _stable_order(values: np.ndarray) -> np.ndarray:
    """Does as a stable `argsort` of numbers below 2**31, in a fraction of its time."""
    return np.sort(values << 32 | np.arange(len(values))) & (2**32 - 1)


def _connect(path: Path | None) -> sqlite3.Connection:
    database = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
    try:
        database.execute("PRAGMA page_size = 16384")
        for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            database.execute(f"PRAGMA {setting}")
        database.execute("PRAGMA cache_size = -40000")  # in kB; it holds the addresses of a million rows
        database.execute("PRAGMA wal_autocheckpoint = 4000")
        for table, columns in _TABLES.items():
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        if path:
            os.utime(path)  # marks it as used
    except BaseException:
        database.close()
        raise
    return database
