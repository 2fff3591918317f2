"""Keeps thumbnails and comparisons for later runs, under keys that are made from the files' content."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from vlmbatch import files
from vlmbatch.errors import describe

_VERSION = 1  # of the thumbnails and of every judgement; a change to either needs a new one
_KEPT_SECONDS = 180 * 24 * 3600
_SAVE_SECONDS = 2.0


class KeptWork:
    """Any thread may use it. If the database cannot be used, the run goes on without."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._unsaved: dict[bytes, bytes] = {}
        self._saved_at, self._lock = time.monotonic(), threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._is_damaged = False
        if not self._open() and self._is_damaged:
            self._open()

    def get(self, *name: object) -> bytes | None:
        key = _key(name)
        with self._lock, self._guarded():
            if key in self._unsaved or self._database is None:
                return self._unsaved.get(key)
            found = self._database.execute("SELECT value FROM kept WHERE key = ?", (key,)).fetchone()
            if found and isinstance(found[0], bytes) and found[0][:8] == _checksum(key, found[0][8:]):
                return found[0][8:]
        return None

    def put(self, value: bytes, *name: object) -> None:
        with self._lock:
            self._unsaved[_key(name)] = value
            if time.monotonic() > self._saved_at + _SAVE_SECONDS:
                self._save()

    def close(self) -> None:
        with self._lock:
            self._save()
            if self._database:
                self._database.close()
            self._database = None

    def _open(self) -> bool:
        with self._guarded():
            self._path = files.cache_folder("duplicates") / "kept.sqlite"
            self._database = database = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
            database.executescript(
                "PRAGMA page_size = 32768; PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL;"
                "CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, made INTEGER, value BLOB);"
                "CREATE INDEX IF NOT EXISTS age ON kept (made);"
                f"DELETE FROM kept WHERE made < {time.time() - _KEPT_SECONDS};"
            )
        return self._database is not None

    def _save(self) -> None:
        unsaved, self._unsaved, self._saved_at = self._unsaved, {}, time.monotonic()
        if self._database and unsaved:
            rows = ((key, int(time.time()), _checksum(key, value) + value) for key, value in unsaved.items())
            with self._guarded(), self._database:
                self._database.executemany("REPLACE INTO kept VALUES (?, ?, ?)", rows)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if self._database:
                self._database.close()
            self._database = None
            if type(error) is sqlite3.DatabaseError and self._path:  # it is damaged, and will be made anew
                with suppress(OSError):
                    self._path.unlink()
                    self._is_damaged = True
            else:
                cause = getattr(error, "strerror", None) or describe(error)
                logging.getLogger("vlmbatch").warning(f"Thumbnails cannot be kept for the next run: {cause}.")


def _key(name: tuple[object, ...]) -> bytes:
    return xxhash.xxh3_128_digest(ascii((_VERSION, name)).encode())


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + value)
