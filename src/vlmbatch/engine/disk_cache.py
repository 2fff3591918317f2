"""Vision features on disk. SQLite makes that safe across crashes and between concurrent runs."""

import hashlib
import io
import logging
import sqlite3
import time
import zipfile
from pathlib import Path

import numpy as np

from vlmbatch.errors import VlmbatchError, describe

_log = logging.getLogger("vlmbatch")
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, arrays BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS oldest ON uses (time);
"""


class DiskCache:
    """Past `size` bytes, the features used longest ago go. Trouble costs speed, never a row."""

    def __init__(self, folder: Path, size: int, model: str) -> None:
        self._path, self._size, self._model = folder / "features-1.sqlite", size, model
        self._warned = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._database = self._open()
        except (OSError, sqlite3.Error) as error:
            raise VlmbatchError(f"The cache folder {folder} cannot be used: {describe(error)}.") from error

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        key = self._key(key)
        try:
            found = self._database.execute("SELECT arrays FROM features WHERE key = ?", (key,)).fetchall()
            if not found:
                return None
            with np.load(io.BytesIO(found[0][0])) as archive:  # a zip file, so checksummed
                arrays = dict(archive)
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, OSError, EOFError) as error:
            self._warn(error)
            return None
        self._write(key, None)
        return arrays

    def put(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        if all(np.isfinite(array).all() for array in arrays.values()):
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            self._write(self._key(key), buffer.getvalue())

    def close(self) -> None:
        self._database.close()

    def _open(self, is_retry: bool = False) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=30)
        try:
            database.executescript(_SCHEMA)
            # Not waiting for the disk risks only the cache in a power cut, and damage is noticed.
            database.execute("PRAGMA synchronous = OFF")
        except sqlite3.DatabaseError as error:
            database.close()
            if is_retry or isinstance(error, sqlite3.OperationalError):
                raise
            self._path.unlink(missing_ok=True)
            return self._open(is_retry=True)
        return database

    def _key(self, key: str) -> str:
        return hashlib.sha256(f"{self._model}\n{key}".encode()).hexdigest()

    def _write(self, key: str, arrays: bytes | None) -> None:
        try:
            with self._database as database:
                database.execute("REPLACE INTO uses VALUES (?, ?)", (key, time.time()))
                if arrays is not None:
                    database.execute("REPLACE INTO features VALUES (?, ?)", (key, arrays))
                while self._bytes() > self._size and (oldest := self._oldest()):
                    database.execute("DELETE FROM features WHERE key = ?", oldest)
                    database.execute("DELETE FROM uses WHERE key = ?", oldest)
        except sqlite3.Error as error:
            self._warn(error)

    def _oldest(self) -> tuple[str] | None:
        return next(
            iter(self._database.execute("SELECT key FROM uses ORDER BY time LIMIT 1").fetchall()), None
        )

    def _bytes(self) -> int:
        names = ("page_count", "freelist_count", "page_size")
        pages, unused, size = (self._database.execute(f"PRAGMA {name}").fetchall()[0][0] for name in names)
        return int((pages - unused) * size)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning(
                "The cache %s is not working (%s); images are encoded anew.", self._path, describe(error)
            )
        self._warned = True
