"""Keeps what can be made again for later runs: kernels, packed weights, vision features and thumbnails.

An entry is a checksum, a JSON header and arrays. A large one is a file in the user's cache folder, which is
mapped into memory so that processes share it. Small ones, which come in millions, are rows of a `CacheTable`.
An entry goes when it is long unused or room is short. One that is missing, damaged or cannot be written only
costs time. So does a file that another user could have written, which is never read.
"""

import functools
import json
import logging
import math
import os
import shutil
import sqlite3
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from vlmbatch.errors import UsageError, describe
from vlmbatch.files import SharedFolderError, cache_folder, is_private

Fields = dict[str, Any]  # arrays, and values that JSON can hold

_KINDS = ("kernels", "weights", "checks", "places")  # of the files that share the size limit
_LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "VLMBATCH_CACHE_HOME_GB", "10"
_UNUSED_SECONDS = 180 * 24 * 3600
_LEAST_FREE_DISK = 1 << 30  # a run's results matter more than its next start
_PREFIX = struct.Struct("<QQ")  # the checksum of all that follows it, and the header's length
_ALIGNMENT = 64
_STARTED = time.time() - 1  # file times are coarser than the clock
_LOCK_SECONDS = 5
# The times have a table of their own, so that a read does not write its entry's pages again.
_SCHEMA = """
PRAGMA page_size = 32768;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, value BLOB);
CREATE TABLE IF NOT EXISTS uses (id INTEGER PRIMARY KEY, time REAL);
CREATE INDEX IF NOT EXISTS oldest ON uses (time);
CREATE TRIGGER IF NOT EXISTS evict AFTER DELETE ON uses BEGIN DELETE FROM entries WHERE id = old.id; END;
"""
_log = logging.getLogger("vlmbatch")


def cached(kind: str, key: object, make: Callable[[], Fields]) -> Fields:
    """Returns what `make` gives, from the cache if it is there. `key` must name all that it depends on."""
    if (found := read(kind, key)) is not None:
        return found
    made = make()
    return (read(kind, key) or made) if write(kind, key, made) else made


def read(kind: str, key: object) -> Fields | None:
    with suppress(OSError, ValueError):
        path = _path(kind, key)
        with pa.memory_map(str(path)) as file:  # unlike Python's own, it holds no descriptor for each map
            if is_private(os.fstat(file.fileno())):  # it may be left from a time when the folder was open
                with suppress(OSError):
                    os.utime(path)  # marks it as used
                return _decoded(memoryview(file.read_buffer()), bytes.fromhex(path.name))
    return None


def write(kind: str, key: object, fields: Fields) -> bool:
    """Stores an entry if there is room for it, and says whether it did."""
    try:
        path = _path(kind, key)
        pieces = _encoded(fields, bytes.fromhex(path.name))
        if _allowance(path.parents[1], _limit()).take(sum(map(len, pieces))):
            _publish(path, pieces)
            return True
    except SharedFolderError as error:
        _warn_once(f"The cache folder is not used, so every start is slow: {error.strerror}.")
    except OSError as error:
        _log.debug("Nothing can be kept in the cache folder: %s", error)
    return False


@functools.cache
def source_digest(*paths: Path) -> str:
    """Identifies the code in these files and folders, for a key."""
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def drop_unused(folder: Path) -> dict[Path, os.stat_result]:
    """Deletes the entries that are long unused, and gives the files that stay.

    Files whose names agree up to the first suffix are one entry, which the latest of their times dates.
    """
    files = {}
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            files[file] = file.stat()
    entries = {file: file.name.lstrip(".").partition(".")[0] for file in files}
    used = {entries[file] for file, status in files.items() if status.st_mtime > _STARTED - _UNUSED_SECONDS}
    for file in [file for file in files if entries[file] not in used]:
        file.unlink(missing_ok=True)
        del files[file]
    return files


class _DiskAllowance:
    """Keeps the folder within its size limit, by deleting the files that were used longest ago."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._files = [file for kind in _KINDS for file in drop_unused(folder / kind).items()]
        self._files.sort(key=lambda file: -file[1].st_mtime)
        self._left = limit - sum(status.st_size for _, status in self._files)

    def take(self, size: int) -> bool:
        """Makes room for a file. What this run has used stays, or a large model would evict itself."""
        with self._lock:
            while self._left < size and self._files:
                file, status = self._files.pop()
                with suppress(FileNotFoundError):
                    if file.stat().st_mtime >= _STARTED:
                        continue
                    file.unlink()
                self._left += status.st_size
            if self._left < size or shutil.disk_usage(self._folder).free < size + _LEAST_FREE_DISK:
                return False
            self._left -= size
            return True


_allowance = functools.cache(_DiskAllowance)
_warn_once = functools.cache(_log.warning)


class CacheTable:
    """Entries in one SQLite file, for any thread. `scope` is a part of every key.

    The file is in `folder`, or else in the cache folder, and takes at most `limit` bytes. Writes are gathered
    for `delay` seconds, which is quicker where there are thousands a second. Only under a limit does a read
    count as a use, as noting it costs a write.
    """

    def __init__(
        self, kind: str, scope: object, folder: Path | None = None, limit: float = math.inf, delay: float = 0
    ) -> None:
        self._kind, self._scope, self._folder, self._limit, self._delay = kind, scope, folder, limit, delay
        self._database: sqlite3.Connection | None = None
        self._pending: dict[bytes, bytes | None] = {}  # None for an entry that was only read
        self._saved_at, self._lock = time.monotonic(), threading.Lock()
        self._is_readable = self._is_writable = True

    def cached(self, key: object, make: Callable[[], Fields]) -> Fields:
        if (fields := self.read(key)) is None:
            self.write(key, fields := make())
        return fields

    def read(self, key: object) -> Fields | None:
        digest = _digest(self._scope, key)
        with self._lock:
            if (value := self._pending.get(digest)) is None and self._is_readable:
                with self._guarded(is_write=False):
                    query = "SELECT CAST(value AS BLOB) FROM entries WHERE digest = ?"
                    if found := self._connect().execute(query, [digest]).fetchall():
                        value = found[0][0]
            if value and self._limit < math.inf and digest not in self._pending:
                self._note(digest, None)
        return _decoded(memoryview(value or b""), digest)

    def write(self, key: object, fields: Fields) -> None:
        digest = _digest(self._scope, key)
        with self._lock:
            self._note(digest, b"".join(_encoded(fields, digest)))

    def close(self) -> None:
        with self._lock:
            self._save()
            self._disconnect()
            self._is_readable = self._is_writable = False

    def _note(self, digest: bytes, value: bytes | None) -> None:
        self._pending[digest] = value
        if time.monotonic() >= self._saved_at + self._delay:
            self._save()

    def _save(self) -> None:
        pending, self._pending, now = self._pending, {}, time.time()
        if pending and self._is_writable:
            with self._guarded(is_write=True), self._connect() as database:
                new = [entry for entry in pending.items() if entry[1]]
                database.executemany("REPLACE INTO entries (digest, value) VALUES (?, ?)", new)
                used = [(now, digest) for digest in pending]
                database.executemany("REPLACE INTO uses SELECT id, ? FROM entries WHERE digest = ?", used)
                database.execute("DELETE FROM uses WHERE time < ?", [now - _UNUSED_SECONDS])
                evict = "DELETE FROM uses WHERE id = (SELECT id FROM uses ORDER BY time LIMIT 1)"
                while _size(database) > self._limit and database.execute(evict).rowcount:
                    pass
        self._saved_at = time.monotonic()

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            folder = self._folder or cache_folder(self._kind)
            folder.mkdir(parents=True, exist_ok=True)
            self._path = folder / f"{self._kind}.sqlite"
            self._database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, check_same_thread=False)
            # Not waiting for the disk risks only the cache in a power cut, and damage is noticed.
            self._database.execute("PRAGMA synchronous = OFF")
            if not self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'evict'").fetchall():
                self._database.executescript(_SCHEMA)  # it writes, and a read-only cache can still be read
        return self._database

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _guarded(self, is_write: bool) -> Iterator[None]:
        """A damaged file is begun again. Other failures end that use of it, or each would wait for a lock."""
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:  # a message may quote the damage
            self._disconnect()
            if type(error) in (sqlite3.DatabaseError, UnicodeDecodeError):
                with suppress(OSError):
                    return self._path.unlink()
            if self._is_writable:
                cause = getattr(error, "strerror", None) or describe(error)
                place = self._folder or f"of {self._kind}"
                _log.warning("The cache %s is not working (%s); the run goes on without it.", place, cause)
            self._is_readable, self._is_writable = is_write and self._is_readable, False


def _size(database: sqlite3.Connection) -> int:
    names = ("page_count", "freelist_count", "page_size")
    pages, unused, size = (database.execute(f"PRAGMA {name}").fetchall()[0][0] for name in names)
    return int((pages - unused) * size)


def _encoded(fields: Fields, digest: bytes) -> list[Any]:
    """Gives an entry's bytes in pieces, so that no array is copied."""
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in fields.items() if name not in arrays}
    header = json.dumps([plain, {name: (one.dtype.str, one.shape) for name, one in arrays.items()}]).encode()
    pieces: list[Any] = [_PREFIX.pack(0, len(header))[8:], header]
    size = _PREFIX.size + len(header)
    for array in arrays.values():
        pieces += [bytes(-size % _ALIGNMENT), array.ravel().view(np.uint8)]
        size += len(pieces[-2]) + array.nbytes
    return [_checksum(digest, pieces), *pieces]


def _decoded(memory: memoryview, digest: bytes) -> Fields | None:
    """Gives None for a damaged entry. The arrays are read-only views of `memory`."""
    if bytes(memory[:8]) != _checksum(digest, [memory[8:]]):
        return None
    offset = _PREFIX.size + _PREFIX.unpack_from(memory)[1]
    fields, arrays = json.loads(bytes(memory[_PREFIX.size : offset]))
    for name, (dtype, shape) in arrays.items():
        offset += -offset % _ALIGNMENT
        fields[name] = np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
        offset += fields[name].nbytes
    return dict(fields)


def _checksum(digest: bytes, pieces: list[Any]) -> bytes:
    """It covers the key's digest, so that a whole entry under another key is not trusted."""
    checksum = xxhash.xxh3_64(digest)
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


def _digest(*key: object) -> bytes:
    return xxhash.xxh3_128_digest(ascii(key).encode())


def _limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    try:
        return float(text) * 1e9
    except ValueError:
        raise UsageError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.") from None


def _path(kind: str, key: object) -> Path:
    """Every such file is made by the kernels or for them, so their code is a part of its key."""
    code = source_digest(Path(__file__), Path(__file__).with_name("kernels"))
    return cache_folder(kind) / _digest(code, key).hex()


def _publish(path: Path, pieces: list[Any]) -> None:
    """A file appears whole and never changes, as others have it mapped. The checksum spares a sync."""
    descriptor, draft = tempfile.mkstemp(".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
